//! Letters whose own record is what has to be written: lines of files, and entries of a history.

use std::io::Cursor;
use std::sync::{Arc, Mutex};

use super::RetryOutcome;
use crate::Result;
use crate::commands::made_up_ids::MadeUpIds;
use crate::config::{Config, Mode};
use crate::delivery::{DeadLetter, Destination, IndexRegistry, Metrics, Writer};
use crate::engine::state::{IndexOrder, Prepared, State};
use crate::engine::{ActionBatch, Fault, RepairFailure};
use crate::record::{Provenance, Record, Schema, Transaction};
use crate::route::{Feed, Plan, Router};
use crate::runtime::preflight;
use crate::source::formats::{Format, Reader};
use crate::target::Client;

pub struct Resender<'a> {
    config: &'a Config,
    destination: Destination,
}

/// Records, the places of their letters, and their actions.
struct Resent {
    records: Vec<Record>,
    places: Vec<usize>,
    batch: ActionBatch,
}

impl<'a> Resender<'a> {
    pub fn new(config: &'a Config, client: Client) -> Self {
        let destination = Destination::new(config, client, Metrics::new(&config.routes), false);
        Self {
            config,
            destination,
        }
    }

    /// Each goes through the route that it failed in, or through all if it reached none.
    pub async fn lines(
        &mut self,
        letters: &[DeadLetter],
        fates: &mut [RetryOutcome],
    ) -> Result<()> {
        for feed in [Feed::Lines, Feed::Changes] {
            let is_fed = |letter: &DeadLetter| {
                letter.error.file.is_some()
                    && !letter.error.is_overtaken
                    && letter.error.is_event == (feed == Feed::Changes)
            };
            if !letters.iter().any(is_fed) {
                continue;
            }
            let mut router =
                preflight::router(self.config, feed, self.destination.client.dialect())?;
            let mut resent = Resent::new();
            for (place, letter) in letters
                .iter()
                .enumerate()
                .filter(|(_, letter)| is_fed(letter))
            {
                let Some(record) = record_of(letter)? else {
                    continue;
                };
                let is_named = |plan: &&Arc<Plan>| {
                    letter
                        .error
                        .route
                        .as_ref()
                        .is_none_or(|name| name == plan.route.name())
                };
                router
                    .plans(&record.schema)
                    .iter()
                    .filter(is_named)
                    .for_each(|plan| resent.add(place, plan, &record, fates));
            }
            self.send(&router, resent, fates).await?;
        }
        Ok(())
    }

    /// `plan` is the route's for the table as it is now.
    pub async fn history(
        &mut self,
        router: &mut Router,
        plan: &Plan,
        letters: &[DeadLetter],
        places: &[usize],
        fates: &mut [RetryOutcome],
    ) -> Result<()> {
        let mut resent = Resent::new();
        for &place in places.iter().filter(|_| !plan.reads_withheld_fields()) {
            let Some(record) = record_of(&letters[place])?
                .and_then(|record| as_from_postgres(record, &letters[place]))
            else {
                continue;
            };
            if let Some(plan) = router
                .plan(&plan.route, &record.schema)
                .filter(|plan| plan.route.mode == Mode::Append)
            {
                resent.add(place, &plan, &record, fates);
            }
        }
        self.send(router, resent, fates).await
    }

    async fn send(
        &mut self,
        router: &Router,
        resent: Resent,
        fates: &mut [RetryOutcome],
    ) -> Result<()> {
        let Resent {
            records,
            places,
            mut batch,
        } = resent;
        for (record, fault) in batch.faults.drain(..) {
            if let Fault::Unroutable(_, reason) | Fault::Unsupported(_, reason) = fault {
                fates[places[record]] = RetryOutcome::Failed(RepairFailure::routing(reason));
            }
        }
        MadeUpIds::new(self.destination.client.dialect()).give(&mut batch.actions);
        let registry = Arc::new(KeepsData::default());
        let (mut writer, mut receipts) =
            Writer::new(self.config, &self.destination, router.routes(), registry);
        let lanes = writer.lanes.clone();
        let write = async {
            writer.write(records, 0, batch, ()).await?;
            lanes.drained().await;
            Result::<_>::Ok(receipts.recv().await.map(|(_, setbacks)| setbacks))
        };
        let setbacks = tokio::select! {
            setbacks = write => setbacks?,
            failed = lanes.run() => match failed? {},
        };
        for setback in setbacks.into_iter().flatten() {
            fates[places[setback.place]] = RetryOutcome::Failed(RepairFailure::of(&setback));
        }
        Ok(())
    }
}

/// A retry is no first load, so `recreate` and `existing_data` do not apply.
#[derive(Default)]
struct KeepsData(Mutex<State>);

impl IndexRegistry for KeepsData {
    fn order(&self, plan: &Plan, index: &str) -> Result<IndexOrder> {
        let order = self.0.order(plan, index)?;
        Ok(IndexOrder {
            treats_existing_data: false,
            ..order
        })
    }

    fn note(&self, plan: &Plan, index: &str, prepared: Prepared) {
        self.0.note(plan, index, prepared);
    }
}

impl Resent {
    fn new() -> Self {
        let mut batch = ActionBatch::new(0, 0);
        batch.is_trial = true;
        Self {
            records: Vec::new(),
            places: Vec::new(),
            batch,
        }
    }

    fn add(&mut self, place: usize, plan: &Arc<Plan>, record: &Record, fates: &mut [RetryOutcome]) {
        if self.places.last() != Some(&place) {
            self.records.push(record.clone());
            self.places.push(place);
        }
        let outcome = plan.route(record, &mut self.batch.output);
        self.batch.add(self.records.len() - 1, plan, outcome, None);
        fates[place] = RetryOutcome::Mended;
    }
}

/// A letter is itself a line of the `records` format, unless it holds no value.
fn record_of(letter: &DeadLetter) -> Result<Option<Record>> {
    let mut reader = Reader::new(
        "".into(),
        Box::new(Cursor::new(letter.to_json())),
        Format::Records,
    );
    while let Some(mut lines) = reader.next_lines()? {
        if let Some(record) = lines.batch.records.pop() {
            return Ok(letter.value.is_some().then_some(record));
        }
    }
    Ok(None)
}

/// Gives the record back its key and its place in the stream, and so the id that it would have had.
fn as_from_postgres(record: Record, letter: &DeadLetter) -> Option<Record> {
    let header = |name: &str| letter.headers.get(&format!("postgres.cdc.{name}"));
    let provenance = match letter.error.ordinal {
        None => Provenance::Copy {
            place: letter.error.place.as_deref().map(Into::into),
        },
        Some(ordinal) => {
            let transaction = Transaction {
                xid: header("xid")?.parse().ok()?,
                commit: header("lsn")?.parse().ok()?,
                committed_at: header("timestamp")?.parse().ok()?,
            };
            Provenance::Stream {
                operation: record.operation()?,
                transaction: transaction.into(),
                ordinal,
            }
        }
    };
    let key = letter
        .error
        .key
        .keys()
        .filter_map(|name| record.schema.position(name))
        .collect();
    let schema = Schema::new(
        record.schema.origin.clone(),
        record.schema.fields.clone(),
        key,
    );
    Some(Record {
        schema,
        provenance,
        ..record
    })
}
