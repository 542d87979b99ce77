//! Syntax, operators and coercions.

use super::{fails, gives, parse, sample, scope, text_in};

#[test]
fn text_outside_expressions_is_kept() {
    let text = text_in(&scope(&sample()), r"$a {b} \${id}$${'${'}${none}${'}'}$");
    assert_eq!(text.unwrap(), r"$a {b} \7$${}$");
}

#[test]
fn operators_bind_as_in_java() {
    gives(&[
        ("1 + 2 * 3 - 4", "3"),
        ("10 - 3 - 2", "5"),
        ("(1 + 2) * -3", "-9"),
        ("1 < 2 == true and not false", "true"),
        ("true or false and false", "true"),
        ("false ? 1 : yes ? 2 : 3", "2"),
        ("true ? false ? 1 : 2 : 3", "2"),
        ("false ? id:length(tags)", "3"),
        ("true ? str:length('ab') : 0", "2"),
        ("empty none == empty id", "false"),
        ("false && 1 % 0 == 0 || true || 1 % 0 == 0", "true"),
    ]);
}

#[test]
fn arithmetic_picks_its_type_from_the_operands() {
    gives(&[
        ("'4' + 1", "5"),
        ("'4.0' + 1", "5.0"),
        ("'1e2' * 1", "100.0"),
        ("6 div 3", "2.0"),
        ("1 / 0", "Infinity"),
        ("-7 mod 3", "-1"),
        ("7.5 % 2", "1.5"),
        ("none + blank", "0"),
        ("null / null", "0"),
        ("-'2.5'", "-2.5"),
        ("1. + .5", "1.5"),
        ("1e7", "1.0E7"),
        ("0.000125", "1.25E-4"),
        ("9223372036854775807 + 1", "-9223372036854775808"),
        ("huge + 1", "123456789012345678901234567891"),
        ("huge % 100", "90"),
    ]);
    fails(&[
        ("id % 0", "division by zero"),
        ("name + 1", "the field `name`"),
        ("yes + 1", "a boolean is not"),
        ("'inf' / 1", "not a number"),
        ("id and true", "not true or false"),
    ]);
}

#[test]
fn comparisons_coerce_but_null_equals_only_null() {
    gives(&[
        ("id == '7'", "true"),
        ("id eq 7.0", "true"),
        ("'10' < '9'", "true"),
        ("'10' < 9", "false"),
        ("yes == 'TRUE'", "true"),
        ("none == ''", "false"),
        ("none == NULL", "true"),
        ("none < 1 or none ge 1", "false"),
        ("null <= null", "true"),
        ("huge == 123456789012345678901234567891", "false"),
        ("'😀' < '\u{FB01}'", "true"),
    ]);
    fails(&[
        ("yes == 1", "a boolean is not"),
        ("tags < home", "a list is not ordered"),
    ]);
}

#[test]
fn fields_are_reached_by_name_index_and_path() {
    gives(&[
        ("home.zip[1]", "2"),
        ("home['city']", "Oslo"),
        ("tags[9]", ""),
        ("none.a.b", ""),
        ("tags", "[red, null, 3]"),
        ("home", "{city=Oslo, zip=[4, 2]}"),
        ("quoted", "a\"b"),
        ("record:value('/home/zip[0]')", "4"),
        ("record:value('/a//b')", "1"),
        ("record:value('/\"a/b\"')", "1"),
        ("record:value('/').id", "7"),
        (r#"record:value('/\'it\\\\\'s\'')"#, "2"),
        (r#"record:value("/it\\'s")"#, "2"),
        ("record:value('[0]/id')", ""),
        ("record:value(str:concat('/', 'id'))", "7"),
    ]);
    fails(&[
        ("missing", "no field `missing`"),
        ("id.x", "not a list or a map"),
    ]);
}

#[test]
fn mistakes_are_found_at_parse_and_pointed_at() {
    for (text, culprit, advice) in [
        ("é-${id", "${", "never closed"),
        ("${}", "}", "expected a value"),
        ("${id = 1}", "=", "`==`"),
        ("${id 1}", "1", "expected an operator"),
        (r"${'\d'}", r"\d", "backslash"),
        ("${str:toLowr(a)}", "str:toLowr", "`str:toLower`"),
        ("${trim(a)}", "trim", "`str:trim`"),
        ("${yyyy()}", "yyyy", "`YYYY`"),
        ("${str:trim(a, b)}", "str:trim(a, b)", "`str:trim(text)`"),
        ("${record:value('id')}", "'id'", "starts with `/`"),
        ("${str:matches(a, '(')}", "'('", "unclosed group"),
        (
            "${str:regExCapture(a, 'b', 1)}",
            "str:regExCapture(a, 'b', 1)",
            "no such group",
        ),
        ("${time:extractStringFromDate(a, 'qq')}", "'qq'", "`q`"),
        (
            "${time:timeZoneOffset('Europe/Pari')}",
            "'Europe/Pari'",
            "`Europe/Paris`",
        ),
        ("${str:urlEncode(a, 'utf-9')}", "'utf-9'", "character set"),
        ("${every(7, mm())}", "every(7, mm())", "divide 60"),
        ("${%Y-%Q}", "%Y-%Q", "strftime"),
        ("${env(id)}", "id", "literals"),
        ("${env('UNSET')}", "env('UNSET')", "not set"),
        ("${file('gone')}", "file('gone')", "cannot read it"),
    ] {
        let error = parse(text).expect_err(text);
        let said = format!("{error} {}", error.help.as_deref().unwrap_or_default());
        assert_eq!(&text[error.span], culprit);
        assert!(said.contains(advice), "{text}: {said}");
    }
}

#[test]
fn text_with_a_fraction_is_compared_as_the_number_that_it_spells() {
    gives(&[
        ("'20.25' > 10", "true"),
        ("21 <= '20.25'", "false"),
        ("'7.0' == id", "true"),
        ("'9223372036854775808' > 9223372036854775807", "true"),
    ]);
}

#[test]
fn adding_text_is_refused_with_the_way_to_join_it() {
    let error = super::parse("${first + ' ' + last}").unwrap_err();
    assert!(error.help.unwrap().contains("${first} ${last}"));
    fails(&[("name + name", "str:concat")]);
    gives(&[("id + '1.5'", "8.5")]);
}

#[test]
fn an_expression_reads_no_field_of_more_than_a_million_items() {
    let size = |items: usize| {
        let record = super::line(&format!(
            r#"{{"a":[{}"{}"]}}"#,
            "0,".repeat(items - 1),
            ",".repeat(9)
        ));
        super::text_in(&super::scope(&record), "${length(a)}")
    };
    assert_eq!(size(1_000_000).unwrap(), "1000000");
    assert!(size(1_000_001).unwrap_err().contains("more than 1000000"));
}
