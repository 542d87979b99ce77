//! Writing a row's document from beside the stream, without ever undoing a newer change.
//!
//! The write carries the last confirmed version, read before the row: whatever the stream writes
//! later wins. That is not enough against a delete, which the cluster forgets after a minute. So the
//! row is read again afterwards, and if it has changed, the write is taken back at the same version.
//!
//! Guarded by `verify::a_repair_that_lands_late_neither_revives_nor_overwrites`.

use std::sync::Arc;

use foldhash::HashSet;

use super::{Audit, Comparison, Expected, Key, row_digest};
use crate::action::{Action, OnConflict};
use crate::delivery::index_plan;
use crate::delivery::{ActionResult, Stage};
use crate::engine::state::State;
use crate::record::Record;
use crate::route::Plan;
use crate::source::postgres::catalog::Table;
use crate::{Error, Result};

/// A row that changes under so many attempts is in the stream's hands anyway.
const ATTEMPTS: usize = 4;

/// Why a row still lacks its document.
#[derive(Clone, Debug)]
pub struct RepairFailure {
    pub stage: Stage,
    pub reason: String,
    pub status: Option<u16>,
}

struct Write {
    /// The key's place among those asked for.
    place: usize,
    action: Action,
    document: Vec<u8>,
    row_digest: u64,
}

impl RepairFailure {
    pub fn routing(reason: impl Into<String>) -> Self {
        Self {
            stage: Stage::Route,
            reason: reason.into(),
            status: None,
        }
    }
}

impl Audit<'_> {
    /// Writes the current row of each distinct key. A row that is gone or filtered out needs nothing.
    pub async fn repair(
        &mut self,
        table: &Table,
        plan: &Plan,
        by: &[String],
        keys: &[&Key],
    ) -> Result<Vec<Option<RepairFailure>>> {
        let state = self.state().await?;
        let mut outcomes: Vec<Option<RepairFailure>> = keys.iter().map(|_| None).collect();
        let mut pending: Vec<(usize, Option<Record>)> = self
            .rows(table, by, keys)
            .await?
            .into_iter()
            .enumerate()
            .collect();
        let mut prepared = HashSet::default();
        for _ in 0..ATTEMPTS {
            let mut writes = Vec::new();
            for (place, row) in pending
                .drain(..)
                .filter_map(|(place, row)| Some((place, row?)))
            {
                match self.expected(&plan.route, &row) {
                    Expected::Filtered => {}
                    Expected::Unroutable(reason) => {
                        outcomes[place] = Some(RepairFailure::routing(reason))
                    }
                    Expected::Document(action, document) => {
                        outcomes[place] = self
                            .admit(&state, plan, &action.address.index, &mut prepared)
                            .await?;
                        let action = if plan.route.is_versioned() {
                            action.versioned(state.version, OnConflict::Yield)
                        } else {
                            action
                        };
                        writes.extend(outcomes[place].is_none().then(|| Write {
                            place,
                            action,
                            document,
                            row_digest: row_digest(&row),
                        }));
                    }
                }
            }
            self.write(plan, &writes, &mut outcomes).await?;

            let written: Vec<&Key> = writes.iter().map(|write| keys[write.place]).collect();
            let mut taken_back = Vec::new();
            for (write, row) in writes
                .into_iter()
                .zip(self.rows(table, by, &written).await?)
            {
                if row.as_ref().map(row_digest) == Some(write.row_digest) {
                    continue;
                }
                // Without versions a delete would take the stream's write too, so that is written over.
                let expected = row.as_ref().map(|row| self.expected(&plan.route, row));
                let stays = matches!(expected, Some(Expected::Document(action, _)) if action.address == write.action.address);
                if write.action.version.is_some() || !stays {
                    let Action {
                        address, version, ..
                    } = write.action;
                    taken_back.push(Action {
                        version,
                        on_conflict: OnConflict::Yield,
                        ..Action::delete(address)
                    });
                }
                outcomes[write.place] = None;
                pending.push((write.place, row));
            }
            self.sender.remove(&taken_back).await?;
        }
        Ok(outcomes)
    }

    /// Readies an index, unless the pipeline would never look there for the document again.
    pub async fn admit(
        &self,
        state: &State,
        plan: &Plan,
        index: &Arc<str>,
        prepared: &mut HashSet<Arc<str>>,
    ) -> Result<Option<RepairFailure>> {
        if prepared.contains(index) {
            return Ok(None);
        }
        let route = &plan.route;
        let collection = state.collection_of(plan);
        let Some(collection) =
            collection.filter(|it| it.fingerprint == route.settings.fingerprint && !it.retired)
        else {
            return Err(Error::failed(format!(
                "route `{}` is not the one that the pipeline has run with",
                route.name()
            ))
            .with_help("start `walroute run` with this file first"));
        };
        let known = collection
            .indices
            .iter()
            .find(|known| *known.name == **index);
        if known.is_none() && route.is_versioned() {
            let reason = format!(
                "the pipeline has never written `{index}`; `walroute run --resync '{}'` does",
                route.name()
            );
            return Ok(Some(RepairFailure::routing(reason)));
        }
        let is_missing = !self.client.index_exists(index).await?;
        let alias = known
            .and_then(|known| known.alias.clone())
            .filter(|_| is_missing);
        self.client
            .prepare_index(
                index,
                &index_plan(plan, self.router.routes(), self.client.dialect(), alias),
            )
            .await?;
        prepared.insert(index.clone());
        Ok(None)
    }

    async fn write(
        &self,
        plan: &Plan,
        writes: &[Write],
        outcomes: &mut [Option<RepairFailure>],
    ) -> Result<()> {
        let items: Vec<_> = writes
            .iter()
            .map(|write| (&write.action, &write.document[..]))
            .collect();
        let sent = self.sender.send(None, &items).await?;
        for (item, rejection) in sent.rejections {
            outcomes[writes[item].place] = Some(RepairFailure {
                stage: Stage::Write,
                reason: rejection.reason,
                status: Some(rejection.status),
            });
        }

        // Losing to the stream is fine, and then the document is right or the row has changed.
        let lost: Vec<_> = writes
            .iter()
            .zip(sent.results)
            .filter(|(_, it)| *it == ActionResult::Yielded)
            .map(|(it, _)| it)
            .collect();
        let addresses: Vec<_> = lost
            .iter()
            .map(|write| write.action.address.clone())
            .collect();
        let comparison = Comparison::of(&plan.route, self.config);
        let newest = self.state().await?.end_of_epoch();
        for (write, stored) in lost.into_iter().zip(self.client.fetch(&addresses).await?) {
            let is_settled = stored.is_some_and(|stored| {
                plan.route.is_versioned() && stored.version < newest
                    || comparison
                        .differences(&write.document, stored.source.as_deref())
                        .is_empty()
            });
            if !is_settled {
                let reason = "another writer has given the document a higher version; delete it, and repair again a minute later".into();
                outcomes[write.place] = Some(RepairFailure {
                    stage: Stage::Write,
                    reason,
                    status: Some(409),
                });
            }
        }
        Ok(())
    }
}
