//! What can be known to go wrong before the first record: routes held against their tables.

use std::sync::Arc;

use postgres_protocol::escape::escape_identifier;

use super::{Feed, Plan, Route, Router, sharing};
use crate::config::{Expression, IdSetting, Mode, Name, Part, Property, RouteSettings};
use crate::error::did_you_mean;
use crate::finding::{Finding, Topic};
use crate::record::{Origin, Schema};
use crate::{Error, Result};

/// Names that the cluster keeps for itself.
pub const METADATA_FIELDS: [&str; 9] = [
    "_id",
    "_index",
    "_source",
    "_routing",
    "_type",
    "_version",
    "_seq_no",
    "_field_names",
    "_ignored",
];

/// The checks that need no table.
pub(super) fn settings(route: &Route) -> Result<()> {
    let settings = &route.settings;
    if route.feed != Feed::Postgres
        && route.follows_rows()
        && !matches!(settings.id, IdSetting::Given(_))
    {
        let message = format!(
            "a `{}` route needs an `id` for records from files",
            route.mode.name()
        );
        return Err(settings.span.error(
            message,
            Some("name the key's fields, as in `id = [\"id\"]`".into()),
        ));
    }
    if settings.parent_id.is_some() && settings.join.is_none() && !route.legacy_parent {
        let help = "add `join = { field = \"relation\", name = \"child\", parent = \"parent\" }`, \
                    or use `routing` to only place documents together";
        return Err(settings.span.error(
            "`parent_id` needs `join` on this cluster",
            Some(help.into()),
        ));
    }
    Ok(())
}

/// Holds every route against the tables that it takes. `can_locate` says whether the cluster can
/// look an address up.
pub fn validate(router: &mut Router, tables: &[Arc<Schema>], can_locate: bool) -> Vec<Finding> {
    let plans: Vec<Arc<Plan>> = tables
        .iter()
        .flat_map(|schema| router.plans(schema).to_vec())
        .collect();
    let mut findings = Vec::new();
    for route in router.routes() {
        let plans: Vec<&Plan> = plans
            .iter()
            .map(Arc::as_ref)
            .filter(|plan| plan.route.number == route.number)
            .collect();
        let unknown = unknown_columns(&route.settings, &plans);
        for plan in plans.iter().filter(|_| unknown.is_empty()) {
            findings.extend(
                document_names(plan)
                    .err()
                    .map(|it| Topic::Columns.problem(it)),
            );
            findings.extend(
                index_name(plan)
                    .err()
                    .map(|it| Topic::IndexNames.problem(it)),
            );
            findings.extend(identity(plan, can_locate));
        }
        findings.extend(unknown.into_iter().map(|it| Topic::Columns.problem(it)));
    }
    findings.extend(sharing::findings(&plans));
    findings
}

fn unknown_columns(settings: &RouteSettings, plans: &[&Plan]) -> Vec<Error> {
    let lacking = |name: &str, in_any_will_do: bool| {
        let mut without = plans
            .iter()
            .filter(|plan| plan.schema.position(name).is_none());
        let plan = without
            .next()
            .filter(|_| !in_any_will_do || without.count() + 1 == plans.len())?;
        let message = format!("table `{}` has no column `{name}`", plan.schema.origin);
        Some((
            message,
            did_you_mean(
                name,
                plans
                    .iter()
                    .flat_map(|plan| plan.schema.names())
                    .filter(|it| *it != name),
            ),
        ))
    };
    let name_problem = |name: &Name, in_any_will_do| {
        lacking(&name.text, in_any_will_do).map(|(message, help)| name.span.error(message, help))
    };

    let id = match &settings.id {
        IdSetting::Given(part) => Some(part),
        _ => None,
    };
    let parts = [
        id,
        settings.parent_id.as_ref(),
        settings.routing.as_ref(),
        settings.mapping_type.as_ref(),
    ];
    let mut problems = Vec::new();
    let mut expressions: Vec<&Expression> = [
        &settings.filter,
        &settings.index,
        &settings.time_basis,
        &settings.operation,
    ]
    .into_iter()
    .flatten()
    .collect();
    for part in parts.into_iter().flatten() {
        match part {
            Part::Template(expression) => expressions.push(expression),
            Part::Fields(names) => {
                problems.extend(names.iter().filter_map(|name| name_problem(name, false)))
            }
        }
    }
    let values = settings
        .fields
        .iter()
        .filter_map(|field| field.value.as_ref());
    for property in values.chain(settings.action_properties.iter().map(|(_, value)| value)) {
        if let Property::Computed(expression) = property {
            expressions.push(expression);
        }
    }
    for expression in expressions {
        for field in expression
            .template
            .field_references()
            .filter(|field| !field.optional)
        {
            let problem = lacking(field.name, false);
            problems.extend(
                problem.map(|(message, help)| expression.error(field.span.clone(), message, help)),
            );
        }
    }

    let shaped = settings
        .fields
        .iter()
        .filter(|field| field.value.is_none())
        .map(|field| &field.name);
    let listed = settings
        .include
        .iter()
        .flatten()
        .chain(&settings.exclude)
        .chain(shaped);
    problems.extend(listed.filter_map(|name| name_problem(name, true)));
    problems
}

fn document_names(plan: &Plan) -> Result<()> {
    let table = &plan.schema.origin;
    let (name, message) = match (
        &plan.document.clash,
        plan.document
            .names()
            .find(|it| METADATA_FIELDS.contains(it)),
    ) {
        (Some(name), _) => (
            name.as_str(),
            format!("the documents of `{table}` would have two fields named `{name}`"),
        ),
        (_, Some(name)) => (
            name,
            format!("`{name}` of `{table}` is a name that the cluster keeps for itself"),
        ),
        (None, None) => return Ok(()),
    };
    let help = format!("exclude the column, or rename it with `fields.\"{name}\".rename`");
    Err(plan.route.settings.span.error(message, Some(help)))
}

fn index_name(plan: &Plan) -> Result<()> {
    let Some(Err(fault)) = plan.only_index() else {
        return Ok(());
    };
    let message = format!("table `{}` has no usable {fault}", plan.schema.origin);
    Err(plan
        .route
        .settings
        .span
        .error(message, Some("set `index` to a valid name".into())))
}

/// Whether the route can find a row's document again from what Postgres sends of the old row.
fn identity(plan: &Plan, can_locate: bool) -> Option<Finding> {
    let (schema, route) = (&plan.schema, &plan.route);
    let table = &schema.origin;
    let quoted = quoted(table);
    if schema.key.is_empty()
        && route.mode != Mode::Append
        && matches!(route.settings.id, IdSetting::Default)
    {
        return Some(Topic::Identity.problem(missing_key(table)));
    }

    let needed = if route.is_versioned() && can_locate {
        &plan.address.id_fields
    } else {
        &plan.address.fields
    };
    let field = needed
        .iter()
        .map(|field| &schema.fields[*field])
        .find(|field| !field.in_identity)?;
    let help = match field.generated {
        true => "use the columns that it is generated from".to_owned(),
        false => format!(
            "run `ALTER TABLE {quoted} REPLICA IDENTITY FULL`, also on each partition if it has any"
        ),
    };
    let error = |consequence: &str| {
        let message = format!(
            "route `{}` addresses documents by `{}`, which is outside the replica identity of `{table}`, so {consequence}",
            route.name(),
            field.name
        );
        Error::failed(message).with_help(help)
    };
    match route.mode {
        Mode::Append if schema.fields.iter().all(|field| !field.in_identity) => None,
        Mode::Append => Some(Topic::Identity.warning(error("its deletes cannot be routed"))),
        _ if !plan.address.is_repeatable => None,
        _ => Some(
            Topic::Identity.problem(error("an update or a delete could not find its document")),
        ),
    }
}

pub fn missing_key(table: &Origin) -> Error {
    Error::failed(format!("table `{table}` has no primary key")).with_help(format!(
        "give it one with `ALTER TABLE {} ADD PRIMARY KEY (...)`, or keep a log of its rows with `mode = \"append\"`",
        quoted(table)
    ))
}

fn quoted(table: &Origin) -> String {
    format!(
        "{}.{}",
        escape_identifier(table.schema_or_public()),
        escape_identifier(table.table.as_deref().unwrap_or_default())
    )
}
