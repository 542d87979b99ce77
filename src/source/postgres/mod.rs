//! Postgres as a source: the catalog, reads and the replication stream.

pub mod catalog;
pub mod connect;
pub mod failure;
mod link;
mod pgoutput;
pub mod publication;
pub mod read;
pub mod rows;
pub mod slot;
pub mod stream;
mod types;
pub mod wire;
