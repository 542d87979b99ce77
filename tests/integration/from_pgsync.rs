//! `walroute init --from-pgsync`.

use serde_json::{Value, json};

use crate::support::*;

const CATALOG: [bool; 2] = [false, true];

fn convert(test: &Fixture, schema: &Value, has_catalog: bool) -> Outcome {
    let (path, target) = (
        test.write("schema.json", &schema.to_string()),
        &test.cluster.url,
    );
    let name = format!("$TEST_{has_catalog}");
    let arguments = ["init", "--from-pgsync", &path, "--target", target];
    let mut command = test.walroute(&[&arguments[..], &["--name", &name]].concat());
    if has_catalog {
        command = command.env("DATABASE_URL", test.database_url());
    }
    command.run().succeeds()
}

fn run(test: &Fixture, text: &str) {
    let file = test.write("converted.toml", text);
    let command = test.walroute(&["run", &file, "--until-caught-up"]);
    (command.env("DATABASE_URL", test.database_url()).run()).succeeds();
}

/// The documents of a schema with this root.
fn documents(test: &Fixture, root: &Value, has_catalog: bool) -> Value {
    let index = format!("$TEST-{has_catalog}");
    let schema = json!([{"database": "shop", "index": index, "nodes": root}]);
    run(test, &convert(test, &schema, has_catalog).stdout);
    test.visible_sources(&index)
}

fn child(table: &str, variant: &str, kind: &str, more: Value) -> Value {
    let mut node = json!({"table": table, "relationship": {"variant": variant, "type": kind}});
    for (key, value) in more.as_object().unwrap() {
        match key.as_str() {
            "through_tables" | "foreign_key" => node["relationship"][key] = value.clone(),
            _ => node[key] = value.clone(),
        }
    }
    node
}

#[test]
fn every_kind_of_relationship_becomes_an_embed() {
    let test = Fixture::new();
    test.sql(
        "create schema people; create schema links;
         create table people.person (id int primary key, name text);
         create table book (id int primary key, title text,
             author int references people.person, editor_id int references people.person);
         create table part (id int primary key, parent_id int references book);
         create table page (id int primary key, parent_id int references part, words int);
         create table tag (id int primary key, name text);
         create table links.tagged (book_id int references book, tag_id int references tag,
             primary key (book_id, tag_id));
         insert into people.person values (1, 'Ada'), (2, 'Bo');
         insert into book values (1, 'One', 1, 2), (2, 'Two', null, null);
         insert into part values (7, 1), (8, 1);
         insert into page values (1, 7, 100), (2, 8, 200);
         insert into tag values (1, 'old'), (2, 'thick');
         insert into links.tagged values (1, 1), (1, 2)",
    );
    let person = |label: &str, variant, column: &str| {
        let more = json!({"schema": "people", "label": label, "columns": ["name"],
            "foreign_key": {"parent": [column], "child": ["id"]}});
        child("person", variant, "one_to_one", more)
    };
    let tags = |label: &str, variant, kind| {
        let more = json!({"label": label, "columns": ["name", "id"],
            "through_tables": ["links.tagged"]});
        child("tag", variant, kind, more)
    };
    let pages = child(
        "page",
        "object",
        "one_to_many",
        json!({"columns": ["words"]}),
    );
    let root = json!({"table": "book", "children": [
        person("author", "object", "author"),
        person("editor", "scalar", "editor_id"),
        tags("tags", "scalar", "one_to_many"),
        tags("tag", "object", "one_to_one"),
        child("part", "object", "one_to_many", json!({"columns": [], "children": [pages]})),
        child("page", "scalar", "one_to_many",
            json!({"label": "lengths", "columns": ["words"], "through_tables": ["part"]})),
    ]});
    let expected = json!({
        "1": {"id": 1, "title": "One", "author": {"name": "Ada"}, "editor_id": 2, "editor": "Bo",
            "tags": ["old", "thick"], "tag": [{"name": "old"}, {"name": "thick"}],
            "part": [
                {"id": 7, "parent_id": 1, "page": [{"words": 100}]},
                {"id": 8, "parent_id": 1, "page": [{"words": 200}]},
            ],
            "lengths": [100, 200]},
        "2": {"id": 2, "title": "Two", "author": null, "editor_id": null, "editor": null,
            "tags": [], "tag": [], "part": [], "lengths": []},
    });
    for has_catalog in CATALOG {
        assert_eq!(documents(&test, &root, has_catalog), expected);
    }
}

#[test]
fn transforms_act_in_their_order_and_by_each_values_type() {
    let test = Fixture::new();
    test.sql(
        "create table item (id int primary key, code text, a text, b text, stock int, is_new bool, doc jsonb);
         insert into item values (1, 'x-y_z', 'A', '0', 5, true, '{\"x\": [{\"y\": 1}], \"k\": {\"l\": [\"m\"]}}'),
                                 (2, null, '', 'false', 0, false, null)",
    );
    let transform = json!({
        "replace": {"code": {"-": "_", "_": "="}, "stock": {"5": "6"}},
        "rename": {"a": "b", "b": "a", "code": "sku"},
        "concat": [
            {"columns": ["sku", "b", "a", "stock", "is_new", "code", "end"], "destination": "all", "delimiter": ", "},
            {"columns": ["all", "!"], "destination": "code"},
        ],
    });
    let mut expected = json!({
        "1": {"id": 1, "sku": "x=y=z", "b": "A", "a": "0", "stock": 5, "is_new": true,
            "all": "x=y=z, A, 0, 5, True, code, end", "code": "x=y=z, A, 0, 5, True, code, end!",
            "doc": {"x": [{"y": 1}], "k": {"l": ["m"]}}},
        "2": {"id": 2, "sku": null, "b": "", "a": "false", "stock": 0, "is_new": false,
            "all": "false, code, end", "code": "false, code, end!", "doc": null},
    });
    let root = json!({"table": "item", "transform": transform});
    assert_eq!(documents(&test, &root, false), expected);

    let columns = "code a b stock is_new doc->x->0->y doc#>{k,l}->0";
    let columns = Vec::from_iter(columns.split(' '));
    let root = json!({"table": "item", "columns": columns, "transform": transform});
    for (id, [first, second]) in [("1", [json!(1), json!("m")]), ("2", Default::default())] {
        let document = expected[id].as_object_mut().unwrap();
        document.retain(|name, _| name != "id" && name != "doc");
        document.extend([("doc_x_0_y".into(), first), ("doc_k,l_0".into(), second)]);
    }
    assert_eq!(documents(&test, &root, true), expected);
}

#[test]
fn a_child_is_transformed_and_mapped_under_its_final_name() {
    let test = Fixture::new();
    test.sql(
        "create table maker (id int primary key, name text, city text);
         create table item (id int primary key, maker_id int references maker, shop text);
         create table note (id int primary key, item_id int references item, line text);
         insert into maker values (1, 'a-b', 'Oslo');
         insert into item values (1, 1, 'north');
         insert into note values (1, 1, 'c-d')",
    );
    let maker = json!({"transform": {
        "replace": {"name": {"-": "+"}}, "rename": {"name": "title"},
        "concat": {"columns": ["title", "city"], "destination": "both", "delimiter": " "},
        "mapping": {"title": {"type": "keyword"}},
    }});
    let notes =
        json!({"columns": ["line"], "transform": {"mapping": {"line": {"type": "keyword"}}}});
    let root = json!({
        "table": "item",
        "children": [
            child("maker", "object", "one_to_one", maker),
            child("note", "scalar", "one_to_many", notes),
        ],
        "transform": {
            "replace": {"note": {"-": "/"}},
            "rename": {"maker": "brand", "shop": "store"},
            "mapping": {"brand": {"type": "nested"}},
        },
    });
    let processors = json!({"processors": [{"set": {"field": "seen", "value": true}}]});
    (test.cluster).send("PUT", "/_ingest/pipeline/$TEST", processors);
    let schema = json!([{"database": "$TEST", "nodes": root, "routing": "store",
        "pipeline": "$TEST", "setting": {"number_of_shards": 2}}]);
    run(&test, &convert(&test, &schema, false).stdout);

    let brand = json!({"id": 1, "title": "a+b", "city": "Oslo", "both": "a+b Oslo"});
    assert_eq!(
        test.visible_sources("$TEST")["1"],
        json!({"id": 1, "maker_id": 1, "store": "north", "brand": brand, "note": ["c/d"], "seen": true})
    );
    let routing = test.cluster.documents("$TEST").remove(0).routing;
    assert_eq!(routing.as_deref(), Some("north"));
    let fields = test.mapped_fields("$TEST");
    assert_eq!(fields["brand"]["type"], "nested");
    assert_eq!(fields["brand"]["properties"]["title"]["type"], "keyword");
    assert_eq!(fields["note"]["type"], "keyword");
    let settings = test.cluster.get("/$TEST/_settings");
    let settings = &settings[&test.name]["settings"]["index"];
    assert_eq!(settings["number_of_shards"], "2");

    test.sql("delete from note; update item set shop = 'south'");
    run(&test, &convert(&test, &schema, false).stdout);
    assert_eq!(test.visible_sources("$TEST")["1"]["note"], json!([]));
}

#[test]
fn the_catalog_gives_ids_number_spellings_first_columns_and_self_references() {
    let test = Fixture::new();
    test.sql(
        "create table staff (zone text, id int unique, boss_id int references staff (id),
             pay numeric, share float8, primary key (zone, id));
         insert into staff values ('a|b', 1, null, 2.50, 3), ('c', 2, 1, 0.00, 0.5)",
    );
    let root = json!({
        "table": "staff", "columns": ["pay", "share"],
        "transform": {"concat": {"columns": ["pay", "share"], "destination": "pay", "delimiter": " "}},
        "children": [
            child("staff", "scalar", "one_to_one", json!({"label": "boss"})),
            child("staff", "object", "one_to_many", json!({"label": "team", "columns": ["id"]})),
        ],
    });
    let expected = json!({
        "1|a|b": {"pay": "2.5 3", "share": 3, "boss": null, "team": [{"id": 2}]},
        "2|c": {"pay": "0.5", "share": 0.5, "boss": "a|b", "team": []},
    });
    assert_eq!(documents(&test, &root, true), expected);

    let schema = json!([{"database": "shop", "nodes": root}]);
    convert(&test, &schema, false)
        .says("Not carried over: `boss`")
        .prints("# [route.embed.team]");
}

#[test]
fn names_and_values_stay_text_whatever_they_hold() {
    let test = Fixture::new();
    test.sql(
        r#"create table "o.d*d" (id int primary key, "a/b\'[0]\/" text, "${1}" text);
           create table "k""id" (id int primary key, "up""" int);
           insert into "o.d*d" values (1, 'it''s', 'x');
           insert into "k""id" values (5, 1)"#,
    );
    let odd = "'\\\"'''${env('HOME')}\n[[route]]\u{7f}";
    let link = json!({"label": "a\"]\nb", "columns": ["id"],
        "foreign_key": {"parent": ["id"], "child": ["up\""]}});
    let root = json!({
        "table": "o.d*d", "children": [child("k\"id", "scalar", "one_to_one", link)],
        "transform": {
            "replace": {r"a/b\'[0]\/": {"'": odd}},
            "rename": {"${1}": "${2}"},
            "concat": {"columns": ["${2}", odd], "destination": "${3}", "delimiter": "\\"},
            "mapping": {"${2}": {"type": "keyword", "null_value": "${4}"}},
            "odd\nx = 1": {},
        },
    });
    let expected = json!({"1": {"id": 1, r"a/b\'[0]\/": format!("it{odd}s"), "${2}": "x",
        "${3}": format!("x\\{odd}"), "a\"]\nb": 5}});
    for has_catalog in CATALOG {
        assert_eq!(documents(&test, &root, has_catalog), expected);
    }
    let fields = test.mapped_fields("$TEST-true");
    assert_eq!(fields["${2}"]["null_value"], "${4}");
}

#[test]
fn what_cannot_be_carried_over_is_named_and_the_rest_runs() {
    let test = Fixture::new();
    test.sql(
        "create table item (id int primary key, tags text[], password text);
         create view cheap as select id from item;
         create materialized view total as select 1 as id;
         insert into item values (1, '{a}', 'x')",
    );
    let total = json!({"foreign_key": {"parent": "id", "child": "id"}});
    let item = json!({"table": "item", "transform": {"replace": {"tags": {"a": "b"}}, "move": {}},
        "children": [child("total", "object", "one_to_one", total)]});
    let cheap = json!({"table": "cheap", "base_tables": ["item"], "primary_key": ["id"]});
    let templates = json!([{"all": {"match": "*", "mapping": {"type": "keyword"}}}]);
    let schema = json!([
        {"database": "shop", "index": "$TEST-a", "nodes": item, "plugins": ["Villain"], "extra": 1},
        {"database": "shop", "index": "${STAGE}-b", "nodes": [{"table": "item", "columns": ["id"]}],
            "mapping": {"dynamic_templates": templates}},
        {"database": "shop", "index": "$TEST-c", "nodes": cheap},
        {"database": "other", "index": "$TEST-d", "nodes": {"table": "far"}},
    ]);
    let mut outcome = convert(&test, &schema, true);
    for words in [
        "the plugin `Villain`",
        "the key `extra`",
        "the transform `move`",
        "`replace` of `tags`",
        "`total` is a materialized view",
        "`cheap` is a view",
        "the database `other` needs a file of its own",
        "`password` of `item` looks like a secret",
    ] {
        outcome = outcome.says(words).prints(words);
    }
    let file = test.write("converted.toml", &outcome.stdout);
    test.walroute(&["run", &file, "--until-caught-up"])
        .env("DATABASE_URL", test.database_url())
        .env("STAGE", &test.name)
        .run()
        .succeeds();
    let indices = test.cluster.documents("$TEST-*").into_iter();
    assert_eq!(
        Vec::from_iter(indices.map(|document| document.index)),
        ["$TEST-a", "$TEST-b"].map(|index| test.expand(index))
    );
    assert_eq!(test.mapped_fields("$TEST-b")["id"]["type"], "keyword");
}

fn convert_bytes(folder: &Folder, schema: impl AsRef<[u8]>) -> Outcome {
    std::fs::write(folder.path("schema.json"), schema).unwrap();
    (folder.walroute(&["init", "--from-pgsync", "schema.json"])).run()
}

const SCHEMA: &str = "[{\"database\": \"shop\",\n\"nodes\": {\"table\": \"café\"}}]\n";

#[test]
fn the_way_a_schema_was_saved_makes_no_difference() {
    let folder = Folder::new();
    let plain = convert_bytes(&folder, SCHEMA).succeeds().prints("café");
    let windows = format!("\u{feff}{}", SCHEMA.replace('\n', "\r\n"));
    let wide = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [windows.into_bytes(), wide] {
        assert_eq!(convert_bytes(&folder, bytes).stdout, plain.stdout);
    }
}

#[test]
fn a_database_that_is_away_is_done_without_and_its_password_is_not_shown() {
    let (folder, port) = (Folder::new(), ClosedPort::new());
    let url = format!("postgres://app:hunter2@{}/shop", port.address());
    let schema = folder.write("schema.json", SCHEMA);
    let command = folder.walroute(&["init", &url, "--from-pgsync", &schema]);
    let outcome = command.run().succeeds().says("without the database");
    assert!(!format!("{:?}", outcome.prints("café")).contains("hunter2"));
}

#[test]
fn a_faulty_schema_is_refused_with_the_reason() {
    let folder = Folder::new();
    let root = |node: Value| json!([{"database": "shop", "nodes": node}]).to_string();
    let with_child = |child: Value| root(json!({"table": "a", "children": [child]}));
    let linked = |more| with_child(child("b", "object", "one_to_one", more));
    for (schema, reason) in [
        (String::new(), "is not JSON"),
        (SCHEMA.replace("}}]", "},}]"), "trailing comma at line 2"),
        ("[".repeat(9999), "`schema.json` is not"),
        ("[]".into(), "lists no index"),
        (r#"[{"nodes": {"table": "a"}}]"#.into(), "names no index"),
        (SCHEMA.replace("nodes", "node"), "missing field `nodes`"),
        (
            SCHEMA.replace("shop", "a/b"),
            "a name that the cluster refuses",
        ),
        (root(json!({"table": "a", "colums": []})), "field `colums`"),
        (
            root(json!([{"table": "a"}, {"table": "b"}])),
            "2 root nodes",
        ),
        (with_child(json!({"table": "b"})), "lacks a relationship"),
        (
            with_child(child("b", "object", "many", json!({}))),
            "`many`",
        ),
        (linked(json!({"through_tables": ["c", "d"]})), "several"),
        (
            linked(json!({"foreign_key": {"parent": ["id"]}})),
            "unequal",
        ),
    ] {
        let outcome = convert_bytes(&folder, schema).exits(2).says(reason);
        assert_eq!(outcome.stdout, "");
    }
    let missing = folder.walroute(&["init", "--from-pgsync", "none.json"]);
    missing.run().exits(2).says("cannot read `none.json`");
}
