//! What becomes of a record that fails: the user's policy, applied in one place and always counted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Cause, DeadLetter, DeadLetters, Metrics, Stage};
use crate::config::OnError;
use crate::record::Record;
use crate::route::Plan;
use crate::target::Rejection;
use crate::{Error, Result};

/// After so many, only the count is logged, each time it has grown tenfold.
const LETTERS_LOGGED: u64 = 10;

pub struct Failures {
    store: DeadLetters,
    limit: Option<u64>,
    kept: AtomicU64,
    metrics: Arc<Metrics>,
}

/// A dead letter that is yet to be stored.
#[derive(Debug)]
pub struct Failed {
    letter: DeadLetter,
    /// The reason without row contents, which the cluster's own may quote.
    summary: String,
}

impl Failures {
    pub fn new(store: DeadLetters, limit: Option<u64>, metrics: Arc<Metrics>) -> Self {
        Self {
            store,
            limit,
            kept: AtomicU64::new(0),
            metrics,
        }
    }

    pub fn unreadable(&self, letter: DeadLetter, policy: OnError) -> Result<Option<Failed>> {
        let summary = letter.error.reason.clone();
        self.apply(policy, "on_error", || Failed { letter, summary })
    }

    pub fn unroutable(
        &self,
        plan: &Plan,
        record: &Record,
        reason: String,
    ) -> Result<Option<Failed>> {
        self.apply(plan.route.settings.on_route_error, "on_error", || {
            Failed::routing(plan, record, reason)
        })
    }

    pub fn unsupported(
        &self,
        plan: &Plan,
        record: &Record,
        reason: String,
    ) -> Result<Option<Failed>> {
        self.apply(plan.route.on_unsupported(), "on_unsupported", || {
            Failed::routing(plan, record, reason)
        })
    }

    pub fn refused(
        &self,
        plan: &Plan,
        record: &Record,
        rejection: Rejection,
    ) -> Result<Option<Failed>> {
        self.apply(plan.route.settings.on_write_error, "on_error", || {
            let cause = Cause::new(Stage::Write, rejection.reason, Some(rejection.status));
            let summary = format!(
                "the cluster refused it with status {} ({})",
                rejection.status, rejection.kind
            );
            Failed {
                letter: DeadLetter::of_record(record, Some(plan), cause),
                summary,
            }
        })
    }

    fn apply(
        &self,
        policy: OnError,
        setting: &str,
        failed: impl FnOnce() -> Failed,
    ) -> Result<Option<Failed>> {
        match policy {
            OnError::DeadLetter => Ok(Some(failed())),
            OnError::Discard => {
                self.metrics.discarded.inc();
                Ok(None)
            }
            OnError::Stop => Err(Error::failed(format!("stopped at {}", failed().describe())).with_help(format!(
                "mend the cause and start again, or set `{setting} = \"dead_letter\"` to set such records aside"
            ))),
        }
    }

    /// Returns once the letters are safely stored, or fails at the first one past the limit.
    pub async fn keep(&self, mut failed: Vec<Failed>) -> Result<()> {
        if failed.is_empty() {
            return Ok(());
        }
        let limit = self.limit.unwrap_or(u64::MAX);
        let admit = |kept: u64| Some((kept + failed.len() as u64).min(limit));
        let before = self
            .kept
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit)
            .unwrap_or(limit);
        let excess = failed.split_off((limit - before).min(failed.len() as u64) as usize);

        self.store
            .put(failed.iter().map(|failed| &failed.letter).collect())
            .await?;
        for (failed, count) in failed.iter().zip(before + 1..) {
            self.metrics.count_dead_letter(
                failed.letter.error.route.as_deref(),
                failed.letter.error.stage,
            );
            if count <= LETTERS_LOGGED {
                tracing::warn!("dead letter: {}", failed.describe());
            } else if count == 10u64.pow(count.ilog10()) {
                tracing::warn!("{count} dead letters so far; `walroute dead-letters` prints them");
            }
        }
        excess.first().map_or(Ok(()), |failed| {
            let message = format!(
                "past the limit of {limit} dead letters, stopped at {}",
                failed.describe()
            );
            Err(Error::failed(message)
                .with_help("mend the cause and start again, or raise `dead_letters.limit`"))
        })
    }

    /// How many more dead letters are tolerated.
    pub fn room(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX) - self.kept()
    }

    /// The dead letters of this run.
    pub fn kept(&self) -> u64 {
        self.kept.load(Ordering::Relaxed)
    }
}

impl Failed {
    fn routing(plan: &Plan, record: &Record, reason: String) -> Self {
        let cause = Cause::new(Stage::Route, reason.clone(), None);
        Self {
            letter: DeadLetter::of_record(record, Some(plan), cause),
            summary: reason,
        }
    }

    fn describe(&self) -> String {
        match &self.letter.error.route {
            Some(route) => format!(
                "{}, route `{route}`: {}",
                self.letter.origin(),
                self.summary
            ),
            None => format!("{}: {}", self.letter.origin(), self.summary),
        }
    }
}
