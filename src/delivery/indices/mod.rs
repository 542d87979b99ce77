//! Readies each index before a route's first write to it: existing data, creation, mappings, alias,
//! and its place in the state.

mod aliases;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::index_plan;
use crate::action::Verb;
use crate::config::{CreateIndex, ExistingData, Mode};
use crate::delivery::RoutedAction;
use crate::engine::Collection;
use crate::engine::state::{CollectionState, IndexState, PendingCopy, StateStore};
use crate::route::{Feed, Plan, Route};
use crate::target::{Client, Resolved, Scope};
use crate::{Error, Result};

const MOST_PLANS_KEPT: usize = 8192;
const INDICES_AT_ONCE: usize = 8;

pub struct Indices {
    client: Client,
    routes: Vec<Arc<Route>>,
    state: Arc<StateStore>,
    /// By route and schema, since a new schema may bring fields to map.
    ready: HashMap<(usize, u64), HashSet<Arc<str>>>,
    prepared: HashSet<(Collection, Arc<str>)>,
    /// Named by a delete, and found missing.
    missing: HashSet<Arc<str>>,
    is_saved: bool,
}

impl Indices {
    pub(super) fn new(client: Client, routes: Vec<Arc<Route>>, state: Arc<StateStore>) -> Self {
        let (ready, prepared, missing) = Default::default();
        Self {
            client,
            routes,
            state,
            ready,
            prepared,
            missing,
            is_saved: true,
        }
    }

    /// Readies the indices that are known in advance, so that an empty table has one too.
    pub async fn prepare_known(&mut self, mut plans: Vec<Arc<Plan>>) -> Result<()> {
        // Of routes that share an index, the one that says what to do with it goes first.
        plans.sort_by_key(|plan| {
            let settings = &plan.route.settings;
            let clears = settings.create_index == CreateIndex::Recreate
                || settings.existing_data != ExistingData::Keep;
            (
                !clears,
                settings.settings.is_none() && settings.mappings.is_none(),
            )
        });
        let mut seen = HashSet::default();
        let (first, later): (Vec<_>, Vec<_>) = plans
            .into_iter()
            .filter_map(|plan| Some((plan.only_index()?.ok()?, plan)))
            .partition(|(index, _)| seen.insert(index.clone()));

        // What happens to an index depends on no other index, but on the routes before.
        let setting_up: Vec<_> = (first.iter())
            .map(|(index, plan)| self.set_up(plan, index))
            .collect();
        let aliases: Vec<_> = stream::iter(setting_up)
            .buffered(INDICES_AT_ONCE)
            .try_collect()
            .await?;
        for ((index, plan), alias) in first.iter().zip(aliases) {
            self.note_ready(plan, index, alias);
        }
        for (index, plan) in later {
            self.prepare(&plan, &index).await?;
        }
        self.save().await
    }

    /// Readies the actions' indices. A delete from a missing index is taken out: a versioned one
    /// would create it.
    pub async fn admit(&mut self, actions: &mut Vec<RoutedAction>) -> Result<()> {
        let mut has_needless = false;
        let mut last: Option<&RoutedAction> = None;
        for routed in actions.iter() {
            let (plan, index) = (&routed.plan, &routed.action.address.index);
            if last.is_some_and(|last| {
                Arc::ptr_eq(&last.plan, plan) && Arc::ptr_eq(&last.action.address.index, index)
            }) {
                continue;
            }
            if !self.is_ready(plan, index) {
                if routed.action.verb == Verb::Delete && self.is_missing(index).await? {
                    has_needless = true;
                    continue;
                }
                self.prepare(plan, index).await?;
            }
            last = Some(routed);
        }
        if has_needless {
            actions.retain(|routed| {
                routed.action.version.is_none()
                    || !self.missing.contains(&routed.action.address.index)
            });
        }
        self.save().await
    }

    /// Readies an index for a schema that none of the next actions names.
    pub async fn ensure(&mut self, plan: &Plan, index: &Arc<str>) -> Result<()> {
        if self.is_ready(plan, index) {
            Ok(())
        } else {
            self.prepare(plan, index).await
        }
    }

    fn is_ready(&self, plan: &Plan, index: &str) -> bool {
        self.ready
            .get(&key(plan))
            .is_some_and(|indices| indices.contains(index))
    }

    async fn is_missing(&mut self, index: &Arc<str>) -> Result<bool> {
        let is_known =
            self.missing.contains(index) || self.prepared.iter().any(|(_, name)| name == index);
        if !is_known && !self.client.index_exists(index).await? {
            self.missing.insert(index.clone());
        }
        Ok(self.missing.contains(index))
    }

    async fn prepare(&mut self, plan: &Plan, index: &Arc<str>) -> Result<()> {
        let alias = self.set_up(plan, index).await?;
        self.note_ready(plan, index, alias);
        Ok(())
    }

    /// The cluster's side. Returns the alias that it gave.
    async fn set_up(&self, plan: &Plan, index: &Arc<str>) -> Result<Option<String>> {
        let collection = self.collection(plan);
        let is_first_use = !self.prepared.contains(&(collection, index.clone()));
        if is_first_use {
            self.check_neighbours(plan, collection, index)?;
            self.check_kind(plan, index).await?;
            self.treat_existing_data(plan, collection, index).await?;
        }
        // The fields of lines have no types to map.
        if !is_first_use && plan.route.feed != Feed::Postgres {
            return Ok(None);
        }
        let alias = self.alias_to_give(plan, collection, index).await?;
        let wanted = index_plan(plan, &self.routes, self.client.dialect(), alias.clone());
        self.client.prepare_index(index, &wanted).await?;
        Ok(alias)
    }

    fn note_ready(&mut self, plan: &Plan, index: &Arc<str>, alias: Option<String>) {
        let collection = self.collection(plan);
        self.register(plan, collection, index, alias);
        self.prepared.insert((collection, index.clone()));
        self.missing.remove(index);
        if self.ready.len() >= MOST_PLANS_KEPT {
            self.ready.clear();
        }
        self.ready
            .entry(key(plan))
            .or_default()
            .insert(index.clone());
    }

    /// `run` has made its collections at start; those of a `load` appear with their records.
    fn collection(&self, plan: &Plan) -> Collection {
        let mut state = self.state.lock();
        state
            .collection(plan.route.name(), &plan.schema.origin)
            .unwrap_or_else(|| {
                state.collections.push(CollectionState {
                    route: plan.route.name().to_owned(),
                    table: plan.schema.origin.to_string(),
                    copy: Some(PendingCopy {
                        first: true,
                        ..PendingCopy::default()
                    }),
                    ..CollectionState::default()
                });
                Collection(state.collections.len() - 1)
            })
    }

    /// An index name that comes from a row's values can lead two tables into one index.
    fn check_neighbours(&self, plan: &Plan, collection: Collection, index: &str) -> Result<()> {
        if !plan.route.is_versioned() || plan.route.settings.mapping_type.is_some() {
            return Ok(());
        }
        let marker = plan.route.marker(&plan.schema.origin);
        let state = self.state.lock();
        let table = &state.collections[collection.0].table;
        let is_confused = |other: &IndexState| {
            other.name == index && !other.former && marker.is_none() && other.marker.is_none()
        };
        let mut others = state
            .collections
            .iter()
            .filter(|other| !other.retired && other.table != *table);
        others.find(|other| other.indices.iter().any(is_confused)).map_or(Ok(()), |other| {
            let message = format!("tables `{table}` and `{}` share the index `{index}`, but nothing tells their documents apart", other.table);
            Err(Error::failed(message).with_help("set `table_field` and an `id` that names the table on both routes"))
        })
    }

    async fn check_kind(&self, plan: &Plan, index: &str) -> Result<()> {
        if !plan.route.follows_rows() {
            return Ok(());
        }
        unfit_for_rows(plan.route.mode, index, &self.client.resolve(index).await?)
            .map_or(Ok(()), Err)
    }

    /// Applies `recreate` and `existing_data`, only in a first copy or a `load`, and only before
    /// this pipeline has written what they would remove.
    async fn treat_existing_data(
        &self,
        plan: &Plan,
        collection: Collection,
        index: &str,
    ) -> Result<()> {
        let holds = |collection: &CollectionState| {
            collection.indices.iter().any(|known| known.name == index)
        };
        let (is_due, is_untouched) = {
            let state = self.state.lock();
            let own = &state.collections[collection.0];
            let is_first = own.copy.as_ref().is_some_and(|copy| copy.first);
            let marker = plan.route.marker(&plan.schema.origin);
            let mut all = state.collections.iter().flat_map(|other| &other.indices);
            let has_twin = all.any(|other| other.name == index && other.marker == marker);
            (
                is_first && !holds(own) && !has_twin,
                !state.collections.iter().any(holds),
            )
        };
        let settings = &plan.route.settings;
        let marker = plan.route.marker(&plan.schema.origin);
        if !is_due || !is_untouched && marker.is_none() {
            return Ok(());
        }
        if settings.create_index == CreateIndex::Recreate && is_untouched {
            tracing::info!("recreating the index `{index}`");
            return self.client.delete_index(index).await;
        }
        let scope = Scope {
            index: index.to_owned(),
            marker,
            others: Vec::new(),
        };
        match settings.existing_data {
            ExistingData::Keep if !plan.route.is_versioned() => Ok(()),
            ExistingData::Keep => {
                if let count @ 1.. = self.client.count(&scope).await? {
                    tracing::warn!(
                        "the index `{index}` already holds {count} documents, and those that have no row stay; \
                         `walroute run --resync` removes them"
                    );
                }
                Ok(())
            }
            ExistingData::Delete => self
                .client
                .delete_documents(index, scope.marker.as_ref())
                .await
                .map(drop),
            ExistingData::Error => match self
                .client
                .refresh(&[index])
                .await
                .and(self.client.count(&scope).await)?
            {
                0 => Ok(()),
                count => Err(Error::failed(format!(
                    "the index `{index}` already holds {count} documents"
                ))
                .with_help("empty it, or set `existing_data` to \"keep\" or \"delete\"")),
            },
        }
    }

    fn register(
        &mut self,
        plan: &Plan,
        collection: Collection,
        index: &str,
        alias: Option<String>,
    ) {
        let mut state = self.state.lock();
        let indices = &mut state.collections[collection.0].indices;
        let marker = plan.route.marker(&plan.schema.origin);
        match indices
            .iter_mut()
            .find(|known| known.name == index && known.marker == marker)
        {
            Some(known) if !known.former && alias.is_none() => return,
            Some(known) => (known.former, known.alias) = (false, alias.or(known.alias.take())),
            None => indices.push(IndexState {
                name: index.to_owned(),
                marker,
                alias,
                former: false,
            }),
        }
        self.is_saved = false;
    }

    async fn save(&mut self) -> Result<()> {
        if !self.is_saved {
            self.state.save().await?;
            self.is_saved = true;
        }
        Ok(())
    }
}

fn key(plan: &Plan) -> (usize, u64) {
    (plan.route.number, plan.schema.id())
}

/// Behind an alias that rolls over, an update would make a second document in the newest index.
pub fn unfit_for_rows(mode: Mode, name: &str, resolved: &Resolved) -> Option<Error> {
    let what = match resolved {
        Resolved::Alias(indices) if indices.len() > 1 => "an alias of several indices",
        Resolved::DataStream => "a data stream",
        _ => return None,
    };
    let message = format!(
        "`{name}` is {what}, in which a `{}` route cannot keep one document for each row",
        mode.name()
    );
    Some(Error::failed(message).with_help(
        "derive the index from the row with `time_basis`, and name the alias in `alias`",
    ))
}
