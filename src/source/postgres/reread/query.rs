//! The SQL that finds rows by key.

use postgres_protocol::escape::{escape_identifier, escape_literal};

use crate::error::{Error, Result};
use crate::source::postgres::catalog::{Column, Table};
use crate::source::postgres::rows::select_list;

/// The current columns that `by` means. The names may be older or newer than either description.
pub(super) fn follow<'a>(
    first: &Table,
    current: &'a Table,
    by: &[String],
) -> Result<Vec<&'a Column>> {
    let find = |(place, name): (usize, &String)| {
        // A key that was moved to a new column under its old name is still the key.
        let in_key = current.key_columns().find(|column| column.name == *name);
        let number = first.column(name).map(|column| column.number);
        let renamed = || current.columns.iter().find(|it| Some(it.number) == number);
        let is_lost_key = number.is_none() && by.len() == current.schema.key.len();
        let found = (in_key.or_else(renamed))
            .or_else(|| current.column(name))
            .or_else(|| current.key_columns().nth(place).filter(|_| is_lost_key));
        found.ok_or_else(|| {
            let table = &first.schema.origin;
            Error::failed(format!(
                "table `{table}` no longer has column `{name}`, which identified its rows"
            ))
            .with_help("`walroute run --resync` copies the table again under its new key")
        })
    };
    by.iter().enumerate().map(find).collect()
}

/// Each row comes after the index of its key, because equal values can be spelled in several ways.
pub(super) fn copy(table: &Table, by: &[&Column], keys: &[Vec<&[u8]>]) -> String {
    let mut values = String::new();
    for (index, key) in keys.iter().enumerate() {
        values.push_str(if index == 0 { "(" } else { ",(" });
        values.push_str(itoa::Buffer::new().format(index));
        for (value, column) in key.iter().zip(by) {
            values.push(',');
            values.push_str(&literal(value));
            // The first row gives the others their types.
            if index == 0 {
                values.push_str("::");
                values.push_str(&column.comparison.sql_type);
            }
        }
        values.push(')');
    }
    let equal = |(column, number): (&&Column, usize)| {
        let (name, how) = (escape_identifier(&column.name), &column.comparison);
        format!(
            "t.{name}::{} {} k.column{number}",
            how.sql_type, how.operator
        )
    };
    format!(
        "COPY (SELECT k.column1, t.* FROM (VALUES {values}) k
               JOIN (SELECT {} FROM {} WHERE {}) t ON {}) TO STDOUT",
        select_list(table, None),
        table.own_rows(),
        table.row_filter.as_deref().unwrap_or("true"),
        by.iter()
            .zip(2..)
            .map(equal)
            .collect::<Vec<_>>()
            .join(" AND ")
    )
}

/// A database in SQL_ASCII can hold bytes that are no text; any other refuses them as a value.
fn literal(value: &[u8]) -> String {
    match str::from_utf8(value) {
        Ok(text) if !text.contains('\0') => escape_literal(text),
        _ => {
            let bytes: Vec<_> = value.iter().map(|byte| format!("\\x{byte:02x}")).collect();
            format!("E'{}'", bytes.concat())
        }
    }
}

pub(super) fn wrong_width(table: &Table, by: &[String]) -> Error {
    let table = &table.schema.origin;
    Error::usage(match by {
        [] => format!("table `{table}` has no key to find a row by"),
        _ => format!(
            "a key of table `{table}` is one value for each of: {}",
            by.join(", ")
        ),
    })
}

pub(super) fn bad_key(table: &Table, by: &[&Column]) -> Error {
    let columns: Vec<_> = by
        .iter()
        .map(|it| format!("`{}` ({})", it.name, it.sql_type))
        .collect();
    let (table, columns) = (&table.schema.origin, columns.join(", "));
    Error::usage(format!(
        "a key of table `{table}` is not a value of {columns}"
    ))
    .with_help(
        "write each value as Postgres prints it; if the key's type was changed, \
         `walroute run --resync` copies the table again",
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::postgres::catalog::sketch::Sketch;

    fn followed(first: &Table, current: &Table, by: &str) -> Option<i16> {
        Some(follow(first, current, &[by.into()]).ok()?[0].number)
    }

    #[test]
    fn a_key_is_followed_through_renames_and_replacements() {
        let first = Sketch::of("id body").primary("id").table();
        let renamed = Sketch::of("code body id").primary("code").table();
        assert_eq!(followed(&first, &renamed, "id"), Some(1));
        assert_eq!(followed(&first, &renamed, "code"), Some(1));
        assert_eq!(followed(&first, &first, "name_before_the_start"), Some(1));
        let replaced = Sketch::of("old_id body id").primary("id").table();
        assert_eq!(followed(&first, &replaced, "id"), Some(3));
        assert_eq!(
            followed(&first, &Sketch::of("id").primary("id").table(), "body"),
            None
        );
    }

    #[test]
    fn values_stay_values() {
        assert_eq!(literal(b"'); --"), "'''); --'");
        assert_eq!(literal(b"'\0\xff"), r"E'\x27\x00\xff'");
    }
}
