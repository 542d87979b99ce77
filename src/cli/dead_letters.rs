//! `walroute dead-letters`.

use std::path::PathBuf;

use clap::Args;

use super::{Ending, output, read_config};
use crate::{Result, jobs};

/// Print the dead letters as JSON Lines, retry them, or forget them
#[derive(Args)]
#[command(after_help = "Examples:
  walroute dead-letters shop.toml | jq .error
  walroute dead-letters shop.toml --retry")]
pub struct Arguments {
    /// The expression file
    file: PathBuf,
    /// Forget them all
    #[arg(long)]
    clear: bool,
}

pub async fn execute(arguments: Arguments) -> Result<Ending> {
    let config = read_config(&arguments.file)?;
    let store = jobs::dead_letters(&config).await?;
    if arguments.clear {
        store.clear().await?;
        return Ok(Ending::Done);
    }
    let mut reading = store.read().await?;
    while let Some(page) = reading.next_page().await? {
        output::write(
            &page
                .into_iter()
                .flat_map(|letter| letter.json.into_iter().chain([b'\n']))
                .collect::<Vec<_>>(),
        )?;
    }
    Ok(Ending::Done)
}
