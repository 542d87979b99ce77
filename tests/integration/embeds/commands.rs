//! `verify`, `explain`, `preview` and `check` on routes with embeds.

use serde_json::{Value, json};

use super::{Mirror, ORDERS, WHOLE_ORDERS, documents, findings, offered_sql, refusal, shop};
use crate::support::{Fixture, mirrors, while_repeating};

fn whole_order(test: &Fixture, id: &str) -> Value {
    let query = format!("select to_jsonb(whole) from ({WHOLE_ORDERS}) whole where id = {id}");
    serde_json::from_str(&test.value(&query)).unwrap()
}

fn without_reserved_field(mut document: Value) -> Value {
    document.as_object_mut().unwrap().remove("_walroute");
    document
}

#[test]
fn verify_finds_and_repairs_embedded_values_under_live_writes() {
    let test = shop();
    let file = test.file(ORDERS).write();
    let mut mirror = Mirror::of_file(&test, &file, &documents(WHOLE_ORDERS));
    for (id, field, value) in [
        (1, "/items/1/product", json!("stale")),
        (2, "/tags", json!([])),
    ] {
        let mut stored = test.cluster.get(&format!("/$TEST-orders/_doc/{id}"));
        *stored["_source"].pointer_mut(field).unwrap() = value;
        let path = format!(
            "/$TEST-orders/_doc/{id}?version_type=external_gte&version={}",
            stored["_version"]
        );
        test.cluster.send("PUT", &path, stored["_source"].take());
    }

    // None of these reaches the first two orders.
    let (writer, mut round) = (test.session(), 100);
    let write = || {
        round += 1;
        writer.sql(&format!(
            "insert into item values ({round}, 3 + {round} % 10, 1, 1); delete from item where id = {round} - 3;
             update customer set name = 'customer {round}' where id = 4 + {round} % 3"
        ));
    };
    let verify = |flags: &[&str], status| {
        let arguments = [&["verify", &file, "--json"], flags].concat();
        let outcome = test.walroute(&arguments).run().exits(status);
        outcome.json_lines().remove(0)["routes"][0].take()
    };
    while_repeating(write, || {
        let found = verify(&[], 3);
        let examples = found["examples"].as_array().unwrap();
        assert!(found["different"] == 2 && examples.len() == 2, "{found:#}");
        assert!(found.to_string().contains("stale"), "{found:#}");
        assert_eq!(verify(&["--repair"], 0)["repaired"], 2);
        assert_eq!(verify(&[], 0)["examples"], json!([]));
    });
    // A repaired document can be found by its children.
    mirror.follows(&["delete from item where id in (1, 4)"]);
}

#[test]
fn preview_and_explain_show_whole_documents_and_the_rows_behind_them() {
    let test = shop();
    let file = test.file(ORDERS).write();
    let lines = test
        .walroute(&["preview", &file])
        .run()
        .succeeds()
        .json_lines();
    assert_eq!(lines.len(), 6);
    for action in lines.chunks(2) {
        let id = action[0]["index"]["_id"].as_str().unwrap();
        assert_eq!(
            without_reserved_field(action[1].clone()),
            whole_order(&test, id)
        );
    }

    test.catch_up(&file);
    let explain = |status| {
        let outcome = test
            .walroute(&["explain", &file, "orders", "1", "--json"])
            .run();
        outcome.exits(status).json_lines().remove(0)["routes"][0].take()
    };
    let route = explain(0);
    assert_eq!(
        without_reserved_field(route["document"].clone()),
        whole_order(&test, "1")
    );
    let describe = |row: &Value| format!("{} {}", row["table"], row["key"]).replace('"', "");
    let mut rows = Vec::from_iter(route["built_from"].as_array().unwrap().iter().map(describe));
    rows.retain(|row| row != "orders [1]");
    rows.sort();
    assert_eq!(
        rows.join(", "),
        "country [3], customer [2], item [1], item [2], item [3], order_tag [1,2], order_tag [1,4], \
         product [2], product [3], product [4], tag [2], tag [4]"
    );
    let text = test.walroute(&["explain", &file, "orders", "1"]).run();
    text.succeeds().prints("product");

    test.sql("update country set name = 'renamed' where id = 3");
    let differences = explain(3)["differences"].to_string();
    assert!(differences.contains("renamed"), "{differences}");
}

#[test]
fn a_link_that_is_ambiguous_or_missing_is_refused_with_the_candidates() {
    let test = shop();
    test.sql(
        "alter table orders add payer_id int references customer, add replaces int references orders;
         create view paid as select * from orders",
    );
    for (embed, words) in [
        ("customer = {}", &["customer_id", "payer_id", "`on"][..]),
        ("customer = { on = 'status' }", &["customer_id", "payer_id"]),
        ("earlier = { table = 'orders' }", &["replaces", "on = {"]),
        ("country = {}", &["country", "on = {"]),
        ("tag = {}", &["`through`"]),
        ("item = { order_by = 'cost' }", &["cost"]),
        ("nowhere = {}", &["nowhere"]),
        ("paid = { on = { id = 'id' } }", &["view"]),
    ] {
        eprintln!("embed: {embed}");
        let file = test.file(&format!("{}embed.{embed}", mirrors(&["orders"])));
        refusal(&test, &file.write(), words);
    }
    refusal(
        &test,
        &test.file(&mirrors(&["paid"])).write(),
        &["view", "embed"],
    );
}

#[test]
fn check_offers_the_index_that_a_link_lacks_and_an_identity_that_spares_the_search() {
    let test = shop();
    let file = test.file(ORDERS).write();
    let offers = |words| offered_sql(&findings(&test, &file, "warning"), words);
    assert_eq!(offers("CREATE INDEX"), [""; 0]);

    // One serves the build, and the other the walk from a product to its roots.
    test.sql("drop index item_order_id_idx, item_product_id_idx");
    let statements = offers("CREATE INDEX");
    assert_eq!(statements.len(), 2, "{statements:?}");
    statements.iter().for_each(|sql| drop(test.sql(sql)));
    assert_eq!(offers("CREATE INDEX"), [""; 0]);

    test.sql("alter table item alter order_id set not null");
    let report = test.walroute(&["check", &file]).run().succeeds();
    report.prints("REPLICA IDENTITY USING INDEX");
}
