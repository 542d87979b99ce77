//! Waits until other sessions see transactions that the stream has already delivered.

use std::time::{Duration, Instant};

use crate::error::Result;
use crate::source::postgres::catalog::{Catalog, unexpected_answer};

const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// Far too short for the 32-bit ids of the stream to come round and pass for old ones.
const TRUSTED_FOR: Duration = Duration::from_secs(60);

/// Keeps the last answer, which during a backlog spares nearly every question.
#[derive(Default)]
pub(super) struct Visibility {
    last: Option<(Instant, Horizon)>,
}

/// Which transactions had ended when a snapshot was taken.
struct Horizon {
    /// No transaction from this one on.
    next: u32,
    running: Vec<u32>,
}

impl Visibility {
    pub(super) async fn wait(&mut self, catalog: &Catalog, xids: &[u32]) -> Result<()> {
        let sees_all = |horizon: &Horizon| xids.iter().all(|xid| horizon.sees(*xid));
        let is_enough =
            |(taken, horizon): &(Instant, _)| taken.elapsed() < TRUSTED_FOR && sees_all(horizon);
        if xids.is_empty() || self.last.as_ref().is_some_and(is_enough) {
            return Ok(());
        }
        let (mut pause, mut warned) = (Duration::from_millis(1), Instant::now());
        loop {
            let doing = "ask which transactions are visible";
            let sql = "SELECT to_json(pg_current_snapshot())::text";
            let snapshot: String = catalog.ask_one(doing, sql, &[]).await?;
            let horizon = Horizon::parse(&snapshot).ok_or_else(|| unexpected_answer(doing))?;
            if sees_all(&horizon) {
                self.last = Some((Instant::now(), horizon));
                return Ok(());
            }
            if warned.elapsed() >= WARN_EVERY {
                warned = Instant::now();
                tracing::warn!(
                    "a committed transaction is still not visible in Postgres: it may be waiting \
                     for a standby in `synchronous_standby_names`, which must not match walroute"
                );
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

impl Horizon {
    /// Reads `xmin:xmax:running,running`, whose ids have an epoch above their 32 bits.
    fn parse(snapshot: &str) -> Option<Self> {
        let mut xids = (snapshot.split([':', ',']).skip(1))
            .filter(|xid| !xid.is_empty())
            .map(|xid| Some(xid.parse::<u64>().ok()? as u32));
        Some(Self {
            next: xids.next()??,
            running: xids.collect::<Option<_>>()?,
        })
    }

    fn sees(&self, xid: u32) -> bool {
        xid.wrapping_sub(self.next).cast_signed() < 0 && !self.running.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ended_transactions_are_seen_also_across_a_wraparound() {
        let horizon = Horizon::parse("4294967294:4294967302:4294967294,4294967300").unwrap();
        let xids = [u32::MAX - 2, u32::MAX - 1, u32::MAX, 3, 4, 5, 6, 7];
        let seen = [true, false, true, true, false, true, false, false];
        assert_eq!(xids.map(|xid| horizon.sees(xid)), seen);
        assert!(Horizon::parse("10:10:").unwrap().sees(9));
    }
}
