//! Each job joins a source to the target.

mod audit;
mod drop;
mod explain;
mod lines;
mod load;
mod monitor;
mod preflight;
mod preview;
mod retry;
mod run;
mod state;
mod verify;
mod writer;

pub use drop::drop_pipeline;
pub use explain::{RouteExplanation, explain};
pub use lines::Input;
pub use load::load;
pub use monitor::{Monitor, Phase};
pub use preview::Preview;
pub use retry::retry;
pub use run::{Resync, RunOptions, run};
pub use verify::{Difference, RouteReport, verify};
pub use writer::Summary;

use crate::config::{Config, DeadLetterPlace, SourceSettings};
use crate::delivery::DeadLetters;
use crate::{Error, Result};

pub fn source_of(config: &Config) -> Result<&SourceSettings> {
    config.source.as_ref().ok_or_else(|| {
        Error::usage(format!("{} has no [source]", config.path.display()))
            .with_help("add a [source] with the database's `url`; records from files go through `walroute load`")
    })
}

/// A file of dead letters can be read while the cluster is away.
pub async fn dead_letters(config: &Config) -> Result<DeadLetters> {
    Ok(match &config.dead_letters.place {
        DeadLetterPlace::File(path) => DeadLetters::in_file(path),
        place => DeadLetters::new(place, &writer::connect(config).await?),
    })
}
