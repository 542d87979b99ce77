//! What each operation means in each mode, and what the policies do with a record that fails.

use serde_json::{Value, json};

use crate::support::{Fixture, Folder, json_lines, record};

const MODES: [&str; 4] = ["literal", "merge", "mirror", "append"];

/// Each line of a preview's output that names an action, with `upsert` for its kind of `update`.
fn verbs(lines: &[Value]) -> Vec<&str> {
    let verb = |(place, line): (usize, &Value)| {
        let is_upsert = lines
            .get(place + 1)
            .is_some_and(|next| next["doc_as_upsert"] == true);
        let mut verbs = ["create", "index", "update", "delete"].into_iter();
        let verb = verbs.find(|verb| line.get(verb).is_some())?;
        Some(if is_upsert { "upsert" } else { verb })
    };
    lines.iter().enumerate().filter_map(verb).collect()
}

#[test]
fn every_code_and_name_gives_the_action_of_its_mode() {
    let folder = Folder::new();
    let table = [
        (
            json!([1, "1", "create", "INSERT"]),
            ["create", "upsert", "index", "create"],
        ),
        (
            json!([2, "2", "Delete"]),
            ["delete", "delete", "delete", "create"],
        ),
        (
            json!([3, " 3 ", "UPDATE"]),
            ["update", "upsert", "index", "create"],
        ),
        (
            json!([4, "index", "Upsert", "", null]),
            ["index", "upsert", "index", "create"],
        ),
        (
            json!([8, "8", "merge"]),
            ["upsert", "upsert", "index", "create"],
        ),
    ];
    let unsupported = json!([5, 6, 7, 9, 0, -1, "replace", "truncate", true]);
    let lines = |operations: &Value| {
        let operations = operations.as_array().unwrap().iter();
        json_lines(&Vec::from_iter(
            operations.map(|it| record(it.clone(), json!({"id": 7}))),
        ))
    };
    for (column, mode) in MODES.into_iter().enumerate() {
        let route = format!("[[route]]\nindex = 'i'\nid = ['id']\nmode = '{mode}'");
        for (operations, expected) in &table {
            let output = folder
                .preview_lines(&route, "records", lines(operations))
                .succeeds();
            let expected = vec![expected[column]; operations.as_array().unwrap().len()];
            assert_eq!(
                verbs(&output.json_lines()),
                expected,
                "{operations} in {mode}"
            );
        }
        let output = folder.preview_lines(&route, "records", lines(&unsupported));
        assert_eq!(output.exits(3).says("unsupported").stdout, "", "{mode}");
    }
}

#[test]
fn an_expression_overrides_the_header_and_the_default_fills_in_for_both() {
    let route = r#"[[route]]
        index = "i"
        id = ["id"]
        operation = "${record:value('/op')}"
        default_operation = "merge""#;
    let lines = json_lines(&[
        record(1, json!({"id": 1, "op": "DELETE"})),
        record(1, json!({"id": 2, "op": 3})),
        record(1, json!({"id": 3})),
        json!({"value": {"id": 4}}),
    ]);
    let output = Folder::new()
        .preview_lines(route, "records", lines)
        .succeeds();
    assert_eq!(
        verbs(&output.json_lines()),
        ["delete", "update", "create", "upsert"]
    );
}

#[test]
fn each_mode_does_to_stored_documents_what_it_promises() {
    let test = Fixture::new();
    let ids = [1, 2, 3, 4, 8]
        .map(|code| ["old", "new"].map(|age| (code, format!("{code}-{age}"))))
        .concat();
    let mut routes = String::new();
    for mode in MODES {
        let id = if mode == "append" { "" } else { "id = ['key']" };
        routes += &format!(
            "[[route]]\nname = '{mode}'\nmode = '{mode}'\nindex = '$TEST-{mode}'\n{id}\nexclude = ['key']\n"
        );
        let stored = ids.iter().filter(|(_, id)| id.ends_with("old"));
        let stored =
            stored.flat_map(|(_, id)| [json!({"index": {"_id": id}}), json!({"theirs": 1})]);
        let body = json_lines(&Vec::from_iter(stored));
        test.cluster
            .send("POST", &format!("/$TEST-{mode}/_bulk"), body.into());
    }
    let file = test.file(&routes).without_source().write();
    let lines = ids
        .iter()
        .map(|(code, id)| record(*code, json!({"key": id, "ours": 1})));
    test.load_lines(&file, "records", &Vec::from_iter(lines))
        .exits(3);

    let (ours, theirs, both) = (
        json!({"ours": 1}),
        json!({"theirs": 1}),
        json!({"ours": 1, "theirs": 1}),
    );
    let literal = json!({
        "1-old": theirs, "1-new": ours, "3-old": both, "4-old": ours, "4-new": ours, "8-old": both, "8-new": ours,
    });
    assert_eq!(test.sources("$TEST-literal"), literal);
    let written = |over_old: &Value| {
        let kept = ids.iter().filter(|(code, _)| *code != 2);
        Value::from_iter(kept.map(|(_, id)| {
            (
                id,
                if id.ends_with("old") { over_old } else { &ours }.clone(),
            )
        }))
    };
    assert_eq!(test.sources("$TEST-merge"), written(&both));
    assert_eq!(test.sources("$TEST-mirror"), written(&ours));
    assert_eq!(test.cluster.documents("$TEST-append").len(), 5 + 10);

    let letters = test.printed_dead_letters(&file);
    let cause =
        |it: &Value| json!(["line", "route", "stage", "status"].map(|key| &it["error"][key]));
    let mut causes = Vec::from_iter(letters.iter().map(cause));
    causes.sort_by_key(|cause| cause[0].as_u64());
    assert_eq!(
        json!(causes),
        json!([[1, "literal", "write", 409], [6, "literal", "write", 404]])
    );
}

/// Loads ids 1 and 3 around one record that fails. Gives the status, the stored ids and the stages
/// of the dead letters.
fn load_around(test: &Fixture, policy: &str, failing: &Value) -> (i32, Vec<String>, Vec<Value>) {
    let route = format!(
        "[[route]]\nindex = '$TEST'\nid = ['id']\nexisting_data = 'delete'\nfields.n.mapping.type = 'long'\n{policy}"
    );
    // With one action to a request, a stop leaves a clear line between written and not.
    let file = test
        .file(&route)
        .without_source()
        .bulk("concurrency = 1\nmax_actions = 1")
        .write();
    let lines = [
        record(4, json!({"id": 1})),
        failing.clone(),
        record(4, json!({"id": 3})),
    ];
    let outcome = test.load_lines(&file, "records", &lines);
    if outcome.status != 0 {
        assert!(outcome.stderr.contains("records.jsonl:2"), "{outcome:?}");
    }
    let stages = test
        .printed_dead_letters(&file)
        .into_iter()
        .map(|it| it["error"]["stage"].clone())
        .collect();
    test.walroute(&["dead-letters", &file, "--clear"])
        .run()
        .succeeds();
    (
        outcome.status,
        test.found_ids("$TEST", json!({"match_all": {}})),
        stages,
    )
}

#[test]
fn each_policy_sets_aside_discards_or_stops() {
    let test = Fixture::new();
    let unsupported = record(7, json!({"id": 2}));
    let truncate = record("truncate", json!({}));
    let unroutable = record(4, json!({"id": null}));
    let refused = record(4, json!({"id": 2, "n": "many"}));
    let malformed = json!("no record");
    let apart = "on_error = { route = 'discard', write = 'stop' }";
    for (policy, failing, status, ids, stage) in [
        ("", &unsupported, 3, "13", Some("route")),
        ("on_unsupported = 'discard'", &unsupported, 0, "13", None),
        (
            "on_unsupported = 'use_default'",
            &unsupported,
            0,
            "123",
            None,
        ),
        (
            "on_unsupported = 'use_default'",
            &truncate,
            3,
            "13",
            Some("route"),
        ),
        ("on_unsupported = 'stop'", &unsupported, 1, "1", None),
        ("on_error = 'stop'", &unsupported, 3, "13", Some("route")),
        ("", &unroutable, 3, "13", Some("route")),
        ("", &refused, 3, "13", Some("write")),
        ("", &malformed, 3, "13", Some("read")),
        ("on_error = 'discard'", &refused, 0, "13", None),
        ("on_error = 'discard'", &malformed, 0, "13", None),
        ("on_error = 'stop'", &unroutable, 1, "1", None),
        ("on_error = 'stop'", &malformed, 1, "1", None),
        (apart, &unroutable, 0, "13", None),
        (apart, &refused, 1, "1", None),
        ("[dead_letters]\nlimit = 0", &unroutable, 1, "1", None),
        ("[dead_letters]\nlimit = 0", &refused, 1, "1", None),
        (
            "[dead_letters]\nlimit = 1",
            &refused,
            3,
            "13",
            Some("write"),
        ),
    ] {
        let expected = (
            status,
            ids.chars().map(String::from).collect(),
            stage.into_iter().map(Value::from).collect(),
        );
        assert_eq!(
            load_around(&test, policy, failing),
            expected,
            "{policy} with {failing}"
        );
    }
}

#[test]
fn a_stream_that_stops_at_a_record_meets_it_again_at_the_next_start() {
    let test = Fixture::new();
    test.sql("create table notes (id int primary key, shelf text)");
    let file = |more: &str| {
        let route = "[[route]]\ntable = 'notes'\nindex = '$TEST-notes'\nrouting = ['shelf']";
        test.file(&format!("{route}\n{more}")).write()
    };
    let run = |file: String| test.walroute(&["run", &file, "--until-caught-up"]).run();
    test.catch_up(&file(""));
    test.sql("insert into notes values (1, 'a'), (2, null), (3, null), (4, 'a')");

    run(file("on_error = 'stop'"))
        .exits(1)
        .says("routing")
        .says("on_error");
    run(file("[dead_letters]\nlimit = 1"))
        .exits(1)
        .says("dead_letters.limit");
    run(file("[dead_letters]\nlimit = 2")).exits(3);
    assert_eq!(
        test.found_ids("$TEST-notes", json!({"match_all": {}})),
        ["1", "4"]
    );
    assert_eq!(test.printed_dead_letters(&file("")).len(), 2);
}

#[test]
fn a_dead_letter_from_postgres_has_its_table_and_key_and_none_of_the_hidden_values() {
    let test = Fixture::new();
    test.sql(
        "create table users (id int primary key, age text, shelf text, token text, email text);
         alter table users replica identity full;
         insert into users values (1, 'unknown', 'a', 'hidden', 'hidden'), (2, '40', 'a', 'hidden', 'hidden')",
    );
    let route = r#"[[route]]
        table = "users"
        index = "$TEST-users"
        routing = "${shelf == 'b' ? token + 1 : shelf}"
        exclude = ["id", "token"]
        fields.email.value = "${sha256(email)}"
        fields.age.mapping = { type = "long" }
    "#;
    for (name, place) in [
        ("$TEST", ""),
        ("$TEST_file", "[dead_letters]\npath = 'dead.jsonl'"),
    ] {
        test.sql("update users set shelf = 'a'");
        let route = route.replace("$TEST", name);
        let file = test.file(&format!("{route}{place}")).name(name).write();
        let run = || {
            test.walroute(&["run", &file, "--until-caught-up"])
                .run()
                .exits(3)
                .stderr
        };
        let mut log = run();
        test.sql("update users set shelf = 'b' where id = 2");
        log += &run();

        let letters = test.printed_dead_letters(&file);
        let said = format!("{log}{}", json!(letters));
        assert!(
            !said.contains("hidden") && !log.contains("unknown"),
            "{said}"
        );
        let [refused, unroutable] = &letters[..] else {
            panic!("{letters:?}")
        };
        let cause = |it: &Value| {
            json!(["route", "stage", "status", "table", "key"].map(|key| &it["error"][key]))
        };
        assert_eq!(
            cause(refused),
            json!(["users", "write", 400, "users", {"id": "1"}])
        );
        assert_eq!(
            cause(unroutable),
            json!(["users", "route", null, "users", {"id": "2"}])
        );
        let kept = |id: u32, age: &str| match place {
            "" => json!({"age": age, "shelf": "a"}),
            _ => json!({"id": id, "age": age, "shelf": "a"}),
        };
        assert_eq!(refused["value"], kept(1, "unknown"));
        assert_eq!(unroutable["old"], kept(2, "40"));
        assert_eq!(unroutable["headers"]["sdc.operation.type"], "3");
        assert!(refused["error"]["reason"].as_str().unwrap().contains("age"));
        assert!(refused["error"]["time"].is_string());
    }
}
