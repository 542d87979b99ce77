//! From receipts to a confirmed position: look up and remove what the batches left behind, note
//! their progress in the state, save it, and only then tell Postgres.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use crate::Result;
use crate::action::{Action, Version};
use crate::delivery::Destination;
use crate::engine::state::{State, StateStore};
use crate::engine::{Cleanup, Collection, DeletesById, Sweep};
use crate::record::Position;
use crate::runtime::Monitor;
use crate::target::Scope;

/// Ids and receipts that may wait here before the stream does.
const MOST_WAITING: usize = 50_000;
/// Each look-up refreshes the indices, and each refresh makes a segment.
const BETWEEN_LOOK_UPS: Duration = Duration::from_millis(250);
const BETWEEN_SAVES: Duration = Duration::from_secs(1);
const IDS_PER_LOOK_UP: usize = 5000;
const LOOK_UPS_AT_ONCE: usize = 2;

/// What a batch amounts to once its actions are settled.
#[derive(Debug, Default)]
pub struct Receipt {
    pub cleanup: Cleanup,
    pub version: Version,
    pub position: Option<Position>,
    pub committed_at: Option<DateTime<Utc>>,
    pub copied: Option<Copied>,
    pub records: Vec<(Collection, u64)>,
    pub room: Option<OwnedSemaphorePermit>,
}

#[derive(Debug)]
pub enum Copied {
    Pages {
        table: u32,
        leaf: u32,
        pages: Range<u32>,
        rows: u64,
    },
    Table(u32),
}

pub struct Settler<'a> {
    destination: &'a Destination,
    state: &'a StateStore,
    monitor: &'a Monitor,
    room: Arc<Semaphore>,
    has_progress: Notify,
    confirmed: watch::Sender<Position>,
}

impl<'a> Settler<'a> {
    pub fn new(destination: &'a Destination, state: &'a StateStore, monitor: &'a Monitor) -> Self {
        let room = Arc::new(Semaphore::new(MOST_WAITING));
        Self {
            destination,
            state,
            monitor,
            room,
            has_progress: Notify::new(),
            confirmed: watch::Sender::default(),
        }
    }

    /// The position that is saved in the state, and may be told to Postgres.
    pub fn confirmed(&self) -> watch::Receiver<Position> {
        self.confirmed.subscribe()
    }

    pub async fn room_for(&self, cleanup: &Cleanup) -> Option<OwnedSemaphorePermit> {
        self.room
            .clone()
            .acquire_many_owned((cleanup.strays.len() + 1).min(MOST_WAITING) as u32)
            .await
            .ok()
    }

    /// Waits until every batch that was given room is in the state, and saves it.
    pub async fn flush(&self) -> Result<()> {
        drop(self.room.acquire_many(MOST_WAITING as u32).await);
        self.save().await
    }

    pub async fn run(&self, receipts: mpsc::UnboundedReceiver<Receipt>) -> Result<Infallible> {
        tokio::select! {
            failed = self.settle(receipts) => failed,
            failed = self.save_regularly() => failed,
        }
    }

    async fn settle(&self, mut arriving: mpsc::UnboundedReceiver<Receipt>) -> Result<Infallible> {
        let mut receipts = Vec::new();
        let mut next_look_up = Instant::now();
        while arriving.recv_many(&mut receipts, usize::MAX).await > 0 {
            if receipts.iter().any(|receipt| !receipt.cleanup.is_empty()) {
                sleep_until(next_look_up).await;
                receipts.extend(std::iter::from_fn(|| arriving.try_recv().ok()));
                next_look_up = Instant::now() + BETWEEN_LOOK_UPS;
                self.clean(Cleanup::merged(
                    receipts
                        .iter_mut()
                        .map(|it| std::mem::take(&mut it.cleanup)),
                ))
                .await?;
            }
            let mut state = self.state.lock();
            for receipt in receipts.drain(..) {
                receipt.note_in(&mut state);
                self.monitor.batch_written();
            }
            self.has_progress.notify_one();
        }
        std::future::pending().await
    }

    async fn clean(&self, cleanup: Cleanup) -> Result<()> {
        for sweep in &cleanup.sweeps {
            self.sweep(*sweep).await?;
        }
        let searches: Vec<_> = (cleanup.strays_by_collection().into_iter())
            .map(|(collection, strays)| (self.scopes(collection), strays.ids(), strays))
            .collect();
        self.refresh(searches.iter().flat_map(|(scopes, ..)| scopes).collect())
            .await?;
        let look_ups: Vec<_> = searches
            .iter()
            .flat_map(|(scopes, ids, strays)| {
                ids.chunks(IDS_PER_LOOK_UP)
                    .map(|ids| self.locate(scopes, ids, *strays))
            })
            .collect();
        stream::iter(look_ups)
            .buffer_unordered(LOOK_UPS_AT_ONCE)
            .try_collect()
            .await
    }

    fn scopes(&self, collection: Collection) -> Vec<Scope> {
        self.state.lock().scopes(collection)
    }

    async fn refresh(&self, scopes: Vec<&Scope>) -> Result<()> {
        let indices: Vec<&str> = scopes.iter().map(|scope| scope.index.as_str()).collect();
        self.destination.client.refresh(&indices).await
    }

    async fn locate(&self, scopes: &[Scope], ids: &[&str], strays: DeletesById<'_>) -> Result<()> {
        let found = self.destination.client.find(scopes, ids).await?;
        self.remove(
            found
                .into_iter()
                .filter_map(|found| strays.removal(found.address, found.version))
                .collect(),
        )
        .await
    }

    async fn sweep(&self, sweep: Sweep) -> Result<()> {
        let mut removed = 0;
        let scopes = self.scopes(sweep.collection);
        self.refresh(scopes.iter().collect()).await?;
        for scope in scopes {
            let mut scan = self.destination.client.scan(&scope, false);
            while let Some(page) = scan.next_page().await? {
                let found = page.into_iter().map(|hit| hit.found);
                let deletes: Vec<_> = found
                    .filter_map(|found| sweep.removal(found.address, found.version))
                    .collect();
                removed += deletes.len();
                self.remove(deletes).await?;
            }
        }
        let table = self.state.lock().collections[sweep.collection.0]
            .table
            .clone();
        tracing::info!("swept {removed} documents of `{table}`");
        Ok(())
    }

    async fn remove(&self, deletes: Vec<Action>) -> Result<()> {
        self.destination.sender.remove(&deletes).await?;
        self.monitor.note_progress();
        Ok(())
    }

    async fn save_regularly(&self) -> Result<Infallible> {
        loop {
            self.has_progress.notified().await;
            self.save().await?;
            sleep(BETWEEN_SAVES).await;
        }
    }

    pub async fn save(&self) -> Result<()> {
        if let Some(saved) = self.state.save().await? {
            self.confirmed.send_if_modified(|confirmed| {
                std::mem::replace(confirmed, saved.max(*confirmed)) < saved
            });
        }
        Ok(())
    }
}

impl Receipt {
    #[inline]
    pub fn count_record(&mut self, collection: Collection) {
        match self
            .records
            .iter_mut()
            .rev()
            .take(4)
            .find(|(counted, _)| *counted == collection)
        {
            Some((_, count)) => *count += 1,
            None => self.records.push((collection, 1)),
        }
    }

    fn note_in(self, state: &mut State) {
        state.version = state.version.max(self.version);
        state.position = state.position.max(self.position);
        state.committed_at = self.committed_at.or(state.committed_at);
        for (collection, records) in self.records {
            state.collections[collection.0].records += records;
        }
        match self.copied {
            None => {}
            Some(Copied::Pages {
                table,
                leaf,
                pages,
                rows,
            }) => {
                let copy = state.copies.entry(table).or_default();
                copy.leaves.entry(leaf).or_default().note_done(pages);
                copy.rows += rows;
            }
            Some(Copied::Table(table)) => {
                state.copies.remove(&table);
                for collection in state
                    .collections
                    .iter_mut()
                    .filter(|it| it.table_oid == table)
                {
                    if collection.copy.take().is_some() {
                        collection.indices.retain(|index| !index.former);
                    }
                }
            }
        }
    }
}
