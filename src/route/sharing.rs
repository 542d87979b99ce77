//! Routes held against each other: tables that share an index, and children and their parents.

use std::sync::Arc;

use foldhash::HashMap;

use super::Plan;
use crate::action::Marker;
use crate::config::{IdSetting, Mode, Part, RouteSettings};
use crate::finding::{Finding, Topic};
use crate::record::FieldType;
use crate::{Error, Result};

pub(super) fn findings(plans: &[Arc<Plan>]) -> Vec<Finding> {
    let mut findings = shared_indices(plans);
    let orphans = plans
        .iter()
        .filter_map(|plan| apart_from_parent(plan, plans));
    findings.extend(orphans.map(|it| Topic::IndexNames.warning(it)));
    findings
}

/// Names that depend on a row's values are checked when they are first written.
fn shared_indices(plans: &[Arc<Plan>]) -> Vec<Finding> {
    let mut by_index: HashMap<Arc<str>, Vec<&Plan>> = HashMap::default();
    let mut problems = Vec::new();
    for plan in plans {
        let Ok(index) = plan.index_of_no_row() else {
            continue;
        };
        let sharers = by_index.entry(index.clone()).or_default();
        let problem = (sharers.iter()).find_map(|other| sharing(other, plan, &index).err());
        let warning = || sharers.iter().find_map(|other| like_ids(other, plan));
        problems.extend(match problem {
            Some(problem) => Some(
                Topic::IndexNames
                    .problem(problem)
                    .of_route(plan.route.name())
                    .of_table(&plan.schema.origin),
            ),
            None => warning().map(|it| Topic::IndexNames.warning(it)),
        });
        sharers.push(plan);
    }
    problems
}

fn sharing(first: &Plan, second: &Plan, index: &str) -> Result<()> {
    let plans = [first, second];
    let (one, other) = (&first.schema.origin, &second.schema.origin);
    if one == other || plans.iter().all(|plan| plan.route.mode == Mode::Append) {
        return Ok(());
    }
    let index = if second.only_index().is_some() {
        format!("the index `{index}`")
    } else {
        "their indices".into()
    };
    let problem = |plan: &Plan, lack: &str, help: &str| {
        let message = format!("tables `{one}` and `{other}` share {index}, but {lack}");
        Err(plan.route.settings.span.error(message, Some(help.into())))
    };
    let markers = plans.map(|plan| plan.route.marker(&plan.schema.origin));
    let has_types = plans
        .iter()
        .all(|plan| plan.route.settings.mapping_type.is_some() && plan.route.legacy_parent);
    if !has_types && (markers[0] == markers[1] || markers.contains(&None)) {
        let plan = if markers[0].is_none() { first } else { second };
        let help =
            "give each an `index` of its own, or set `table_field = \"table\"` or `join` on both";
        return problem(plan, "nothing tells their documents apart", help);
    }
    let has_default_id = |plan: &&Plan| {
        matches!(plan.route.settings.id, IdSetting::Default) && plan.route.mode != Mode::Append
    };
    match plans.into_iter().find(has_default_id) {
        Some(plan) if !has_types => problem(
            plan,
            "their keys could collide as ids",
            "set an id such as `id = \"${table_name}-${primary_key}\"`",
        ),
        _ => Ok(()),
    }
}

/// No error, since the tables may draw their keys from one sequence.
fn like_ids(first: &Plan, second: &Plan) -> Option<Error> {
    let (one, other) = (&first.schema.origin, &second.schema.origin);
    let are_alike = match (&first.route.settings.id, &second.route.settings.id) {
        (IdSetting::Given(Part::Fields(one)), IdSetting::Given(Part::Fields(other))) => {
            one.len() == other.len()
        }
        (IdSetting::Given(Part::Template(one)), IdSetting::Given(Part::Template(other))) => {
            let uses = one.template.uses();
            one.template.fingerprint() == other.template.fingerprint()
                && !uses.origin
                && !uses.volatile
        }
        _ => false,
    };
    let has_own_types = second.route.legacy_parent && second.route.settings.mapping_type.is_some();
    let is_safe = one == other || has_own_types || may_be_uuid(second);
    (are_alike && !is_safe).then(|| {
        let message = format!(
            "tables `{one}` and `{other}` share an index and make their ids alike, so rows with equal keys overwrite each other"
        );
        let help = "unless their keys never meet, set an id such as `id = \"${table_name}-${primary_key}\"`";
        second.route.settings.span_of("id").error(message, Some(help.into()))
    })
}

/// A route whose indices other pipelines write too.
pub(super) fn pipeline_findings(plan: &Plan) -> Option<Finding> {
    let (settings, table) = (&plan.route.settings, &plan.schema.origin);
    let Marker { field, value } = settings.pipeline_marker.as_ref()?;
    let error = |message, help| {
        settings
            .span_of("pipeline_field")
            .error(message, Some(help))
    };
    if plan.schema.position(field).is_some() {
        let message = format!("`pipeline_field` would replace the column `{field}` of `{table}`");
        return Some(Topic::Columns.problem(error(message, "choose another name".into())));
    }
    let has_default_id =
        matches!(settings.id, IdSetting::Default) && plan.route.mode != Mode::Append;
    (has_default_id && !may_be_uuid(plan)).then(|| {
        let message = format!(
            "a row of `{table}` overwrites the document of another pipeline's row with the same key"
        );
        let help = format!("unless their keys never meet, set `id = \"{value}-${{primary_key}}\"`");
        Topic::IndexNames.warning(error(message, help))
    })
}

fn may_be_uuid(plan: &Plan) -> bool {
    let mut fields = plan.address.id_fields.iter();
    fields.any(|field| plan.schema.fields[*field].kind == FieldType::Keyword)
}

/// A child is routed by its parent's id, which finds the parent's shard only if nothing else has
/// placed the parent.
pub(super) fn families(routes: &[Arc<RouteSettings>]) -> Result<()> {
    for child in routes.iter().filter(|route| route.routing.is_none()) {
        let Some(join) = &child.join else { continue };
        let is_placed_parent = |route: &&Arc<RouteSettings>| {
            let own = route.join.as_ref().filter(|it| it.field == join.field);
            own.is_some_and(|it| join.parent.as_ref() == Some(&it.name))
                && (route.routing.is_some() || route.parent_id.is_some())
        };
        if let Some(parent) = routes.iter().find(is_placed_parent) {
            let (placed_by, value) = match parent.routing {
                Some(_) => ("its `routing`", "that same value"),
                None => ("its own parent", "the id of the family's root"),
            };
            let message = format!(
                "route `{}` needs `routing`: its parent, route `{}`, is placed by {placed_by}, so on several shards no join would find the children",
                child.name, parent.name
            );
            let help = format!("set `routing` to {value}");
            return Err(child.span_of("join").error(message, Some(help)));
        }
    }
    Ok(())
}

/// Parents that no route writes may come from elsewhere.
fn apart_from_parent(child: &Plan, plans: &[Arc<Plan>]) -> Option<Error> {
    let settings = &child.route.settings;
    let parent = settings.join.as_ref()?.parent.as_ref()?;
    let index = child.only_index()?.ok()?;
    let is_parent = |plan: &&Arc<Plan>| {
        (plan.route.settings.join.as_ref()).is_some_and(|it| it.name == *parent)
    };
    let homes = plans
        .iter()
        .filter(is_parent)
        .map(|plan| plan.only_index()?.ok());
    let homes: Vec<_> = homes.collect::<Option<_>>()?;
    let home = homes.first().filter(|_| !homes.contains(&index))?;
    let message = format!(
        "route `{}` writes children to `{index}`, but their parents `{parent}` are in `{home}`, so no join finds them",
        child.route.name()
    );
    let help =
        format!("set `index = \"{home}\"`; a grandchild also sets `routing` to its root's id");
    Some(settings.span_of("join").error(message, Some(help)))
}
