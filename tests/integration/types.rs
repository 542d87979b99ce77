//! Every Postgres type, through a real database with unusual settings, into a real cluster.

use serde_json::Value;

use crate::support::Fixture;

const ROWS: u32 = 150;

/// Each of these changes how Postgres prints some type.
const UNUSUAL_SETTINGS: &str = "
    alter database $TEST set datestyle = 'SQL, DMY';
    alter database $TEST set timezone = 'Asia/Kathmandu';
    alter database $TEST set intervalstyle = 'sql_standard';
    alter database $TEST set bytea_output = 'escape';
    alter database $TEST set extra_float_digits = -5";

pub const DEFINITIONS: &str = r#"
    create extension citext; create extension hstore; create extension vector; create extension postgis;
    create type mood as enum ('calm', 'très "gai"');
    create type part as (label text, made timestamptz, sizes int[]);
    create domain price as numeric(12, 3);
    set intervalstyle = 'iso_8601';

    create function up_to(most numeric) returns numeric language sql as 'select floor(random()::numeric * most)';
    create function within(most numeric) returns numeric language sql as 'select up_to(2 * most) - most';
    create function words() returns text language sql as $$
        select coalesce(string_agg(case when random() < 0.4 then substr('"\{}(), =>NULL', 1 + up_to(14)::int, 1)
                                        else chr(1 + up_to(255)::int) end, ''), '')
        from generate_series(1, up_to(12))
    $$;
    create function moment() returns timestamptz language sql as $$
        select timestamptz '1900-01-01Z' + random() * interval '80000 days'
    $$;
    create function place() returns geometry language sql as 'select st_point(within(1400) / 8, within(600) / 8)';
    create function bounds(range anyrange) returns jsonb language sql strict as $$
        select case when not isempty(range) then jsonb_strip_nulls(jsonb_build_object(
            case when lower_inc(range) then 'gte' else 'gt' end, lower(range),
            case when upper_inc(range) then 'lte' else 'lt' end, upper(range))) end
    $$"#;

/// Type | a random value | the document's value for the column `@`, if not `to_jsonb` | mapping.
pub const GENERATED: &str = r#"
    boolean | random() < 0.5 | | boolean
    smallint | within(32767) | | long
    integer | within(2147483647) | | long
    bigint | within(9e18) | | long
    real | (random() - 0.5) * 10 ^ within(30) | | float
    double precision | (random() - 0.5) * 10 ^ within(300) | | double
    numeric | within(1e15) * within(1e15) * 0.000000001 | | double
    money | within(1e12) / 100 | @::numeric | double
    price | within(1e9) / 1000 | | double
    text | words() | | text
    varchar(20) | words() | | text
    char(15) | words() | | text
    citext | words() | | text
    uuid | md5(words()) | | keyword
    mood | (enum_range(null::mood))[1 + up_to(2)] | | keyword
    macaddr | left(md5(words()), 12) | | keyword
    bit(8) | up_to(256)::int | | keyword
    timestamptz | moment() | | date
    timestamp | moment() | | date
    date | moment() | | date
    time | moment() | | keyword
    interval | make_interval(0, within(30)::int, 0, within(40)::int, secs => within(1e8) / 1000) | | keyword
    bytea | convert_to(words(), 'LATIN1') | encode(@, 'base64') | binary
    json | json_build_object('text', words(), 'n', within(1e9) / 1000.0, 'list', array[1, null]) | |
    jsonb | jsonb_build_object('text', words(), 'deep', jsonb_build_object('n', within(1e9))) | |
    hstore | hstore(array['a b', 'a"=>', 'none'], array[concat('x', words()), concat('x', words()), null]) | |
    part | row(concat('x', words()), moment(), array[within(9), null]) | |
    part[] | array[row(concat('x', words()), moment(), null)::part, null] | |
    text[] | array[words(), null, words()] | | text
    integer[] | array[array[within(99), null], array[1, 2]] | | long
    timestamptz[] | array[moment(), moment()] | | date
    mood[] | enum_range(null::mood) | | keyword
    int4range | int4range(within(3)::int, nullif(2 + up_to(3), 4)::int) | bounds(@) | integer_range
    int8range | int8range(null, within(9e18)::bigint, '(]') | bounds(@) | long_range
    numrange | numrange(within(99) / 8, 20, '(]') | bounds(@) | double_range
    daterange | daterange(moment()::date, null) | bounds(@) | date_range
    tsrange | tsrange(moment()::timestamp, '2200-01-01', '[]') | bounds(@) | date_range
    tstzrange | tstzrange('1800-01-01Z', moment(), '()') | bounds(@) | date_range
    inet | inet '10.0.0.0' + up_to(1e6)::int | | keyword
    cidr | set_masklen((inet '2001:db8::' + up_to(1e15)::bigint)::cidr, 100) | | keyword
    point | place() | st_asgeojson(@::geometry, 9, 0)::jsonb | geo_point
    geometry(point) | place() | st_asgeojson(@, 9, 0)::jsonb | geo_point
    geometry | st_expand(place(), 1) | st_asgeojson(@, 9, 0)::jsonb | geo_shape
    geography | st_scale(st_makeline(place(), place()), 0.5, 1) | st_asgeojson(@, 9, 0)::jsonb | geo_shape
    vector(3) | array[random(), within(1e9), random() / 1e9]::real[] | @::text::jsonb | float"#;

/// Type | a value at an edge | the document's value.
const EDGES: &str = r#"
    bigint | -9223372036854775808 | -9223372036854775808
    real | NaN | null
    double precision | -Infinity | -1.7976931348623157e+308
    numeric | NaN | null
    numeric | 12345678901234567890.123456789012345678900 | 12345678901234567890.123456789012345678900
    money | -0.05 | -0.05
    timestamptz | infinity | "+9999999-12-31T00:00:00Z"
    timestamptz | 2026-01-31 15:45:00.5+05:45 | "2026-01-31T10:00:00.5Z"
    timestamptz | 0044-03-15 12:00:00+00 BC | "-0043-03-15T12:00:00Z"
    timestamp | 12000-01-01 00:00:00 | "+12000-01-01T00:00:00"
    date | 0001-01-01 BC | "0000-01-01"
    date | -infinity | "-9999-01-01"
    time | 24:00:00 | "24:00:00"
    bytea | \x | ""
    text[] | {} | []
    integer[] | [0:1]={7,8} | [7,8]
    int4range | empty | null
    int4range | (,) | {}
    tstzrange | [2026-01-31 00:00+00,infinity) | {"gte": "2026-01-31T00:00:00Z"}
    geometry(point) | POINT EMPTY | null"#;

pub fn cells(table: &str) -> Vec<Vec<&str>> {
    fn cells_of(line: &str) -> Vec<&str> {
        line.split('|').map(str::trim).collect()
    }
    table.trim().lines().map(cells_of).collect()
}

#[test]
fn every_type_gives_the_same_right_document_in_the_copy_and_the_stream() {
    let test = Fixture::new().with_database("encoding 'LATIN1' locale 'C' template template0");
    test.sql(DEFINITIONS);
    test.sql(UNUSUAL_SETTINGS);
    let (generated, edges) = (cells(GENERATED), cells(EDGES));
    let list = |item: fn(&[&str]) -> String| {
        Vec::from_iter(generated.iter().map(|cells| item(cells))).join(", ")
    };
    let names = list(|cells| format!("\"{}\"", cells[0]));
    let columns = list(|cells| format!("\"{0}\" {0}", cells[0]));
    let values = list(|cells| {
        format!(
            "case when random() < 0.9 then ({})::{} end",
            cells[1], cells[0]
        )
    });
    test.sql(&format!(
        "create table samples (id int primary key, {columns}); create table edges (like samples including all);
         select setseed(0.5); insert into samples select id, {values} from generate_series(1, {ROWS}) id"
    ));
    for (id, edge) in edges.iter().enumerate() {
        test.sql(&format!(
            "insert into edges (id, \"{}\") values ({id}, '{}')",
            edge[0], edge[1]
        ));
    }

    let file = test
        .file("[[route]]\ntable = ['samples', 'edges']\nindex = '$TEST-${table_name}'")
        .write();
    test.catch_up(&file);
    for table in ["samples", "edges"] {
        test.sql(&format!(
            "insert into {table} select id + 1000, {names} from {table}"
        ));
    }
    test.catch_up(&file);

    let expected = list(|cells| match (cells[0], cells[2]) {
        (name, "") => format!("\"{name}\""),
        (name, value) => format!(
            "{} as \"{name}\"",
            value.replace('@', &format!("\"{name}\""))
        ),
    });
    let expected = format!(
        "select id as _id, to_jsonb(row) as _source from (select id, {expected} from samples) row"
    );
    test.assert_documents("$TEST-samples", &expected);
    let (samples, stored_edges) = (test.sources("$TEST-samples"), test.sources("$TEST-edges"));
    let mapped = test.mapped_fields("$TEST-samples");
    for cells in &generated {
        let name = cells[0];
        assert_eq!(
            mapped[name]["type"].as_str().unwrap_or_default(),
            cells[3],
            "{name}"
        );
        for id in 1..=ROWS {
            assert_eq!(
                samples[id.to_string()][name],
                samples[(id + 1000).to_string()][name],
                "{name}"
            );
        }
    }
    for (id, edge) in edges.iter().enumerate() {
        let expected: Value = serde_json::from_str(edge[2]).unwrap();
        for id in [id, id + 1000] {
            assert_eq!(
                stored_edges[id.to_string()].get(edge[0]),
                Some(&expected),
                "{edge:?}"
            );
        }
    }
}
