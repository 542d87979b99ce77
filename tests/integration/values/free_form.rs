//! JSON whose shape changes from row to row.

use serde_json::json;

use super::{INDEX, NONE, ROUTE, range, term};
use crate::support::{Fixture, HttpProxy};

const TABLE: &str = "create table t (id int primary key, doc jsonb)";

fn rows(first: u32, documents: &[&str]) -> String {
    let rows = (first..)
        .zip(documents)
        .map(|(id, it)| format!("({id}, '{it}')"));
    format!("insert into t values {}", Vec::from_iter(rows).join(", "))
}

#[test]
fn a_value_of_another_type_costs_that_value_and_is_reported() {
    let test = Fixture::new();
    test.sql(TABLE);
    let first = r#"{"priority": 1, "launch": "2024-03-01", "a": {"b": 1}, "tags": [1], "title": "Green Tea"}"#;
    let file = test.mirror_of(&rows(1, &[first]), "");
    test.sql(&rows(
        2,
        &[
            r#"{"priority": "high", "launch": "not decided", "title": "Black Tea"}"#,
            r#"{"a": 2, "tags": [1, "x", 3], "title": {"en": "Tea"}}"#,
            "5",
            r#"{"": 1, "priority.level": 2, "priority": 9}"#,
        ],
    ));
    test.catch_up(&file).says("`doc.priority`");
    test.assert_whole(&file);

    assert_eq!(test.ids(range("doc.priority", "gte", 1)), ["1", "5"]);
    assert_eq!(
        test.ids(range("doc.launch", "gt", "2024-01-01||+1M")),
        ["1"]
    );
    assert_eq!(test.ids(json!({"match": {"doc.title": "tea"}})), ["1", "2"]);
    assert_eq!(test.ids(term("doc.title.keyword", "Black Tea")), ["2"]);
    assert_eq!(test.ids(term("doc.tags", 3)), ["3"]);
    assert_eq!(
        test.sources(INDEX)["4"],
        json!({"id": 4, "doc": null, "_unindexed": {"doc": [{"path": "/doc", "value": 5}]}})
    );
    assert_eq!(
        test.reported(&file),
        [
            "doc other_type",
            "doc structure",
            "doc.a other_type",
            "doc.launch other_type",
            "doc.priority other_type",
            "doc.tags other_type",
            "doc.title other_type"
        ]
    );
    for command in [&["status", &file][..], &["explain", &file, "t", "2"]] {
        let outcome = test.walroute(command).run().succeeds();
        outcome
            .prints("`doc.priority` has a value")
            .prints("give the values one type");
    }
}

#[test]
fn verify_finds_a_difference_in_what_was_set_aside_and_repairs_it() {
    let test = Fixture::new();
    test.sql(TABLE);
    let file = test.mirror_of(&rows(1, &[r#"{"n": 1}"#, r#"{"n": "high"}"#]), "");
    let right = test.cluster.documents(INDEX).pop().unwrap();
    let path = format!(
        "/{INDEX}/_doc/2?version_type=external_gte&version={}",
        right.version
    );
    test.cluster.send(
        "PUT",
        &path,
        right.source.to_string().replace("high", "low").into(),
    );
    test.walroute(&["verify", &file])
        .run()
        .exits(3)
        .prints("low");
    test.walroute(&["verify", &file, "--repair"]).run();
    assert_eq!(test.sources(INDEX)["2"], right.source);
}

#[test]
fn a_number_is_not_cut_to_the_first_of_its_key() {
    let test = Fixture::new();
    test.sql(TABLE);
    let file = test.mirror_of(&rows(1, &[r#"{"rating": 4, "ref": 9007199254740992}"#]), "");
    test.sql(&rows(
        2,
        &[
            r#"{"rating": 4.7, "ref": 9007199254740993}"#,
            r#"{"rating": 4.700000001}"#,
        ],
    ));
    test.catch_up(&file);
    assert_eq!(test.ids(range("doc.rating", "gt", 4.5)), ["2", "3"]);
    assert_eq!(test.ids(term("doc.rating", 4.7)), ["2"]);
    assert_eq!(test.ids(term("doc.ref", 9_007_199_254_740_993_u64)), ["2"]);
    assert_eq!(test.reported(&file), NONE);
}

#[test]
fn keys_from_data_neither_fill_the_index_nor_cost_a_request_each() {
    let test = Fixture::new();
    let proxy = HttpProxy::start(&test.cluster.url);
    test.sql(TABLE);
    test.sql("insert into t select n, jsonb_build_object('private' || n, 'x', 'state', 'open') from generate_series(1, 600) n");
    let file = test.file(ROUTE).target_url(&proxy.url).write();
    test.catch_up(&file);
    let updates = proxy
        .requests()
        .into_iter()
        .filter(|it| it.method == "PUT" && it.path().ends_with("/_mapping"));
    assert!(updates.count() < 10);
    assert_eq!(proxy.actions().len(), 600);

    test.sql("alter table t add note text, add extra jsonb");
    test.sql(r#"insert into t values (601, null, 'new', '{"n": 1.5}')"#);
    test.catch_up(&file);
    test.assert_whole(&file);
    assert_eq!(test.ids(term("doc.state", "open")).len(), 600);
    assert_eq!(test.ids(term("note.keyword", "new")), ["601"]);
    assert_eq!(test.ids(range("extra.n", "gt", 1)), ["601"]);
    assert_eq!(test.reported(&file), ["doc no_room"]);
    assert!(
        !test
            .sources("walroute-$TEST-state")
            .to_string()
            .contains("private")
    );
}

#[test]
fn json_that_the_cluster_cannot_parse_still_gets_its_document() {
    let test = Fixture::new();
    test.sql("create table t (id int primary key, doc json)");
    let deep =
        |open: &str, close: &str, depth| format!("{}1{}", open.repeat(depth), close.repeat(depth));
    let documents = [
        r#"{"a": 1, "b": {"c": 1, "c": 2}}"#,
        r#"{"a": 1e400, "\ud83d": 1}"#,
        r#"{"a": 1e400, " ": 1, "b..c": 2, ".": {"": 3}}"#,
        &format!(
            r#"{{"a": {}, "{}": 1}}"#,
            "9".repeat(2000),
            "k".repeat(60_000)
        ),
        &deep(r#"{"k":"#, "}", 30),
        &deep(r#"{"k":"#, "}", 1500),
        &deep("[", "]", 1500),
    ];
    let file = test.mirror_of(&rows(1, &documents), "");
    test.assert_whole(&file);
    assert_eq!(test.ids(term("doc.a", 1)), ["1"]);
}

#[test]
fn an_update_replaces_what_was_set_aside() {
    let test = Fixture::new();
    test.sql(TABLE);
    let file = test.mirror_of(&rows(1, &[r#"{"n": 1}"#]), "mode = 'merge'");
    for (value, found, is_aside) in [(r#""high""#, &NONE[..], true), ("2", &["1"], false)] {
        test.sql(&format!(r#"update t set doc = '{{"n": {value}}}'"#));
        test.catch_up(&file);
        assert_eq!(test.ids(range("doc.n", "gte", 1)), found);
        assert_eq!(test.sources(INDEX).to_string().contains("high"), is_aside);
        test.assert_whole(&file);
    }
}

#[test]
fn lines_of_mixed_shapes_all_get_their_documents() {
    let test = Fixture::new();
    let file = test
        .file("[[route]]\nindex = '$TEST-t'\nid = ['id']")
        .without_source()
        .write();
    test.load_lines(&file, "plain", &[json!({"id": 1, "n": 4})])
        .succeeds();
    let lines = [json!({"id": 2, "n": 4.7}), json!({"id": 3, "n": "high"})];
    test.load_lines(&file, "plain", &lines)
        .succeeds()
        .says("`n` has a value");
    assert_eq!(test.ids(range("n", "gt", 4.5)), ["2"]);
    assert_eq!(
        test.sources(INDEX)["3"]["_unindexed"]["n"][0]["value"],
        "high"
    );
}

#[test]
fn an_index_that_the_cluster_has_mapped_and_filled_keeps_its_mappings_and_takes_every_row() {
    let test = Fixture::new();
    let mut fields = json!({"rating": {"type": "long"}});
    (0..997).for_each(|key| fields[format!("k{key}")] = json!({"type": "long"}));
    let fields = json!({"id": {"type": "integer"}, "doc": {"properties": fields}});
    test.cluster.send(
        "PUT",
        "/$TEST-t",
        json!({"mappings": {"properties": fields}}),
    );
    let before = test.mapped_fields(INDEX);
    test.sql(TABLE);
    let file = test.mirror_of(
        &rows(
            1,
            &[r#"{"rating": 4}"#, r#"{"rating": 4.7}"#, r#"{"new": 1}"#],
        ),
        "",
    );
    test.assert_whole(&file);
    assert_eq!(test.ids(term("doc.rating", 4)), ["1"]);
    assert_eq!(
        test.reported(&file),
        ["doc no_room", "doc.rating other_type"]
    );
    assert_eq!(test.mapped_fields(INDEX)["doc"], before["doc"]);
}

#[test]
fn under_the_users_mapping_a_refused_row_is_a_dead_letter_and_loses_its_older_document() {
    let test = Fixture::new();
    let file = test.mirror_of(
        r#"create table t (id int primary key, audience text, doc jsonb); insert into t values (1, 'public', '{"n": 1}')"#,
        "fields.doc.mapping.properties.n.type = 'long'",
    );
    test.sql(r#"update t set audience = 'private', doc = '{"n": "high"}'"#);
    test.walroute(&["run", &file, "--until-caught-up"])
        .run()
        .says("dead letter");
    assert_eq!(test.sources(INDEX), json!({}));
    assert_eq!(test.printed_dead_letters(&file).len(), 1);

    test.sql(r#"update t set doc = '{"n": 2}'"#);
    test.catch_up(&file);
    assert_eq!(test.ids(term("audience", "private")), ["1"]);
}

#[test]
fn behind_an_ingest_pipeline_only_what_is_refused_is_set_aside() {
    let test = Fixture::new();
    let to_number = json!({"set": {"field": "doc.n", "value": 9, "if": "ctx.doc.n == 'high'"}});
    test.cluster.send(
        "PUT",
        "/_ingest/pipeline/$TEST",
        json!({"processors": [to_number]}),
    );
    test.sql(TABLE);
    let file = test.mirror_of(
        &rows(1, &[r#"{"n": 1}"#]),
        "action_properties.pipeline = '$TEST'",
    );
    test.sql(&rows(2, &[r#"{"n": "high"}"#, r#"{"n": "low"}"#]));
    test.catch_up(&file);
    test.assert_whole(&file);
    assert_eq!(test.ids(term("doc.n", 9)), ["2"]);
}
