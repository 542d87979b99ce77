//! The functions on records, text, numbers and collections.

use super::{fails, gives};

#[test]
fn record_functions_tell_null_from_missing() {
    gives(&[
        ("record:exists('/none')", "true"),
        ("record:exists('/home/street')", "false"),
        ("record:valueOrDefault('/none', 1)", "1"),
        ("record:valueOrDefault('/blank', 1)", ""),
        ("record:type('/id') == NUMBER", "true"),
        ("record:type('/tags')", "LIST"),
        ("record:type('/missing') == null", "true"),
        ("record:attribute('tenant')", "acme"),
        ("record:attributeOrDefault('other', 'x')", "x"),
        ("record:id()", "in.jsonl::3"),
        ("record:dValueAt(record:dIndex('price'))", "2.5"),
    ]);
}

#[test]
fn offsets_count_utf16_units() {
    gives(&[
        ("str:length(name)", "7"),
        ("str:indexOf(name, '!')", "6"),
        ("str:substring(name, 2, 6)", "ë 😀"),
        ("str:truncate(name, 5)", "Zoë ?"),
        ("str:substring(name, 8, 2)", ""),
    ]);
    fails(&[
        ("str:substring(name, 3, 2)", "lies after"),
        ("str:truncate(name, -1)", "negative"),
    ]);
}

#[test]
fn regexes_mean_what_they_mean_in_java() {
    gives(&[
        (r"str:matches('é', '\\w')", "false"),
        (r"str:matches('é', '(?U)\\w')", "true"),
        (r"str:matches('ab', 'a|ab')", "true"),
        (r"str:matches('<a.b>', '\\<\\Qa.b\\E\\>')", "true"),
        (
            r"str:matches('Ab1', '\\p{Upper}\\p{IsLatin}\\p{N}')",
            "true",
        ),
        (r"str:matches('A😀\\', '\\0101\\uD83D\\uDE00\\x5c')", "true"),
        (r"str:matches(']-~', '[]~~-]+')", "true"),
        (r"str:matches('a-b.c', '[\\w-.]+')", "true"),
        (r"str:matches('OAK', '(?iu)oak')", "true"),
        (r"str:replaceAll('abc', '[a-z&&[^b]]', '')", "b"),
        (r"str:replaceAll('ab', '(a)(?<x>b)', '${x}$12\\$')", "ba2$"),
        (r"str:replaceAll('abé', 'b*', '-')", "-a--é-"),
        (r"str:regExCapture('b', '(a)|b', 1) == null", "true"),
    ]);
    fails(&[
        ("str:matches(name, 'a(?=b)')", "look-ahead"),
        (r"str:matches(name, '(a)\\1')", "backreferences"),
        ("str:matches(name, 'a*+')", "possessive"),
        ("str:matches(name, 'a)(b')", "unopened group"),
        ("str:replaceAll(name, 'a', '$')", "names no group"),
    ]);
}

#[test]
fn text_is_split_and_joined() {
    gives(&[
        ("str:split(' a.. b .', '.')", "[a, b]"),
        ("str:splitKV('a=1 & b=x=y', '&', '=').b", "x=y"),
        ("list:join(tags, '+')", "red+null+3"),
        (
            "map:join(str:splitKV('z=1,a=2,p=3', ',', '='), ';', ':')",
            "p:3;a:2;z:1",
        ),
        ("collection:filterByRegExp(tags, 'e')", "[red]"),
        ("collection:contains(tags, 3)", "true"),
        ("length(none) + size(home)", "1"),
        ("isEmptyMap(emptyMap()) and empty emptyList()", "true"),
    ]);
    fails(&[
        ("str:splitKV(name, ',', '=')", "no key separator"),
        ("length(name)", "not a list"),
    ]);
}

#[test]
fn encodings_and_digests_match_their_standards() {
    gives(&[
        ("str:urlEncode('é *~+', 'UTF-8')", "%C3%A9+*%7E%2B"),
        ("str:urlEncode('é€', 'ISO-8859-1')", "%E9%3F"),
        ("str:urlDecode('%E9+ü', 'latin1')", "é ü"),
        ("base64:encodeString('a', false, 'UTF-16')", "/v8AYQ=="),
        (
            "base64:encodeBytes(base64:decodeBytes('-_8'), false)",
            "+/8=",
        ),
        ("str:escapeXML11('\u{2}\"\u{7F}')", "&#2;&quot;&#127;"),
        (
            "str:unescapeXML('&amp;lt; &#x41; &nbsp; &')",
            "&lt; A &nbsp; &",
        ),
        (
            r"str:unescapeJava('\\uD83D\\uDE00\\101\\\\t\\q')",
            r"😀A\tq",
        ),
        ("str:truncate(sha256('abc'), 16)", "ba7816bf8f01cfea"),
        (
            "str:truncate(hmac_sha256('Jefe', 'what do ya want for nothing?'), 16)",
            "5bdcc146bf60754e",
        ),
        (
            "sha256(none) == null and hmac_sha256('k', none) == null",
            "true",
        ),
    ]);
    fails(&[
        ("str:urlDecode('%4', 'UTF-8')", "hex digits"),
        ("base64:decodeBytes(name)", "not base64"),
    ]);
}

#[test]
fn math_keeps_the_kind_of_number() {
    gives(&[
        ("math:round(price)", "3"),
        ("math:round(-price)", "-2"),
        ("math:round(0.49999999999999994)", "0"),
        ("math:floor('2.5')", "2.0"),
        ("math:min('3', id)", "3"),
        ("math:max(none, 1)", ""),
        ("math:abs(-huge) == huge", "true"),
    ]);
    fails(&[
        ("math:ceil(id)", "an integer"),
        ("math:max(id, price)", "an integer"),
    ]);
}
