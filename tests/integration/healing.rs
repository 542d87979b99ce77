//! Changes that send no rows, gaps and deleted indices heal by themselves.
