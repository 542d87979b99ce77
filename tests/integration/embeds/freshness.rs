//! Finding the roots of a change: by a search, by a wide walk, or not at all.

use super::{Mirror, ORDERS, WHOLE_ORDERS, documents, shop};
use crate::support::{Fault, HttpProxy, wait_until};

#[test]
fn a_child_that_goes_right_after_it_came_leaves_its_document() {
    let test = shop();
    let proxy = HttpProxy::start(&test.cluster.url);
    // Only walroute's own refresh can make the child searchable.
    let route = format!("{ORDERS}settings = {{ refresh_interval = '-1' }}");
    let file = test.file(&route).target_url(&proxy.url).write();
    let mut mirror = Mirror::of_file(&test, &file, &documents(WHOLE_ORDERS));

    test.sql("insert into item values (31, 11, 1, 1), (32, 12, 1, 1)");
    test.wait_until_confirmed(&mut mirror.walroute);
    mirror.follows(&["delete from item where id = 31; update item set order_id = 1 where id = 32"]);

    // Now the document that holds the child is still on its way.
    let gate = proxy.hold_writes();
    test.sql("insert into item values (33, 11, 1, 1)");
    gate.wait_until_holding();
    test.sql("delete from item where id = 33");
    let end = test.value("select pg_current_wal_flush_lsn()");
    let is_sent = format!(
        "select sent_lsn >= '{end}' from pg_stat_replication join pg_replication_slots on active_pid = pid
         where database = '$TEST'"
    );
    wait_until("the delete to be sent", || test.value(&is_sent) == "t");
    gate.open();
    mirror.check();

    for id in 100..200 {
        test.sql(&format!(
            "insert into item values ({id}, 1 + {id} % 12, 1, 1)"
        ));
        test.sql(&format!("delete from item where id = {id} - 1"));
    }
    mirror.check();
}

#[test]
fn a_document_with_more_children_than_it_can_list_still_follows_each() {
    let test = shop();
    test.sql("insert into item select id, 1, 1, id from generate_series(1001, 3500) id");
    let mut mirror = Mirror::start(&test, ORDERS, &documents(WHOLE_ORDERS));
    let document = test.cluster.get("/$TEST-orders/_source/1");
    let listed = document["_walroute"].to_string().len();
    assert!(listed < 2500, "the keys take {listed} bytes");

    mirror.follows(&[
        "delete from item where id = 3500",
        "update item set order_id = 2 where id = 1001",
        "update item set order_id = 3 where id > 1010",
        "delete from item where id in (1002, 3000)",
    ]);
}

#[test]
fn a_row_that_thousands_of_roots_embed_reaches_them_all_also_across_a_kill() {
    let test = shop();
    test.sql("insert into orders select id, 'new', 3 + id % 2 * 3 from generate_series(101, 12100) id; analyze");
    let proxy = HttpProxy::start(&test.cluster.url);
    let file = test.file(ORDERS).target_url(&proxy.url);
    let file = file.bulk("max_actions = 500").write();
    let expected = documents(WHOLE_ORDERS);
    let mut mirror = Mirror::of_file(&test, &file, &expected);

    test.sql("update country set name = 'renamed' where id = 1");
    // These meet the walk, before it or behind it.
    test.sql("delete from orders where id in (101, 12100); update orders set customer_id = 1 where id in (102, 12099)");
    mirror.check();

    let mut passed = 0;
    proxy.forget_requests();
    proxy.set_rule(move |request| {
        passed += request.actions().len();
        match request.is_bulk() && passed > 6000 {
            true => Fault::Status(503),
            false => Fault::Pass,
        }
    });
    test.sql("update country set name = 'renamed again' where id = 1");
    wait_until("half of the roots to be written", || {
        proxy.actions().len() > 6000
    });
    mirror.walroute.kill();
    proxy.pass_everything();
    test.catch_up(&file);
    test.assert_documents("$TEST-orders", &expected);
}

#[test]
fn updates_of_columns_that_no_document_uses_build_nothing() {
    let test = shop();
    test.sql("alter table tag add uses int default 0, replica identity full");
    let proxy = HttpProxy::start(&test.cluster.url);
    let file = test.file(ORDERS).target_url(&proxy.url).write();
    let mut mirror = Mirror::of_file(&test, &file, &documents(WHOLE_ORDERS));
    let unused = "update product set stock = stock + 1; update item set picked = picked + 1";
    // Without an old row, a row's first update cannot be told from one that matters.
    test.sql(unused);
    mirror.check();

    proxy.forget_requests();
    for _ in 0..3 {
        test.sql(unused);
        test.sql("update tag set uses = uses + 1");
    }
    mirror.check();
    assert_eq!(proxy.written_ids("-orders"), [""; 0]);

    mirror.follows(&[
        "update item set order_id = 11 where id = 1; update product set name = 'renamed' where id = 1",
        "update item set order_id = 1 where id = 1; update product set name = 'product 1' where id = 1",
        "delete from item where id = 1",
        // The same row as when it was last seen.
        "insert into item values (1, 1, 2, 7.25, 4)",
    ]);
}

#[test]
fn a_document_that_outgrows_the_limit_is_a_dead_letter_that_names_its_embed() {
    let test = shop();
    test.sql("alter table item add manual text");
    let file = |keys: &str| {
        let route = "[[route]]\ntable = 'orders'\nindex = '$TEST-orders'\n[route.embed.manuals]\ntable = 'item'";
        test.file(&format!("{route}\npluck = 'manual'\n{keys}"))
            .write()
    };
    let expected = |limit: &str| {
        documents(&format!(
            "select orders.*, array(select manual from item where order_id = orders.id order by id {limit}) as manuals from orders"
        ))
    };
    let unlimited = file("");
    test.catch_up(&unlimited);
    test.sql(
        "insert into item (id, order_id, manual) select id, 1, repeat('x', 1 << 20) from generate_series(101, 117) id;
         update item set manual = 'short' where id = 4",
    );
    test.walroute(&["run", &unlimited, "--until-caught-up"])
        .run();

    let letters = test.printed_dead_letters(&unlimited);
    let [letter] = &letters[..] else {
        panic!("{} letters", letters.len());
    };
    let reason = letter["error"]["reason"].as_str().unwrap();
    assert!(
        reason.contains("manuals") && reason.contains("`limit`"),
        "{reason}"
    );
    test.assert_documents("$TEST-orders", &(expected("") + " where id <> 1"));

    test.walroute(&["run", &file("limit = 3"), "--until-caught-up"])
        .run();
    test.assert_documents("$TEST-orders", &expected("limit 3"));
}
