//! No input panics, overflows the stack, fills the memory or leaks into an error.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{fails, gives, line, parse, sample, scope, text_in};
use crate::expr::parser::{MAX_LENGTH, MAX_NESTING};
use crate::expr::{DatePattern, Zone, functions};

#[test]
fn long_chains_and_the_deepest_nesting_evaluate() {
    let deepest = MAX_NESTING - 1;
    let every_level = "false || true && 1 == 1 < 1 + 1 * str:length(";
    gives(&[
        (&format!("{}0", "1+".repeat(30_000)), "30000"),
        (&format!("{}1", "!yes?0:".repeat(9_000)), "1"),
        (&format!("none{}", ".a".repeat(30_000)), ""),
    ]);
    fails(&[(
        &format!("{}id{}", every_level.repeat(deepest), ")".repeat(deepest)),
        "a boolean",
    )]);
}

#[test]
fn input_past_a_limit_is_refused() {
    for opening in ["(", "-", "a[", "length(", "a?"] {
        fails(&[(&opening.repeat(5_000), "nested more than")]);
    }
    fails(&[(&"1+".repeat(MAX_LENGTH), "bytes")]);
    let record = line(r#"{"x": 1e999999999, "y": 1e-9223372036854775808}"#);
    for template in [
        "${x + 1}",
        "${x > 1}",
        "${1 / x}",
        "${math:round(x)}",
        "${y % 2}",
    ] {
        assert!(text_in(&scope(&record), template).is_err(), "{template}");
    }
    let wide = line(&format!(r#"{{"x": "{}"}}"#, "a".repeat(20_000)));
    let error = text_in(&scope(&wide), "${str:replace(x, 'a', x)}").unwrap_err();
    assert!(error.contains("longer than"), "{error}");
}

/// Runs a template every way that a route can, and returns the errors.
fn exercise(text: &str) -> Vec<String> {
    let template = match parse(text) {
        Ok(template) => template,
        Err(error) => {
            assert!(text.get(error.span).is_some(), "{text}");
            return Vec::new();
        }
    };
    assert!(
        template
            .field_references()
            .all(|field| text.get(field.span).is_some())
    );
    let record = sample();
    let mut scope = scope(&record);
    scope.zone = Zone::parse("Pacific/Apia").unwrap();
    let compiled = template.compile(&record.schema);
    let valid_json = compiled.eval(&scope).map(|value| {
        let mut json = Vec::new();
        value.write_json(&mut json);
        serde_json::from_slice::<serde_json::Value>(&json).unwrap();
    });
    let errors = [
        valid_json.err(),
        compiled
            .render_required(&scope, &mut Default::default())
            .err(),
        compiled.time(&scope).err(),
        compiled.test(&scope).err(),
    ];
    errors.iter().flatten().map(ToString::to_string).collect()
}

#[rustfmt::skip]
const OPERANDS: &[&str] = &[
    "id", "name", "none", "blank", "price", "yes", "huge", "tags", "home", "private", "0", "2", "-1",
    "9223372036854775807", "(-9223372036854775807 - 1)", "8210266876799999", "-8334601228800000",
    "1e308", "(0/0)", "'1e-1999'", "'/tags[0]'", "'UTF-16'", "'PST'", "'YEAR'", "'DAY'", "'é*'",
    "'YYYY w W z'", "'2016-12-31 23:59:60'", "mm()",
];

fn expressions() -> impl Strategy<Value = String> {
    let signs = ["+", "-", "*", "/", "%", "<", "==", "and", "? 1 :"];
    let functions: Vec<_> = functions::all()
        .map(|f| (f.name, f.parameters.len()))
        .collect();
    select(OPERANDS)
        .prop_map(String::from)
        .prop_recursive(2, 8, 3, move |inner| {
            let call = (
                select(functions.clone()),
                [inner.clone(), inner.clone(), inner.clone()],
            )
                .prop_map(|((name, count), all)| format!("{name}({})", all[..count].join(",")));
            let operation = (inner.clone(), select(signs.to_vec()), inner)
                .prop_map(|(left, sign, right)| format!("({left} {sign} {right})"));
            prop_oneof![3 => call, 1 => operation]
        })
}

fn soup(pieces: &'static [&str]) -> impl Strategy<Value = String> {
    prop::collection::vec(select(pieces), 0..10).prop_map(|pieces| pieces.concat())
}

#[rustfmt::skip]
const SYNTAX: &[&str] = &[
    "${", "}", "'", "\"", "\\", "(", ")", "[", "]", ":", "?", ",", ".", "%", "-", " ", "é", "😀", "1",
    "e", "id", "str", "length", "env", "empty ", "$", "Y", "#z",
];

#[rustfmt::skip]
const ARGUMENT_TEXT: &[&str] = &[
    r"\\", r"\\u", r"\\0", r"\\p", r"\\Q", r"\\x", "D83D", "(", "(?", ")", "[", "]", "{", "}", "^", "$", "-",
    "+", "/", "\"", "%", "&#", ";", ":", "é", "😀", "1", "99", "2147483647", "GMT", "y", "M", "d", "S", "w", "z",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_text_panics_the_parser(text in soup(SYNTAX)) {
        exercise(&text);
        exercise(&format!("${{{text}}}"));
    }

    #[test]
    fn no_expression_panics_or_quotes_the_record(expression in expressions()) {
        for error in exercise(&format!("${{{expression}}}")) {
            prop_assert!(!error.contains("s3cr3t") && !error.contains("Zoë"), "{error}");
        }
    }

    #[test]
    fn no_regex_path_pattern_or_escape_panics(a in soup(ARGUMENT_TEXT), b in soup(ARGUMENT_TEXT)) {
        for call in [
            format!("str:replaceAll(name, '{a}', '{b}')"),
            format!("record:value('/{a}')"),
            format!("time:timeZoneOffset('GMT{a}')"),
            format!("time:extractDateFromString('{a}', '{b}')"),
            format!("time:extractDateFromString('{a}', 'yMdS')"),
            format!("str:unescapeJava(str:unescapeXML('{a}'))"),
            format!("str:urlDecode('{a}', 'UTF-8')"),
        ] {
            exercise(&format!("${{{call}}}"));
        }
        if let Ok(pattern) = DatePattern::parse(&b) {
            pattern.read(&a, Zone::UTC).ok();
        }
    }
}
