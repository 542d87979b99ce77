//! Lines of files to actions, for `load` and `preview`.

use std::sync::Arc;

use crate::delivery::{Cause, DeadLetter, Metrics, Stage};
use crate::engine::{ActionBatch, Fault};
use crate::route::{Feed, Router};
use crate::source::formats::{Format, Lines, Malformed, line_number};

const NO_TABLE: &str = "the record names no table, and every route has one; add a `table` header, or a route without `table`";

/// Expressions can make documents far larger than their lines, and only a whole batch is charged to
/// the memory budget.
const MOST_DOCUMENT_BYTES: usize = 4 << 20;

pub fn feed(format: Format) -> Feed {
    if format == Format::Debezium {
        Feed::Changes
    } else {
        Feed::Lines
    }
}

/// Routes the lines, in as many batches as their documents need.
pub fn batches<'a>(
    router: &'a mut Router,
    lines: Lines,
    metrics: &'a Metrics,
) -> impl Iterator<Item = (Lines, ActionBatch)> + 'a {
    let mut next = Some(lines);
    std::iter::from_fn(move || {
        let mut lines = next.take()?;
        let (mut packing, routed) = route(router, &lines, metrics);
        next = lines.split_off(routed);
        add_malformed(router, &mut packing, &mut lines);
        Some((lines, packing))
    })
}

/// Returns how many of the records it has routed.
fn route(router: &mut Router, lines: &Lines, metrics: &Metrics) -> (ActionBatch, usize) {
    let records = &lines.batch.records;
    let mut packing = ActionBatch::new(records.len(), lines.bytes as usize);
    let mut plans = (u64::MAX, Arc::default());
    metrics.unrouted.inc_by(lines.tombstones);
    for (place, record) in records.iter().enumerate() {
        if packing.output.documents.len() > MOST_DOCUMENT_BYTES {
            return (packing, place);
        }
        if plans.0 != record.schema.id() {
            plans = (record.schema.id(), router.plans(&record.schema));
        }
        for plan in plans.1.iter() {
            let counters = &metrics.routes[plan.route.number];
            counters.count_record(record.operation());
            let outcome = plan.route(record, &mut packing.output);
            if !packing.add(place, plan, outcome, None) {
                counters.filtered.inc();
            }
        }
        if plans.1.is_empty() && record.schema.origin.table.is_some() {
            metrics.unrouted.inc();
            if router.note_unrouted(&record.schema.origin) {
                let table = record.schema.origin.to_string();
                tracing::warn!(
                    "no route takes the table `{:.130}`, so its records are skipped",
                    table.escape_debug().to_string()
                );
            }
        } else if plans.1.is_empty() {
            let letter = DeadLetter::of_record(
                record,
                None,
                Cause::new(Stage::Route, NO_TABLE.into(), None),
            );
            packing.faults.push((place, unreadable(router, letter)));
        }
    }
    (packing, records.len())
}

/// No route says which part of such a record is withheld, so all of it may be.
fn unreadable(router: &Router, letter: DeadLetter) -> Fault {
    let is_private = (router.routes().iter()).any(|route| route.settings.withholds_anything());
    Fault::Unreadable(letter.all_private(is_private).into())
}

fn add_malformed(router: &Router, packing: &mut ActionBatch, lines: &mut Lines) {
    let records = &lines.batch.records;
    let malformed = lines.malformed.drain(..).map(
        |Malformed {
             file,
             number,
             text,
             reason,
         }| {
            let place = records.partition_point(|record| line_number(record) < number);
            (
                place,
                unreadable(router, DeadLetter::of_line(&file, number, text, reason)),
            )
        },
    );
    packing.faults.splice(0..0, malformed);
    packing.faults.sort_by_key(|(place, _)| *place);
}
