//! Columns that a mirror needs, and that the stream has stopped sending since the start.
//!
//! Without a column that the route reads, each update would take its row's document away. Without
//! the old values of the id, a delete or a change of id would leave a document behind. So the stream
//! stops before the first such record.
//!
//! Guarded by `schema_changes::losing_a_column_that_the_route_reads_stops_the_run_and_spares_the_documents`
//! and `schema_changes::an_identity_that_no_longer_holds_the_id_stops_the_run`.

use crate::Error;
use crate::config::{Expression, IdSetting, Part, Property};
use crate::route::Plan;

/// Why no record of the plan's schema can be routed.
pub fn lost_column(plan: &Plan) -> Option<Error> {
    let settings = &plan.route.settings;
    let values = settings
        .fields
        .iter()
        .filter_map(|field| match &field.value {
            Some(Property::Computed(expression)) => Some(expression),
            _ => None,
        });
    let expressions = [&settings.filter, &settings.index, &settings.time_basis];
    let parts = [
        &settings.parent_id,
        &settings.routing,
        &settings.mapping_type,
    ];
    let column = (expressions.into_iter().flatten().chain(values))
        .flat_map(required_by)
        .chain(
            parts
                .into_iter()
                .flatten()
                .chain(given_id(plan))
                .flat_map(columns_of),
        )
        .find(|name| plan.route.is_versioned() && plan.schema.position(name).is_none())?;
    let (table, route) = (&plan.schema.origin, plan.route.name());
    let message =
        format!("a change to `{table}` has no column `{column}`, which route `{route}` reads");
    let help = format!(
        "make the route fit the table as it is now, then run `walroute run --resync '{route}'`"
    );
    Some(Error::failed(message).with_help(help))
}

/// Why an update or a delete of the plan's schema could not find its document.
pub fn lost_identity(plan: &Plan) -> Option<Error> {
    let places = match &plan.route.settings.id {
        _ if !plan.route.is_versioned() => return None,
        IdSetting::Given(id) => (columns_of(id).into_iter())
            .filter_map(|name| plan.schema.position(name))
            .collect(),
        _ => plan.schema.key.clone(),
    };
    let mut fields = places.into_iter().map(|place| &plan.schema.fields[place]);
    let field = fields.find(|field| !field.in_identity)?;
    let (table, route, column) = (&plan.schema.origin, plan.route.name(), &field.name);
    let message = format!(
        "a change to `{table}` lacks the old value of `{column}`, of which route `{route}` makes its ids"
    );
    let help = format!(
        "give the table and each of its partitions REPLICA IDENTITY FULL, then run `walroute run --resync '{route}'`"
    );
    Some(Error::failed(message).with_help(help))
}

pub fn given_id(plan: &Plan) -> Option<&Part> {
    match &plan.route.settings.id {
        IdSetting::Given(part) => Some(part),
        _ => None,
    }
}

fn columns_of(part: &Part) -> Vec<&str> {
    match part {
        Part::Template(expression) => required_by(expression).collect(),
        Part::Fields(names) => names.iter().map(|name| name.text.as_str()).collect(),
    }
}

fn required_by(expression: &Expression) -> impl Iterator<Item = &str> {
    let references = expression.template.field_references();
    references.filter(|it| !it.optional).map(|it| it.name)
}
