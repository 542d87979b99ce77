//! The entries of `exclude` that lead into a field's JSON, such as `custom.ssn`.
//!
//! A path means what it means in a search: it passes through arrays, and `{"a.b": 1}` is the same
//! as `{"a": {"b": 1}}`.

use super::{Feed, Route};
use crate::record::Schema;
use crate::record::json::{self, Cut, Span};

/// Each path without its field's name.
#[derive(Debug)]
pub(super) struct ExcludedPaths(Vec<String>);

/// What is left of `path` below `name`.
pub(super) fn below<'a>(path: &'a str, name: &str) -> Option<&'a str> {
    path.strip_prefix(name)?.strip_prefix('.')
}

impl ExcludedPaths {
    pub fn of(route: &Route, schema: &Schema, field: &str) -> Option<Self> {
        let entries = route.settings.hidden_paths();
        let is_column = |name| route.feed == Feed::Postgres && schema.position(name).is_some();
        let paths: Vec<String> = entries
            .filter(|entry| !is_column(entry))
            .filter_map(|entry| Some(below(entry, field)?.to_owned()))
            .collect();
        (!paths.is_empty()).then_some(Self(paths))
    }

    /// Takes the paths out of the value at the end of `json`.
    pub fn apply(&self, json: &mut Vec<u8>, start: usize) {
        let value = &json[start..];
        let mut spans = Vec::new();
        for path in &self.0 {
            find(value, 0..value.len(), path, &mut spans);
        }
        if spans.is_empty() {
            return;
        }
        spans.sort_by_key(|span| span.start);
        spans.dedup_by(|inner, outer| inner.start < outer.end);
        let kept = json::cut(value, spans.into_iter().map(Cut::Remove));
        json.truncate(start);
        json.extend(kept);
    }
}

fn find(json: &[u8], value: Span, path: &str, found: &mut Vec<Span>) {
    // A list of our own, since arrays may nest deeper than the stack.
    let mut values = vec![value];
    while let Some(value) = values.pop() {
        match json.get(value.start) {
            Some(b'[') => values.extend(json::items(json, value.start)),
            Some(b'{') => {
                for member in json::members(json, value.start) {
                    let Some(key) = &member.key else { continue };
                    if key == path || below(key, path).is_some() {
                        found.push(member.whole);
                    } else if let Some(rest) = below(path, key) {
                        find(json, member.value, rest, found);
                    }
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_found_however_it_is_spelled() {
        let paths = ExcludedPaths(vec!["a.ssn".into(), "b.c".into(), "b".into()]);
        for (value, kept) in [
            (r#"{"a":{"ssn":1,"ssn":2,"ssn2":3}}"#, r#"{"a":{"ssn2":3}}"#),
            (r#"[[{"a":[{"\u0073sn":1},7]}]]"#, r#"[[{"a":[{},7]}]]"#),
            (r#"{"a.ssn":1,"a.ssn.x":2,"ssn":3}"#, r#"{"ssn":3}"#),
            (r#"{"z":0,"b":{"c":1}}"#, r#"{"z":0}"#),
            (r#""a.ssn""#, r#""a.ssn""#),
        ] {
            let mut json = format!("key:{value}").into_bytes();
            paths.apply(&mut json, 4);
            assert_eq!(str::from_utf8(&json).unwrap(), format!("key:{kept}"));
        }
    }
}
