//! Records from files, read on a thread of their own and packed for `load` and `preview`.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use tokio::sync::mpsc;

use super::writer::{Fault, Packing};
use crate::delivery::{Cause, DeadLetter, Metrics, Stage};
use crate::record::{Provenance, Record};
use crate::route::{Current, Feed, Router};
use crate::source::jsonl::{Format, Lines, Malformed, Reader};
use crate::{Error, Result};

const NO_TABLE: &str = "the record names no table, and every route has one; add a `table` header, or a route without `table`";

#[derive(Debug)]
pub enum Input {
    Standard,
    File { path: Arc<Path>, size: Option<u64> },
}

impl Input {
    /// Fails on a wrong path before anything is written. `-` is standard input.
    pub fn at(path: &Path) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::Standard);
        }
        let unreadable = |error| unreadable(path, &error);
        let metadata = std::fs::metadata(path).map_err(unreadable)?;
        if metadata.is_dir() {
            return Err(Error::usage(format!("{} is a folder", path.display()))
                .with_help("name the files in it"));
        }
        // Opening a pipe to try it would take its writer away.
        if metadata.is_file() {
            File::open(path).map_err(unreadable)?;
        }
        Ok(Self::File {
            path: path.into(),
            size: metadata.is_file().then_some(metadata.len()),
        })
    }

    pub fn size(&self) -> Option<u64> {
        match self {
            Self::Standard => None,
            Self::File { size, .. } => *size,
        }
    }

    fn open(&self, format: Format) -> Result<Reader> {
        let (name, input): (String, Box<dyn Read + Send>) = match self {
            Self::Standard => ("<stdin>".into(), Box::new(std::io::stdin())),
            Self::File { path, .. } => (
                path.display().to_string(),
                Box::new(File::open(path).map_err(|error| unreadable(path, &error))?),
            ),
        };
        Ok(Reader::new(name.into(), input, format))
    }
}

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    Error::usage(format!("cannot read {}", path.display()))
        .because(error)
        .with_help("check the path and its permissions")
}

pub fn feed(format: Format) -> Feed {
    if format == Format::Debezium {
        Feed::Changes
    } else {
        Feed::Lines
    }
}

pub fn read(inputs: Vec<Input>, format: Format) -> mpsc::Receiver<Result<Lines>> {
    let (sender, receiver) = mpsc::channel(2);
    std::thread::spawn(move || {
        let read_all = || {
            for input in inputs {
                let mut reader = input.open(format)?;
                while let Some(lines) = reader.next_lines()? {
                    if sender.blocking_send(Ok(lines)).is_err() {
                        return Ok(());
                    }
                }
            }
            Ok(())
        };
        if let Err(error) = read_all() {
            let _ = sender.blocking_send(Err(error));
        }
    });
    receiver
}

pub fn pack(router: &mut Router, lines: &mut Lines, metrics: &Metrics) -> Packing {
    let records = &lines.batch.records;
    let mut packing = Packing::new(records.len(), lines.bytes as usize);
    let mut plans = (u64::MAX, Arc::default());
    metrics.unrouted.inc_by(lines.tombstones);
    for (place, record) in records.iter().enumerate() {
        if plans.0 != record.schema.id() {
            plans = (record.schema.id(), router.plans(&record.schema));
        }
        for plan in plans.1.iter() {
            let counters = &metrics.routes[plan.route.number];
            counters.count_record(record.operation());
            let outcome = plan.route(record, Current::NotRead, &mut packing.output);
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
            packing
                .faults
                .push((place, Fault::Unreadable(letter.into())));
        }
    }

    let is_before = |record: &Record, line| matches!(record.provenance, Provenance::Line { number, .. } if number < line);
    let malformed = lines.malformed.drain(..).map(
        |Malformed {
             file,
             number,
             text,
             reason,
         }| {
            let place = records.partition_point(|record| is_before(record, number));
            (
                place,
                Fault::Unreadable(DeadLetter::of_line(&file, number, text, reason).into()),
            )
        },
    );
    packing.faults.splice(0..0, malformed);
    packing.faults.sort_by_key(|(place, _)| *place);
    packing
}
