//! Text as Postgres prints it, against the JSON that it must become.

use base64::Engine;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::FieldType::{self, *};
use super::{ConvertError, geometry, read_time, write_json, write_string};

fn convert(kind: &FieldType, text: impl AsRef<[u8]>) -> Result<(String, u64), ConvertError> {
    let (mut out, mut nulled) = (Vec::new(), 0);
    let result = write_json(kind, text.as_ref(), &mut out, &mut nulled);
    assert_eq!(result.is_err(), out.is_empty());
    result.map(|()| (String::from_utf8(out).unwrap(), nulled))
}

fn array(element: FieldType) -> FieldType {
    separated(element, b',')
}

fn separated(element: FieldType, delimiter: u8) -> FieldType {
    let element = element.into();
    Array { element, delimiter }
}

fn range(bound: FieldType) -> FieldType {
    Range(bound.into())
}

fn composite<const N: usize>(kinds: [FieldType; N]) -> FieldType {
    Composite(('a'..).map(String::from).zip(kinds).collect())
}

const SHAPE: FieldType = Geometry(crate::record::Spatial {
    points_only: false,
    is_geodetic: false,
    srid: 0,
});

/// A type, its text, the JSON, and how many values are counted as nulled.
type Case = (FieldType, &'static str, &'static str, u64);

#[rustfmt::skip]
fn scalars() -> Vec<Case> {
    vec![
        (Boolean, "t", "true", 0),
        (Boolean, "f", "false", 0),
        (Int64, "-9223372036854775808", "-9223372036854775808", 0),
        (Float64, "1.5e+100", "1.5e+100", 0),
        (Float32, "-0", "-0", 0),
        (Float32, "-Infinity", "-3.4028235e+38", 0),
        (Decimal(None), "12345678901234567890.1000", "12345678901234567890.1000", 0),
        (Decimal(None), "NaN", "null", 1),
        (Money { scale: 2 }, "-$1,234.56", "-1234.56", 0),
        (Money { scale: 0 }, "$1,234.56", "123456", 0),
        (Money { scale: 0 }, "$0.00", "0", 0),
        (Money { scale: 3 }, "$0.05", "0.005", 0),
        (Money { scale: 2 }, "-$92,233,720,368,547,758.08", "-92233720368547758.08", 0),
        (Text, "a\"b\\\n\u{1}é😀", r#""a\"b\\\n\u0001é😀""#, 0),
        (Keyword, "NaN", r#""NaN""#, 0),
        (Bytes, r"\x", r#""""#, 0),
        (Bytes, r"\x00ff", r#""AP8=""#, 0),
        (Json, " {\"a\\n\":\r\n1.10e400}\n", r#"{"a\n":  1.10e400}"#, 0),
        (Json, r#""a string of two blocks and a little more""#, r#""a string of two blocks and a little more""#, 0),
        (Json, "-0.10E+5", "-0.10E+5", 0),
        (Vector { dimensions: None }, "[1e-10,-2.5]", "[1e-10,-2.5]", 0),
        (SparseVector, "{1:1.5,3:2}/5", "[1.5,0,2,0,0]", 0),
        (SparseVector, "{}/2", "[0,0]", 0),
        (SparseVector, "{}/1000000000", r#"{"postgres_text":"{}/1000000000"}"#, 0),
        (SHAPE, "010800000000000000", r#"{"postgres_text":"010800000000000000"}"#, 0),
    ]
}

#[rustfmt::skip]
fn times() -> Vec<Case> {
    vec![
        (Instant, "2026-01-31 10:00:00.5+00", r#""2026-01-31T10:00:00.5Z""#, 0),
        (Instant, "0001-02-29 10:00:00+00 BC", r#""0000-02-29T10:00:00Z""#, 0),
        (Instant, "294276-12-31 23:59:59.999999+00", r#""+294276-12-31T23:59:59.999999Z""#, 0),
        (Instant, "-infinity", r#""-9999-01-01T00:00:00Z""#, 0),
        (LocalTimestamp, "0900-01-31 10:00:00", r#""0900-01-31T10:00:00""#, 0),
        (Date, "0044-03-15 BC", r#""-0043-03-15""#, 0),
        (Date, "5874897-12-31", r#""+5874897-12-31""#, 0),
        (Date, "infinity", r#""+9999999-12-31""#, 0),
    ]
}

#[rustfmt::skip]
fn containers() -> Vec<Case> {
    vec![
        (array(Int32), "{}", "[]", 0),
        (array(Int32), "[0:1][2:3]={{1,2},{3,NULL}}", "[[1,2],[3,null]]", 0),
        (array(Text), r#"{"NULL",NULL,"","a, \"b\\","{"}"#, r#"["NULL",null,"","a, \"b\\","{"]"#, 0),
        (array(Float64), "{NaN,1,Infinity}", "[null,1,1.7976931348623157e+308]", 1),
        (array(Bytes), r#"{"\\x00ff"}"#, r#"["AP8="]"#, 0),
        (array(Json), "{\"[1,\n2]\",\"null\"}", "[[1, 2],null]", 0),
        (array(array(Int32)), r#"{"{1,2}","{}"}"#, "[[1,2],[]]", 0),
        (separated(Keyword, b';'), "{(1,1),(0,0);(2,2),(0,0)}", r#"["(1,1),(0,0)","(2,2),(0,0)"]"#, 0),
        (composite([]), "()", "{}", 0),
        (composite([Int32]), "()", r#"{"a":null}"#, 0),
        (composite([Text, Text]), r#"(NULL,"""")"#, r#"{"a":"NULL","b":"\""}"#, 0),
        (
            array(composite([Text, Json, array(Date), range(Int32)])),
            r#"{"(\"a\"\"b\\\\ c\",\"{\"\"k\"\":\"\"x\\\\\"\"y\"\"}\",{2026-01-31},\"[1,3)\")",NULL,"(\"\",,,empty)"}"#,
            r#"[{"a":"a\"b\\ c","b":{"k":"x\"y"},"c":["2026-01-31"],"d":{"gte":1,"lt":3}},null,{"a":"","b":null,"c":null,"d":null}]"#,
            0,
        ),
        (Hstore, "", "{}", 0),
        (Hstore, r#"""=>"", "a"=>"NULL", "b\"x"=>NULL"#, r#"{"":"","a":"NULL","b\"x":null}"#, 0),
    ]
}

#[rustfmt::skip]
fn ranges() -> Vec<Case> {
    vec![
        (range(Int32), "empty", "null", 0),
        (range(Int32), "(,)", "{}", 0),
        (range(Decimal(None)), "(1.5,2]", r#"{"gt":1.5,"lte":2}"#, 0),
        (range(Decimal(None)), "[-Infinity,NaN)", "{}", 0),
        (range(Decimal(None)), "[NaN,)", "null", 1),
        (range(Date), "(-infinity,2020-01-02)", r#"{"lt":"2020-01-02"}"#, 0),
        (range(Date), "[infinity,infinity]", "null", 1),
        (range(Text), "[NaN,infinity)", r#"{"gte":"NaN","lt":"infinity"}"#, 0),
        (range(Instant), r#"["0044-03-15 00:00:00+00 BC",infinity)"#, r#"{"gte":"-0043-03-15T00:00:00Z"}"#, 0),
        (
            range(LocalTimestamp),
            r#"["2020-01-01 00:00:00","2020-01-01 00:00:00.0009")"#,
            r#"{"gte":"2020-01-01T00:00:00","lte":"2020-01-01T00:00:00.0009"}"#,
            0,
        ),
        (
            range(LocalTimestamp),
            r#"["2020-01-01 00:00:00","2020-01-01 00:00:00.001")"#,
            r#"{"gte":"2020-01-01T00:00:00","lt":"2020-01-01T00:00:00.001"}"#,
            0,
        ),
        (Multirange(Int32.into()), "{}", "[]", 0),
        (Multirange(Int32.into()), "{[1,3),[5,)}", r#"[{"gte":1,"lt":3},{"gte":5}]"#, 0),
    ]
}

#[rustfmt::skip]
fn geometries() -> Vec<Case> {
    const POINT: &str = r#"{"type":"Point","coordinates":[1.0,2.0]}"#;
    vec![
        (Point, "(1.5,-2)", r#"{"type":"Point","coordinates":[1.5,-2]}"#, 0),
        (Point, "(1,NaN)", "null", 1),
        (array(Point), r#"{NULL,"(1,2)","(NaN,2)"}"#, r#"[{"type":"Point","coordinates":[1,2]}]"#, 1),
        // With an SRID; big-endian; with M; with Z and M; empty; with an infinity.
        (SHAPE, "0101000020E6100000000000000000F03F0000000000000040", POINT, 0),
        (SHAPE, "00000000013FF00000000000004000000000000000", POINT, 0),
        (SHAPE, "0101000040000000000000F03F00000000000000400000000000001040", POINT, 0),
        (
            SHAPE,
            "01010000C0000000000000F03F000000000000004000000000000008400000000000001040",
            r#"{"type":"Point","coordinates":[1.0,2.0,3.0]}"#,
            0,
        ),
        (SHAPE, "0101000000000000000000F87F000000000000F87F", "null", 0),
        (SHAPE, "0101000000000000000000F07F0000000000000040", "null", 1),
        // LINESTRING(0 0,1.5 1)
        (
            SHAPE,
            "01020000000200000000000000000000000000000000000000000000000000F83F000000000000F03F",
            r#"{"type":"LineString","coordinates":[[0.0,0.0],[1.5,1.0]]}"#,
            0,
        ),
        // MULTIPOINT(EMPTY,(1 2))
        (
            SHAPE,
            "0104000000020000000101000000000000000000F87F000000000000F87F0101000000000000000000F03F0000000000000040",
            r#"{"type":"MultiPoint","coordinates":[[1.0,2.0]]}"#,
            0,
        ),
        // GEOMETRYCOLLECTION(POINT(1 2),LINESTRING EMPTY)
        (
            SHAPE,
            "0107000000020000000101000000000000000000F03F0000000000000040010200000000000000",
            r#"{"type":"GeometryCollection","geometries":[{"type":"Point","coordinates":[1.0,2.0]}]}"#,
            0,
        ),
        // TIN(((0 0,1 0,1 1,0 0)))
        (
            SHAPE,
            "0110000000010000000111000000010000000400000000000000000000000000000000000000000000000000F03F0000000000000000000000000000F03F000000000000F03F00000000000000000000000000000000",
            r#"{"type":"MultiPolygon","coordinates":[[[[0.0,0.0],[1.0,0.0],[1.0,1.0],[0.0,0.0]]]]}"#,
            0,
        ),
    ]
}

fn assert_converts(cases: Vec<Case>) {
    for (kind, text, json, nulled) in cases {
        assert_eq!(convert(&kind, text), Ok((json.into(), nulled)), "{text}");
    }
}

#[test]
fn scalars_keep_every_digit_and_character() {
    assert_converts(scalars());
}

#[test]
fn times_are_iso_8601_in_every_year_that_postgres_has() {
    assert_converts(times());
}

#[test]
fn containers_nest_and_tell_null_from_the_word() {
    assert_converts(containers());
}

#[test]
fn ranges_name_only_their_finite_sides() {
    assert_converts(ranges());
}

#[test]
fn geometries_are_geojson_without_empty_parts() {
    assert_converts(geometries());
}

#[test]
fn a_value_that_cannot_be_converted_names_the_cause() {
    let refusal = |kind, text: &[u8]| convert(&kind, text).unwrap_err();
    assert_eq!(refusal(Text, b"caf\xe9"), ConvertError::NotUtf8);
    assert_eq!(refusal(Json, b"\"caf\xe9\""), ConvertError::NotUtf8);
    for text in ["(1)", "(1,2,3)"] {
        let altered = refusal(composite([Int32, Int32]), text.as_bytes());
        assert_eq!(altered, ConvertError::OtherAttributes);
    }
    let other_zone = refusal(Instant, b"2026-01-31 10:00:00+01");
    assert_eq!(other_zone, ConvertError::Invalid("date or timestamp"));
}

#[test]
fn deep_nesting_is_refused_before_the_stack_runs_out() {
    let nested = |depth| "010700000001000000".repeat(depth) + "010200000000000000";
    assert!(convert(&SHAPE, nested(geometry::MAX_DEPTH)).is_ok());
    let (json, _) = convert(&SHAPE, nested(100_000)).unwrap();
    assert!(json.as_bytes().starts_with(super::AS_TEXT));
    assert!(convert(&array(Int32), "{{{{{{1}}}}}}").is_ok());
    assert!(convert(&array(Int32), "{".repeat(100_000)).is_err());
}

#[test]
fn times_are_read_to_the_microsecond() {
    let read = |kind, text: &str| {
        read_time(&kind, text.as_bytes()).map(|time| time.map(|time| time.to_string()))
    };
    let time = |text: &str| Ok(Some(text.to_owned()));
    let instant = read(Instant, "2026-01-31 10:20:30.00005+00");
    assert_eq!(instant, time("2026-01-31 10:20:30.000050"));
    assert_eq!(read(Date, "0044-03-15 BC"), time("-0043-03-15 00:00:00"));
    assert_eq!(read(LocalTimestamp, "-infinity"), Ok(None));
    assert_eq!(read(Date, "5874897-12-31"), Err(ConvertError::DistantYear));
}

/// A valid case with a few bytes changed, which gets further into a parser than noise does.
fn damaged_case() -> impl Strategy<Value = (FieldType, Vec<u8>)> {
    let cases = [scalars(), times(), containers(), ranges(), geometries()].concat();
    let byte = prop_oneof![select(&b"\"\\\n\r{}[](),:.-+e0179F "[..]), any::<u8>()];
    let edits = prop::collection::vec((any::<Index>(), 0..3usize, prop::option::of(byte)), 1..4);
    (select(cases), edits).prop_map(|((kind, text, ..), edits)| {
        let mut text = text.as_bytes().to_vec();
        for (at, removed, inserted) in edits {
            let at = at.index(text.len() + 1);
            text.splice(at..text.len().min(at + removed), inserted);
        }
        (kind, text)
    })
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn whatever_the_text_the_output_is_one_line_of_json((kind, text) in damaged_case()) {
        let converted = convert(&kind, &text);
        if let Ok(Some(_)) = read_time(&kind, &text) {
            prop_assert!(converted.is_ok());
        }
        if let Ok((json, _)) = converted {
            prop_assert!(!json.contains(['\n', '\r']));
            prop_assert!(serde_json::from_str::<serde::de::IgnoredAny>(&json).is_ok(), "{json}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn strings_read_back_the_same(text in "([a-zé😀]{0,40}[\\x00-\\x1f\"\\\\]?){0,3}") {
        let mut json = Vec::new();
        write_string(&text, &mut json);
        prop_assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), text);
    }

    #[test]
    fn bytes_read_back_the_same(bytes in prop::collection::vec(any::<u8>(), 0..500)) {
        let (json, _) = convert(&Bytes, format!("\\x{}", hex::encode(&bytes))).unwrap();
        let decoded = base64::engine::general_purpose::STANDARD.decode(json.trim_matches('"'));
        prop_assert_eq!(decoded.unwrap(), bytes);
    }
}
