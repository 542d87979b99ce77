//! Postgres as a source: the catalog, the copy and the replication stream.

pub mod connect;
pub mod failure;
pub mod wire;
