//! What routes rely on: lossless values, no empty addresses, and true dependencies.

use compact_str::CompactString;

use super::{column, line, parse, record, sample, scope, text_in};
use crate::expr::{Scope, Template, Zone};
use crate::record::FieldType::{self, *};
use crate::record::{Cell, Record, Row, convert};

fn required(record: &Record, template: &str) -> Result<CompactString, String> {
    let mut text = CompactString::default();
    let compiled = parse(template).unwrap().compile(&record.schema);
    let rendered = compiled.render_required(&scope(record), &mut text);
    rendered.map(|()| text).map_err(|error| error.to_string())
}

fn array(element: FieldType) -> FieldType {
    Array {
        element: element.into(),
        delimiter: b',',
    }
}

#[test]
fn a_column_is_spelled_as_in_its_document() {
    for (kind, cell) in [
        (Boolean, "f"),
        (Int64, "-9223372036854775808"),
        (Decimal(None), "12345678901234567890.1230"),
        (Money { scale: 2 }, "$1,000.50"),
        (Instant, "2024-01-31 10:00:00.12345+00"),
        (Instant, "0044-03-15 10:00:00+00 BC"),
        (LocalTimestamp, "2024-01-31 10:00:00"),
        (Date, "12024-01-31"),
        (Bytes, r"\xfbff"),
        (Json, "0.1234567890123456789"),
        (Json, "18446744073709551616"),
        (Json, "1e999"),
    ] {
        let record = column(kind.clone(), cell);
        let (mut document, mut json) = (Vec::new(), Vec::new());
        convert::write_json(&kind, cell.as_bytes(), &mut document, &mut 0).unwrap();
        let compiled = Template::field("x").compile(&record.schema);
        compiled
            .eval(&scope(&record))
            .unwrap()
            .write_json(&mut json);
        let document = String::from_utf8(document).unwrap();
        assert_eq!(String::from_utf8(json).unwrap(), document);
        assert_eq!(
            required(&record, "${x}").unwrap(),
            document.trim_matches('"')
        );
    }
}

#[test]
fn typed_columns_compute_in_their_own_type() {
    for (kind, cell, template, expected) in [
        (
            Decimal(None),
            "19.90",
            "${x * 3} ${x / 4} ${x + 0.1} ${x * 1} ${-x / 8}",
            "59.70 4.98 20.00 19.90 -2.49",
        ),
        (
            Decimal(None),
            "0.00",
            "${x == 0} ${x > -0.5} ${x * 2}",
            "true true 0.00",
        ),
        (
            Decimal(None),
            "-0.5",
            "${x < 0} ${math:round(x)} ${math:floor(x)}",
            "true 0 -1",
        ),
        (Decimal(None), "NaN", "${x > 0} ${x}", "false NaN"),
        (
            Float32,
            "0.1",
            "${x == 0.1} ${record:type('/x')}",
            "true FLOAT",
        ),
        (
            Instant,
            "infinity",
            "${x > time:now()} ${empty x} ${x}",
            "true false infinity",
        ),
        (
            Date,
            "2024-01-31",
            "${x == '2024-01-31'} ${x == 'soon'}",
            "true false",
        ),
        (
            array(Decimal(None)),
            "{{1.10},{NULL}}",
            "${x}",
            "[[1.10], [null]]",
        ),
        (
            array(Date),
            "{2024-01-31}",
            "${record:type('/x[0]')}",
            "DATE",
        ),
        (Json, r#" {"a": [1]}"#, "${x.a[0] + 1}", "2"),
    ] {
        assert_eq!(
            text_in(&scope(&column(kind, cell)), template).unwrap(),
            expected
        );
    }
}

#[test]
fn a_null_never_reaches_an_address() {
    for (template, named) in [
        ("a-${none}", "`none`"),
        ("${record:value('/missing')}", "`/missing`"),
        ("${str:toLower(none)}", "`none`"),
        ("${none + 1}", "`none`"),
        ("${str:length(home.street)}", "`home`"),
        ("${yes ? none : 1}", "`none`"),
        ("${sha256(none)}", "`none`"),
        ("${record:valueOrDefault('/missing', none)}", "`none`"),
        (
            "${time:extractStringFromDateTZ(none, 'UTC', 'y')}",
            "`none`",
        ),
        ("${str:regExCapture(name, 'x', 0)}", "`str:regExCapture`"),
        ("${primary_key}", "`primary_key`"),
    ] {
        let error = required(&sample(), template).expect_err(template);
        assert!(error.contains(named) && error.contains("null"), "{error}");
    }
}

#[test]
fn an_address_may_test_for_null() {
    for template in [
        "${none == null ? id : none}",
        "${empty str:trim(none) ? id : 0}",
        "${str:isNullOrEmpty(none) ? id : 0}",
        "${record:valueOrDefault('/none', id)}",
        "${record:valueOrDefault('/id', none)}${blank}",
    ] {
        assert_eq!(
            required(&sample(), template).as_deref(),
            Ok("7"),
            "{template}"
        );
    }
}

#[test]
fn a_time_basis_is_any_kind_of_time_but_never_null_or_infinite() {
    let time = |record: Record| {
        let zone = Zone::parse("GMT+2").unwrap();
        let compiled = Template::field("x").compile(&record.schema);
        let time = compiled.time(&Scope {
            zone,
            ..scope(&record)
        });
        time.ok().map(|time| time.timestamp())
    };
    for (kind, cell) in [
        (Instant, "1970-01-01 22:00:00+00"),
        (LocalTimestamp, "1970-01-02 00:00:00"),
        (Date, "1970-01-02"),
        (Text, "1970-01-01T17:00-05"),
        (Text, "79200000"),
        (Int64, "79200000"),
        (Json, "\"1970-01-02\""),
    ] {
        assert_eq!(time(column(kind, cell)), Some(79_200), "{cell}");
    }
    for (kind, cell) in [
        (Date, "infinity"),
        (Text, ""),
        (Text, "01-02-03"),
        (Json, "null"),
    ] {
        assert_eq!(time(column(kind, cell)), None, "{cell}");
    }
}

#[test]
fn keys_old_rows_and_origins_are_readable() {
    let text = |text: &'static str| Cell::Text(text.as_bytes());
    let columns = [
        ("a", Text, text(r"x|\")),
        ("table_name", Int32, text("2")),
        ("big", Text, Cell::Unknown),
    ];
    let mut record = record(columns, &[1, 0]);
    record.old = Some(Row::from_cells([text("was"), text("1"), Cell::Unknown]));
    let template = "${database_name}.${table_name} ${primary_key} ${record:old('/a')} ${empty big}";
    assert_eq!(
        text_in(&scope(&record), template).unwrap(),
        r"shop.orders 2|x\|\\ was true"
    );
    let row = record.old_row().unwrap();
    assert_eq!(
        text_in(
            &Scope {
                row,
                ..scope(&record)
            },
            "${primary_key}"
        )
        .unwrap(),
        "1|was"
    );

    let fields = |text| {
        parse(text)
            .unwrap()
            .compile(&record.schema)
            .fields()
            .to_vec()
    };
    assert_eq!(fields("${big}${other}${record:value('/big/x')}"), [2]);
    assert_eq!(fields("${primary_key}"), [0, 1]);
    assert_eq!(fields("${record:value(a)}"), [0, 1, 2]);
}

#[test]
fn a_template_knows_what_it_depends_on() {
    for (text, expected) in [
        ("${1 + 1}", [false, false, false, false]),
        ("${%Y}", [true, false, false, false]),
        ("${time:now()}", [false, true, false, false]),
        ("${record:old('/a')}", [false, false, true, true]),
        (
            "${record:attribute('postgres.cdc.lsn')}",
            [false, false, true, true],
        ),
        ("${record:attribute('table')}", [false, false, false, true]),
    ] {
        let uses = parse(text).unwrap().uses();
        assert_eq!(
            [uses.time_basis, uses.volatile, uses.change, uses.record],
            expected,
            "{text}"
        );
    }
    assert_eq!(parse("${time:trimTime(0)}").unwrap().constant(), None);

    let text = "${age} ${record:valueOrDefault('/home/city', 1)}";
    let template = parse(text).unwrap();
    let found = template
        .field_references()
        .map(|field| (field.name, &text[field.span], field.optional));
    assert_eq!(
        found.collect::<Vec<_>>(),
        [("age", "age", false), ("home", "home", true)]
    );
}

#[test]
fn what_env_and_file_return_is_data_and_stays_secret() {
    let template = parse("${env('TOKEN')} ${env('UNSET', 'b')} ${file('key.txt')}").unwrap();
    assert_eq!(template.constant(), Some("hunter2-${id}( b from a file"));
    let error = parse("${time:timeZoneOffset(env('TOKEN'))}").unwrap_err();
    assert!(!format!("{template:?} {error:?}").contains("hunter2"));
}

#[test]
fn a_fingerprint_never_changes_unless_the_text_or_the_environment_does() {
    let with = |value: &'static str| {
        Template::parse("${env('A')}", &|_| Ok(Some(value.into())))
            .unwrap()
            .fingerprint()
    };
    assert_ne!(with("1"), with("2"));
    assert_eq!(
        with("1"),
        "121e4921c3e95650e0f4d6d961a239ac5ae053875c42fb3cfe3a63d3b835dd4a"
    );
    assert_ne!(
        Template::field("id").fingerprint(),
        parse("id").unwrap().fingerprint()
    );
}

#[test]
fn a_filter_is_true_only_for_true() {
    let record = line(r#"{"a": "True", "b": null, "c": 1}"#);
    let test = |name| {
        Template::field(name)
            .compile(&record.schema)
            .test(&scope(&record))
            .ok()
    };
    assert_eq!(["a", "b", "c"].map(test), [Some(true), Some(false), None]);
}
