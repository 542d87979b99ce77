//! Judges a publication that the user has named, which walroute never changes.

use postgres_protocol::escape::escape_identifier;

use super::{ALL_OPERATIONS, Found, INSERTS, Inspection, RoutedTable, table_list};
use crate::error::Error;
use crate::source::postgres::catalog::Table;

pub(super) fn inspect(name: &str, found: Option<&Found>, routed: &[RoutedTable<'_>]) -> Inspection {
    let quoted = escape_identifier(name);
    let inserts_only = !routed.is_empty() && routed.iter().all(RoutedTable::is_inserts_only);
    let operations: &[&str] = if inserts_only {
        &INSERTS
    } else {
        &ALL_OPERATIONS
    };
    let publish = format!("publish = '{}'", operations.join(", "));
    let is_sent = |oid: &u32| found.is_some_and(|found| found.sent.contains(oid));
    let missing: Vec<_> = routed.iter().filter(|it| !is_sent(&it.table.oid)).collect();

    let mut faults = Vec::new();
    let mut fault = |problem: String, help: String| {
        faults.push(Error::failed(format!("publication `{name}` {problem}")).with_help(help));
    };
    // No advice may be SQL that makes the application's updates fail.
    let publishes_changes = match found {
        Some(found) => found.publishes(&["update"]) || found.publishes(&["delete"]),
        None => false,
    };
    let can_add = |table: &Table| table.has_identity || (inserts_only && !publishes_changes);
    for table in missing
        .iter()
        .filter(|it| it.append_only && !can_add(it.table))
    {
        let origin = &table.table.schema.origin;
        fault(
            format!("cannot safely hold table `{origin}`, which has no replica identity"),
            (table.table.identity_fault().and_then(Error::help))
                .unwrap_or_default()
                .into(),
        );
    }
    let mut addable: Vec<&Table> = missing
        .iter()
        .map(|it| it.table)
        .filter(|it| can_add(it))
        .collect();
    let list = |tables: &[&Table]| table_list(tables.iter().map(|table| table.quoted_name()));

    if let Some(found) = found {
        let alter = format!("run: ALTER PUBLICATION {quoted}");
        if !found.publishes(operations) {
            let unpublished = operations.iter().filter(|it| !found.publishes(&[it]));
            let unpublished = unpublished.copied().collect::<Vec<_>>().join(" or ");
            fault(
                format!("does not publish {unpublished}"),
                format!(
                    "once each of its tables has a replica identity, {alter} SET (publish = '{}');",
                    ALL_OPERATIONS.join(", ")
                ),
            );
        }
        if !found.via_root && routed.iter().any(|it| it.table.partitioned) {
            fault(
                "sends a partitioned table's changes under its partitions' names".into(),
                format!("{alter} SET (publish_via_partition_root = true);"),
            );
            addable.retain(|table| !table.leaves.iter().any(|leaf| is_sent(&leaf.oid)));
        }
        for table in addable.extract_if(.., |table| table.ancestors.iter().any(is_sent)) {
            let origin = &table.schema.origin;
            fault(
                format!("sends the changes of partition `{origin}` under its parent's name"),
                "route the partitioned table instead".into(),
            );
        }
        if let Some(tables) = list(&addable) {
            let names: Vec<_> = addable
                .iter()
                .map(|it| format!("`{}`", it.schema.origin))
                .collect();
            fault(
                format!("does not hold {}", names.join(", ")),
                format!("{alter} ADD {tables};"),
            );
        }
    } else {
        let tables = list(&addable).map_or_else(String::new, |tables| format!(" FOR {tables}"));
        fault(
            "does not exist".into(),
            format!(
                "leave `publication` out of [source] to have walroute make its own, or run: \
                 CREATE PUBLICATION {quoted}{tables} WITH ({publish}, publish_via_partition_root = true);"
            ),
        );
    }
    Inspection {
        missing: missing.iter().map(|it| it.table.oid).collect(),
        faults,
        ..Inspection::default()
    }
}
