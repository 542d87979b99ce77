//! Tests that drive the `walroute` binary against real servers: a module for each capability.
//!
//! `scripts/test` starts the servers; `docs/development.md` shows how to write a test.

mod dialects;
mod examples;
mod indices;
mod load;
mod modes;
mod operations;
mod postgres_connection;
mod shaping;
mod support;
mod types;
