//! The cluster: requests, their signing, and what the replies mean.

mod backoff;
mod bulk;
mod client;
mod dead_letters;
mod dialect;
mod index;
mod read;
mod refusal;
mod state;
mod transport;

pub use backoff::Backoff;
pub use bulk::{BulkReply, Rejection, Verdict};
pub use client::Client;
pub use dead_letters::{DeadLetterIndex, DeadLetterPage, DeadLetterScan};
pub use dialect::Dialect;
pub use index::{IndexPlan, JoinPlan, Mapping, Resolved};
pub use read::{Found, Hit, Page, Scan, Scope, Stored};
pub use state::StateDocument;
