//! Postgres as a source: the catalog, the copy and the replication stream.

pub mod catalog;
pub mod connect;
pub mod failure;
mod link;
mod pgoutput;
pub mod stream;
mod types;
pub mod wire;
