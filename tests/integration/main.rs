//! Tests that drive the `walroute` binary against real servers: a module for each capability.
//!
//! `scripts/test` starts the servers; `docs/development.md` shows how to write a test.

mod copy;
mod dialects;
mod examples;
mod indices;
mod load;
mod modes;
mod moves;
mod operations;
mod outages;
mod postgres_connection;
mod retry;
mod schema_changes;
mod shaping;
mod slot;
mod auth;
mod aws;
mod cluster_tls;
mod nodes;
mod faults;
mod restart;
mod support;
mod truncate;
mod types;
mod verify;
mod whole_documents;
