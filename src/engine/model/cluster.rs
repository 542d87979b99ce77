//! The model's cluster: shards that two routings can share, external versions, tombstones that
//! expire, searches that lag, and requests that land late.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::action::{Action, Address, Verb, Version};

const SHARDS: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Document {
    pub index: String,
    pub id: String,
    pub routing: String,
    pub source: String,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub action: Action,
    pub source: String,
}

/// Index, shard and id.
type Place = (String, u32, String);

#[derive(Default)]
pub struct Cluster {
    /// A tombstone has no document.
    stored: BTreeMap<Place, (Version, Option<Request>)>,
    searchable: Vec<(Address, Version)>,
    /// Requests that their sender has given up on, and whether it has died since.
    pub late: Vec<(Request, bool)>,
}

impl Cluster {
    /// False for a conflict.
    pub fn apply(&mut self, request: &Request) -> bool {
        let place = place(&request.action.address);
        let stored = self
            .stored
            .get(&place)
            .map_or(Version(0), |(version, _)| *version);
        let version = request.action.version.unwrap_or(Version(stored.0 + 1));
        if version >= stored {
            self.stored.insert(
                place,
                (
                    version,
                    (request.action.verb != Verb::Delete).then(|| request.clone()),
                ),
            );
        }
        version >= stored
    }

    pub fn refresh(&mut self) {
        let live = self.stored.values().filter_map(|(version, request)| {
            Some((request.as_ref()?.action.address.clone(), *version))
        });
        self.searchable = live.collect();
    }

    pub fn search(&self) -> Vec<(Address, Version)> {
        self.searchable.clone()
    }

    /// The first stated limit: no request is later than its document's tombstone is old.
    pub fn forget_tombstones(&mut self) {
        let awaited: Vec<_> = self
            .late
            .iter()
            .map(|(request, _)| place(&request.action.address))
            .collect();
        self.stored
            .retain(|place, (_, request)| request.is_some() || awaited.contains(place));
    }

    /// The second: a dead process's requests land before its successor looks for documents.
    pub fn land_requests_of_the_dead(&mut self) {
        for (request, _) in self
            .late
            .extract_if(.., |(_, is_orphan)| *is_orphan)
            .collect::<Vec<_>>()
        {
            self.apply(&request);
        }
    }

    pub fn land_a_late_request(&mut self, random: &mut Rng) {
        if !self.late.is_empty() {
            let (request, _) = self.late.swap_remove(random.usize(0..self.late.len()));
            self.apply(&request);
        }
    }

    pub fn land_late_requests(&mut self, random: &mut Rng) {
        while !self.late.is_empty() {
            self.land_a_late_request(random);
        }
    }

    pub fn documents(&self) -> Vec<Document> {
        let document = |((index, _, id), (_, request)): (&Place, &(Version, Option<Request>))| {
            let Request { action, source } = request.clone()?;
            Some(Document {
                index: index.clone(),
                id: id.clone(),
                routing: action.address.routing?.into(),
                source,
            })
        };
        let mut documents: Vec<_> = self.stored.iter().filter_map(document).collect();
        documents.sort();
        documents
    }
}

fn place(address: &Address) -> Place {
    let tenant: u32 = address.routing.as_ref().unwrap().parse().unwrap();
    (
        address.index.to_string(),
        tenant % SHARDS,
        address.id.clone().unwrap().into(),
    )
}
