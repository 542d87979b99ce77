//! Letters whose own record is what has to be written: lines of files, and entries of a history.

use std::io::Cursor;
use std::sync::Arc;

use foldhash::HashSet;

use super::RetryOutcome;
use crate::Result;
use crate::action::Action;
use crate::commands::audit::RepairFailure;
use crate::config::{Config, Mode};
use crate::delivery::index_plan;
use crate::delivery::{DeadLetter, Metrics, Sender, Stage};
use crate::engine::{ActionBatch, Fault};
use crate::record::{Provenance, Record, Schema, Transaction};
use crate::route::{Current, Feed, Plan, Router};
use crate::runtime::preflight;
use crate::source::formats::{Format, Reader};
use crate::target::Client;

pub struct Resender<'a> {
    config: &'a Config,
    client: Client,
    sender: Sender,
    prepared: HashSet<(usize, Arc<str>)>,
}

impl<'a> Resender<'a> {
    pub fn new(config: &'a Config, client: Client) -> Self {
        let sender = Sender::new(
            client.clone(),
            &config.target.bulk,
            Metrics::new(&config.routes),
        );
        Self {
            config,
            client,
            sender,
            prepared: HashSet::default(),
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
                letter.error.file.is_some() && letter.error.is_event == (feed == Feed::Changes)
            };
            if !letters.iter().any(is_fed) {
                continue;
            }
            let mut router = preflight::router(self.config, feed, self.client.dialect())?;
            let mut packing = ActionBatch::new(0, 0);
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
                    .for_each(|plan| add(&mut packing, place, plan, &record, fates));
            }
            self.send(&router, packing, fates).await?;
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
        let mut packing = ActionBatch::new(0, 0);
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
                add(&mut packing, place, &plan, &record, fates);
            }
        }
        self.send(router, packing, fates).await
    }

    async fn send(
        &mut self,
        router: &Router,
        packing: ActionBatch,
        fates: &mut [RetryOutcome],
    ) -> Result<()> {
        for (place, fault) in packing.faults {
            if let Fault::Unroutable(_, reason) | Fault::Unsupported(_, reason) = fault {
                fates[place] = RetryOutcome::Failed(RepairFailure::routing(reason));
            }
        }
        let mut rest = &packing.actions[..];
        while !rest.is_empty() {
            // A request holds each document once.
            let mut documents = HashSet::default();
            let is_new = |action: &'_ Action| {
                action.address.id.is_none()
                    || documents.insert((action.address.index.clone(), action.address.id.clone()))
            };
            let count = rest
                .iter()
                .map(|routed| &routed.action)
                .map(is_new)
                .take_while(|is_new| *is_new)
                .count();
            let request;
            (request, rest) = rest.split_at(count);

            for routed in request
                .iter()
                .filter(|routed| !routed.action.document.is_empty())
            {
                let (settings, index) = (&routed.plan.route.settings, &routed.action.address.index);
                if self
                    .prepared
                    .insert((routed.plan.route.number, index.clone()))
                {
                    let alias = settings.alias.clone().filter(|_| !settings.exclusive_alias);
                    let wanted =
                        index_plan(&routed.plan, router.routes(), self.client.dialect(), alias);
                    self.client.prepare_index(index, &wanted).await?;
                }
            }
            let items: Vec<_> = request
                .iter()
                .map(|it| {
                    (
                        &it.action,
                        &packing.output.documents[it.action.document.clone()],
                    )
                })
                .collect();
            for (item, rejection) in self.sender.send(None, &items).await?.rejections {
                let unmended = RepairFailure {
                    stage: Stage::Write,
                    reason: rejection.reason,
                    status: Some(rejection.status),
                };
                fates[request[item].record] = RetryOutcome::Failed(unmended);
            }
        }
        Ok(())
    }
}

fn add(
    packing: &mut ActionBatch,
    place: usize,
    plan: &Arc<Plan>,
    record: &Record,
    fates: &mut [RetryOutcome],
) {
    let outcome = plan.route(record, Current::NotRead, &mut packing.output);
    packing.add(place, plan, outcome, None);
    fates[place] = RetryOutcome::Mended;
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
