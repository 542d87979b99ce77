//! The check that tests end in: the cluster holds exactly what Postgres says that it should.
//!
//! The expected documents come from a query, usually through `to_jsonb`, so no code of walroute's
//! has a part in them. The query's columns are `_id` and `_source`, and perhaps `_index` (without
//! it, any index of the pattern will do) and `_routing` (without it, there must be none).
//! The reserved field `_walroute` is not compared.

use std::collections::BTreeMap;

use bigdecimal::BigDecimal;
use chrono::{DateTime, NaiveDateTime};
use serde_json::Value;

use super::{Document, Fixture, wait_for};

const EXAMPLES: usize = 10;

impl Fixture {
    #[track_caller]
    pub fn assert_documents(&self, pattern: &str, expected: &str) {
        if let Err(differences) = self.compare(pattern, expected) {
            panic!("{pattern} is not what Postgres expects: {differences}");
        }
    }

    /// Refreshes the indices as it polls. To show that walroute refreshes where it must, use
    /// [`Self::catch_up`] and [`Self::assert_documents`].
    #[track_caller]
    pub fn wait_for_documents(&self, pattern: &str, expected: &str) {
        let what = format!("{pattern} to be what Postgres expects");
        wait_for(&what, || self.compare(pattern, expected));
    }

    /// The plain case: `$TEST-<table>` holds the table's whole rows under their column `id`.
    #[track_caller]
    pub fn assert_mirror(&self, table: &str) {
        self.assert_documents(&format!("$TEST-{table}"), &whole_rows(table));
    }

    #[track_caller]
    pub fn wait_for_mirror(&self, table: &str) {
        self.wait_for_documents(&format!("$TEST-{table}"), &whole_rows(table));
    }

    /// Looks at the default place for a pipeline with a `[source]`.
    #[track_caller]
    pub fn assert_no_dead_letters(&self) {
        let letters = self.cluster.documents("walroute-$TEST-dead");
        let (count, first) = (letters.len(), letters.first());
        assert!(count == 0, "{count} dead letters, such as {first:?}");
    }

    #[track_caller]
    fn compare(&self, pattern: &str, expected: &str) -> Result<(), String> {
        let query = format!("select to_jsonb(expected.*) from ({expected}\n) expected");
        let rows = self.sql(&query).into_iter().flatten().flatten();
        let rows = rows.map(|row| serde_json::from_str(&row).unwrap());
        let differences = differences(rows, self.cluster.documents(pattern));
        match differences.len() {
            0 => Ok(()),
            count => {
                let examples = differences[..count.min(EXAMPLES)].join("\n  ");
                Err(format!("{count} differences\n  {examples}"))
            }
        }
    }
}

/// The query for a table's whole rows under their column `id`.
pub fn whole_rows(table: &str) -> String {
    format!("select whole.id as _id, to_jsonb(whole.*) as _source from {table} whole")
}

fn differences(rows: impl Iterator<Item = Value>, documents: Vec<Document>) -> Vec<String> {
    let mut unmatched = BTreeMap::<_, Vec<_>>::new();
    for mut document in documents {
        if let Some(fields) = document.source.as_object_mut() {
            fields.remove("_walroute");
        }
        let key = (Some(document.id.clone()), document.routing.clone());
        unmatched.entry(key).or_default().push(document);
    }

    let mut differences = Vec::new();
    for row in rows {
        let [index, id, routing] = ["_index", "_id", "_routing"].map(|name| text(&row[name]));
        let address = describe(index.as_deref(), id.as_deref(), routing.as_deref());
        let copies = unmatched.entry((id, routing)).or_default();
        let in_place = |copy: &Document| index.as_ref().is_none_or(|index| *index == copy.index);
        let Some(position) = copies.iter().position(in_place) else {
            differences.push(format!("missing: {address}"));
            continue;
        };
        if let Some(field) = difference(&row["_source"], &copies.remove(position).source) {
            differences.push(format!("different: {address}: _source{field}"));
        }
    }
    for extra in unmatched.values().flatten() {
        let address = describe(
            Some(&extra.index),
            Some(&extra.id),
            extra.routing.as_deref(),
        );
        differences.push(format!("extra: {address} at version {}", extra.version));
    }
    differences
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    }
}

fn describe(index: Option<&str>, id: Option<&str>, routing: Option<&str>) -> String {
    let routing = routing.map(|routing| format!("?routing={routing}"));
    let (index, id) = (index.unwrap_or("*"), id.unwrap_or("(no _id)"));
    format!("{index}/{id}{}", routing.unwrap_or_default())
}

/// The path and values of the first difference. A null is not the same as an absent field.
fn difference(expected: &Value, stored: &Value) -> Option<String> {
    let same = match (expected, stored) {
        (Value::Object(expected), Value::Object(stored)) => {
            let mut names = expected
                .keys()
                .chain(stored.keys().filter(|name| !expected.contains_key(*name)));
            return names.find_map(|name| match (expected.get(name), stored.get(name)) {
                (Some(a), Some(b)) => difference(a, b).map(|rest| format!(".{name}{rest}")),
                (Some(_), None) => Some(format!(".{name} is absent")),
                (None, _) => Some(format!(".{name} should be absent")),
            });
        }
        (Value::Array(expected), Value::Array(stored)) if expected.len() == stored.len() => {
            let mut pairs = expected.iter().zip(stored).enumerate();
            return pairs.find_map(|(at, (a, b))| Some(format!("[{at}]{}", difference(a, b)?)));
        }
        (Value::Number(a), Value::Number(b)) => {
            a == b || same_when_parsed(a.as_str(), b.as_str(), str::parse::<BigDecimal>)
        }
        (Value::String(a), Value::String(b)) => {
            a == b
                || same_when_parsed(a, b, DateTime::parse_from_rfc3339)
                || same_when_parsed(a, b, str::parse::<NaiveDateTime>)
        }
        _ => expected == stored,
    };
    (!same).then(|| {
        let (stored, expected) = (stored.to_string(), expected.to_string());
        format!(" is {stored:.200}, not {expected:.200}")
    })
}

fn same_when_parsed<T: PartialEq, E>(a: &str, b: &str, parse: fn(&str) -> Result<T, E>) -> bool {
    matches!((parse(a), parse(b)), (Ok(a), Ok(b)) if a == b)
}

#[test]
fn the_oracle_reports_every_kind_of_difference_and_no_other() {
    let test = Fixture::new();
    let put = |path: &str, document: &str| test.cluster.send("PUT", path, document.into());
    put(
        "/$TEST-a/_doc/same",
        r#"{"n":1.50,"at":"2026-01-31T10:00:00.500Z"}"#,
    );
    put(
        "/$TEST-a/_doc/digit",
        r#"{"n":1.50000000000000000001,"at":"2026-01-31T10:00:00.5Z"}"#,
    );
    put(
        "/$TEST-a/_doc/field",
        r#"{"n":1.5,"at":"2026-01-31T10:00:00.5Z","x":null}"#,
    );
    put("/$TEST-a/_doc/routed?routing=r", "{}");
    put("/$TEST-b/_doc/same", "{}");

    let expected = "
        select '$TEST-a' as _index, _id, jsonb_build_object('n', 1.5, 'at', at) as _source
        from unnest('{same,digit,field,routed}'::text[]) _id,
             cast('2026-01-31 11:00:00.5+01' as timestamptz) at";
    let report = "5 differences
  different: $TEST-a/digit: _source.n is 1.50000000000000000001, not 1.5
  different: $TEST-a/field: _source.x should be absent
  missing: $TEST-a/routed
  extra: $TEST-a/routed?routing=r at version 1
  extra: $TEST-b/same at version 1";
    assert_eq!(test.compare("$TEST-*", expected), Err(test.expand(report)));
}
