//! TRUNCATE removes its table's documents and no others, in order with the writes around it.

use serde_json::json;

use crate::support::Fixture;

#[test]
fn a_truncate_in_a_shared_index_spares_other_tables_and_later_writes() {
    let test = Fixture::new();
    test.sql(
        "create table cats (id int primary key, age int);
         create table dogs (id int primary key, age int);
         insert into cats select id, 0 from generate_series(1, 30) id;
         insert into dogs select id, 0 from generate_series(1, 30) id",
    );
    let routes = r#"
        [[route]]
        table = ["cats", "dogs"]
        index = "$TEST-pets"
        id = "${table_name}-${id}"
        routing = ["age"]
        table_field = "kind"
        settings = { number_of_shards = 3, refresh_interval = -1 }
    "#;
    let file = test.file(routes).write();
    let expected = "
        select kind || '-' || id as _id, age as _routing, to_jsonb(pet) as _source
        from (select *, 'cats' as kind from cats union all select *, 'dogs' from dogs) pet";
    let mut walroute = test.stream(&file);

    for change in [
        "insert into cats select id, 1 from generate_series(31, 40) id; truncate cats;
         insert into cats select id, id % 3 from generate_series(25, 35) id; update dogs set age = 1 where id < 9",
        "truncate cats; insert into cats values (1, 4), (25, 4); truncate cats; insert into cats values (25, 5)",
        "begin; truncate dogs; rollback; insert into cats values (2, 2)",
        "truncate cats, dogs; insert into dogs values (1, 7)",
    ] {
        test.sql(change);
        test.wait_until_confirmed(&mut walroute);
        test.assert_documents("$TEST-pets", expected);
    }
    test.assert_no_dead_letters();
}

#[test]
fn a_truncate_reaches_every_index_that_the_route_has_written_and_no_other() {
    let test = Fixture::new();
    test.sql(
        "create table days (id int primary key);
         create table events (id int, day int references days, at date, primary key (id, at)) partition by range (at);
         create table events_old partition of events for values from (minvalue) to ('2026-01-01');
         create table events_new partition of events default;
         insert into days values (1);
         insert into events select id, 1, date '2025-12-31' + id % 2 from generate_series(1, 2500) id",
    );
    let routes = r#"
        [[route]]
        table = "days"
        index = "$TEST-days"

        [[route]]
        table = "events"
        index = "$TEST-events-${YYYY()}"
        time_basis = "${record:value('/at')}"
    "#;
    let file = test.file(routes).write();
    test.cluster.send(
        "PUT",
        "/$TEST-events-1999/_doc/1",
        json!({"from": "someone else"}),
    );
    test.catch_up(&file);

    test.sql("truncate days cascade; insert into events values (2, null, '2025-12-31')");
    test.catch_up(&file);
    test.assert_mirror("days");
    test.assert_documents(
        "$TEST-events-*",
        "select '$TEST-events-2025' as _index, id || '|' || at as _id, to_jsonb(events) as _source from events
         union all select '$TEST-events-1999', '1', '{\"from\": \"someone else\"}'",
    );
}

#[test]
fn a_route_that_declines_truncates_keeps_its_documents_and_records_a_dead_letter() {
    let test = Fixture::new();
    test.sql("create table notes (id int primary key); insert into notes values (1), (2)");
    let file = test
        .file("[[route]]\ntable = 'notes'\nindex = '$TEST-notes'\ntruncate = false")
        .write();
    test.catch_up(&file);

    test.sql("truncate notes; insert into notes values (3)");
    test.walroute(&["run", &file, "--until-caught-up"])
        .run()
        .exits(3)
        .says("truncate");
    test.assert_documents(
        "$TEST-notes",
        "select id as _id, jsonb_build_object('id', id) as _source from generate_series(1, 3) id",
    );
    assert_eq!(test.cluster.documents("walroute-$TEST-dead").len(), 1);
}
