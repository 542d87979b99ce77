//! What would stop the next start, found on a copy of the state.

use std::sync::Arc;

use super::collections::{self, Start};
use super::continuity;
use crate::config::{Config, SourceSettings};
use crate::engine::state::State;
use crate::route::Route;
use crate::runtime::preflight::SourceCatalog;
use crate::source::postgres::catalog::Catalog;
use crate::source::postgres::connect::Replication;
use crate::source::postgres::slot;
use crate::{Error, Result};

pub struct Rehearsal<'a> {
    pub config: &'a Config,
    pub source: &'a SourceSettings,
    pub catalog: &'a Catalog,
    pub survey: &'a SourceCatalog,
    pub routes: &'a [Arc<Route>],
}

impl Rehearsal<'_> {
    pub async fn obstacles(
        &self,
        replication: &mut Replication,
        mut state: State,
    ) -> Result<Vec<Error>> {
        let mut observed =
            continuity::observe(self.source, self.catalog, replication, &state, self.survey)
                .await?;
        // A running pipeline has moved its slot, or made it, since the state was read.
        if slot::is_locked(self.catalog, &self.source.slot).await? {
            observed.slot = observed.slot.filter(|_| state.position.is_some());
            observed
                .slot
                .iter_mut()
                .for_each(|slot| slot.confirmed = None);
        }
        let of_slot = continuity::obstacle(&state, &observed, self.config);
        let start = Start {
            resync: None,
            copies: self.source.copies,
            version: state.version,
        };
        let wanted = collections::wanted(self.survey, self.routes);
        let of_routes = collections::reconcile(&mut state, &wanted, &start).err();
        Ok(of_slot.into_iter().chain(of_routes).collect())
    }
}
