//! The database and the cluster come to no harm.
