//! A column that a mirror reads, and that its table has lost since the start.
//!
//! No record could be routed then. Each update would take its row's document away, and a delete
//! whose id cannot be computed would leave one behind, so the stream stops before the first of them.
//!
//! Guarded by `schema_changes::losing_a_column_that_the_route_reads_stops_the_run_and_spares_the_documents`.

use crate::Error;
use crate::config::{Expression, IdSetting, Part, Property, RouteSettings};
use crate::route::Plan;

pub fn lost_column(plan: &Plan) -> Option<Error> {
    let mut needed = needed_columns(&plan.route.settings).into_iter();
    let column =
        needed.find(|name| plan.route.is_versioned() && plan.schema.position(name).is_none())?;
    let (table, route) = (&plan.schema.origin, plan.route.name());
    let message =
        format!("a change to `{table}` has no column `{column}`, which route `{route}` reads");
    let help = format!(
        "make the route fit the table as it is now, then run `walroute run --resync '{route}'`"
    );
    Some(Error::failed(message).with_help(help))
}

fn needed_columns(settings: &RouteSettings) -> Vec<&str> {
    let expressions = [&settings.filter, &settings.index, &settings.time_basis];
    let mut expressions: Vec<&Expression> = expressions.into_iter().flatten().collect();
    let mut columns = Vec::new();
    let id = match &settings.id {
        IdSetting::Given(part) => Some(part),
        _ => None,
    };
    let others = [
        &settings.parent_id,
        &settings.routing,
        &settings.mapping_type,
    ];
    for part in others.into_iter().flatten().chain(id) {
        match part {
            Part::Template(expression) => expressions.push(expression),
            Part::Fields(names) => columns.extend(names.iter().map(|name| name.text.as_str())),
        }
    }
    for field in &settings.fields {
        if let Some(Property::Computed(expression)) = &field.value {
            expressions.push(expression);
        }
    }
    let references = expressions
        .into_iter()
        .flat_map(|it| it.template.field_references());
    columns.extend(references.filter(|it| !it.optional).map(|it| it.name));
    columns
}
