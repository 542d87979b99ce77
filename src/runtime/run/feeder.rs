//! Batches from Postgres through their routes: each record gets its stamp, each batch its receipt.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::Notify;

use super::Run;
use super::columns::{given_id, lost_column, lost_identity};
use super::rereads::{Need, Rereads};
use super::settle::{Copied, Receipt, Settler};
use crate::config::IdSetting;
use crate::delivery::Writer;
use crate::engine::ActionBatch;
use crate::engine::state::StateStore;
use crate::engine::{self, Cleanup, Collection, Versions, next_epoch};
use crate::record::{Batch, Operation, Position, Record};
use crate::route::{Change, Current, Outcome, Output, Plan, Router};
use crate::runtime::Monitor;
use crate::{Error, Result};

pub struct Feeder<'a> {
    pub writer: Writer<Receipt>,
    router: Router,
    versions: Versions,
    rereads: Rereads,
    /// By schema.
    outlets: HashMap<u64, Arc<[Outlet]>>,
    state: &'a StateStore,
    settler: &'a Settler<'a>,
    monitor: &'a Monitor,
    /// Whether a table may be copied again unasked.
    copies: bool,
    /// Rung when records of a schema arrive for the first time, or do not fit it.
    pub new_schema: Arc<Notify>,
}

/// A route that takes a table's records, and where it stands.
struct Outlet {
    plan: Arc<Plan>,
    collection: Collection,
    since: Position,
    is_copying: bool,
    lost_column: Option<Error>,
    lost_identity: Option<Error>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Copy,
    Stream,
}

/// For the place of each record that needed it, the table's current row or `None`.
type CurrentRows = Vec<(usize, Option<Record>)>;

impl Outlet {
    fn takes(&self, record: &Record, stage: Stage) -> bool {
        match (record.transaction(), stage) {
            (Some(transaction), _) => transaction.commit >= self.since,
            (None, Stage::Copy) => self.is_copying,
            // The row that holds a vacated key.
            (None, Stage::Stream) => self.plan.route.follows_rows(),
        }
    }
}

impl<'a> Feeder<'a> {
    /// The state's epoch must be saved, and not used yet.
    pub fn new(
        writer: Writer<Receipt>,
        router: Router,
        rereads: Rereads,
        state: &'a StateStore,
        settler: &'a Settler<'a>,
        run: &Run<'a>,
    ) -> Self {
        let versions = Versions::of_epoch(state.lock().epoch);
        Self {
            writer,
            router,
            versions,
            rereads,
            outlets: HashMap::default(),
            state,
            settler,
            monitor: run.monitor,
            copies: run.source.copies,
            new_schema: Arc::default(),
        }
    }

    pub async fn copy(&mut self, batch: Batch, copied: Option<Copied>) -> Result<()> {
        self.write(
            batch,
            Vec::new(),
            Stage::Copy,
            Receipt {
                copied,
                ..Receipt::default()
            },
        )
        .await
    }

    /// Call it after the last of a table's rows.
    pub async fn finish_copy(&mut self, table: u32) -> Result<()> {
        let sweeps = {
            let state = self.state.lock();
            let of_table = state
                .collections
                .iter()
                .enumerate()
                .filter(|(_, it)| it.table_oid == table);
            let versions = of_table.filter_map(|(number, it)| {
                Some((Collection(number), it.copy.as_ref()?.sweep_below?))
            });
            versions
                .map(|(collection, version)| engine::Sweep {
                    collection,
                    version,
                })
                .collect()
        };
        let cleanup = Cleanup {
            sweeps,
            strays: Vec::new(),
        };
        let receipt = Receipt {
            cleanup,
            copied: Some(Copied::Table(table)),
            ..Receipt::default()
        };
        self.write(Batch::default(), Vec::new(), Stage::Copy, receipt)
            .await
    }

    /// A batch whose re-read rows are large goes in parts, the last of which carries its position.
    pub async fn stream(&mut self, mut batch: Batch) -> Result<()> {
        loop {
            let (needs, end) = self.needs(&batch.records);
            let Some(rows) = self.rereads.read(&batch.records, &needs).await? else {
                continue;
            };
            if end == batch.records.len() {
                return self.write_with_rows(batch, needs, rows).await;
            }
            let rest = batch.records.split_off(end);
            let part = Batch {
                records: std::mem::replace(&mut batch.records, rest),
                ..Batch::default()
            };
            self.write_with_rows(part, needs, rows).await?;
        }
    }

    /// What has to be read from the tables for the first so many records.
    fn needs(&mut self, records: &[Record]) -> (Vec<Need>, usize) {
        let mut needs = Vec::new();
        let mut scratch = Output::with_capacity(0);
        for (place, record) in records.iter().enumerate() {
            let is_partial =
                record.operation() != Some(Operation::Delete) && !record.value.is_whole();
            let vacated = self.rereads.vacated_keys(record);
            if !is_partial && vacated.is_empty() {
                continue;
            }
            if needs.len() >= self.rereads.window() {
                return (needs, place);
            }
            let outlets = self.outlets(record);
            let mut plans = outlets
                .iter()
                .filter(|outlet| outlet.takes(record, Stage::Stream))
                .map(|outlet| &outlet.plan);
            let followers = plans.clone().filter(|plan| plan.route.follows_rows());
            let lacking = plans.find(|plan| {
                is_partial
                    && plan.route(record, Current::NotRead, &mut scratch) == Outcome::NeedsRow
            });
            needs.extend(lacking.and_then(|plan| Need::row(place, record, plan)));
            for key in vacated {
                let may_be_id = |plan: &Arc<Plan>| {
                    key == record.schema.key
                        || matches!(plan.route.settings.id, IdSetting::Given(_))
                };
                if followers.clone().any(may_be_id) {
                    needs.extend(Need::holder(place, record, key));
                }
            }
            scratch.documents.clear();
        }
        (needs, records.len())
    }

    /// The row that holds a vacated key joins the records, right after the one that vacated it.
    async fn write_with_rows(
        &mut self,
        mut batch: Batch,
        needs: Vec<Need>,
        rows: Vec<Option<Record>>,
    ) -> Result<()> {
        let mut current = Vec::new();
        let mut inserted = 0;
        for (need, row) in needs.into_iter().zip(rows) {
            match row {
                row if !need.is_for_holder => current.push((need.place + inserted, row)),
                Some(holder) => {
                    inserted += 1;
                    batch.pinned_bytes += holder.value.text_bytes();
                    batch.records.insert(need.place + inserted, holder);
                }
                None => {}
            }
        }
        for run in batch
            .records
            .chunk_by(|one, next| Arc::ptr_eq(&one.schema, &next.schema))
        {
            self.check_columns(&run[0], run)?;
        }
        for (place, row) in &current {
            if let Some(row) = row {
                self.check_columns(row, &batch.records[*place..=*place])?;
            }
        }
        let last_commit = batch
            .records
            .iter()
            .rev()
            .find_map(Record::transaction)
            .map(|it| it.committed_at);
        let receipt = Receipt {
            position: batch.position,
            committed_at: last_commit,
            ..Receipt::default()
        };
        self.write(batch, current, Stage::Stream, receipt).await
    }

    /// Fails if a route that takes one of the records cannot do with the columns of `row`.
    fn check_columns(&mut self, row: &Record, records: &[Record]) -> Result<()> {
        let has_old_row = |record: &Record| {
            Arc::ptr_eq(&record.schema, &row.schema)
                && matches!(
                    record.operation(),
                    Some(Operation::Update | Operation::Delete)
                )
        };
        for outlet in self.outlets(row).iter() {
            let taken = || {
                records
                    .iter()
                    .filter(|record| outlet.takes(record, Stage::Stream))
            };
            let column = outlet
                .lost_column
                .as_ref()
                .filter(|_| taken().next().is_some());
            let identity = outlet
                .lost_identity
                .as_ref()
                .filter(|_| taken().any(has_old_row));
            match (column, identity) {
                (None, None) => {}
                (None, Some(error)) if self.copies && given_id(&outlet.plan).is_none() => {
                    // It may be a new primary key. The next session copies again, or names the fix.
                    self.state.lock().collections[outlet.collection.0]
                        .key
                        .clear();
                    return Err(Error::unavailable(error.message()));
                }
                (Some(error), _) | (None, Some(error)) => return Err(error.clone()),
            }
        }
        Ok(())
    }

    async fn write(
        &mut self,
        batch: Batch,
        current: CurrentRows,
        stage: Stage,
        mut receipt: Receipt,
    ) -> Result<()> {
        if !self.versions.has_room_for(batch.records.len()) {
            self.begin_epoch().await?;
        }
        let mut packing = ActionBatch::new(batch.records.len(), batch.pinned_bytes * 2);
        for (plan, index) in self.pack(&batch.records, current, stage, &mut packing, &mut receipt) {
            self.writer.indices.ensure(&plan, &index).await?;
        }
        if !batch.records.is_empty() {
            receipt.version = self.versions.seal();
        }
        if !packing.faults.is_empty() {
            self.new_schema.notify_one();
        }
        receipt.cleanup.strays.append(&mut packing.cleanup.strays);
        receipt.cleanup.sweeps.append(&mut packing.cleanup.sweeps);
        self.monitor.batch_read(
            batch
                .records
                .first()
                .and_then(Record::transaction)
                .map(|it| it.committed_at),
        );
        receipt.room = self.settler.room_for(&receipt.cleanup).await;
        self.writer
            .write(batch.records, batch.pinned_bytes, packing, receipt)
            .await
    }

    async fn begin_epoch(&mut self) -> Result<()> {
        let epoch = {
            let mut state = self.state.lock();
            state.epoch = next_epoch(state.epoch, chrono::Utc::now());
            state.epoch
        };
        self.state.save().await?;
        self.versions = Versions::of_epoch(epoch);
        Ok(())
    }

    /// Returns the indices that get re-read rows of a newer schema, whose columns have to be mapped.
    fn pack(
        &mut self,
        records: &[Record],
        current: CurrentRows,
        stage: Stage,
        packing: &mut ActionBatch,
        receipt: &mut Receipt,
    ) -> Vec<(Arc<Plan>, Arc<str>)> {
        let mut newer = Vec::new();
        let mut current = current.into_iter().peekable();
        let mut place = 0;
        for run in records.chunk_by(|one, next| Arc::ptr_eq(&one.schema, &next.schema)) {
            let outlets = self.outlets(&run[0]);
            for record in run {
                let stamp = self.versions.stamp();
                let row = current
                    .next_if(|(at, _)| *at == place)
                    .map(|(_, row)| row.map(|row| in_place_of(record, row)));
                for outlet in outlets.iter().filter(|outlet| outlet.takes(record, stage)) {
                    let plan = &outlet.plan;
                    let outcome = match (
                        plan.route(record, Current::NotRead, &mut packing.output),
                        &row,
                    ) {
                        (Outcome::NeedsRow, Some(row)) => {
                            self.route_again(plan, record, row.as_ref(), packing, &mut newer)
                        }
                        (outcome, _) => outcome,
                    };
                    let counters = &self.monitor.metrics.routes[plan.route.number];
                    counters.count_record(record.operation());
                    let mirror = plan
                        .route
                        .is_versioned()
                        .then_some((outlet.collection, stamp));
                    if !packing.add(place, plan, outcome, mirror) {
                        counters.filtered.inc();
                    }
                    receipt.count_record(outlet.collection);
                }
                place += 1;
            }
        }
        newer
    }

    fn route_again(
        &mut self,
        plan: &Plan,
        record: &Record,
        row: Option<&Record>,
        packing: &mut ActionBatch,
        newer: &mut Vec<(Arc<Plan>, Arc<str>)>,
    ) -> Outcome {
        let Some((row, row_plan)) =
            row.and_then(|row| Some((row, self.router.plan(&plan.route, &row.schema)?)))
        else {
            return plan.route(record, Current::Gone, &mut packing.output);
        };
        let outcome = plan.route(record, Current::Row(&row_plan, row), &mut packing.output);
        if let Outcome::Change(Change {
            write: Some(write), ..
        }) = &outcome
            && row.schema.id() != record.schema.id()
        {
            newer.push((row_plan, write.address.index.clone()));
        }
        outcome
    }

    fn outlets(&mut self, record: &Record) -> Arc<[Outlet]> {
        let schema = &record.schema;
        let outlets = self.outlets.entry(schema.id()).or_insert_with(|| {
            let state = self.state.lock();
            let outlet = |plan: &Arc<Plan>| {
                let collection = state.collection(plan.route.name(), &schema.origin)?;
                let stands = &state.collections[collection.0];
                Some(Outlet {
                    plan: plan.clone(),
                    collection,
                    since: stands.since,
                    is_copying: stands.copy.is_some(),
                    lost_column: lost_column(plan),
                    lost_identity: lost_identity(plan),
                })
            };
            self.new_schema.notify_one();
            self.router
                .plans(schema)
                .iter()
                .filter_map(outlet)
                .collect()
        });
        outlets.clone()
    }
}

/// The current row under the record's headers, so that expressions see the same change.
fn in_place_of(record: &Record, row: Record) -> Record {
    let has_same_fields = row.schema.names().eq(record.schema.names());
    Record {
        provenance: record.provenance.clone(),
        old: record.old.clone().filter(|_| has_same_fields),
        ..row
    }
}
