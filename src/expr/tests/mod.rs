//! Tests of the language through the module's public surface, and the records that they use.

mod functions;
mod language;
mod robustness;
mod routes;
mod times;

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{ExprError, Lookup, Scope, Template, Zone};
use crate::record::{Cell, Field, FieldType, Origin, Provenance, Record, Row, Schema};

fn parse(text: &str) -> Result<Template, ExprError> {
    Template::parse(text, &|lookup| match lookup {
        Lookup::Env("TOKEN") => Ok(Some("hunter2-${id}(".into())),
        Lookup::Env(_) => Ok(None),
        Lookup::File("key.txt") => Ok(Some("from a file".into())),
        Lookup::File(_) => Err("cannot read it".into()),
    })
}

fn record<'a>(
    columns: impl IntoIterator<Item = (&'a str, FieldType, Cell<'a>)>,
    key: &[usize],
) -> Record {
    let field = |(name, kind, cell): (&str, _, _)| {
        (
            Field {
                name: name.into(),
                kind,
                in_identity: true,
                generated: false,
            },
            cell,
        )
    };
    let (fields, cells): (Vec<_>, Vec<_>) = columns.into_iter().map(field).unzip();
    let origin = Origin {
        database: Some("shop".into()),
        schema: Some("public".into()),
        table: Some("orders".into()),
    };
    Record {
        schema: Schema::new(origin, fields, key.to_vec()),
        provenance: Provenance::Copy { place: None },
        value: Row::from_cells(cells),
        old: None,
    }
}

fn column(kind: FieldType, text: &str) -> Record {
    record([("x", kind, Cell::Text(text.as_bytes()))], &[0])
}

fn line(json: &str) -> Record {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap();
    let columns = (fields.iter()).map(|(name, value)| {
        (
            name.as_str(),
            FieldType::Json,
            Cell::Text(value.get().as_bytes()),
        )
    });
    Record {
        provenance: Provenance::Line {
            file: "in.jsonl".into(),
            number: 3,
            headers: [("tenant".into(), "acme".into())].into(),
        },
        ..record(columns, &[])
    }
}

fn scope(record: &Record) -> Scope<'_> {
    Scope {
        record,
        row: &record.value,
        time: "2024-03-09T23:47:05.089Z".parse().unwrap(),
        zone: Zone::UTC,
    }
}

fn text_in(scope: &Scope, template: &str) -> Result<String, String> {
    let compiled = parse(template)
        .map_err(|error| error.message)?
        .compile(&scope.record.schema);
    let value = compiled.eval(scope).map_err(|error| error.to_string())?;
    Ok(value.to_string())
}

fn sample() -> Record {
    line(
        r#"{"id": 7, "name": "Zoë 😀!", "none": null, "blank": "", "price": 2.5, "yes": true,
            "huge": 123456789012345678901234567890, "tags": ["red", null, 3], "a/b": 1, "it's": 2,
            "home": {"city": "Oslo", "zip": [4, 2]}, "quoted": "a\"b", "private": "s3cr3t("}"#,
    )
}

/// Each case is an expression on the sample record, and its text.
#[track_caller]
fn gives(cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        let text = text_in(&scope(&sample()), &format!("${{{expression}}}"));
        assert_eq!(text.as_deref(), Ok(*expected), "{expression}");
    }
}

/// Each case is an expression on the sample record, and a part of its error.
#[track_caller]
fn fails(cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        let error =
            text_in(&scope(&sample()), &format!("${{{expression}}}")).expect_err(expression);
        assert!(error.contains(expected), "{expression}: {error}");
    }
}
