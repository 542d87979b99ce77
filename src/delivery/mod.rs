//! Getting actions into the cluster, and knowing when they are there.

mod checkpoint;
mod dead_letters;
mod failures;
mod lanes;
mod metrics;
mod pace;
mod queue;
mod sender;

pub use dead_letters::{Cause, DeadLetter, DeadLetters, Stage};
pub use failures::{Failed, Failures};
pub use lanes::{Lanes, Parcel, Routed};
pub use metrics::{ActionResult, Metrics};
pub use sender::Sender;
