//! Each job joins a source to the target.

mod audit;
mod check;
mod drop;
mod endpoints;
mod explain;
pub mod init;
mod lines;
mod load;
mod monitor;
mod preflight;
mod preview;
mod retry;
mod run;
mod state;
pub mod status;
mod verify;
mod writer;

pub use check::{Checkup, check};
pub use drop::drop_pipeline;
pub use explain::{RouteExplanation, explain};
pub use lines::Input;
pub use load::load;
pub use monitor::{Monitor, Phase};
pub use preview::Preview;
pub use retry::retry;
pub use run::{Resync, RunOptions, run};
pub use verify::{Difference, Report, RouteReport, verify};
pub use writer::Summary;

use crate::config::{Config, SourceSettings};
use crate::delivery::DeadLetters;
use crate::{Error, Result};

pub fn source_of(config: &Config) -> Result<&SourceSettings> {
    config.source.as_ref().ok_or_else(|| {
        Error::usage(format!("{} has no [source]", config.path.display()))
            .with_help("add a [source] with the database's `url`; records from files go through `walroute load`")
    })
}

pub async fn dead_letters(config: &Config) -> Result<DeadLetters> {
    let place = &config.dead_letters.place;
    match DeadLetters::reachable(place, None) {
        Some(file) => Ok(file),
        None => Ok(DeadLetters::new(place, &writer::connect(config).await?)),
    }
}
