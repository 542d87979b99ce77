//! `walroute backfill`, and what any backfill shows, spares and survives.

use serde_json::{Value, json};

use crate::support::{Fixture, Follower, HttpProxy, Process, Timing, mirrors, wait_for};

const TABLES: &str = "
    create table notes (id int primary key, title text); create table tags (like notes including all);
    insert into notes select id, 'note' from generate_series(1, 20) id; insert into tags table notes; analyze";

/// Loses one document and edits another.
fn damage(test: &Fixture, table: &str) {
    let path = |id| format!("/$TEST-{table}/_doc/{id}");
    test.cluster.send("DELETE", &path(1), Value::Null);
    test.cluster
        .send("PUT", &path(2), json!({"title": "edited"}));
}

#[test]
fn backfill_mends_the_routes_that_it_is_given_and_ends_when_they_are_done() {
    Timing::each(|test, timing| {
        test.sql(TABLES);
        let file = test.file(&mirrors(&["notes", "tags"])).write();
        let mut pipeline = Follower::start(test, timing, file.clone());
        damage(test, "notes");
        damage(test, "tags");
        let damaged = test.cluster.documents("$TEST-tags");

        test.walroute(&["backfill", &file, "nots"])
            .run()
            .exits(2)
            .says("`notes`");
        test.walroute(&["backfill", &file, "notes"])
            .run()
            .succeeds();
        test.assert_mirror("notes");
        assert_eq!(test.cluster.documents("$TEST-tags"), damaged);

        test.walroute(&["backfill", &file]).run().succeeds();
        test.assert_mirror("tags");
        test.sql("delete from notes where id = 3");
        pipeline.expect_mirrors(&["notes", "tags"]);
    });
}

#[test]
fn backfill_does_not_claim_what_it_has_not_done() {
    let test = Fixture::new();
    test.sql(TABLES);
    let routes = mirrors(&["notes"]) + "fields.title.mapping.type = 'long'\n";
    let file = test.file(&routes).write();
    let _walroute = test.stream(&file);
    test.walroute(&["backfill", &file])
        .run()
        .exits(3)
        .prints("20 documents that the cluster refused");

    let edited = test
        .file(&(mirrors(&["notes"]) + "exclude = ['title']"))
        .write();
    test.walroute(&["backfill", &edited])
        .run()
        .exits(1)
        .says("is not the one that the pipeline runs with");
}

#[test]
fn backfill_fails_on_a_parked_route() {
    Timing::each(|test, timing| {
        test.sql(TABLES);
        let file = test.file(&(mirrors(&["tags", "notes"]) + "filter = \"${title != ''}\""));
        let mut pipeline = Follower::start(test, timing, file.write());
        test.sql("alter table notes drop title");
        pipeline.expect_parked(&[("notes", "title")], &[]);

        let refused = test.walroute(&["backfill", &pipeline.file, "notes"]).run();
        refused.exits(1).says("parked");
    });
}

#[test]
fn a_backfill_shows_its_progress_and_outlives_the_command_that_asked_for_it() {
    let test = Fixture::new();
    test.sql(TABLES);
    let proxy = HttpProxy::start(&test.cluster.url);
    let routes = mirrors(&["notes", "tags"]);
    let mut walroute = test.stream(&test.file(&routes).target_url(&proxy.url).write());
    // The commands go past the proxy.
    let file = test.file(&routes).write();
    damage(&test, "notes");

    let gate = proxy.hold_writes();
    let command = test.walroute(&["backfill", &file, "notes"]).spawn();
    test.wait_for_status(&file, "notes", "backfilling");
    wait_for("the backfill's size", || {
        let copy = test.route_status(&file, "notes")["copy"].take();
        (copy == json!({"rows": 0, "estimated_rows": 20}))
            .then_some(())
            .ok_or(copy.to_string())
    });
    assert_eq!(test.status(&file)["phase"], "copying");
    assert_eq!(test.route_status(&file, "tags")["status"], "live");

    command.kill();
    gate.open();
    test.wait_until_confirmed(&mut walroute);
    test.assert_mirror("notes");
    let route = test.route_status(&file, "notes");
    assert_eq!(
        json!([route["status"], route["copy"]]),
        json!(["live", null])
    );
    assert_eq!(test.status(&file)["phase"], "streaming");
}

#[test]
fn a_backfill_that_nobody_asked_for_spares_a_document_that_another_wrote() {
    let test = Fixture::new();
    test.sql(TABLES);
    let file = test.file(&mirrors(&["notes"])).write();
    test.catch_up(&file);
    test.cluster
        .send("PUT", "/$TEST-notes/_doc/0", json!({"theirs": true}));

    test.sql("alter table notes alter id type int using id + 10");
    let log = test.catch_up(&file).says("backfilling `notes`");
    log.says("the backfill of `notes` is complete");
    test.assert_documents(
        "$TEST-notes",
        "select id as _id, to_jsonb(notes) as _source from notes union all select 0, '{\"theirs\": true}'",
    );
}

/// Each page is half full, with one row. Only row 2990, whose `body` is stored out of line, shares its
/// page, so its next version fits on any page but that one.
const PAGES: &str = "
    create table pages (id int primary key, round int, filler text, body text);
    alter table pages alter filler set storage plain, alter body set storage external;
    insert into pages select id, 0, repeat('x', case id when 2990 then 2100 else 4200 end),
                             case id when 2990 then repeat('x', 9000) end
    from generate_series(1, 3000) id";

const UNFILLED: &str = "select id as _id, to_jsonb(pages) - 'filler' as _source from pages";

fn stalled_copy(test: &Fixture, proxy: &HttpProxy, keys: &str) -> (String, Process) {
    test.sql(PAGES);
    test.sql("vacuum analyze pages");
    let route = format!("{}exclude = ['filler']\n{keys}", mirrors(&["pages"]));
    let file = test
        .file(&route)
        .source("snapshot_workers = 1")
        .target_url(&proxy.url);
    let file = file.bulk("max_actions = 50").write();
    let walroute = test.copy_up_to("2990", proxy, &file);
    (file, walroute)
}

#[test]
fn a_row_that_moves_to_a_finished_page_of_a_killed_copy_keeps_its_large_value() {
    for mode in ["merge", "literal", "mirror"] {
        let test = Fixture::new();
        let proxy = HttpProxy::start(&test.cluster.url);
        let (file, walroute) = stalled_copy(&test, &proxy, &format!("mode = '{mode}'"));
        walroute.kill();

        // A new session looks for room from the first page on.
        let page = test
            .session()
            .value("update pages set round = 1 where id = 2990 returning (ctid::text::point)[0]");
        assert_eq!(page, "0");
        proxy.pass_everything();
        test.catch_up(&file);
        test.assert_documents("$TEST-pages", UNFILLED);
    }
}

#[test]
fn a_migration_in_the_middle_of_a_backfill_reaches_the_pages_that_were_done() {
    let migrations = [
        "alter table pages add seen bool default true",
        "create index backwards on pages (id desc); cluster pages using backwards",
    ];
    for migration in migrations {
        let test = Fixture::new();
        let proxy = HttpProxy::start(&test.cluster.url);
        let (_, mut walroute) = stalled_copy(&test, &proxy, "");

        test.sql(migration);
        proxy.pass_everything();
        test.wait_for_documents("$TEST-pages", UNFILLED);
        test.wait_until_confirmed(&mut walroute);
        test.assert_documents("$TEST-pages", UNFILLED);
    }
}
