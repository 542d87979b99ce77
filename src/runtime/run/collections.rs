//! The expression file held against the state: what is new, what has changed, and what to copy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::Resync;
use crate::action::Version;
use crate::config::IdSetting;
use crate::engine::state::{CollectionState, IndexState, PendingCopy, State};
use crate::route::Route;
use crate::runtime::preflight::SourceCatalog;
use crate::{Error, Result};

/// A route and a table that it takes now.
pub struct Wanted {
    pub route: Arc<Route>,
    pub table: String,
    pub table_oid: u32,
    pub key: Vec<i16>,
    pub deferrable_keys: usize,
    pub composites: BTreeMap<i16, Vec<String>>,
    /// The table is not in the publication, so the stream may have missed its changes.
    pub is_unpublished: bool,
}

pub struct Start<'a> {
    pub resync: Option<&'a Resync>,
    /// `snapshot = "initial"`.
    pub copies: bool,
    /// Above every version that the pipeline has used.
    pub version: Version,
}

pub fn wanted(survey: &SourceCatalog, routes: &[Arc<Route>]) -> Vec<Wanted> {
    let mut wanted = Vec::new();
    for table in &survey.tables {
        let routes = routes.iter();
        let takers = routes.filter(|route| route.settings.matches(&table.schema.origin));
        wanted.extend(takers.map(|route| Wanted {
            route: route.clone(),
            table: table.schema.origin.to_string(),
            table_oid: table.oid,
            key: table.key_numbers(),
            deferrable_keys: usize::from(table.deferrable_key)
                + match route.settings.id {
                    IdSetting::Given(_) => table.deferrable_uniques.len(),
                    _ => 0,
                },
            composites: table.composites(),
            is_unpublished: survey.publication.missing.contains(&table.oid),
        }));
    }
    wanted
}

pub fn reconcile(state: &mut State, wanted: &[Wanted], start: &Start) -> Result<()> {
    let is_first_start = state.collections.is_empty();
    follow_renamed_routes(state, wanted);
    let is_asked =
        |it: &Wanted| (start.resync).is_some_and(|resync| resync.covers(it.route.name()));
    let changed = wanted.iter().filter(|it| is_outdated(state, it));
    if changed.clone().any(|it| !is_asked(it)) {
        return Err(changed_routes(changed.map(|it| it.route.name()).collect()));
    }
    let mut recopied = Vec::new();
    for it in wanted {
        let is_asked = is_asked(it);
        let mut gap = None;
        let mut needs_sweep = false;
        match find(state, it) {
            Some(collection) => gap = update(collection, it),
            None => {
                add(state, it, start.copies || is_asked, is_first_start);
                // The copy passes over the changes before it, so what another route left has to be swept.
                let has_forerunner = (state.collections.iter())
                    .any(|other| other.table == it.table && !is_wanted(other, wanted));
                // And a route that does not pass over them would remove this one's documents.
                let has_twin = !is_first_start
                    && (wanted.iter()).any(|other| may_share_an_index(state, it, other));
                needs_sweep = has_forerunner || has_twin;
            }
        }
        if inherit_from_old_name(state, it, wanted) {
            gap = Some("has been renamed");
        }
        if let (Some(gap), false) = (gap, is_asked) {
            let remedy = if start.copies {
                "it is copied again"
            } else {
                "`walroute run --resync` brings what was missed"
            };
            tracing::warn!("table `{}` {gap}; {remedy}", it.table);
        }
        if is_asked || start.copies && (needs_sweep || gap.is_some()) {
            recopied.push(it);
        }
    }

    for collection in state
        .collections
        .iter_mut()
        .filter(|it| !it.retired && !is_wanted(it, wanted))
    {
        tracing::info!(
            "route `{}` no longer takes table `{}`; its documents stay",
            collection.route,
            collection.table
        );
        (collection.retired, collection.copy) = (true, None);
    }
    // A sweep cannot tell two routes of one table apart in one index, so both are copied again.
    let twins: Vec<_> = wanted
        .iter()
        .filter(|it| {
            recopied
                .iter()
                .any(|other| may_share_an_index(state, it, other))
        })
        .collect();
    for it in recopied.into_iter().chain(twins) {
        state.copies.remove(&it.table_oid);
        if let Some(collection) = find(state, it) {
            let first = collection.copy.as_ref().is_some_and(|copy| copy.first);
            let sweep_below = it.route.is_versioned().then_some(start.version);
            collection.copy = Some(PendingCopy {
                first,
                sweep_below,
                started: false,
            });
        }
    }
    let State {
        collections,
        copies,
        ..
    } = state;
    copies.retain(|table, _| {
        collections
            .iter()
            .any(|it| it.table_oid == *table && it.copy.is_some())
    });
    Ok(())
}

fn add(state: &mut State, it: &Wanted, copies: bool, is_first_start: bool) {
    let copy = PendingCopy {
        first: is_first_start,
        ..PendingCopy::default()
    };
    let mut collection = CollectionState {
        route: it.route.name().to_owned(),
        table: it.table.clone(),
        copy: copies.then_some(copy),
        ..CollectionState::default()
    };
    describe(&mut collection, it);
    state.collections.push(collection);
    if copies {
        state.copies.remove(&it.table_oid);
    }
}

/// Returns why the stream alone would not keep the collection right.
fn update(collection: &mut CollectionState, it: &Wanted) -> Option<&'static str> {
    let is_changed = collection.fingerprint != it.route.settings.fingerprint;
    let has_written = has_written(collection);
    let is_mirror = it.route.is_versioned();
    let has_other_attributes = (it.composites.iter()).any(|(column, now)| {
        collection
            .composites
            .get(column)
            .is_some_and(|it| it != now)
    });
    let gap = match () {
        () if collection.retired => Some("was not routed for a while"),
        () if collection.table_oid != it.table_oid => Some("has been created again"),
        () if is_mirror && collection.key != it.key => Some("has had another key or identity"),
        () if is_mirror && !is_changed && collection.deferrable_keys != it.deferrable_keys => {
            Some("has gained or lost a deferrable constraint")
        }
        () if it.route.follows_rows() && has_other_attributes => {
            Some("has a column whose composite type was altered")
        }
        () if it.is_unpublished && has_written => Some("was missing from the publication"),
        () => None,
    };
    for index in &mut collection.indices {
        index.former |= is_changed;
    }
    if collection.table_oid != it.table_oid {
        collection.shape = Default::default();
    }
    describe(collection, it);
    gap
}

fn has_written(collection: &CollectionState) -> bool {
    collection.records > 0 || collection.copy.as_ref().is_none_or(|copy| copy.started)
}

/// Whether the route has changed since it wrote the table's documents.
fn is_outdated(state: &State, it: &Wanted) -> bool {
    state.collections.iter().any(|old| {
        is(old, it)
            && old.fingerprint != it.route.settings.fingerprint
            && has_written(old)
            && !old.retired
    })
}

fn describe(collection: &mut CollectionState, it: &Wanted) {
    collection.fingerprint = it.route.settings.fingerprint.clone();
    collection.table_oid = it.table_oid;
    collection.key = it.key.clone();
    collection.deferrable_keys = it.deferrable_keys;
    collection.composites = it.composites.clone();
    collection.retired = false;
}

/// A renamed table takes over the indices that the route wrote under its old name, so that they are
/// swept. Indices that are named after the table stay behind as they are.
fn inherit_from_old_name(state: &mut State, it: &Wanted, wanted: &[Wanted]) -> bool {
    let settings = &it.route.settings;
    if (settings.index.as_ref()).is_none_or(|index| index.template.uses().origin) {
        return false;
    }
    let is_old_name = |old: &&mut CollectionState| {
        (old.table_oid == it.table_oid && old.table != it.table && !is_wanted(old, wanted))
            && (old.route == it.route.name() || old.fingerprint == settings.fingerprint)
    };
    let inherited: Vec<_> = (state.collections.iter_mut().filter(is_old_name))
        .flat_map(|old| std::mem::take(&mut old.indices))
        .collect();
    let Some(heir) = find(state, it).filter(|_| !inherited.is_empty()) else {
        return false;
    };
    for index in inherited {
        let is_same = |own: &IndexState| (&own.name, &own.marker) == (&index.name, &index.marker);
        if !heir.indices.iter().any(is_same) {
            heir.indices.push(IndexState {
                former: true,
                ..index
            });
        }
    }
    true
}

fn find<'a>(state: &'a mut State, wanted: &Wanted) -> Option<&'a mut CollectionState> {
    state
        .collections
        .iter_mut()
        .find(|collection| is(collection, wanted))
}

fn is(collection: &CollectionState, wanted: &Wanted) -> bool {
    collection.route == wanted.route.name() && collection.table == wanted.table
}

fn is_wanted(collection: &CollectionState, wanted: &[Wanted]) -> bool {
    wanted.iter().any(|it| is(collection, it))
}

/// A route's default name is its list of tables, so adding a table renames it.
fn follow_renamed_routes(state: &mut State, wanted: &[Wanted]) {
    for it in wanted {
        if find(state, it).is_some() {
            continue;
        }
        let mut unwanted: Vec<_> = state
            .collections
            .iter_mut()
            .filter(|old| !old.retired && old.table == it.table && !is_wanted(old, wanted))
            .collect();
        unwanted.sort_by_key(|old| old.fingerprint != it.route.settings.fingerprint);
        if let Some(old) = unwanted
            .first_mut()
            .filter(|old| old.fingerprint == it.route.settings.fingerprint)
        {
            old.route = it.route.name().to_owned();
        }
    }
}

fn may_share_an_index(state: &State, one: &Wanted, other: &Wanted) -> bool {
    let indices = |wanted| {
        state
            .collections
            .iter()
            .find(|it| is(it, wanted))
            .map_or(&[][..], |it| &it.indices)
    };
    let (ones, others) = (indices(one), indices(other));
    let template = |wanted: &Wanted| {
        wanted
            .route
            .settings
            .index
            .as_ref()
            .map(|index| index.template.fingerprint())
    };
    one.table == other.table
        && one.route.number != other.route.number
        && other.route.is_versioned()
        && (template(one) == template(other)
            || ones
                .iter()
                .any(|it| others.iter().any(|other| other.name == it.name)))
}

fn changed_routes(names: BTreeSet<&str>) -> Error {
    let names = Vec::from_iter(names);
    let message = match names.as_slice() {
        [name] => {
            format!("route `{name}` has changed, so the documents that it wrote no longer match it")
        }
        _ => format!(
            "routes `{}` have changed, so the documents that they wrote no longer match them",
            names.join("`, `")
        ),
    };
    Error::failed(message).with_help(format!(
        "rewrite them in place with `walroute run --resync '{}'`, or build them beside the old ones: \
         a new pipeline `name` and `index`, with `alias` and `alias_mode = \"exclusive\"`",
        names.join("' --resync '")
    ))
}
