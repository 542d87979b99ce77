//! Logs and errors on standard error, as text or JSON.

use std::io::{IsTerminal, Write};

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::progress;
use crate::Error;

#[derive(Args)]
#[command(next_help_heading = "Logging")]
#[group(skip)]
pub struct Arguments {
    /// How logs and errors are written
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        env = "WALROUTE_LOG_FORMAT"
    )]
    log_format: Format,
    /// The least important logs to write: error, warn, info or debug
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        env = "WALROUTE_LOG_LEVEL"
    )]
    log_level: LevelFilter,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Arguments {
    pub fn start(&self) {
        if self.log_format == Format::Text && self.log_level >= LevelFilter::INFO {
            progress::allow_bars();
        }
        // Libraries log queries and requests, which hold rows and secrets.
        let own_logs = Targets::new().with_target("walroute", self.log_level);
        let layer = tracing_subscriber::fmt::layer()
            .with_writer(|| progress::AboveBar)
            .with_target(false)
            .log_internal_errors(false);
        let layer = match self.log_format {
            Format::Text => layer.with_ansi(has_colour()).boxed(),
            Format::Json => layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry()
            .with(layer)
            .with(own_logs)
            .init();
    }

    pub fn report(&self, error: &Error) {
        match self.log_format {
            Format::Json => tracing::error!("{error}"),
            Format::Text => {
                let label = if has_colour() {
                    "\x1b[1;31merror\x1b[0m"
                } else {
                    "error"
                };
                let _ = writeln!(std::io::stderr(), "{label}: {error}");
            }
        }
    }
}

fn has_colour() -> bool {
    std::io::stderr().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}
