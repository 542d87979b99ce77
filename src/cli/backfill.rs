//! `walroute backfill`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{Ending, output, progress, read_config};
use crate::runtime::Monitor;
use crate::{Result, commands};

/// Write the documents of some routes again, beside a running process or without one
#[derive(Args)]
#[command(after_help = "Examples:
  walroute backfill shop.toml
  walroute backfill shop.toml orders customers")]
pub struct Arguments {
    /// The expression file
    file: PathBuf,
    /// The routes to backfill; all, if none is named
    #[arg(value_name = "ROUTE")]
    routes: Vec<String>,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

pub async fn execute(arguments: Arguments) -> Result<Ending> {
    let config = read_config(&arguments.file)?;
    let monitor = Monitor::new(&config);
    let done = progress::shown(
        &monitor,
        commands::backfill(&config, arguments.routes, &monitor),
    )
    .await?;
    if arguments.json {
        let done = done.iter().map(
            |(route, table, refused)| json!({"route": route, "table": table, "refused": refused}),
        );
        output::json(&json!({"backfilled": Vec::from_iter(done)}))?;
    } else {
        for (route, table, refused) in &done {
            let name = output::table_and_route(table, route);
            output::line(match refused {
                0 => format!("{name}: backfilled"),
                _ => format!(
                    "{name}: backfilled, but for {refused} documents that the cluster refused"
                ),
            })?;
        }
    }
    Ok(Ending::flawed_if(
        done.iter().any(|(.., refused)| *refused > 0),
    ))
}
