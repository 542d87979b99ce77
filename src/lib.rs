//! Keeps OpenSearch or Elasticsearch equal to PostgreSQL.

mod error;

mod record;

mod action;

mod expr;

mod config;

mod source;

mod target;

pub use error::{Error, ErrorKind, Result};
