//! Creating indices, what happens to their earlier documents, mappings, aliases and data streams.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::support::{Fixture, Outcome, wait_until};

fn put_theirs(test: &Fixture, index: &str) {
    test.cluster.send(
        "PUT",
        &format!("/{index}/_doc/theirs"),
        json!({"theirs": true}),
    );
}

fn ids(test: &Fixture, pattern: &str) -> Vec<String> {
    test.found_ids(pattern, json!({"match_all": {}}))
}

/// Loads a record for each of `shelves`, with its place as its id.
fn load(test: &Fixture, keys: &str, shelves: &[&str]) -> Outcome {
    let file = test
        .file(&format!("[[route]]\nid = ['id']\n{keys}"))
        .without_source()
        .write();
    let lines = shelves
        .iter()
        .enumerate()
        .map(|(id, shelf)| json!({"id": id, "shelf": shelf}));
    test.load_lines(&file, "plain", &Vec::from_iter(lines))
}

#[test]
fn a_load_treats_existing_data_once_and_only_in_the_indices_that_it_writes() {
    let test = Fixture::new();
    let keys =
        |keys: &str| format!("index = '$TEST-${{shelf}}'\n{keys}\n[target.bulk]\nmax_actions = 1");
    put_theirs(&test, "$TEST-a");
    put_theirs(&test, "$TEST-neighbour");

    load(&test, &keys("existing_data = 'error'"), &["a"])
        .exits(1)
        .says("already holds");
    assert_eq!(ids(&test, "$TEST-a"), ["theirs"]);
    load(&test, &keys("existing_data = 'error'"), &["b", "b"]).succeeds();
    load(&test, &keys(""), &["a"]).succeeds();
    assert_eq!(ids(&test, "$TEST-a"), ["0", "theirs"]);

    load(
        &test,
        &keys("existing_data = 'delete'"),
        &["b", "a", "b", "a"],
    )
    .succeeds();
    assert_eq!(
        [ids(&test, "$TEST-a"), ids(&test, "$TEST-b")],
        [["1", "3"], ["0", "2"]]
    );
    assert!(test.mapped_fields("$TEST-a")["theirs"].is_object());

    load(
        &test,
        &keys("create_index = 'recreate'\nexisting_data = 'delete'"),
        &["a", "*", "a"],
    )
    .exits(3);
    assert_eq!(
        [ids(&test, "$TEST-a"), ids(&test, "$TEST-b")],
        [["0", "2"], ["0", "2"]]
    );
    assert!(test.mapped_fields("$TEST-a")["theirs"].is_null());
    assert_eq!(ids(&test, "$TEST-neighbour"), ["theirs"]);
}

#[test]
fn a_missing_index_is_required_or_left_to_the_cluster() {
    let test = Fixture::new();
    let required = "index = '$TEST-${shelf}'\ncreate_index = 'require'";
    load(&test, required, &["a"])
        .exits(1)
        .says("does not exist");
    assert_eq!(test.cluster.get("/$TEST-*"), json!({}));

    let never = "index = '$TEST-${shelf}'\ncreate_index = 'never'";
    load(
        &test,
        &format!("{never}\nfields.id.mapping.type = 'keyword'"),
        &["a"],
    )
    .succeeds();
    assert_eq!(test.mapped_fields("$TEST-a")["id"]["type"], "long");
    load(&test, required, &["a", "a"]).succeeds();
    load(&test, &format!("{never}\nalias = '$TEST'"), &["a", "b"]).succeeds();
    assert_eq!(test.cluster.behind("$TEST"), ["a", "b"]);
}

#[test]
fn parents_can_be_loaded_before_any_route_names_their_children() {
    let test = Fixture::new();
    let keys = |join| format!("index = '$TEST'\njoin = {{ field = 'relation', {join} }}\n");
    let parents = keys("name = 'shelf'");
    load(&test, &parents, &["", "", ""]).succeeds();
    load(
        &test,
        &(keys("name = 'book', parent = 'shelf'") + "parent_id = ['shelf']"),
        &["2"],
    )
    .succeeds();
    load(&test, &parents, &[]).succeeds();
    let query = json!({"has_child": {"type": "book", "query": {"match_all": {}}}});
    assert_eq!(test.found_ids("$TEST", query), ["2"]);
}

#[test]
fn a_pipeline_clears_its_indices_before_its_first_copy_and_never_again() {
    let test = Fixture::new();
    test.sql(
        "create table notes (id int primary key, shelf text); create table later (id int primary key);
         insert into notes values (1, 'a'); insert into later values (1)",
    );
    let indices = [
        "$TEST-fixed",
        "$TEST-shelf-a",
        "$TEST-shelf-b",
        "$TEST-later",
    ];
    indices.iter().for_each(|index| put_theirs(&test, index));
    let routes = "[[route]]\nname = 'fixed'\ntable = 'notes'\nindex = '$TEST-fixed'\ncreate_index = 'recreate'\n\
                  [[route]]\ntable = 'notes'\nindex = '$TEST-shelf-${shelf}'\nexisting_data = 'delete'\n";
    test.catch_up(&test.file(routes).write());
    assert_eq!(
        indices.map(|index| ids(&test, index)),
        [["1"], ["1"], ["theirs"], ["theirs"]]
    );

    indices.iter().for_each(|index| put_theirs(&test, index));
    test.sql("insert into notes values (2, 'b')");
    let added = "[[route]]\ntable = 'later'\nindex = '$TEST-later'\ncreate_index = 'recreate'\nexisting_data = 'keep'";
    let file = test.file(&format!("{routes}{added}")).write();
    test.walroute(&["run", &file, "--until-caught-up"])
        .run()
        .exits(3);
    assert_eq!(
        indices.map(|index| ids(&test, index).join(" ")),
        ["1 2 theirs", "1 theirs", "theirs", "1 theirs"]
    );
}

#[test]
fn mappings_from_a_template_or_the_route_win_over_derived_ones() {
    let test = Fixture::new();
    let mappings = json!({
        "properties": {"sku": {"type": "keyword"}},
        "dynamic_templates": [{"codes": {"match": "*_code", "mapping": {"type": "keyword"}}}],
    });
    let template =
        json!({"index_patterns": ["$TEST-templated-*"], "template": {"mappings": mappings}});
    test.cluster.send("PUT", "/_index_template/$TEST", template);
    test.sql(
        "create table items (id int primary key, sku text, zip_code int, stock smallint);
         insert into items values (1, 'A-1', 12345, 3)",
    );
    test.write(
        "mappings.json",
        r#"{"properties": {"stock": {"type": "float"}}}"#,
    );
    let routes = r#"
        [[route]]
        table = "items"
        index = "$TEST-templated-${id}"

        [[route]]
        name = "written"
        table = "items"
        index = "$TEST-written"
        settings = { number_of_shards = 2 }
        mappings = "${file('mappings.json')}"

        [[route]]
        name = "dynamic"
        table = "items"
        index = "$TEST-dynamic"
        derive_mappings = false
    "#;
    test.catch_up(&test.file(routes).write());
    for (index, expected) in [
        ("$TEST-templated-1", ["long", "keyword", "keyword", "long"]),
        ("$TEST-written", ["long", "text", "long", "float"]),
        ("$TEST-dynamic", ["long", "text", "long", "long"]),
    ] {
        let mapped = test.mapped_fields(index);
        assert_eq!(mapped["id"]["meta"].is_null(), index == "$TEST-dynamic");
        assert_eq!(
            ["id", "sku", "zip_code", "stock"].map(|name| &mapped[name]["type"]),
            expected,
            "{index}"
        );
    }
    assert_eq!(
        test.cluster.get("/$TEST-written/_count")["_shards"]["total"],
        2
    );
}

#[test]
fn an_exclusive_alias_moves_only_after_a_flawless_load() {
    let test = Fixture::new();
    let keys = |version, mode| {
        format!("index = '$TEST-{version}-${{shelf}}'\nalias = '$TEST'\nalias_mode = '{mode}'")
    };
    load(&test, &keys("v1", "append"), &["a"]).succeeds();
    load(&test, &keys("v1", "append"), &["b"]).succeeds();
    assert_eq!(test.cluster.behind("$TEST"), ["v1-a", "v1-b"]);

    load(&test, &keys("v2", "exclusive"), &["a", "not valid"])
        .exits(3)
        .says("stays where it is");
    load(&test, &keys("v2", "exclusive"), &[])
        .succeeds()
        .says("stays where it is");
    assert_eq!(test.cluster.behind("$TEST"), ["v1-a", "v1-b"]);

    load(&test, &keys("v2", "exclusive"), &["a", "b"]).succeeds();
    assert_eq!(test.cluster.behind("$TEST"), ["v2-a", "v2-b"]);
    assert_eq!(ids(&test, "$TEST-v1-*"), ["0", "0"]);
}

/// Ends the background work also when an assertion fails.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_mapping_changes_with_no_downtime_while_searches_and_writes_go_on() {
    const ROWS: u32 = 2000;
    let test = Fixture::new();
    test.sql(&format!(
        "create table items (id int primary key, title text, round int);
         insert into items select n, 'running shoes', 0 from generate_series(1, {ROWS}) n"
    ));
    let file = |version: &str, keys: &str| {
        let route = format!(
            "[[route]]\ntable = 'items'\nindex = '$TEST-{version}'\nalias = '$TEST'\n{keys}"
        );
        test.file(&route).name(&format!("$TEST_{version}")).write()
    };
    let old = file("v1", "");
    let new = file(
        "v2",
        "alias_mode = 'exclusive'\nfields.title.mapping = { type = 'text', analyzer = 'english' }",
    );
    test.catch_up(&old);
    test.cluster.refresh("$TEST");
    let old_pipeline = test.stream(&old);
    let count =
        |word: &str| test.cluster.get(&format!("/$TEST/_count?q=title:{word}"))["count"].clone();
    assert_eq!(count("run"), 0);

    let is_over = AtomicBool::new(false);
    let mut new_pipeline = std::thread::scope(|scope| {
        let _end = Raise(&is_over);
        scope.spawn(|| {
            let session = test.session();
            wait_until("the alias to move", || {
                session.sql("update items set round = round + 1 where id % 400 = 0");
                assert_eq!(count("shoes"), ROWS);
                is_over.load(Ordering::Relaxed)
            });
        });
        let new_pipeline = test.stream(&new);
        wait_until("the new mapping to answer", || {
            let stemmed = count("run");
            assert!(stemmed == 0 || stemmed == ROWS, "{stemmed}");
            stemmed == ROWS
        });
        new_pipeline
    });

    // The old pipeline must not take the alias back when it starts again.
    old_pipeline.terminate().succeeds();
    test.catch_up(&old);
    assert_eq!(test.cluster.behind("$TEST"), ["v2"]);
    test.walroute(&["drop", &old, "--yes"]).run().succeeds();
    test.sql("delete from items where id = 1");
    test.wait_until_confirmed(&mut new_pipeline);
    test.assert_documents(
        "$TEST",
        "select '$TEST-v2' as _index, id as _id, to_jsonb(items) as _source from items",
    );
}

#[test]
fn a_data_stream_takes_a_history_also_across_a_rollover() {
    let test = Fixture::new();
    test.sql("create table logins (id smallint primary key, at timestamptz); insert into logins values (1, '2026-01-31Z')");
    let route = |name: &str, keys: &str| {
        format!("[[route]]\nname = '{name}'\ntable = 'logins'\nindex = '$TEST-{name}'\n{keys}\n")
    };
    let stream = "mode = 'append'\ncreate_index = 'data_stream'";
    let routes = route("commits", stream)
        + &route("own", &format!("{stream}\nfields.at.rename = '@timestamp'"));
    let file = test.file(&routes).write();
    test.catch_up(&file);
    test.cluster
        .send("POST", "/$TEST-commits/_rollover", Value::Null);
    test.sql("insert into logins values (2, '2026-02-01Z')");
    test.catch_up(&file);

    let documents = test.cluster.documents("$TEST-commits");
    assert_eq!(
        Vec::from_iter(documents.iter().map(|it| &it.source["id"])),
        [1, 2]
    );
    assert_ne!(documents[0].index, documents[1].index);
    assert_eq!(
        test.mapped_fields(&documents[1].index)["id"]["meta"]["mapped_by"],
        "walroute"
    );
    let january = json!({"range": {"@timestamp": {"lt": "2026-02-01"}}});
    assert_eq!(test.found_ids("$TEST-own", january).len(), 1);

    load(&test, "index = '$TEST-commits'\nmode = 'mirror'", &["a"])
        .exits(1)
        .says("is a data stream");
}

#[test]
fn a_load_with_nothing_to_write_destroys_nothing_and_moves_no_alias() {
    let test = Fixture::new();
    let keys = "create_index = 'recreate'\nalias = '$TEST-all'\nalias_mode = 'exclusive'";
    let into = |index: &str| format!("index = '$TEST-{index}'\n{keys}");
    load(&test, &into("a"), &["x"]).succeeds();

    load(&test, &into("b"), &[])
        .succeeds()
        .says("stays where it is");
    let file = test
        .file(&format!("[[route]]\n{}", into("a")))
        .without_source()
        .write();
    test.load_lines(&file, "records", &[json!({"bare": 1})])
        .exits(3);
    assert_eq!(ids(&test, "$TEST-a"), ["0"]);
    assert_eq!(test.cluster.behind("$TEST-all"), ["a"]);
}
