//! `include`, `exclude` and `fields`, and the mistakes in a route that are caught at start.

use serde_json::{Value, json};

use crate::support::{Fixture, Folder, json_lines};

#[test]
fn fields_are_shaped_and_mapped_alike_in_the_copy_and_the_stream() {
    let test = Fixture::new();
    test.sql(
        r#"create table items (id int primary key, name text, tags text, specs text, sold text, cost numeric, note text);
           insert into items values
               (1, 'Tea', 'green, loose,,', '{"grams": 100.50}', '31/01/2026 10:00', 2.50, 'private'),
               (2, null, null, null, null, null, null)"#,
    );
    let routes = r#"
        [[route]]
        table = "items"
        index = "$TEST-shaped"
        exclude = ["cost", "note"]
        time_zone = "Europe/Berlin"
        [route.fields]
        name = { rename = "title", mapping = { type = "text", analyzer = "english" } }
        tags = { split = ",", mapping = { type = "keyword" } }
        specs = { parse_json = true }
        sold = { date = { format = "dd/MM/yyyy HH:mm" } }
        price = { value = "${empty cost ? null : cost * 2}" }
        label = { value = "${table_name}: ${str:toUpper(name)}" }
        origin = { value = { system = "shop" } }

        [[route]]
        name = "slim"
        table = "items"
        index = "$TEST-slim"
        include = ["name"]
    "#;
    let file = test.file(routes).write();
    test.catch_up(&file);
    test.sql("insert into items select id + 10, name, tags, specs, sold, cost, note from items");
    test.catch_up(&file);

    test.assert_documents(
        "$TEST-shaped",
        r#"select id as _id, jsonb_build_object('id', id, 'origin', '{"system": "shop"}'::jsonb) || case id % 10
               when 1 then '{"title": "Tea", "tags": ["green", "loose"], "specs": {"grams": 100.50},
                             "sold": "2026-01-31T09:00:00Z", "price": 5.00, "label": "items: TEA"}'
               else '{"title": null, "tags": null, "specs": null, "sold": null, "price": null, "label": "items: "}'::jsonb
           end as _source from items"#,
    );
    test.assert_documents(
        "$TEST-slim",
        "select id as _id, jsonb_build_object('name', name) as _source from items",
    );
    let mapped = test.mapped_fields("$TEST-shaped");
    assert_eq!(
        mapped["title"],
        json!({"type": "text", "analyzer": "english"})
    );
    assert_eq!(
        [&mapped["tags"]["type"], &mapped["sold"]["type"]],
        ["keyword", "date"]
    );
    assert_eq!(json!([mapped["name"], mapped["cost"]]), json!([null, null]));
}

#[test]
fn a_value_that_cannot_be_shaped_fails_its_own_record_only() {
    let route = r#"[[route]]
        index = "i"
        fields.specs.parse_json = true
        fields.sold.date = { format = "dd/MM/yyyy", zone = "Asia/Tokyo" }"#;
    let lines = [
        json!({"specs": "{private"}),
        json!({"sold": "30/02/2026"}),
        json!({"sold": "01/02/2026"}),
    ];
    let outcome = Folder::new().preview_lines(route, "plain", json_lines(&lines));
    let outcome = outcome.exits(3).says("field `specs`").says("field `sold`");
    assert_eq!(
        outcome.json_lines()[1..],
        [json!({"sold": "2026-02-01T00:00:00+09:00"})]
    );
}

#[test]
fn a_route_that_does_not_fit_its_tables_is_refused_before_anything_is_created() {
    let test = Fixture::new();
    test.sql(
        "create table orders (id int primary key, created_at timestamptz, tenant text, operation text);
         create table returns (id int primary key)",
    );
    let shared = "[[route]]\ntable = 'returns'\nindex = '$TEST'";
    for (keys, advice) in [
        ("routing = '${tenat}'", "did you mean `tenant`?"),
        ("id = ['ID']", "did you mean `id`?"),
        (
            "time_basis = \"${record:value('/craeted_at')}\"",
            "did you mean `created_at`?",
        ),
        ("exclude = ['tenants']", "did you mean `tenant`?"),
        ("fields.tenent.rename = 'owner'", "did you mean `tenant`?"),
        ("fields.tenant.rename = 'id'", "two fields named `id`"),
        ("mode = 'append'", "two fields named `operation`"),
        ("id = ['tenant']", "REPLICA IDENTITY FULL"),
        (
            "mode = 'merge'\nrouting = ['tenant']",
            "REPLICA IDENTITY FULL",
        ),
        (shared, "table_field"),
        (
            &format!("table_field = 't'\n{shared}\ntable_field = 't'"),
            "collide",
        ),
    ] {
        let file = test
            .file(&format!(
                "[[route]]\ntable = 'orders'\nindex = '$TEST'\n{keys}"
            ))
            .write();
        let outcome = test
            .walroute(&["run", &file, "--until-caught-up"])
            .run()
            .says(advice);
        assert!([1, 2].contains(&outcome.status), "{outcome:?}");
    }
    assert_eq!(test.value("select count(*) from pg_publication"), "0");
    assert_eq!(test.cluster.get("/*$TEST*"), json!({}));
}

#[test]
fn a_path_in_exclude_lets_nothing_through() {
    let line = json_lines(&[json!({"id": 1, "user": {"card": "private"}})]);
    for path in ["/user", "user[0]", "/user/card"] {
        let route = format!("[[route]]\nindex = 'i'\nexclude = ['{path}']");
        let outcome = Folder::new().preview_lines(&route, "plain", &line);
        assert_eq!(outcome.exits(3).says("with dots").stdout, "");
    }
    let line = line + &json_lines(&[json!({"id": 2, "user.card.number": "private"})]);
    let outcome = Folder::new().preview_lines(
        "[[route]]\nindex = 'i'\nexclude = ['user.card']",
        "plain",
        line,
    );
    let lines = outcome.succeeds().json_lines();
    assert_eq!(
        [&lines[1], &lines[3]],
        [&json!({"id": 1, "user": {}}), &json!({"id": 2})]
    );
}

#[test]
fn short_runs_of_digits_are_not_guessed_to_be_a_time() {
    let settings = "[[route]]\nindex = 'log-${YYYY()}'\ntime_basis = '${at}'";
    let preview = |at: Value| {
        Folder::new().preview_lines(settings, "plain", json_lines(&[json!({"at": at})]))
    };
    preview("20240131".into()).exits(3).says("could be a date");
    preview("1706695200000".into())
        .succeeds()
        .prints("log-2024");
}

#[test]
fn a_debezium_delete_is_not_filtered_by_the_columns_that_it_makes_up() {
    let settings =
        "[[route]]\nindex = 'shop'\nid = ['id']\nmode = 'literal'\nfilter = \"${state == 'a'}\"";
    let event = json!({"op": "d", "before": {"id": 1, "state": ""}, "after": null, "source": {"table": "t"}});
    let preview = Folder::new().preview_lines(settings, "debezium", json_lines(&[event]));
    preview
        .succeeds()
        .prints(r#"{"delete":{"_index":"shop","_id":"1"}}"#);
}
