//! The copy: tables in page ranges, read by several workers, with each finished range in the state.
//!
//! After a restart the remaining ranges come from a newer snapshot. A row that changed in between is
//! in the stream, which starts from the first snapshot, so it is mended there. Only a rewrite moves
//! rows to other pages without telling the stream, and then the table starts again.
//!
//! Guarded by the tests in `copy` and `restart`.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use futures_util::future::try_join_all;
use tokio::sync::mpsc;

use super::feeder::Feeder;
use super::readers::Readers;
use super::settle::Copied;
use crate::engine::state::{LeafState, StateStore};
use crate::record::Batch;
use crate::runtime::{Monitor, Phase};
use crate::source::postgres::catalog::{Leaf, Table};
use crate::source::postgres::snapshot::Snapshot;
use crate::{Error, Result};

/// 32 MiB of table: what a crash repeats, for each worker. Postgres idles between two ranges.
const MOST_PAGES_PER_RANGE: usize = 4096;
/// A small copy is still resumed.
const FEWEST_RANGES: usize = 4;

struct Task {
    table: Arc<Table>,
    leaf: Leaf,
    pages: Range<u32>,
}

/// Rows, and with the last of a range, the range.
type Delivery = (Batch, Option<Copied>);

pub async fn copy(
    readers: Option<Readers>,
    tables: &[Arc<Table>],
    feeder: &mut Feeder<'_>,
    state: &StateStore,
    monitor: &Monitor,
) -> Result<()> {
    let Some(Readers {
        thread,
        mut snapshots,
    }) = readers
    else {
        return Ok(());
    };
    let mut measured = Vec::new();
    for table in tables {
        measured.push(snapshots[0].lock_and_measure(table).await?);
    }
    let step = pages_per_range(measured.iter().flatten(), snapshots.len());
    let mut tasks = VecDeque::new();
    let mut ranges_left = BTreeMap::new();
    for (table, leaves) in tables.iter().zip(measured) {
        let ranges = plan(table, leaves, step, state);
        ranges_left.insert(table.oid, ranges.len());
        tasks.extend(ranges);
    }
    announce(tables, state, monitor);

    let tasks = Arc::new(Mutex::new(tasks));
    let (sender, mut deliveries) = mpsc::channel(1);
    let workers: Vec<_> = snapshots
        .into_iter()
        .map(|snapshot| thread.run(work(snapshot, tasks.clone(), sender.clone())))
        .collect();
    drop(sender);
    let feed = async {
        for (table, _) in ranges_left.iter().filter(|(_, left)| **left == 0) {
            feeder.finish_copy(*table).await?;
        }
        while let Some((batch, copied)) = deliveries.recv().await {
            let table = match &copied {
                Some(Copied::Pages { table, .. }) => Some(*table),
                _ => None,
            };
            monitor.advance(batch.records.len() as u64);
            feeder.copy(batch, copied).await?;
            if let Some(table) = table
                && *ranges_left
                    .entry(table)
                    .and_modify(|left| *left -= 1)
                    .or_default()
                    == 0
            {
                feeder.finish_copy(table).await?;
            }
        }
        Ok(())
    };
    // Saved for `status`, which has only the state to tell the size of the copy.
    tokio::try_join!(try_join_all(workers), feed, state.save()).map(drop)
}

/// Few enough that each worker gets two ranges.
fn pages_per_range<'a>(leaves: impl Iterator<Item = &'a Leaf>, workers: usize) -> usize {
    let pages: usize = leaves.map(|leaf| leaf.pages as usize).sum();
    (pages.div_ceil(FEWEST_RANGES.max(2 * workers))).clamp(1, MOST_PAGES_PER_RANGE)
}

/// The ranges of a table that are not done.
fn plan(table: &Arc<Table>, leaves: Vec<Leaf>, step: usize, state: &StateStore) -> Vec<Task> {
    let mut state = state.lock();
    let copy = state.copies.entry(table.oid).or_default();
    copy.estimated_rows = table.estimated_rows;
    let mut tasks = Vec::new();
    for leaf in leaves {
        let progress = copy.leaves.entry(leaf.oid).or_default();
        if progress.file_node != leaf.file_node {
            if !progress.done.is_empty() {
                tracing::info!(
                    "{} has been rewritten, so its copy starts again",
                    leaf.quoted_name
                );
            }
            *progress = LeafState {
                file_node: leaf.file_node,
                done: Vec::new(),
            };
        }
        let ranges = progress
            .remaining()
            .into_iter()
            .flat_map(|gap| cut(gap, leaf.pages, step));
        tasks.extend(ranges.map(|pages| Task {
            table: table.clone(),
            leaf: leaf.clone(),
            pages,
        }));
    }
    tasks
}

/// The last range keeps the gap's end, which may be open.
fn cut(gap: Range<u32>, table_pages: u32, step: usize) -> Vec<Range<u32>> {
    let cuts = (gap.start..gap.end.min(table_pages)).step_by(step).skip(1);
    let starts = [gap.start].into_iter().chain(cuts.clone());
    starts
        .zip(cuts.chain([gap.end]))
        .map(|(start, end)| start..end)
        .collect()
}

fn announce(tables: &[Arc<Table>], state: &StateStore, monitor: &Monitor) {
    let done: u64 = state.lock().copies.values().map(|copy| copy.rows).sum();
    let names: Vec<_> = tables
        .iter()
        .take(5)
        .map(|table| format!("`{}`", table.schema.origin))
        .collect();
    let more = if tables.len() > names.len() {
        format!(" and {} more tables", tables.len() - names.len())
    } else {
        String::new()
    };
    let resumed = if done > 0 {
        format!(", resuming after {done} rows")
    } else {
        String::new()
    };
    tracing::info!("copying {}{more}{resumed}", names.join(", "));
    monitor.enter(Phase::Copying);
    monitor.expect(done, tables.iter().map(|table| table.estimated_rows).sum());
}

async fn work(
    mut snapshot: Snapshot,
    tasks: Arc<Mutex<VecDeque<Task>>>,
    deliveries: mpsc::Sender<Delivery>,
) -> Result<()> {
    let next_task = || {
        tasks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop_front()
    };
    let deliver = async |delivery| {
        deliveries
            .send(delivery)
            .await
            .map_err(|_| Error::failed("the copy was cut short"))
    };
    while let Some(Task { table, leaf, pages }) = next_task() {
        let mut reading = snapshot.read(&table, &leaf, pages.clone()).await?;
        let mut rows = 0;
        while let Some(batch) = reading.next().await? {
            rows += batch.records.len() as u64;
            deliver((batch, None)).await?;
        }
        deliver((
            Batch::default(),
            Some(Copied::Pages {
                table: table.oid,
                leaf: leaf.oid,
                pages,
                rows,
            }),
        ))
        .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::cut;

    #[test]
    fn ranges_cover_their_gap_exactly() {
        for table_pages in [0, 1, 7, 8, 9, 100, 16_384, 1_000_000] {
            for gap in [0..u32::MAX, 3..50, 2_000_000..u32::MAX] {
                let ranges = cut(gap.clone(), table_pages, 8);
                assert_eq!(
                    (ranges[0].start, ranges[ranges.len() - 1].end),
                    (gap.start, gap.end)
                );
                assert!(
                    ranges
                        .windows(2)
                        .all(|pair| pair[0].end == pair[1].start && !pair[0].is_empty())
                );
            }
        }
        assert_eq!(cut(0..u32::MAX, 80, 10).len(), 8);
    }
}
