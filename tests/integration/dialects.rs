//! The requests for each `version`: bulk lines through `preview`, and the rest on the wire.

use serde_json::{Value, json};

use crate::support::{Fault, Fixture, Folder, HttpProxy, Outcome, json_lines, record};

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

#[test]
fn an_action_property_is_refused_where_it_cannot_work() {
    for (version, keys, fault) in [
        (
            "opensearch-3",
            "action_properties._ttl = '1d'",
            "has no action property `_ttl`",
        ),
        (
            "opensearch-3",
            "action_properties.require_data_stream = true",
            "has no action property",
        ),
        (
            "elasticsearch-7",
            "action_properties._retry_on_conflict = 1",
            "write `retry_on_conflict`",
        ),
        (
            "elasticsearch-2",
            "action_properties.pipeline = 'p'",
            "has no action property",
        ),
        ("elasticsearch-6", "type = ['of']", "one type in an index"),
        (
            "opensearch-3",
            "mode = 'merge'\naction_properties.pipeline = 'p'",
            "runs no ingest pipeline",
        ),
        (
            "opensearch-3",
            "existing_data = 'delete'\naction_properties.version = '${of}'",
            "external_gte",
        ),
        ("serverless", "existing_data = 'delete'", "cannot refresh"),
        (
            "serverless",
            "mode = 'append'\ncreate_index = 'data_stream'",
            "has no data streams",
        ),
    ] {
        preview(version, keys, &[4]).exits(2).says(fault);
    }
    preview(
        "elasticsearch-9",
        "action_properties.require_data_stream = true",
        &[4],
    )
    .succeeds();
}

/// The mappings with which a `load` creates its index, on a mock of an old cluster.
fn created_mappings(version: &str, keys: &str) -> Value {
    let test = Fixture::new();
    let mock = HttpProxy::start(&test.cluster.url);
    let mut created = None;
    mock.set_rule(move |request| match (request.method.as_str(), &created) {
        _ if request.is_bulk() => Fault::Reply(
            200,
            r#"{"errors":false,"items":[{"index":{"status":201}}]}"#.into(),
        ),
        ("PUT", _) => {
            created.get_or_insert(String::from_utf8(request.body.clone()).unwrap());
            Fault::Reply(200, r#"{"acknowledged":true}"#.into())
        }
        (_, Some(index)) => Fault::Reply(200, format!(r#"{{"shop":{index}}}"#)),
        (_, None) => Fault::Reply(
            404,
            r#"{"error":{"type":"index_not_found_exception"}}"#.into(),
        ),
    });
    let file = test.file(&format!("[[route]]\nindex = 'shop'\nid = ['id']\n{keys}"));
    let file = (file.without_source().target_url(&mock.url))
        .target(&format!("version = '{version}'"))
        .write();
    let line = json!({"headers": {"table": "items"}, "value": {"id": 7, "of": 3}});
    test.load_lines(&file, "records", &[line]).succeeds();
    let requests = mock.requests();
    let creation = requests.iter().find(|it| it.method == "PUT").unwrap();
    serde_json::from_slice::<Value>(&creation.body).unwrap()["mappings"].take()
}

#[test]
fn an_index_is_created_with_the_types_of_its_version() {
    let marker = |mapping| json!({"properties": {"from": mapping}});
    let keyword = marker(json!({"type": "keyword"}));
    for (version, keys, mappings) in [
        (
            "elasticsearch-2",
            "",
            json!({"doc": marker(json!({"type": "string", "index": "not_analyzed"}))}),
        ),
        (
            "elasticsearch-5",
            "type = ['of']",
            json!({"_default_": keyword}),
        ),
        ("elasticsearch-6", "", json!({"_doc": keyword})),
        (
            "elasticsearch-6",
            "type = '${table_name}'",
            json!({"items": keyword}),
        ),
        ("elasticsearch-8", "type = ['of']", keyword.clone()),
    ] {
        let keys = format!("table_field = 'from'\n{keys}");
        assert_eq!(
            created_mappings(version, &keys),
            mappings,
            "{version}: {keys}"
        );
    }
}

#[test]
fn a_pipeline_on_serverless_asks_for_nothing_that_it_lacks() {
    let test = Fixture::new();
    test.sql("create table items (id int primary key, shelf text); insert into items values (1, 'a'), (2, 'b')");
    let proxy = HttpProxy::start(&test.cluster.url);
    let file = |keys: &str| {
        let file = test.file(&format!(
            "[[route]]\ntable = 'items'\nindex = '$TEST-items'\n{keys}"
        ));
        file.target_url(&proxy.url)
            .target("version = 'serverless'")
            .write()
    };
    let refused = |command, keys| test.walroute(&[command, &file(keys)]).run();
    refused("run", "").exits(2).says("truncate = false");
    assert!(
        refused("run", "truncate = false\nrouting = ['shelf']")
            .stderr
            .contains("REPLICA IDENTITY FULL")
    );

    let file = file("truncate = false");
    test.catch_up(&file);
    test.sql("delete from items where id = 2");
    test.catch_up(&file);
    test.assert_mirror("items");
    test.walroute(&["verify", &file]).run().says("Serverless");
    for request in proxy.requests() {
        let target = &request.target;
        let is_lacking = ["_refresh", "refresh=", "scroll", "_nodes"]
            .iter()
            .any(|it| target.contains(it));
        assert!(target != "/" && !is_lacking, "{target}");
    }
}
