//! Every ordinary value is stored, and found by the right query.
