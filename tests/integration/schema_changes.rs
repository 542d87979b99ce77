//! Tables that change their shape, under a running pipeline or in its backlog.

use crate::support::Fixture;

const ITEMS: &str = "
    create table items (id int primary key, colour text, size int, price int);
    insert into items select id, 'red', id * 10, id * 100 from generate_series(1, 6) id";

const ROUTE: &str = "[[route]]\ntable = 'items'\nindex = '$TEST-items'\n";

/// Each change of shape, and what the log says about the documents that it leaves behind.
const CHANGES: [(&str, &str); 4] = [
    (
        "add column stock int default 5",
        "column `stock` was added with a default",
    ),
    ("drop column colour", "column `colour` was dropped"),
    (
        "rename column size to weight",
        "column `size` was renamed to `weight`",
    ),
    (
        "alter column price type numeric using price / 8.0",
        "column `price` was retyped to numeric",
    ),
];

#[test]
fn a_running_pipeline_follows_each_change_and_names_the_remedy_for_older_documents() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let file = test.file(ROUTE).write();
    let mut walroute = test.stream(&file);

    test.sql(
        "create type mood as enum ('calm'); alter table items add seen inet, add mood mood;
         update items set seen = '10.0.0.1', mood = 'calm'",
    );
    test.wait_until_confirmed(&mut walroute);
    test.assert_mirror("items");
    let mapping = test.cluster.get("/$TEST-items/_mapping");
    let fields = &mapping[test.expand("$TEST-items")]["mappings"]["properties"];
    assert_eq!(
        [&fields["seen"]["type"], &fields["mood"]["type"]],
        ["keyword", "keyword"]
    );

    for (change, warning) in CHANGES {
        test.sql(&format!(
            "alter table items {change}; update items set id = id"
        ));
        test.wait_until_confirmed(&mut walroute);
        test.assert_mirror("items");
        assert!(
            walroute
                .wait_for_log(warning)
                .contains("walroute run --resync 'items'")
        );
    }
}

#[test]
fn each_change_in_a_backlog_keeps_the_shape_that_it_was_made_in() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let file = test.file(ROUTE).write();
    test.catch_up(&file);

    test.sql("create table written as select id as _id, to_jsonb(items) as _source from items");
    for (id, (change, _)) in (1..).zip(CHANGES) {
        test.sql(&format!(
            "alter table items {change}; update items set price = price + 1 where id = {id};
             update written set _source = to_jsonb(items) from items where _id = id and id = {id}"
        ));
    }
    let log = test.catch_up(&file).stderr;
    test.assert_documents("$TEST-items", "table written");
    for (_, warning) in CHANGES {
        assert!(log.contains(warning), "{log}");
    }

    test.walroute(&["run", &file, "--until-caught-up", "--resync", "items"])
        .run()
        .succeeds();
    test.assert_mirror("items");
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
fn an_identity_that_no_longer_holds_the_id_stops_the_run() {
    let test = Fixture::new();
    test.sql(
        "create table items (id int primary key, sku text) partition by range (id);
         create table low partition of items for values from (0) to (10);
         alter table items replica identity full;
         alter table low replica identity full;
         insert into items values (1, 'a')",
    );
    let file = test.file(&format!("{ROUTE}id = ['sku']")).write();
    let mut walroute = test.stream(&file);

    // A partition does not inherit its root's identity.
    test.sql("create table high partition of items default; insert into items values (11, 'b')");
    test.wait_until_confirmed(&mut walroute);
    test.sql("update items set sku = 'c' where id = 11");
    walroute
        .wait()
        .exits(1)
        .says("REPLICA IDENTITY FULL")
        .says("--resync 'items'");

    test.sql("alter table high replica identity full");
    test.walroute(&["run", &file, "--until-caught-up", "--resync", "items"])
        .run()
        .succeeds();
    test.assert_documents(
        "$TEST-items",
        "select sku as _id, to_jsonb(items) as _source from items",
    );
}

#[test]
fn losing_a_column_that_the_route_reads_stops_the_run_and_spares_the_documents() {
    let test = Fixture::new();
    test.sql(ITEMS);
    let routed_by = |column: &str| test.file(&format!("{ROUTE}routing = ['{column}']")).write();
    let file = routed_by("colour");
    let walroute = test.stream(&file);
    let before = test.cluster.documents("$TEST-items");

    test.sql("alter table items rename colour to shade; update items set price = 0; delete from items where id = 1");
    walroute
        .wait()
        .exits(1)
        .says("no column `colour`")
        .says("--resync 'items'");
    assert_eq!(test.cluster.documents("$TEST-items"), before);
    test.assert_no_dead_letters();
    test.walroute(&["run", &file, "--until-caught-up"])
        .run()
        .exits(2)
        .says("no column `colour`");

    test.walroute(&["run", &routed_by("shade"), "--until-caught-up", "--resync"])
        .run()
        .succeeds();
    test.assert_documents(
        "$TEST-items",
        "select id as _id, shade as _routing, to_jsonb(items) as _source from items",
    );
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
fn a_resync_mends_partitions_that_came_went_or_were_emptied() {
    let test = Fixture::new();
    test.sql(
        "create table items (id int primary key) partition by range (id);
         create table low partition of items for values from (0) to (10);
         create table middle partition of items for values from (10) to (20);
         create table high partition of items for values from (20) to (30);
         create table outside (id int primary key);
         insert into items values (1), (11), (21); insert into outside values (31)",
    );
    let file = test.file(ROUTE).write();
    test.catch_up(&file);

    test.sql(
        "alter table items detach partition low; truncate middle;
         alter table items attach partition outside for values from (30) to (40)",
    );
    let warned = test.catch_up(&file).says("--resync 'items'");
    warned
        .says("detached")
        .says("\"outside\" is new")
        .says("\"middle\" was truncated");
    test.walroute(&["run", &file, "--until-caught-up", "--resync"])
        .run()
        .succeeds();
    test.assert_mirror("items");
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
    test.catch_up(&file("goods")).says("has been renamed");
    test.assert_documents(
        "$TEST-*",
        "select '$TEST-red' as _index, id as _id, to_jsonb(goods) as _source from goods",
    );
}

#[test]
fn an_identity_that_no_longer_holds_the_key_stops_the_run_and_is_made_up_for() {
    let test = Fixture::new();
    test.sql(ITEMS);
    test.sql("alter table items alter size set not null, add constraint by_size unique (size)");
    let file = test.file(ROUTE).write();
    let walroute = test.stream(&file);

    test.sql(
        "alter table items replica identity using index by_size;
         update items set id = 10 where id = 1; delete from items where id = 2",
    );
    assert!(walroute.wait().stderr.contains("REPLICA IDENTITY FULL"));
    test.sql("alter table items replica identity full");
    test.catch_up(&file);
    test.assert_mirror("items");
    test.assert_no_dead_letters();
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
    test.wait_until_confirmed(&mut walroute);
    test.assert_mirror("items");
}

#[test]
fn an_altered_composite_type_leaves_no_value_under_another_name() {
    let test = Fixture::new();
    test.sql(
        "create type pair as (a text, b text); create table items (id int primary key, pair pair);
         insert into items values (1, ('a', 'b')), (2, ('a', 'b'))",
    );
    let file = test.file(ROUTE).write();
    test.catch_up(&file);
    test.sql("update items set pair = ('a2', 'b2') where id = 2");
    test.sql("alter type pair drop attribute a, add attribute z text");
    let mut walroute = test.stream(&file);
    test.wait_until_confirmed(&mut walroute);
    test.assert_mirror("items");

    test.sql(
        "alter type pair add attribute more text; update items set pair.more = 'm' where id = 1",
    );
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
