//! Postgres as a source: the catalog, the copy and the replication stream.

pub mod catalog;
pub mod connect;
pub mod failure;
mod link;
mod pgoutput;
pub mod publication;
pub mod reread;
pub mod rows;
pub mod slot;
pub mod snapshot;
pub mod stream;
mod types;
pub mod wire;
