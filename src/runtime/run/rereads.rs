//! Rows read again from their tables, in batches, for records that lack cells.
//!
//! The current row takes the record's place whole, so a document never mixes two states of a row.
//! It may be ahead of the stream, which is harmless: the change that made it is still to come.

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;

use crate::Result;
use crate::engine::{vacated, vacated_key};
use crate::record::{Cell, Origin, Record, Row};
use crate::route::Plan;
use crate::source::postgres::catalog::Table;
use crate::source::postgres::connect::Connector;
use crate::source::postgres::reread::Rereader;

/// The rows of one read stay under this, unless it is a single row.
const MOST_BYTES: usize = 4 << 20;
const FIRST_WINDOW: usize = 64;
const LARGEST_WINDOW: usize = 4096;

/// A row to read for the record at a place in its batch.
pub struct Need {
    pub place: usize,
    /// Not the record's own row, but whichever now holds the key that it gave up.
    pub is_for_holder: bool,
    /// The fields to look it up by.
    fields: Vec<usize>,
}

impl Need {
    pub fn row(place: usize, record: &Record, plan: &Plan) -> Option<Self> {
        Self {
            place,
            is_for_holder: false,
            fields: plan.lookup_fields().to_vec(),
        }
        .if_usable(record)
    }

    pub fn holder(place: usize, record: &Record, fields: Vec<usize>) -> Option<Self> {
        Self {
            place,
            is_for_holder: true,
            fields,
        }
        .if_usable(record)
    }

    fn if_usable(self, record: &Record) -> Option<Self> {
        (!self.fields.is_empty() && self.key(record).is_some()).then_some(self)
    }

    fn key<'a>(&self, record: &'a Record) -> Option<Vec<&'a [u8]>> {
        let row: &Row = if self.is_for_holder {
            record.old_row()?
        } else {
            &record.value
        };
        let text = |field: &usize| match row.cell(*field) {
            Cell::Text(text) => Some(text),
            _ => None,
        };
        self.fields.iter().map(text).collect()
    }
}

pub struct Rereads {
    connector: Connector,
    /// Connected at the first need, which many pipelines never have.
    rereader: Option<Rereader>,
    tables: HashMap<Origin, Arc<Table>>,
    has_deferrable_keys: bool,
    window: usize,
}

impl Rereads {
    pub fn new(connector: Connector, tables: &[Arc<Table>]) -> Self {
        let has_deferrable_keys = tables
            .iter()
            .any(|table| table.deferrable_key || !table.deferrable_uniques.is_empty());
        let tables = tables
            .iter()
            .map(|table| (table.schema.origin.clone(), table.clone()))
            .collect();
        Self {
            connector,
            rereader: None,
            tables,
            has_deferrable_keys,
            window: FIRST_WINDOW,
        }
    }

    /// How many rows to ask for at once, going by the size of the last ones.
    pub fn window(&self) -> usize {
        self.window
    }

    /// The fields of each deferrable constraint whose value the record gives up.
    #[inline]
    pub fn vacated_keys(&self, record: &Record) -> Vec<Vec<usize>> {
        let schema = &record.schema;
        let table = self
            .has_deferrable_keys
            .then(|| self.tables.get(&schema.origin));
        let Some(table) = table.flatten() else {
            return Vec::new();
        };
        let key =
            (table.deferrable_key && vacated_key(record).is_some()).then(|| schema.key.clone());
        let others = (table.deferrable_uniques.iter())
            .filter_map(|names| names.iter().map(|name| schema.position(name)).collect())
            .filter(|fields: &Vec<usize>| vacated(record, fields).is_some());
        key.into_iter().chain(others).collect()
    }

    /// The row for each need, if it exists. `None` when the rows are too large: ask for fewer.
    pub async fn read(
        &mut self,
        records: &[Record],
        needs: &[Need],
    ) -> Result<Option<Vec<Option<Record>>>> {
        let mut rows = vec![None; needs.len()];
        let (Some(first), Some(last)) = (needs.first(), needs.last()) else {
            return Ok(Some(rows));
        };
        let rereader = match &mut self.rereader {
            Some(rereader) => rereader,
            unconnected => unconnected.insert(Rereader::connect(&self.connector).await?),
        };
        let transactions = needs
            .iter()
            .filter_map(|need| records[need.place].transaction());
        let mut xids: Vec<u32> = transactions.map(|transaction| transaction.xid).collect();
        xids.dedup();
        rereader.wait_until_visible(&xids).await?;

        let mut bytes = 0;
        let mut count = 0;
        for ((origin, by), askers) in by_table_and_key(records, needs) {
            let Some(table) = self.tables.get(origin) else {
                continue;
            };
            let by: Vec<String> = by.into_iter().map(str::to_owned).collect();
            let (keys, askers): (Vec<_>, Vec<_>) = askers.into_iter().unzip();
            let mut reading = rereader.reread(table, &by, &keys).await?;
            while let Some(found) = reading.next().await? {
                for (key, row) in found {
                    for need in &askers[key] {
                        (bytes, count) = (bytes + row.value.text_bytes(), count + 1);
                        rows[*need] = Some(row.clone());
                    }
                }
                if bytes > MOST_BYTES && first.place != last.place {
                    self.window = (count / 2).clamp(1, needs.len() / 2);
                    return Ok(None);
                }
            }
        }
        let fitting = MOST_BYTES / 2 * count.max(1) / bytes.max(1);
        self.window = fitting.clamp(1, LARGEST_WINDOW);
        Ok(Some(rows))
    }
}

/// For a table and the columns to look up by: each distinct key, and the needs that ask for it.
type Lookups<'a> = IndexMap<(&'a Origin, Vec<&'a str>), IndexMap<Vec<&'a [u8]>, Vec<usize>>>;

fn by_table_and_key<'a>(records: &'a [Record], needs: &[Need]) -> Lookups<'a> {
    let mut lookups = Lookups::new();
    for (number, need) in needs.iter().enumerate() {
        let record = &records[need.place];
        let by = need
            .fields
            .iter()
            .map(|field| record.schema.fields[*field].name.as_str())
            .collect();
        if let Some(key) = need.key(record) {
            lookups
                .entry((&record.schema.origin, by))
                .or_default()
                .entry(key)
                .or_default()
                .push(number);
        }
    }
    lookups
}
