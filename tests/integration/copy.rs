//! The copy: its seam with the stream, what starts another one, and what the pipeline sets up for it.

use serde_json::json;

use crate::support::{Fault, Fixture, Gate, HttpProxy, Outcome, Request, mirrors};

const TWO_TABLES: &str = "
    create table notes (id int primary key, title text);
    create table tags (id int primary key, title text);
    insert into notes select id, 'note ' || id from generate_series(1, 20) id;
    insert into tags select id, 'tag ' || id from generate_series(1, 20) id";

/// One row on each of its pages, so that few rows make many ranges.
const WIDE_TABLE: &str = "
    create table wide (id int primary key, round int, filler char(900)) with (fillfactor = 10);
    insert into wide select id, 0, '' from generate_series(1, 6000) id;
    analyze wide";

fn try_catch_up(test: &Fixture, file: &str, options: &[&str]) -> Outcome {
    test.walroute(&[&["run", file, "--until-caught-up"], options].concat())
        .run()
}

fn writes_to(request: &Request, suffix: &str) -> bool {
    request
        .actions()
        .iter()
        .any(|action| action.index().ends_with(suffix))
}

#[test]
fn changes_during_a_parallel_copy_are_neither_lost_nor_undone() {
    let test = Fixture::new();
    test.sql(WIDE_TABLE);
    let (proxy, gate) = (HttpProxy::start(&test.cluster.url), Gate::default());
    let hold = Fault::Hold(gate.clone());
    proxy.set_rule(move |request| {
        if request.is_bulk() {
            hold.clone()
        } else {
            Fault::Pass
        }
    });
    let file = test
        .file(&mirrors(&["wide"]))
        .source("snapshot_workers = 3")
        .target_url(&proxy.url)
        .write();
    let mut walroute = test.walroute(&["run", &file]).spawn();

    gate.wait_until_holding();
    test.sql(
        "update wide set round = 1 where id % 100 = 0; delete from wide where id % 100 = 1;
         update wide set id = -id where id % 100 = 2; insert into wide values (7000, 1, '')",
    );
    gate.open();
    test.wait_until_confirmed(&mut walroute);
    test.assert_mirror("wide");
}

#[test]
fn a_copy_resumes_where_it_stopped_unless_its_table_was_rewritten() {
    for is_rewritten in [false, true] {
        let test = Fixture::new();
        test.sql(WIDE_TABLE);
        let proxy = HttpProxy::start(&test.cluster.url);
        let file = test
            .file(&mirrors(&["wide"]))
            .source("snapshot_workers = 1")
            .bulk("max_actions = 50")
            .target_url(&proxy.url)
            .write();
        test.copy_up_to("5990", &proxy, &file).kill();

        test.sql("delete from wide where id % 100 = 1; update wide set round = 1, id = -id where id % 100 = 2");
        if is_rewritten {
            // Rows that were yet to be copied move to the pages that are done.
            test.sql("create index backwards on wide (id desc); cluster wide using backwards");
        }
        proxy.pass_everything();
        proxy.forget_requests();
        test.catch_up(&file);
        test.assert_mirror("wide");
        assert_eq!(
            proxy.actions().iter().any(|action| action.id() == "3"),
            is_rewritten
        );
    }
}

#[test]
fn a_refused_row_does_not_hold_up_the_copy_or_make_it_start_again() {
    let test = Fixture::new();
    test.sql("create table notes (id int primary key, title text); insert into notes values (1, '1'), (2, 'two'), (3, '3')");
    let proxy = HttpProxy::start(&test.cluster.url);
    let route = mirrors(&["notes"]) + "fields.title.mapping = { type = 'integer' }";
    let file = test.file(&route).target_url(&proxy.url).write();
    try_catch_up(&test, &file, &[]).exits(3);
    test.assert_documents(
        "$TEST-notes",
        "select id as _id, to_jsonb(notes) as _source from notes where id != 2",
    );

    proxy.forget_requests();
    test.catch_up(&file);
    assert!(
        !proxy
            .requests()
            .iter()
            .any(|request| writes_to(request, "-notes"))
    );
    assert_eq!(test.cluster.documents("walroute-$TEST-dead").len(), 1);
}

#[test]
fn a_table_or_route_added_later_is_copied_and_nothing_else_is() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let proxy = HttpProxy::start(&test.cluster.url);
    let file = |routes: &str| test.file(routes).target_url(&proxy.url).write();
    test.catch_up(&file(&mirrors(&["notes"])));

    test.sql("update notes set title = 'changed' where id = 1; delete from notes where id = 2; delete from tags where id = 2");
    proxy.forget_requests();
    let again = "[[route]]\nname = 'again'\ntable = 'notes'\nindex = '$TEST-again'";
    let mut walroute = test.stream(&file(&(mirrors(&["notes", "tags"]) + again)));
    test.sql("update notes set title = 'later' where id = 3; update tags set id = 30 where id = 3");
    test.wait_until_confirmed(&mut walroute);

    test.assert_mirror("notes");
    test.assert_mirror("tags");
    test.assert_documents(
        "$TEST-again",
        "select id as _id, to_jsonb(notes) as _source from notes",
    );
    assert_eq!(
        proxy
            .actions()
            .iter()
            .filter(|action| action.index().ends_with("-notes"))
            .count(),
        3
    );
    assert_eq!(
        test.value("select count(*) from pg_replication_slots where database = '$TEST'"),
        "1"
    );
}

#[test]
fn a_table_that_was_not_followed_for_a_while_is_copied_again_and_swept() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let file = |tables: &[&str]| test.file(&mirrors(tables)).write();
    test.catch_up(&file(&["notes", "tags"]));

    test.catch_up(&file(&["notes"]));
    assert_eq!(
        test.value("select string_agg(tablename, ',') from pg_publication_tables"),
        "notes"
    );
    test.sql("delete from tags where id < 5");
    test.catch_up(&file(&["notes"]));
    assert_eq!(test.cluster.documents("$TEST-tags").len(), 20);
    let file = file(&["notes", "tags"]);
    test.catch_up(&file).says("backfilling `tags`");
    test.assert_mirror("tags");

    test.sql("alter publication walroute_$TEST drop table tags; delete from tags where id < 10");
    test.catch_up(&file).says("backfilling `tags`");
    test.assert_mirror("tags");

    test.sql("drop table tags; create table tags (id int primary key, colour text); insert into tags values (15, 'red')");
    test.catch_up(&file).says("backfilling `tags`");
    test.assert_mirror("tags");
}

#[test]
fn a_table_that_is_swapped_while_running_is_copied_again() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let file = test.file(&mirrors(&["notes"])).write();
    let _walroute = test.stream(&file);

    test.sql("delete from tags where id > 10; alter table notes rename to old_notes; alter table tags rename to notes");
    test.sql(
        "insert into old_notes values (50, 'not wanted'); insert into notes values (60, 'wanted')",
    );
    test.wait_for_mirror("notes");

    test.sql("delete from notes where id < 5");
    test.wait_for_mirror("notes");
}

#[test]
fn a_changed_route_is_backfilled_and_no_other_is() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let proxy = HttpProxy::start(&test.cluster.url);
    let file = |notes: &str| {
        let routes = mirrors(&["tags"]) + "[[route]]\ntable = 'notes'\n" + notes;
        test.file(&routes).target_url(&proxy.url).write()
    };
    test.catch_up(&file("index = '$TEST-notes'"));
    proxy.forget_requests();
    test.catch_up(&file(
        "# Neither changes a document.\nindex = \"$TEST-notes\"\non_error = 'stop'",
    ));
    assert!(proxy.actions().is_empty());

    let changed = file("index = '$TEST-notes-${id % 2}'\nid = 'n${id}'\nfilter = '${id > 5}'");
    test.sql("delete from notes where id = 10; update tags set title = 'changed' where id = 1");
    try_catch_up(&test, &changed, &["--resync", "nots"])
        .exits(2)
        .says("`notes`");

    proxy.forget_requests();
    test.catch_up(&changed).says("backfilling `notes`");
    test.assert_documents(
        "$TEST-notes*",
        "select '$TEST-notes-' || id % 2 as _index, 'n' || id as _id, to_jsonb(notes) as _source from notes where id > 5",
    );
    test.assert_mirror("tags");
    assert_eq!(
        proxy
            .actions()
            .iter()
            .filter(|action| action.index().ends_with("-tags"))
            .count(),
        1
    );

    for (flags, rows) in [(&[][..], 0), (&["--resync", "notes"], 14)] {
        proxy.forget_requests();
        try_catch_up(&test, &changed, flags).succeeds();
        let written = ["-notes-0", "-notes-1", "-tags"].map(|index| proxy.written_ids(index).len());
        assert_eq!([written[0] + written[1], written[2]], [rows, 0]);
    }
}

#[test]
fn a_resync_mends_what_others_did_to_the_index_and_finishes_after_a_crash() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let (proxy, gate) = (HttpProxy::start(&test.cluster.url), Gate::default());
    let file = test
        .file(&mirrors(&["notes", "tags"]))
        .target_url(&proxy.url)
        .write();
    test.catch_up(&file);
    test.cluster
        .send("PUT", "/$TEST-notes/_doc/1", json!({"title": "edited"}));
    test.cluster
        .send("PUT", "/$TEST-notes/_doc/stranger", json!({}));
    test.cluster
        .send("DELETE", "/$TEST-notes/_doc/2", json!(null));
    test.cluster.send("DELETE", "/$TEST-tags", json!(null));

    let hold = Fault::Hold(gate.clone());
    proxy.set_rule(move |request| {
        if request.path().ends_with("-notes/_refresh") {
            hold.clone()
        } else {
            Fault::Pass
        }
    });
    let walroute = test.walroute(&["run", &file, "--resync"]).spawn();
    gate.wait_until_holding();
    walroute.kill();
    gate.open();

    test.sql("delete from notes where id = 3");
    test.catch_up(&file);
    test.assert_mirror("notes");
    test.assert_mirror("tags");
}

#[test]
fn without_a_snapshot_only_changes_are_written_until_a_resync() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let file = test
        .file(&mirrors(&["notes"]))
        .source("snapshot = 'never'")
        .write();
    test.catch_up(&file);
    test.sql("update notes set title = 'changed' where id < 3; delete from notes where id = 3");
    test.catch_up(&file);
    test.assert_documents(
        "$TEST-notes",
        "select id as _id, to_jsonb(notes) as _source from notes where id < 3",
    );

    try_catch_up(&test, &file, &["--resync"]).succeeds();
    test.assert_mirror("notes");
}

#[test]
fn a_named_publication_is_used_as_it_is_and_outlives_the_pipeline() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    // Row filters came with Postgres 15.
    let has_filters =
        test.value("select current_setting('server_version_num')::int >= 150000") == "t";
    let condition = if has_filters { "where (id > 10)" } else { "" };
    test.sql(&format!(
        "create publication \"Mine\" for table notes {condition}"
    ));
    let file = |tables: &[&str]| {
        test.file(&mirrors(tables))
            .source("publication = 'Mine'\nslot = 'own_$TEST'")
            .write()
    };
    try_catch_up(&test, &file(&["notes", "tags"]), &[])
        .exits(1)
        .says("tags")
        .says("ALTER PUBLICATION");

    let file = file(&["notes"]);
    let expected = format!("select id as _id, to_jsonb(notes) as _source from notes {condition}");
    test.catch_up(&file);
    test.assert_documents("$TEST-notes", &expected);
    test.sql("update notes set id = 30 where id = 1; update notes set id = 1 where id = 11; update notes set title = 'all'");
    test.catch_up(&file);
    test.assert_documents("$TEST-notes", &expected);
    assert_eq!(
        test.value("select slot_name from pg_replication_slots where database = '$TEST'"),
        test.expand("own_$TEST")
    );

    test.walroute(&["drop", &file, "--yes"]).run().succeeds();
    assert_eq!(
        test.value(
            "select string_agg(pubname || ' ' || tablename, ',') from pg_publication_tables"
        ),
        "Mine notes"
    );
}

#[test]
fn drop_asks_first_and_leaves_only_the_documents() {
    let test = Fixture::new();
    test.sql(TWO_TABLES);
    let file = test.file(&mirrors(&["notes"])).write();
    let traces = || {
        let slots =
            test.value("select count(*) from pg_replication_slots where database = '$TEST'");
        let publications = test.value("select count(*) from pg_publication");
        (
            slots != "0",
            publications != "0",
            !test.cluster.documents("walroute-$TEST-state").is_empty(),
        )
    };
    let walroute = test.stream(&file);
    test.walroute(&["drop", &file, "--yes"])
        .run()
        .exits(1)
        .says("is running");
    walroute.terminate().succeeds();
    test.walroute(&["drop", &file]).stdin("n\n").run().exits(2);
    assert_eq!(traces(), (true, true, true));

    test.walroute(&["drop", &file])
        .stdin("y\n")
        .run()
        .succeeds();
    assert_eq!(traces(), (false, false, false));
    test.assert_mirror("notes");
    test.walroute(&["drop", &file, "--yes"]).run().succeeds();

    // A new pipeline's versions are above those that the old one left.
    test.sql("update notes set title = 'afresh'");
    test.catch_up(&file);
    test.assert_mirror("notes");
}
