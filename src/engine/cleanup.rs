//! Documents to remove that have to be found first, and which of those found may go.
//!
//! The caller looks only once every earlier action is acknowledged and the indices are refreshed.

use std::sync::Arc;

use compact_str::CompactString;

use crate::action::{Action, Address, OnConflict, Version};

/// One route's documents of one table, by its place in the pipeline's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Collection(pub usize);

#[derive(Debug, Default)]
pub struct Cleanup {
    pub strays: Vec<DeleteById>,
    pub sweeps: Vec<Sweep>,
}

/// Every copy of one id that is older than a record, except where that record wrote.
#[derive(Debug)]
pub struct DeleteById {
    collection: Collection,
    id: CompactString,
    version: Version,
    written: Option<(Arc<str>, Option<CompactString>)>,
}

/// Every document of a collection that is older than a version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sweep {
    pub collection: Collection,
    pub version: Version,
}

/// One collection's strays, each id once, in order of id.
#[derive(Clone, Copy, Debug)]
pub struct DeletesById<'a>(&'a [DeleteById]);

impl DeleteById {
    pub(super) fn new(
        collection: Collection,
        id: CompactString,
        version: Version,
        written: Option<&Address>,
    ) -> Self {
        let written = written.filter(|address| address.id.as_ref() == Some(&id));
        let written = written.map(|address| (address.index.clone(), address.routing.clone()));
        Self {
            collection,
            id,
            version,
            written,
        }
    }
}

impl Cleanup {
    pub fn is_empty(&self) -> bool {
        self.strays.is_empty() && self.sweeps.is_empty()
    }

    /// Joins the clean-ups of consecutive batches. A later one covers an earlier one of the same
    /// documents.
    pub fn merged(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.strays.extend(part.strays);
            all.sweeps.extend(part.sweeps);
        }
        all.strays.sort_unstable_by(|a, b| {
            (a.collection, &a.id, b.version).cmp(&(b.collection, &b.id, a.version))
        });
        all.strays
            .dedup_by(|a, b| a.collection == b.collection && a.id == b.id);
        all.sweeps
            .sort_unstable_by(|a, b| (a.collection, b.version).cmp(&(b.collection, a.version)));
        all.sweeps.dedup_by_key(|sweep| sweep.collection);
        all
    }

    /// The strays of a merged clean-up.
    pub fn strays_by_collection(&self) -> Vec<(Collection, DeletesById<'_>)> {
        let groups = self.strays.chunk_by(|a, b| a.collection == b.collection);
        groups
            .map(|strays| (strays[0].collection, DeletesById(strays)))
            .collect()
    }
}

impl<'a> DeletesById<'a> {
    pub fn ids(self) -> Vec<&'a str> {
        self.0.iter().map(|stray| stray.id.as_str()).collect()
    }

    /// The delete for a copy that was found, unless it is to stay.
    pub fn removal(self, address: Address, stored: Version) -> Option<Action> {
        let id = address.id.as_ref()?;
        let stray = &self.0[self.0.binary_search_by(|stray| stray.id.cmp(id)).ok()?];
        // An older copy is still at the written address only if the cluster refused the write.
        let is_kept = stray
            .written
            .as_ref()
            .is_some_and(|(index, routing)| *index == address.index && *routing == address.routing);
        older_than(stray.version, address, stored).filter(|_| !is_kept)
    }
}

impl Sweep {
    /// The delete for a document that was found, unless it is to stay.
    pub fn removal(self, address: Address, stored: Version) -> Option<Action> {
        older_than(self.version, address, stored)
    }
}

/// The delete carries the record's version, so it loses to any write that comes later.
fn older_than(version: Version, address: Address, stored: Version) -> Option<Action> {
    (stored < version).then(|| Action::delete(address).versioned(version, OnConflict::Yield))
}
