//! The time basis, date patterns, zones and calendar arithmetic.

use super::{fails, gives, parse, sample, scope, text_in};
use crate::expr::{DatePattern, Scope, Zone};

fn in_zone(zone: &str, template: &str) -> String {
    let (record, zone) = (sample(), Zone::parse(zone).unwrap());
    text_in(
        &Scope {
            zone,
            ..scope(&record)
        },
        template,
    )
    .unwrap()
}

#[test]
fn the_time_basis_is_written_in_the_routes_zone() {
    let all = "${YYYY()} ${YY()}${MM()}${DD()} ${hh()}${mm()}${ss()}.${SSS()} ${every(15, mm())}";
    assert_eq!(in_zone("UTC", all), "2024 240309 234705.089 45");
    assert_eq!(in_zone("+05:30", all), "2024 240310 051705.089 15");
    assert_eq!(
        in_zone("Asia/Tokyo", "${%Y-%m-%d %Z}/${ %U }"),
        "2024-03-10 JST/10"
    );
}

#[test]
fn patterns_write_as_java_does() {
    for (pattern, expected) in [
        ("G y yy MMM MMMM d D F", "AD 2024 24 Dec December 29 364 5"),
        ("YYYY w W E EEEE u", "2025 1 5 Sun Sunday 7"),
        (
            "H k K h a 'o''clock' S SSSS",
            "0 24 0 12 AM o'clock 50 0050",
        ),
        (
            "z zzzz Z X XX XXX",
            "EST Eastern Standard Time -0500 -05 -0500 -05:00",
        ),
    ] {
        let template =
            format!("${{time:extractStringFromDate('2024-12-29T05:00:00.05Z', \"{pattern}\")}}");
        assert_eq!(in_zone("America/New_York", &template), expected);
    }
}

#[test]
fn functions_read_as_leniently_as_java() {
    for (text, pattern, expected) in [
        ("20240229", "yyyyMMdd", "2024-02-29T00:00:00Z"),
        ("2023-2-30 and more", "yyyy-MM-dd", "2023-03-02T00:00:00Z"),
        (
            "3 SEPTEMBER 99 12:05 am",
            "d MMM yy h:mm a",
            "1999-09-03T00:05:00Z",
        ),
        (
            "Tue Jan 02 10:00:00 PST 2024",
            "EEE MMM dd HH:mm:ss z yyyy",
            "2024-01-02T18:00:00Z",
        ),
        (
            "10:00:00.5+02:00",
            "HH:mm:ss.SXXX",
            "1970-01-01T08:00:00.005Z",
        ),
        ("2024-060", "yyyy-DDD", "2024-02-29T00:00:00Z"),
        ("2025 1 Mon", "YYYY w E", "2024-12-30T00:00:00Z"),
    ] {
        gives(&[(
            &format!("time:extractDateFromString('{text}', '{pattern}')"),
            expected,
        )]);
    }
    fails(&[("time:extractDateFromString(name, 'yyyy')", "does not match")]);
}

#[test]
fn a_fields_date_must_be_whole_and_real() {
    let pattern = DatePattern::parse("dd/MM/YYYY HH:mm:ss.SSS").unwrap();
    let read = |text| pattern.read(text, Zone::parse("Europe/Paris").unwrap());
    let time = read("14/07/2024 09:30:00.123456").unwrap();
    assert_eq!(time.to_rfc3339(), "2024-07-14T09:30:00.123456+02:00");
    for text in [
        "30/02/2024 09:30:00.0",
        "01/13/2024 09:30:00.0",
        "01/01/2024 09:30:00.0 PM",
    ] {
        assert!(read(text).is_err(), "{text}");
    }
}

#[test]
fn skipped_and_repeated_local_times_resolve_as_in_postgres() {
    let utc = |local| {
        in_zone(
            "PST",
            &format!("${{time:dateAddition('HOUR', 0, '{local}')}}"),
        )
    };
    assert_eq!(utc("2024-03-10 02:30"), "2024-03-10T10:30:00Z");
    assert_eq!(utc("2024-11-03 01:30"), "2024-11-03T09:30:00Z");
}

#[test]
fn calendar_arithmetic_follows_months_and_clock_changes() {
    gives(&[
        (
            "time:dateAddition('MONTH', 1, '2024-01-31')",
            "2024-02-29T00:00:00Z",
        ),
        (
            "time:dateAddition('QUARTER', 0.5, '2023-01-01')",
            "2023-02-15T00:00:00Z",
        ),
        (
            "time:dateAddition('week', -1.5, '2024-01-11T12:00Z')",
            "2024-01-01T00:00:00Z",
        ),
        (
            "time:dateDifference('YEAR', '2024-06-01', '2000-06-02')",
            "23",
        ),
        (
            "time:dateDifference('MONTH', '2024-01-20', '2024-03-10')",
            "-1",
        ),
        (
            "time:trimTime('2024-01-02 03:04:05.6')",
            "2024-01-02T00:00:00.6Z",
        ),
        (
            "time:extractNanosecondsFromString('1970-01-01 00:00:01.002000300')",
            "1002<n>300",
        ),
        ("time:millisecondsToDateTime(0) < '1970-01-02'", "true"),
    ]);
    let next_day = "${time:dateAddition('DAY', 1, '2024-03-30 12:00')}";
    assert_eq!(in_zone("Europe/London", next_day), "2024-03-31T11:00:00Z");
}

#[test]
fn an_unknown_zone_in_a_tz_function_gives_nothing_but_is_reported() {
    let text = "${time:extractStringFromDateTZ(id, '+01:00', 'HH')}";
    assert_eq!(in_zone("UTC", text), "");
    let (template, record) = (parse(text).unwrap(), sample());
    assert_eq!(&text[template.warnings()[0].span.clone()], "'+01:00'");
    let compiled = template.compile(&record.schema);
    assert!(
        compiled
            .render_required(&scope(&record), &mut Default::default())
            .is_err()
    );
}

#[test]
fn equal_buckets_give_equal_text() {
    let record = sample();
    let zone = Zone::parse("Australia/Lord_Howe").unwrap();
    let start: chrono::DateTime<chrono::Utc> = "2024-04-06T12:00:00Z".parse().unwrap();
    for text in [
        "${table_name}",
        "${DD()}",
        "${hh()}",
        "${every(5, mm())}",
        "${%H%z}",
        "${%j %p}",
    ] {
        let compiled = parse(text).unwrap().compile(&record.schema);
        let mut seen = std::collections::HashMap::new();
        for step in 0..300 {
            let time = start + chrono::TimeDelta::seconds(step * 200);
            let scope = Scope {
                time,
                zone,
                ..scope(&record)
            };
            let name = compiled.eval(&scope).unwrap().to_string();
            let bucket = compiled.time_bucket(time, zone).unwrap();
            assert_eq!(seen.entry(bucket).or_insert(name.clone()), &name, "{text}");
        }
    }
    for text in [
        "${id}",
        "${primary_key}",
        "${uuid()}",
        "${record:attribute('tenant')}",
    ] {
        let compiled = parse(text).unwrap().compile(&record.schema);
        assert_eq!(compiled.time_bucket(start, zone), None, "{text}");
    }
}
