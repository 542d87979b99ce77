//! Postgres as a source: the catalog, the copy and the replication stream.
