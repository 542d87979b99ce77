//! Keeps OpenSearch or Elasticsearch equal to PostgreSQL.

mod error;

mod record;

mod action;

mod expr;

mod config;

mod route;

mod mirror;

mod source;

mod target;

mod delivery;

mod jobs;

mod pipeline;

mod cli;

pub use cli::command_line;
pub use error::{Error, ErrorKind, Result};
pub use jobs::Summary;
pub use pipeline::Pipeline;
