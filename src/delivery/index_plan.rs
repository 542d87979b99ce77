//! What a route wants of an index: its settings, its mappings and its join relations.

use std::sync::Arc;

use crate::config::{CreateIndex, Join, RouteSettings};
use crate::route::{Plan, Route};
use crate::target::{Dialect, IndexPlan, JoinPlan};

/// Before Elasticsearch 6, the mapping that each new type starts from.
const EVERY_TYPE: &str = "_default_";

pub fn index_plan(
    plan: &Plan,
    routes: &[Arc<Route>],
    dialect: Dialect,
    alias: Option<String>,
) -> IndexPlan {
    let settings = &*plan.route.settings;
    // Whichever route reaches a shared index first creates it, as the one that describes it says.
    let template = |settings: &RouteSettings| {
        settings
            .index
            .as_ref()
            .map(|index| index.template.fingerprint())
    };
    let own = template(settings);
    let sharers = routes
        .iter()
        .map(|route| &*route.settings)
        .filter(|other| own.is_some() && template(other) == own);
    let sharers: Vec<&RouteSettings> = [settings].into_iter().chain(sharers).collect();

    let explicit = settings.fields.iter().filter_map(|field| {
        Some((
            field
                .rename
                .clone()
                .unwrap_or_else(|| field.name.text.clone()),
            field.mapping.clone()?,
        ))
    });
    let table_field = settings
        .table_field
        .iter()
        .map(|field| (field.clone(), dialect.exact_text()));
    IndexPlan {
        create: if settings.create_index == CreateIndex::Recreate {
            CreateIndex::IfMissing
        } else {
            settings.create_index
        },
        settings: sharers.iter().find_map(|sharer| sharer.settings.clone()),
        mappings: sharers.iter().find_map(|sharer| sharer.mappings.clone()),
        explicit: explicit.chain(table_field).collect(),
        derived: if settings.derive_mappings {
            plan.field_types()
        } else {
            Vec::new()
        },
        join: settings.join.as_ref().map(|join| join_plan(join, routes)),
        mapping_type: plan.only_type().unwrap_or_else(|| Some(EVERY_TYPE.into())),
        alias,
    }
}

/// The relations of the whole family that a route's join belongs to.
fn join_plan(join: &Join, routes: &[Arc<Route>]) -> JoinPlan {
    let joins = routes
        .iter()
        .filter_map(|route| route.settings.join.as_ref())
        .filter(|other| other.field == join.field);
    let mut unrelated: Vec<(&str, &str)> = joins
        .filter_map(|it| Some((it.parent.as_deref()?, it.name.as_str())))
        .collect();
    unrelated.sort_unstable();
    unrelated.dedup();

    let mut relations = Vec::new();
    let mut relatives = vec![join.name.as_str()];
    while let Some(name) = relatives.pop() {
        for (parent, child) in
            unrelated.extract_if(.., |(parent, child)| *parent == name || *child == name)
        {
            relatives.extend([parent, child]);
            relations.push((parent.to_owned(), child.to_owned()));
        }
    }
    JoinPlan {
        field: join.field.clone(),
        name: join.name.clone(),
        relations,
    }
}
