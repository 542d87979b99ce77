//! Values that Postgres leaves out of a change are in the document all the same.

use crate::support::{Fixture, PrivatePostgres, wait_until};

/// A `body` of 10 kB or more is stored out of line.
const PAGES: &str = "
    create table pages (id int primary key, views int default 0, body text);
    alter table pages alter body set storage external";

/// The cluster need not analyse what these tests only compare.
const ROUTE: &str = r#"
    [[route]]
    table = "pages*"
    index = "$TEST-${table_name}"
    fields.body.mapping = { type = "text", index = false }
"#;

#[test]
fn an_unchanged_large_value_survives_every_change_under_every_replica_identity() {
    let test = Fixture::new();
    test.sql(PAGES);
    test.sql(
        "create table pages_full (like pages including all);
         alter table pages_full replica identity full;
         create table pages_index (like pages including all);
         create unique index narrow on pages_index (id);
         alter table pages_index replica identity using index narrow",
    );
    let tables = ["pages", "pages_full", "pages_index"];
    let in_each =
        |sql: &str| test.sql(&tables.map(|table| sql.replace("{table}", table)).join(";"));
    in_each(
        "insert into {table} select id, 0, repeat(md5(id::text), 320) from generate_series(1, 12) id",
    );
    let file = test.file(ROUTE).write();
    test.catch_up(&file);

    in_each("update {table} set views = 1");
    in_each("update {table} set id = id + 100 where id <= 3");
    in_each("update {table} set id = id + 100 where id = 101");
    in_each(
        "update {table} set body = null where id = 4; update {table} set views = 2 where id in (4, 5, 6, 7)",
    );
    in_each("delete from {table} where id in (5, 6); insert into {table} values (6, 9, 'short')");
    in_each("update {table} set id = 1 where id = 7");
    test.catch_up(&file);
    for table in tables {
        test.assert_mirror(table);
    }
    test.assert_no_dead_letters();
}

#[test]
fn a_row_that_is_read_again_after_it_has_moved_on_leaves_one_document() {
    let test = Fixture::new();
    test.sql(PAGES);
    test.sql(
        "create unique index address on pages (id, views);
         alter table pages alter views set not null, replica identity using index address;
         insert into pages select id, 0, repeat(md5(id::text), 320) from generate_series(1, 12) id",
    );
    let placing =
        "routing = ['views']\nfilter = '${views != 3}'\nsettings = { number_of_shards = 3 }";
    let file = test.file(&format!("{ROUTE}{placing}")).write();
    test.catch_up(&file);

    for round in 1..=6 {
        test.sql(&format!(
            "update pages set views = {round} where id / 2 >= {round}"
        ));
    }
    test.sql("update pages set views = views; delete from pages where id = 12");
    test.catch_up(&file);
    test.assert_documents(
        "$TEST-pages",
        "select id as _id, views as _routing, to_jsonb(pages) as _source from pages where views != 3",
    );
}

#[test]
fn many_rows_and_huge_rows_are_read_again_in_a_few_queries() {
    let postgres = PrivatePostgres::with_settings("log_statement = all");
    let test = Fixture::on(Some(&postgres), None);
    test.sql(PAGES);
    test.sql(
        "insert into pages select id, 0, repeat(md5(id::text), case when id % 400 = 0 then 60000 else 70 end)
         from generate_series(1, 1200) id",
    );
    let file = test.file(ROUTE).write();
    test.catch_up(&file);

    test.sql("update pages set views = id");
    test.catch_up(&file);
    let log = std::fs::read_to_string(format!("{}/log", postgres.socket_folder())).unwrap();
    let reads = log.matches("BEGIN READ ONLY").count();
    test.assert_mirror("pages");
    assert!((1..60).contains(&reads), "{reads} queries for 1200 rows");
}

#[test]
fn generated_columns_are_in_the_document_and_can_address_it() {
    let test = Fixture::new();
    test.sql(
        "create table lines (
             id int primary key, price int, total int generated always as (price * amount) stored,
             amount int, size text generated always as (case when amount > 5 then 'big' else 'small' end) stored
         );
         insert into lines (id, price, amount) select id, 10, id from generate_series(1, 10) id",
    );
    let file = test
        .file("[[route]]\ntable = 'lines'\nindex = '$TEST-${size}'")
        .write();
    let expected =
        "select '$TEST-' || size as _index, id as _id, to_jsonb(lines) as _source from lines";
    let mut walroute = test.stream(&file);

    test.sql("insert into lines (id, price, amount) values (11, 3, 4), (12, null, 9)");
    test.sql("update lines set amount = 11 - amount where id % 2 = 0; delete from lines where id in (1, 2)");
    test.wait_until_confirmed(&mut walroute);
    test.assert_documents("$TEST-*", expected);

    test.sql("alter table lines replica identity full");
    test.sql("update lines set amount = 11 - amount, id = id + 100 where id < 8; delete from lines where id = 9");
    test.wait_until_confirmed(&mut walroute);
    test.assert_documents("$TEST-*", expected);
}

#[test]
fn a_row_is_read_again_only_once_its_commit_is_visible() {
    // A commit that waits for this standby is in the log, and hidden from other sessions.
    let postgres = PrivatePostgres::with_settings(
        "synchronous_standby_names = 'absent'\nsynchronous_commit = local",
    );
    let test = Fixture::on(Some(&postgres), None);
    test.sql(PAGES);
    test.sql(
        "insert into pages select id, 0, repeat(md5(id::text), 320) from generate_series(1, 2) id",
    );
    let file = test.file(ROUTE).write();
    let mut walroute = test.stream(&file);

    let session = test.session();
    session.sql("set synchronous_commit = on");
    std::thread::scope(|scope| {
        scope.spawn(|| session.sql("update pages set views = 1, id = id * id"));
        let waiting = "from pg_stat_activity where wait_event = 'SyncRep'";
        wait_until("the commit to wait", || {
            test.value(&format!("select count(*) {waiting}")) == "1"
        });
        let has_looked = "select count(*) > 0 from pg_stat_activity
                          where pid != pg_backend_pid() and query like '%pg_current_snapshot%'";
        wait_until("walroute to look", || test.value(has_looked) == "t");
        assert_eq!(test.value("select sum(views) from pages"), "0");
        test.sql(&format!("select pg_cancel_backend(pid) {waiting}"));
    });
    test.wait_until_confirmed(&mut walroute);
    assert_eq!(test.value("select sum(views) from pages"), "2");
    test.assert_mirror("pages");
}
