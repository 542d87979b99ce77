//! Tests that drive the `walroute` binary against real servers: a module for each capability.
//!
//! `scripts/test` starts the servers; `docs/development.md` shows how to write a test.

mod auth;
mod aws;
mod backfill;
mod check;
mod cluster_tls;
mod command_line;
mod copy;
mod dialects;
mod embeds;
mod examples;
mod exclusions;
mod faults;
mod from_pgsync;
mod healing;
mod indices;
mod init;
mod init_embeds;
mod load;
mod modes;
mod monitoring;
mod moves;
mod nodes;
mod operations;
mod outages;
mod ownership;
mod parking;
mod postgres_connection;
mod restart;
mod retry;
mod safety;
mod schema_changes;
mod services;
mod shaping;
mod slot;
mod status;
mod support;
mod truncate;
mod types;
mod upgrade;
mod values;
mod verify;
mod waiting;
mod whole_documents;
mod withholding;
