//! What an earlier release stored opens whole.
