//! Tables that change their shape, under a running pipeline or in its backlog.

use crate::support::{Fixture, Follower, Timing};

const ITEMS: &str = "
    create table items (id int primary key, colour text, size int, price int);
    insert into items select id, 'red', id * 10, id * 100 from generate_series(1, 6) id";

const ROUTE: &str = "[[route]]\ntable = 'items'\nindex = '$TEST-items'\n";

#[test]
fn a_column_that_is_added_while_running_is_mapped_by_its_type() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let mut walroute = test.stream(&test.file(ROUTE).write());

    test.sql(
        "create type mood as enum ('calm'); alter table items add seen inet, add mood mood;
         update items set seen = '10.0.0.1', mood = 'calm'",
    );
    test.wait_until_confirmed(&mut walroute);
    test.assert_mirror("items");
    let fields = test.mapped_fields("$TEST-items");
    assert_eq!(
        [&fields["seen"]["type"], &fields["mood"]["type"]],
        ["keyword", "keyword"]
    );
}

#[test]
fn each_entry_of_a_history_keeps_the_shape_that_it_was_made_in() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let history =
        "[[route]]\nname = 'history'\ntable = 'items'\nindex = '$TEST-history'\nmode = 'append'";
    let file = test.file(&format!("{ROUTE}{history}")).write();
    test.catch_up(&file);

    let changes = [
        "add column stock int default 5",
        "drop column colour",
        "rename column size to weight",
        "alter column price type numeric using price / 8.0",
    ];
    let mut expected = Vec::new();
    for (id, change) in (1..).zip(changes) {
        let row = test.value(&format!(
            "alter table items {change}; update items set price = price + 1 where id = {id} returning to_jsonb(items)"
        ));
        expected.push(serde_json::from_str::<serde_json::Value>(&row).unwrap());
    }
    test.catch_up(&file);
    test.assert_mirror("items");

    let mut entries = Vec::from_iter(
        test.cluster
            .documents("$TEST-history")
            .into_iter()
            .map(|it| it.source),
    );
    assert_eq!(entries.len(), 6 + changes.len());
    entries.retain(|entry| entry["operation"] == "update");
    entries.sort_by_key(|entry| entry["id"].as_u64());
    for entry in &mut entries {
        let fields = entry.as_object_mut().unwrap();
        fields.retain(|name, _| name != "operation" && name != "@timestamp");
    }
    assert_eq!(entries, expected);
}

#[test]
fn a_backlog_outlives_a_renamed_key_a_dropped_type_and_a_large_column_that_is_gone() {
    let test = Fixture::new();
    test.sql(
        "create type mood as enum ('calm', 'cross');
         create table items (code int primary key, mood mood, draft text, body text);
         alter table items alter draft set storage external, alter body set storage external;
         insert into items select id, 'calm', repeat('d', 9000), repeat('b', 9000) from generate_series(1, 6) id",
    );
    let file = test.file(ROUTE).write();
    test.catch_up(&file);

    test.sql("update items set mood = 'cross'; update items set code = 10 where code = 1; delete from items where code = 2");
    test.sql("alter table items drop mood, drop draft; drop type mood; alter table items rename code to id");
    test.sql("alter table items add added date; delete from items where id = 3");
    test.catch_up(&file);
    test.assert_mirror("items");
    test.assert_no_dead_letters();
}

#[test]
fn an_identity_that_no_longer_holds_the_id_parks_the_route_and_is_made_up_for() {
    Timing::each(|test, timing| {
        test.sql(
            "create table items (id int primary key, sku text) partition by range (id);
             create table low partition of items for values from (0) to (10);
             alter table items replica identity full;
             alter table low replica identity full;
             insert into items values (1, 'a')",
        );
        let file = test.file(&format!("{ROUTE}id = ['sku']")).write();
        let mut pipeline = Follower::start(test, timing, file);

        // A partition does not inherit its root's identity.
        test.sql(
            "create table high partition of items default; insert into items values (11, 'b')",
        );
        test.sql("update items set sku = 'c' where id = 11");
        pipeline.expect_parked(&[("items", "replica identity full")], &[]);

        test.sql("alter table high replica identity full");
        pipeline.expect(
            "$TEST-items",
            "select sku as _id, to_jsonb(items) as _source from items",
        );
    });
}

#[test]
fn a_new_primary_key_gives_every_document_its_new_id() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let file = test.file(ROUTE).write();
    let rekey = |key: &str| {
        test.sql(&format!(
            "alter table items drop constraint items_pkey, add primary key ({key})"
        ))
    };
    let by = |key: &str| format!("select {key} as _id, to_jsonb(items) as _source from items");
    test.catch_up(&file);

    rekey("size");
    let _walroute = test.stream(&file);
    test.assert_documents("$TEST-items", &by("size"));

    rekey("price");
    test.sql("update items set colour = 'blue' where id = 1; delete from items where id = 2");
    test.wait_for_documents("$TEST-items", &by("price"));
}

#[test]
fn a_renamed_table_keeps_the_changes_that_were_waiting() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let file = |table: &str| {
        let route = format!("[[route]]\ntable = '{table}'\nindex = '$TEST-${{colour}}'");
        test.file(&route).write()
    };
    test.sql("update items set colour = 'blue' where id = 1");
    test.catch_up(&file("items"));

    test.sql(
        "update items set colour = 'red' where id = 1; alter table items rename to goods;
         delete from goods where id = 2",
    );
    test.catch_up(&file("goods"));
    test.assert_documents(
        "$TEST-*",
        "select '$TEST-red' as _index, id as _id, to_jsonb(goods) as _source from goods",
    );
}

#[test]
fn an_identity_that_no_longer_holds_the_key_parks_the_route_and_is_made_up_for() {
    Timing::each(|test, timing| {
        test.sql(ITEMS);
        test.sql("alter table items alter size set not null, add constraint by_size unique (size)");
        let mut pipeline = Follower::start(test, timing, test.file(ROUTE).write());

        test.sql(
            "alter table items replica identity using index by_size;
             update items set id = 10 where id = 1; delete from items where id = 2",
        );
        pipeline.expect_parked(&[("items", "replica identity full")], &[]);
        test.sql("alter table items replica identity full");
        pipeline.expect_mirrors(&["items"]);
    });
}

#[test]
fn a_generated_column_that_is_added_while_running_is_in_later_documents() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let mut walroute = test.stream(&test.file(ROUTE).write());
    test.sql("update items set size = 1");
    test.wait_until_confirmed(&mut walroute);

    test.sql("alter table items add twice int generated always as (size * 2) stored");
    test.sql("update items set size = id");
    test.wait_for_mirror("items");
}

#[test]
fn a_key_that_becomes_deferrable_loses_no_document_to_a_swap() {
    let test = Fixture::new();
    test.sql(ITEMS);
    test.sql("alter table items replica identity full");
    let _walroute = test.stream(&test.file(ROUTE).write());
    test.sql(
        "alter table items drop constraint items_pkey, add primary key (id) deferrable;
         update items set id = 7 - id",
    );
    test.wait_for_mirror("items");
}
