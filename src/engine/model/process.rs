//! The model's process: what `run` does around the mirror, one small step at a time, with a switch
//! for each rule.

use std::collections::VecDeque;
use std::sync::{Arc, LazyLock};

use chrono::DateTime;

use super::cluster::Request;
use super::database::EXPRESSION_FILE;
use super::{Rule, World};
use crate::action::{Action, OnConflict, Version};
use crate::config::Config;
use crate::engine::{Cleanup, Collection, Sweep, Versions, next_epoch, steps, vacated_key};
use crate::record::{Cell, Record, Row};
use crate::route::{Current, Feed, Outcome, Output, Plan, Router};

const COLLECTION: Collection = Collection(0);

static CONFIG: LazyLock<Config> =
    LazyLock::new(|| Config::parse(EXPRESSION_FILE, "model.toml".as_ref()).unwrap());

/// What outlives a crash.
#[derive(Default)]
pub struct Saved {
    epoch: u64,
    /// In transactions.
    position: usize,
    is_copied: bool,
    sweep_below: Option<Version>,
    /// As after a lost slot: the changes since the position are never streamed.
    pub wants_resync: bool,
}

pub struct Process {
    plan: Arc<Plan>,
    versions: Versions,
    next_transaction: usize,
    batches: VecDeque<Batch>,
    /// The deletes of the clean-up in progress, and the position that waits for them.
    cleaning: Option<(Vec<Request>, usize)>,
}

#[derive(Default)]
struct Batch {
    unsettled: Vec<Request>,
    cleanup: Cleanup,
    position: usize,
}

impl Process {
    pub fn start(world: &mut World) -> Self {
        if world.has(Rule::EachStartHasANewEpoch) || world.saved.epoch == 0 {
            world.saved.epoch = next_epoch(world.saved.epoch, DateTime::UNIX_EPOCH);
        }
        let plan = Router::new(&CONFIG.routes, Feed::Postgres, true)
            .unwrap()
            .plans(&world.database.schema)[0]
            .clone();
        let mut versions = Versions::of_epoch(world.saved.epoch);
        let saved = &mut world.saved;
        if std::mem::take(&mut saved.wants_resync) {
            world.database.reveal_commits();
            (saved.position, saved.is_copied) = (world.database.visible, false);
            saved.sweep_below = Some(versions.stamp().removal());
        }
        let mut process = Self {
            plan,
            versions,
            next_transaction: saved.position,
            batches: VecDeque::new(),
            cleaning: None,
        };
        if !world.saved.is_copied {
            let mut copy = Batch {
                position: world.saved.position,
                ..Batch::default()
            };
            world
                .database
                .visible_rows()
                .iter()
                .for_each(|row| process.route(row, &mut copy, world));
            let version = world
                .saved
                .sweep_below
                .filter(|_| world.has(Rule::AResyncSweeps));
            copy.cleanup.sweeps.extend(version.map(|version| Sweep {
                collection: COLLECTION,
                version,
            }));
            process.batches.push_back(copy);
        }
        process
    }

    pub fn crash(self, world: &mut World) {
        world
            .cluster
            .late
            .iter_mut()
            .for_each(|(_, is_orphan)| *is_orphan = true);
    }

    pub fn is_caught_up(&self, world: &World) -> bool {
        self.next_transaction == world.database.log.len()
            && self.batches.is_empty()
            && self.cleaning.is_none()
    }

    pub fn step(&mut self, world: &mut World) -> Result<(), String> {
        match world.random.u8(0..10) {
            0..3 => self.read(world),
            3..8 => return self.send(world),
            _ => self.clean(world),
        }
        Ok(())
    }

    fn read(&mut self, world: &mut World) {
        let Some(records) = world.database.log.get(self.next_transaction).cloned() else {
            return;
        };
        let may_reread = world.database.has_deferrable_key
            || records.iter().any(|record| !record.value.is_whole());
        if may_reread
            && self.next_transaction >= world.database.visible
            && world.has(Rule::ARereadWaitsForItsCommit)
        {
            return;
        }
        self.next_transaction += 1;
        let mut batch = Batch {
            position: self.next_transaction,
            ..Batch::default()
        };
        for record in &records {
            self.route(record, &mut batch, world);
            let vacated = vacated_key(record).filter(|_| {
                world.database.has_deferrable_key && world.has(Rule::AVacatedKeyIsReread)
            });
            if let Some(holder) = vacated.and_then(|old| world.database.reread(old)) {
                self.route(&holder, &mut batch, world);
            }
        }
        self.versions.seal();
        self.batches.push_back(batch);
    }

    fn route(&mut self, record: &Record, batch: &mut Batch, world: &World) {
        let stamp = self.versions.stamp();
        let mut output = Output::with_capacity(0);
        let mut outcome = self.plan.route(record, Current::NotRead, &mut output);
        if outcome == Outcome::NeedsRow {
            let row = if world.has(Rule::MissingCellsAreReread) {
                world.database.reread(&record.value)
            } else {
                Some(nulled(record))
            };
            outcome = self.plan.route(
                record,
                row.as_ref()
                    .map_or(Current::Gone, |row| Current::Row(&self.plan, row)),
                &mut output,
            );
        }
        let change = match outcome {
            Outcome::Change(change) if change.fault.is_none() => change,
            Outcome::Sweep => {
                let sweep = Sweep {
                    collection: COLLECTION,
                    version: stamp.removal(),
                };
                return batch
                    .cleanup
                    .sweeps
                    .extend(world.has(Rule::ATruncateSweeps).then_some(sweep));
            }
            other => panic!("{other:?}"),
        };

        let mut lookups = Cleanup::default();
        let steps = steps(change, stamp, COLLECTION, &mut lookups);
        if world.has(Rule::AnUnknownAddressIsLookedUp) {
            batch.cleanup.strays.append(&mut lookups.strays);
        }
        let removal = steps
            .removal
            .filter(|_| steps.write.is_none() || world.has(Rule::TheOldAddressIsDeleted));
        let actions = if world.has(Rule::TheOldAddressGoesFirst) {
            [removal, steps.write]
        } else {
            [steps.write, removal]
        };
        for action in actions.into_iter().flatten() {
            let source =
                String::from_utf8(output.documents[action.document.clone()].to_vec()).unwrap();
            let version = action
                .version
                .filter(|_| world.has(Rule::WritesAreVersioned));
            batch.unsettled.push(Request {
                action: Action { version, ..action },
                source,
            });
        }
    }

    /// Tries any action that no earlier one of its index and id stands before.
    fn send(&mut self, world: &mut World) -> Result<(), String> {
        let waiting = self
            .batches
            .iter()
            .enumerate()
            .flat_map(|(batch, it)| (0..it.unsettled.len()).map(move |place| (batch, place)));
        let waiting: Vec<_> = waiting.collect();
        let Some(&chosen) = world.random.choice(&waiting) else {
            return Ok(());
        };
        let document = |(batch, place): (usize, usize)| {
            let address = &self.batches[batch].unsettled[place].action.address;
            (&address.index, &address.id)
        };
        let first = waiting
            .iter()
            .find(|other| document(**other) == document(chosen));
        let (batch, place) = *first
            .filter(|_| world.has(Rule::ADocumentsActionsKeepTheirOrder))
            .unwrap_or(&chosen);
        attempt(&mut self.batches[batch].unsettled, place, world)
    }

    fn clean(&mut self, world: &mut World) {
        match &mut self.cleaning {
            None => self.look_up(world),
            Some((deletes, position)) if deletes.is_empty() => {
                (world.saved.position, world.saved.is_copied) = (*position, true);
                self.cleaning = None;
            }
            Some((deletes, _)) => attempt(deletes, 0, world).unwrap(),
        }
    }

    fn look_up(&mut self, world: &mut World) {
        let settled = self
            .batches
            .iter()
            .take_while(|batch| batch.unsettled.is_empty())
            .count();
        let Some(position) = self
            .batches
            .range(..settled)
            .last()
            .map(|batch| batch.position)
        else {
            return;
        };
        let due = if world.has(Rule::ALookUpWaitsForEarlierActions) {
            settled
        } else {
            self.batches.len()
        };
        let cleanup = Cleanup::merged(
            self.batches
                .range_mut(..due)
                .map(|batch| std::mem::take(&mut batch.cleanup)),
        );
        self.batches.drain(..settled);
        if !cleanup.is_empty() {
            world.cluster.land_requests_of_the_dead();
        }
        if world.has(Rule::ALookUpRefreshes) && !cleanup.is_empty() {
            world.cluster.refresh();
        }

        let mut deletes = Vec::new();
        for (address, version) in world.cluster.search() {
            deletes.extend(
                cleanup
                    .sweeps
                    .iter()
                    .filter_map(|sweep| sweep.removal(address.clone(), version)),
            );
            deletes.extend(
                cleanup
                    .strays_by_collection()
                    .iter()
                    .filter_map(|(_, it)| it.removal(address.clone(), version)),
            );
        }
        let request = |action: Action| {
            let version = action.version.filter(|_| {
                world.has(Rule::ACleanupLosesToLaterWrites) && world.has(Rule::WritesAreVersioned)
            });
            Request {
                action: Action { version, ..action },
                source: String::new(),
            }
        };
        self.cleaning = Some((deletes.into_iter().map(request).collect(), position));
        if !world.has(Rule::APositionWaitsForItsCleanup) {
            world.saved.position = position;
        }
    }
}

/// One try at a request. Only an acknowledged one leaves the list.
fn attempt(unsettled: &mut Vec<Request>, place: usize, world: &mut World) -> Result<(), String> {
    let request = &unsettled[place];
    match world.random.u8(0..10) {
        0 => {} // Refused with a 429.
        1 => world.cluster.late.push((request.clone(), false)),
        2 => drop(world.cluster.apply(request)), // The reply is lost.
        _ if world.cluster.apply(request) || request.action.on_conflict == OnConflict::Yield => {
            drop(unsettled.remove(place))
        }
        _ => {
            return Err(format!(
                "stopped by a conflict at {}",
                request.action.address
            ));
        }
    }
    Ok(())
}

fn nulled(record: &Record) -> Record {
    let cells = record.value.cells().map(|cell| {
        if cell == Cell::Unknown {
            Cell::Null
        } else {
            cell
        }
    });
    Record {
        value: Row::from_cells(cells),
        ..record.clone()
    }
}
