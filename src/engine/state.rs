//! The pipeline's state: one document in the cluster. The process keeps nothing else, so any machine
//! can take over.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use chrono::{DateTime, SubsecRound, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::action::{Marker, Version};
use crate::engine::{Collection, Versions};
use crate::record::{Origin, Position};
use crate::route::Plan;
use crate::target::{Client, Scope, StateDocument};
use crate::{Error, Result};

const FORMAT: u64 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub source: Option<Source>,
    pub epoch: u64,
    /// Everything before it is written. It is saved before it is confirmed, so a slot that is
    /// further on has been moved by someone else. `None` until the slot exists.
    pub position: Option<Position>,
    /// Above every action up to the position, and below every later one.
    pub version: Version,
    /// When the last change before the position was committed.
    pub committed_at: Option<DateTime<Utc>>,
    /// Everything that was committed before this time is written.
    pub caught_up_at: Option<DateTime<Utc>>,
    /// Where the log ended at some time, until the position has passed it.
    #[serde(skip)]
    pub milestone: Option<(Position, DateTime<Utc>)>,
    pub saved_at: Option<DateTime<Utc>>,
    /// Never shrinks: a [`Collection`] is a place in it.
    pub collections: Vec<CollectionState>,
    /// The tables that are being copied, by OID.
    pub copies: BTreeMap<u32, CopyState>,
    /// The exclusive aliases that the pipeline has taken over, which happens once.
    pub aliases: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub system_id: String,
    pub database_oid: u32,
    pub timeline: u32,
    pub slot: String,
}

/// One route's documents of one table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CollectionState {
    pub route: String,
    pub table: String,
    pub table_oid: u32,
    pub fingerprint: String,
    /// The attribute numbers of the table's key, of which ids are made.
    pub key: Vec<i16>,
    /// How many deferrable constraints can let two rows share an id for a moment.
    pub deferrable_keys: usize,
    /// The attributes of the composite types in each column, by the column's number.
    pub composites: BTreeMap<i16, Vec<String>>,
    /// No longer in the expression file. Its indices are remembered in case it comes back.
    pub retired: bool,
    /// Each is saved before its first write.
    pub indices: Vec<IndexState>,
    pub copy: Option<PendingCopy>,
    /// Changes committed before this position are in the copy.
    pub since: Position,
    /// The table's columns and partitions when they were last seen.
    pub shape: Shape,
    pub records: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    /// Name and type, by attribute number.
    pub columns: BTreeMap<i16, (String, String)>,
    /// The file of each partition, by OID. A truncate replaces it.
    pub partitions: BTreeMap<u32, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexState {
    pub name: String,
    pub marker: Option<Marker>,
    /// The alias that it was given, so that a restart does not give it back once it is taken away.
    pub alias: Option<String>,
    /// Written by the route before it changed: forgotten once it is swept.
    pub former: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PendingCopy {
    /// Part of the pipeline's first copy, to which `existing_data` and `recreate` apply.
    pub first: bool,
    /// Documents older than this are removed when the copy is complete.
    pub sweep_below: Option<Version>,
    /// Whether it has had its first snapshot.
    pub started: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyState {
    /// By OID: the table itself, or each of its partitions.
    pub leaves: BTreeMap<u32, LeafState>,
    pub rows: u64,
    pub estimated_rows: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LeafState {
    /// A rewrite gives the table a new file, in which page numbers mean other rows.
    pub file_node: u32,
    /// The page ranges that are written: sorted, and none touches another.
    pub done: Vec<Range<u32>>,
}

impl LeafState {
    pub fn note_done(&mut self, pages: Range<u32>) {
        self.done.push(pages);
        self.done.sort_unstable_by_key(|pages| pages.start);
        self.done.dedup_by(|later, earlier| {
            let touches = later.start <= earlier.end;
            if touches {
                earlier.end = earlier.end.max(later.end);
            }
            touches
        });
    }

    /// The ranges that are left. The last page number stands for the end of the table.
    pub fn remaining(&self) -> Vec<Range<u32>> {
        let starts = [0]
            .into_iter()
            .chain(self.done.iter().map(|pages| pages.end));
        let ends = self.done.iter().map(|pages| pages.start).chain([u32::MAX]);
        starts
            .zip(ends)
            .map(|(start, end)| start..end)
            .filter(|pages| !pages.is_empty())
            .collect()
    }
}

impl State {
    /// Reads the state without taking it over.
    pub async fn read(client: &Client, index: &str) -> Result<Option<Self>> {
        let (_, stored) = StateDocument::open(client, index).await?;
        stored
            .map(|stored| Self::from_json(stored, index))
            .transpose()
    }

    fn from_json(stored: Value, index: &str) -> Result<Self> {
        match stored["format"].as_u64() {
            Some(FORMAT) => serde_json::from_value(stored).map_err(|error| {
                let help = "run `walroute drop` and delete the pipeline's indices; the next `run` copies the tables again";
                Error::failed(format!("the state in `{index}` is damaged"))
                    .because(&error)
                    .with_help(help)
            }),
            Some(format) if format > FORMAT => Err(Error::failed(format!(
                "the state in `{index}` has format {format}, and this walroute reads {FORMAT}"
            ))
            .with_help("use the walroute that wrote it, or a newer one")),
            _ => Err(Error::failed(format!(
                "`{index}` holds something that is not walroute's state"
            ))
            .with_help("set `state_index` under [target] to an index of its own")),
        }
    }

    /// As text, with no tree: it lists every column of every table, and is saved each second.
    fn to_json(&self) -> Box<RawValue> {
        #[derive(Serialize)]
        struct Stored<'a> {
            #[serde(flatten)]
            state: &'a State,
            format: u64,
        }
        let (state, format) = (self, FORMAT);
        to_raw_value(&Stored { state, format }).unwrap_or_default()
    }

    pub fn note_end_of_log(&mut self, end: Position) {
        self.pass_milestone();
        self.milestone
            .get_or_insert((end, Utc::now().trunc_subsecs(3)));
    }

    fn pass_milestone(&mut self) {
        let passed = self
            .milestone
            .take_if(|(end, _)| self.position >= Some(*end));
        self.caught_up_at = passed.map(|(_, time)| time).or(self.caught_up_at);
    }

    /// No change that is yet to be written was committed before this time.
    pub fn current_at(&self) -> Option<DateTime<Utc>> {
        self.committed_at.max(self.caught_up_at)
    }

    /// Above every version that the pipeline has handed out.
    pub fn end_of_epoch(&self) -> Version {
        Versions::of_epoch(self.epoch + 1).stamp().removal()
    }

    pub fn collection(&self, route: &str, table: &Origin) -> Option<Collection> {
        let table = table.to_string();
        self.collections
            .iter()
            .position(|it| it.route == route && it.table == table)
            .map(Collection)
    }

    pub fn collection_of(&self, plan: &Plan) -> Option<&CollectionState> {
        let collection = self.collection(plan.route.name(), &plan.schema.origin)?;
        Some(&self.collections[collection.0])
    }

    /// Where a collection's documents are, and what tells them from their neighbours.
    pub fn scopes(&self, collection: Collection) -> Vec<Scope> {
        let own = &self.collections[collection.0];
        let marked_neighbours: Vec<_> = self
            .collections
            .iter()
            .filter(|other| other.table != own.table)
            .flat_map(|other| &other.indices)
            .filter(|other| other.marker.is_some())
            .collect();
        let scope = |index: &IndexState| {
            let sharing = (marked_neighbours.iter())
                .filter(|other| index.marker.is_none() && other.name == index.name);
            let others = sharing.filter_map(|other| other.marker.clone()).collect();
            Scope {
                index: index.name.clone(),
                marker: index.marker.clone(),
                others,
            }
        };
        own.indices.iter().map(scope).collect()
    }
}

/// The state in memory and in the cluster. A save fails once another process has saved.
/// The default one is stored nowhere, which is all that `load` needs.
#[derive(Default)]
pub struct StateStore {
    state: Mutex<State>,
    document: Option<tokio::sync::Mutex<StateDocument>>,
}

impl StateStore {
    /// A pipeline that has never run starts from an empty state.
    pub async fn open(client: &Client, index: &str) -> Result<Self> {
        let (document, stored) = StateDocument::open(client, index).await?;
        let state = stored
            .map(|stored| State::from_json(stored, index))
            .transpose()?;
        Ok(Self {
            state: Mutex::new(state.unwrap_or_default()),
            document: Some(document.into()),
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the position that is now stored.
    pub async fn save(&self) -> Result<Option<Position>> {
        let Some(document) = &self.document else {
            return Ok(None);
        };
        let mut document = document.lock().await;
        let (json, position) = {
            let mut state = self.lock();
            state.pass_milestone();
            state.saved_at = Some(Utc::now().trunc_subsecs(3));
            (state.to_json(), state.position)
        };
        document.save(&json).await?;
        Ok(position)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ranges_done_in_any_order_leave_exactly_the_gaps() {
        let mut leaf = LeafState::default();
        assert_eq!(leaf.remaining(), vec![0..u32::MAX; 1]);
        [20..30, 0..10, 30..40]
            .into_iter()
            .for_each(|pages| leaf.note_done(pages));
        assert_eq!(leaf.remaining(), [10..20, 40..u32::MAX]);
        [40..u32::MAX, 10..20]
            .into_iter()
            .for_each(|pages| leaf.note_done(pages));
        assert_eq!((leaf.done.len(), leaf.remaining().len()), (1, 0));
    }

    #[test]
    fn format_1_opens_whole() {
        let stored = json!({
            "source": {"system_id": "7", "database_oid": 5, "timeline": 1, "slot": "walroute_shop"},
            "epoch": 9, "position": "1/A0", "version": 37748800,
            "committed_at": "2026-01-31T10:00:00Z", "caught_up_at": "2026-01-31T09:59:58Z", "saved_at": "2026-01-31T10:00:01Z",
            "collections": [{
                "route": "orders", "table": "orders", "table_oid": 16400, "fingerprint": "ab", "key": [1],
                "deferrable_keys": 0, "composites": {"2": ["street", "city"]}, "retired": false,
                "indices": [{"name": "shop", "marker": {"field": "t", "value": "orders"}, "alias": "all", "former": false}],
                "copy": {"first": true, "sweep_below": 5, "started": true}, "since": "1/10",
                "shape": {"columns": {"1": ["id", "integer"]}, "partitions": {"16401": 16401}}, "records": 3
            }],
            "copies": {"16400": {
                "leaves": {"16401": {"file_node": 16401, "done": [{"start": 0, "end": 8}]}}, "rows": 3, "estimated_rows": 9
            }},
            "aliases": ["all"], "format": 1
        });
        let saved = State::from_json(stored.clone(), "state").unwrap().to_json();
        assert_eq!(serde_json::from_str::<Value>(saved.get()).unwrap(), stored);
    }

    #[test]
    fn a_newer_format_is_refused() {
        let error = State::from_json(json!({"format": 2}), "state").unwrap_err();
        assert!(error.message().contains("has format 2"));
    }
}
