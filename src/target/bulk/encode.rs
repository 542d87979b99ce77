//! An action as the lines of a bulk request.

use crate::action::{Action, Verb};
use crate::record::convert::write_string;
use crate::target::Dialect;

const RETRY_ON_CONFLICT: &str = r#","retry_on_conflict":"#;

impl Dialect {
    /// Appends the action's line and its document's. `document` is one JSON object on one line.
    pub fn encode(&self, action: &Action, document: &[u8], out: &mut Vec<u8>) {
        let (start, before, after): (&str, &str, &str) = match action.verb {
            Verb::Create => (r#"{"create":{"_index":"#, "}}\n", "\n"),
            Verb::Index => (r#"{"index":{"_index":"#, "}}\n", "\n"),
            Verb::Update => (r#"{"update":{"_index":"#, "}}\n{\"doc\":", "}\n"),
            Verb::Upsert => (
                r#"{"update":{"_index":"#,
                "}}\n{\"doc\":",
                ",\"doc_as_upsert\":true}\n",
            ),
            Verb::Delete => (r#"{"delete":{"_index":"#, "}}\n", ""),
        };
        let (address, keys) = (&action.address, self.action_keys);
        write_member(start, Some(&address.index), out);
        if self.has_mapping_types() {
            write_member(r#","_type":"#, self.type_of(address), out);
            write_member(r#","_parent":"#, self.parent_of(address), out);
        }
        write_member(r#","_id":"#, address.id.as_deref(), out);
        write_member(keys.routing, address.routing.as_deref(), out);
        if let Some(version) = action.version {
            out.extend_from_slice(keys.external_version.as_bytes());
            out.extend_from_slice(itoa::Buffer::new().format(version.0).as_bytes());
        }
        if let Some(properties) = &action.properties {
            self.write_properties(properties, out);
        }
        out.extend_from_slice(before.as_bytes());
        if action.verb != Verb::Delete {
            out.extend_from_slice(document);
            out.extend_from_slice(after.as_bytes());
        }
    }

    fn write_properties(&self, properties: &str, out: &mut Vec<u8>) {
        // A value cannot be taken for the key, because its quotes are escaped.
        if let Some(key) = self.action_keys.retry_on_conflict
            && let Some((before, after)) = properties.split_once(RETRY_ON_CONFLICT)
        {
            for part in [before, key, after] {
                out.extend_from_slice(part.as_bytes());
            }
        } else {
            out.extend_from_slice(properties.as_bytes());
        }
    }
}

fn write_member(key: &str, value: Option<&str>, out: &mut Vec<u8>) {
    if let Some(value) = value {
        out.extend_from_slice(key.as_bytes());
        write_string(value, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::action::{Address, Legacy, OnConflict, Version};
    use crate::config::ClusterVersion::{self, Elasticsearch, OpenSearch, Serverless};

    fn action(verb: Verb) -> Action {
        let address = Address {
            index: "i".into(),
            id: Some("7".into()),
            routing: None,
            legacy: None,
        };
        Action::new(verb, address, 0..0)
    }

    fn lines(version: ClusterVersion, action: &Action) -> Vec<String> {
        let mut out = Vec::new();
        Dialect::of(version).encode(action, br#"{"a":1}"#, &mut out);
        let text = String::from_utf8(out).unwrap();
        text.strip_suffix('\n')
            .unwrap()
            .split('\n')
            .map(str::to_owned)
            .collect()
    }

    #[test]
    fn each_verb_has_its_own_lines() {
        let lines = |verb| lines(OpenSearch(3), &action(verb));
        let line = |name| format!(r#"{{"{name}":{{"_index":"i","_id":"7"}}}}"#);
        assert_eq!(lines(Verb::Create), [&line("create"), r#"{"a":1}"#]);
        assert_eq!(lines(Verb::Index), [&line("index"), r#"{"a":1}"#]);
        assert_eq!(lines(Verb::Update), [&line("update"), r#"{"doc":{"a":1}}"#]);
        assert_eq!(
            lines(Verb::Upsert),
            [&line("update"), r#"{"doc":{"a":1},"doc_as_upsert":true}"#]
        );
        assert_eq!(lines(Verb::Delete), [line("delete")]);
    }

    #[test]
    fn each_version_gets_its_own_spelling() {
        let mut action = action(Verb::Delete).versioned(Version(9), OnConflict::Stop);
        action.address.routing = Some("r".into());
        for version in [2, 5].map(Elasticsearch) {
            assert_eq!(
                lines(version, &action),
                [
                    r#"{"delete":{"_index":"i","_type":"doc","_id":"7","_routing":"r","_version_type":"external_gte","_version":9}}"#
                ]
            );
        }
        assert_eq!(
            lines(Elasticsearch(6), &action),
            [
                r#"{"delete":{"_index":"i","_type":"_doc","_id":"7","routing":"r","version_type":"external_gte","version":9}}"#
            ]
        );
        for version in [7, 8, 9]
            .map(Elasticsearch)
            .into_iter()
            .chain([1, 2, 3].map(OpenSearch))
            .chain([Serverless])
        {
            assert_eq!(
                lines(version, &action),
                [
                    r#"{"delete":{"_index":"i","_id":"7","routing":"r","version_type":"external_gte","version":9}}"#
                ]
            );
        }
    }

    #[test]
    fn types_and_parents_go_only_to_versions_that_know_them() {
        let mut action = action(Verb::Update);
        action.address.legacy = Some(Box::new(Legacy {
            mapping_type: Some("item".into()),
            parent: Some("3".into()),
        }));
        action.properties = Some(r#","retry_on_conflict":2"#.into());
        assert_eq!(
            lines(Elasticsearch(5), &action)[0],
            r#"{"update":{"_index":"i","_type":"item","_parent":"3","_id":"7","_retry_on_conflict":2}}"#
        );
        assert_eq!(
            lines(Elasticsearch(6), &action)[0],
            r#"{"update":{"_index":"i","_type":"item","_id":"7","retry_on_conflict":2}}"#
        );
        assert_eq!(
            lines(Elasticsearch(8), &action)[0],
            r#"{"update":{"_index":"i","_id":"7","retry_on_conflict":2}}"#
        );
    }

    #[test]
    fn quotes_and_newlines_in_an_address_stay_data() {
        let text = "a\"}}\n{\"delete\":\\";
        let address = Address {
            index: text.into(),
            id: Some(text.into()),
            routing: Some(text.into()),
            legacy: None,
        };
        let lines = lines(OpenSearch(3), &Action::delete(address));
        assert_eq!(lines.len(), 1);
        let line: serde_json::Value = serde_json::from_str(&lines[0]).unwrap();
        assert_eq!(
            line,
            serde_json::json!({"delete": {"_index": text, "_id": text, "routing": text}})
        );
    }
}
