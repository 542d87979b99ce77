//! The bulk lines for each `version`, pinned through `preview`.

use serde_json::json;

use crate::support::{Folder, Outcome, json_lines, record};

const TYPELESS: [&str; 7] = [
    "elasticsearch-7",
    "elasticsearch-8",
    "elasticsearch-9",
    "opensearch-1",
    "opensearch-2",
    "opensearch-3",
    "serverless",
];

fn preview(version: &str, keys: &str, operations: &[i32]) -> Outcome {
    let settings = format!("version = '{version}'\n[[route]]\nindex = 'shop'\nid = ['id']\n{keys}");
    let lines = operations
        .iter()
        .map(|code| record(*code, json!({"id": 7, "of": 3})));
    Folder::new().preview_lines(&settings, "records", json_lines(&Vec::from_iter(lines)))
}

#[track_caller]
fn assert_lines(versions: &[&str], keys: &str, operations: &[i32], expected: &str) {
    let expected = String::from_iter(
        expected
            .trim()
            .lines()
            .map(|line| format!("{}\n", line.trim())),
    );
    for version in versions {
        assert_eq!(
            preview(version, keys, operations).succeeds().stdout,
            expected,
            "{version}"
        );
    }
}

#[test]
fn each_operation_is_spelled_as_the_version_expects() {
    let keys = "type = 'item'\nrouting = ['of']\naction_properties.retry_on_conflict = 3";
    assert_lines(
        &TYPELESS,
        keys,
        &[1, 2, 3, 4, 8],
        r#"{"create":{"_index":"shop","_id":"7","routing":"3"}}
           {"id":7,"of":3}
           {"delete":{"_index":"shop","_id":"7","routing":"3"}}
           {"update":{"_index":"shop","_id":"7","routing":"3","retry_on_conflict":3}}
           {"doc":{"id":7,"of":3}}
           {"index":{"_index":"shop","_id":"7","routing":"3"}}
           {"id":7,"of":3}
           {"update":{"_index":"shop","_id":"7","routing":"3","retry_on_conflict":3}}
           {"doc":{"id":7,"of":3},"doc_as_upsert":true}"#,
    );
    assert_lines(
        &["elasticsearch-6"],
        keys,
        &[2, 3],
        r#"{"delete":{"_index":"shop","_type":"item","_id":"7","routing":"3"}}
           {"update":{"_index":"shop","_type":"item","_id":"7","routing":"3","retry_on_conflict":3}}
           {"doc":{"id":7,"of":3}}"#,
    );
    assert_lines(
        &["elasticsearch-2", "elasticsearch-5"],
        keys,
        &[2, 3],
        r#"{"delete":{"_index":"shop","_type":"item","_id":"7","_routing":"3"}}
           {"update":{"_index":"shop","_type":"item","_id":"7","_routing":"3","_retry_on_conflict":3}}
           {"doc":{"id":7,"of":3}}"#,
    );
}

#[test]
fn a_version_that_needs_a_type_gets_a_default_one() {
    let line = |name| format!(r#"{{"delete":{{"_index":"shop","_type":"{name}","_id":"7"}}}}"#);
    assert_lines(
        &["elasticsearch-2", "elasticsearch-5"],
        "",
        &[2],
        &line("doc"),
    );
    assert_lines(&["elasticsearch-6"], "", &[2], &line("_doc"));
    assert_lines(
        &["elasticsearch-5"],
        "type = ['id', 'of']",
        &[2],
        &line("7|3"),
    );
}

#[test]
fn a_parent_is_in_the_action_line_before_elasticsearch_6_and_in_the_join_field_since() {
    let child = "parent_id = 'order-${of}'";
    let joined =
        format!("{child}\njoin = {{ field = 'relation', name = 'item', parent = 'order' }}");
    assert_lines(
        &["elasticsearch-2", "elasticsearch-5"],
        &format!("{child}\ntype = 'item'"),
        &[4],
        r#"{"index":{"_index":"shop","_type":"item","_parent":"order-3","_id":"7","_routing":"order-3"}}
           {"id":7,"of":3}"#,
    );
    assert_lines(
        &["elasticsearch-6"],
        &joined,
        &[4],
        r#"{"index":{"_index":"shop","_type":"_doc","_id":"7","routing":"order-3"}}
           {"id":7,"of":3,"relation":{"name":"item","parent":"order-3"}}"#,
    );
    assert_lines(
        &TYPELESS,
        &joined,
        &[4, 2],
        r#"{"index":{"_index":"shop","_id":"7","routing":"order-3"}}
           {"id":7,"of":3,"relation":{"name":"item","parent":"order-3"}}
           {"delete":{"_index":"shop","_id":"7","routing":"order-3"}}"#,
    );
    preview("opensearch-3", child, &[4])
        .exits(2)
        .says("needs `join`");
    preview("elasticsearch-2", &joined, &[4])
        .exits(2)
        .says("`parent_id` with `type`");
}
