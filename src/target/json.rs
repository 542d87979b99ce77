//! Reads the cluster's JSON, which is not always well-formed Unicode.
//!
//! Java's text is UTF-16, so an error that quotes one "character" of an emoji holds half a surrogate
//! pair. The same request always gets the same reply, so refusing it would retry for ever.

use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::de::DeserializeOwned;

/// Mends the text only if it cannot be read as it is, which leaves stored documents byte for byte.
pub(super) fn parse<T: DeserializeOwned>(body: &[u8]) -> Option<T> {
    serde_json::from_slice(body)
        .or_else(|_| serde_json::from_str(&without_half_pairs(&String::from_utf8_lossy(body))))
        .ok()
}

fn without_half_pairs(json: &str) -> String {
    // An escaped backslash and a whole pair are matched first, so that no part of them is taken.
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = r"(?i)\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)";
        Regex::new(pattern).expect("the pattern is valid")
    });
    let mend = |found: &Captures| match found.get(1) {
        Some(_) => char::REPLACEMENT_CHARACTER.to_string(),
        None => found[0].to_owned(),
    };
    ESCAPES.replace_all(json, mend).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_not_unicode_is_replaced() {
        let text = |json: &[u8]| parse::<String>(json).unwrap();
        assert_eq!(
            text(br#""\uD83D \uD83D\uDE00 \\ud83d \ude00\ud83d""#),
            "\u{fffd} 😀 \\ud83d \u{fffd}\u{fffd}"
        );
        assert_eq!(text(b"\"a\xff\""), "a\u{fffd}");
        assert_eq!(parse::<String>(b"\"cut"), None);
    }
}
