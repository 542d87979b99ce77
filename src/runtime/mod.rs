//! The driver that runs the engine's effects, and what a running process shows of itself.

pub mod endpoints;
mod monitor;
pub mod preflight;
pub mod run;

pub use monitor::{Monitor, Phase};
pub use run::{Resync, RunOptions, run};
