//! The slot: it moves on when it may, and a gap in what it holds is made up for, or stops the run.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::{
    Fixture, Follower, PrivatePostgres, TcpProxy, Timing, postgres_tool, wait_until,
};

const NOTES: &str = "
    create table notes (id int primary key, title text);
    insert into notes select id, 'note ' || id from generate_series(1, 20) id";

const ROUTE: &str = "[[route]]\ntable = 'notes'\nindex = '$TEST-notes'";

/// An insert, an update and a delete that the slot will not deliver.
const MISSED: &str = "
    insert into notes select max(id) + 1, 'new' from notes; update notes set title = title || '!';
    delete from notes where id = (select min(id) from notes)";

/// `run` refuses, more than once and without a write; `--resync` recovers, and the stream goes on.
#[track_caller]
fn assert_stops_until_resynced(test: &Fixture, file: &str, cause: &str) {
    let before = test.cluster.documents("$TEST-notes");
    for _ in 0..2 {
        let refused = test.walroute(&["run", file, "--until-caught-up"]).run();
        refused.exits(1).says(cause).says("walroute run --resync");
    }
    assert_eq!(test.cluster.documents("$TEST-notes"), before);

    test.walroute(&["run", file, "--until-caught-up", "--resync"])
        .run()
        .succeeds();
    test.assert_mirror("notes");
    test.sql("update notes set title = 'streamed' where id = 20");
    test.catch_up(file);
    test.assert_mirror("notes");
}

/// A mirror on a server of its own, to which things are done while it cannot reach the server.
fn across_an_outage(scenario: impl Fn(&PrivatePostgres, &Fixture, &mut Outage)) {
    for timing in [Timing::Stopped, Timing::Running] {
        eprintln!("timing: {timing:?}");
        let postgres = PrivatePostgres::with_settings("");
        let test = Fixture::on(Some(&postgres), None);
        test.sql(NOTES);
        let network = TcpProxy::start(&test.database_url());
        let file = test.file(ROUTE).source_url(&network.url).write();
        let pipeline = Follower::start(&test, timing, file);
        scenario(
            &postgres,
            &test,
            &mut Outage {
                test: &test,
                network,
                pipeline,
            },
        );
    }
}

struct Outage<'a> {
    test: &'a Fixture,
    network: TcpProxy,
    pipeline: Follower<'a>,
}

impl Outage<'_> {
    /// Afterwards the documents are right, and the stream goes on.
    #[track_caller]
    fn heals_after(&mut self, trouble: impl FnOnce()) {
        self.network.down();
        wait_until("the slot to be free", || {
            self.test
                .sql("select from pg_replication_slots where active")
                .is_empty()
        });
        trouble();
        self.network.up();
        self.pipeline.expect_mirrors(&["notes"]);
        self.test.sql(MISSED);
        self.pipeline.expect_mirrors(&["notes"]);
    }
}

/// Puts a backup in the place of the server's data.
fn restore(postgres: &PrivatePostgres, backup: &Path) {
    postgres.stop();
    std::fs::remove_dir_all(postgres.data_folder()).unwrap();
    std::fs::rename(backup, postgres.data_folder()).unwrap();
    postgres.start();
}

#[test]
fn an_idle_pipeline_holds_no_log() {
    let postgres = PrivatePostgres::with_settings("");
    let (test, neighbour) = (
        Fixture::on(Some(&postgres), None),
        Fixture::on(Some(&postgres), None),
    );
    test.sql(NOTES);
    let mut walroute = test.stream(&test.file(ROUTE).write());

    for busy in [&test, &neighbour] {
        busy.sql("create table unrouted as select generate_series(1, 1000)");
        test.wait_until_confirmed(&mut walroute);
    }
    // Postgres lets go of the log at a checkpoint that the slot has passed.
    let written = test.value("select pg_current_wal_lsn()");
    wait_until("the slot to release the log", || {
        neighbour.sql("checkpoint");
        test.value(&format!(
            "select restart_lsn >= '{written}' from pg_replication_slots"
        )) == "t"
    });
}

#[test]
fn the_slot_fails_over_where_postgres_can() {
    let test = Fixture::new();
    test.sql(NOTES);
    test.catch_up(&test.file(ROUTE).write());
    assert_eq!(
        test.value("select to_jsonb(slot) @> '{\"failover\": true}' from pg_replication_slots slot where database = '$TEST'"),
        test.value("select current_setting('server_version_num')::int >= 170000"),
    );
}

#[test]
fn a_slot_that_was_dropped_recreated_or_advanced_is_made_up_for() {
    let drop_slot = "select pg_drop_replication_slot('walroute_$TEST')";
    let create_slot = "select pg_create_logical_replication_slot('walroute_$TEST', 'pgoutput')";
    let advance_slot =
        "select pg_replication_slot_advance('walroute_$TEST', pg_current_wal_flush_lsn())";
    across_an_outage(|_, test, outage| {
        for statements in [&[drop_slot][..], &[drop_slot, create_slot], &[advance_slot]] {
            outage.heals_after(|| {
                test.sql(MISSED);
                statements.iter().for_each(|sql| drop(test.sql(sql)));
            });
        }
    });
}

#[test]
fn a_lost_slot_stops_a_pipeline_that_has_a_route_which_is_no_mirror() {
    for mode in ["append", "literal", "merge"] {
        let test = Fixture::new();
        test.sql(NOTES);
        let other = format!(
            "[[route]]\nname = 'other'\ntable = 'notes'\nindex = '$TEST-other'\nmode = '{mode}'"
        );
        let file = test.file(&format!("{ROUTE}\n{other}")).write();
        test.catch_up(&file);

        test.sql(MISSED);
        test.drop_slot();
        assert_eq!(test.status(&file)["phase"], "needs_resync");
        assert_stops_until_resynced(&test, &file, "is gone");
    }
}

#[test]
fn a_failover_to_a_standby_without_the_slot_is_made_up_for() {
    across_an_outage(|postgres, test, outage| {
        let standby = postgres.data_folder().with_extension("standby");
        let mut backup = postgres_tool("pg_basebackup");
        backup.args([
            "--checkpoint=fast",
            "--no-sync",
            "--dbname",
            postgres.url.as_str(),
            "--pgdata",
        ]);
        assert!(backup.arg(&standby).status().unwrap().success());
        std::fs::write(standby.join("standby.signal"), "").unwrap();

        // The standby never hears of this.
        test.sql(MISSED);
        outage.pipeline.expect_mirrors(&["notes"]);
        outage.heals_after(|| {
            restore(postgres, &standby);
            assert_eq!(test.value("select pg_promote()"), "t");
            test.sql("update notes set title = 'promoted' where id = 5");
        });
    });
}

#[test]
fn an_invalidated_slot_is_made_up_for() {
    across_an_outage(|_, test, outage| {
        let cap = |size: &str| {
            test.sql(&format!(
                "alter system set max_slot_wal_keep_size = '{size}'"
            ));
            test.sql("select pg_reload_conf()");
        };
        outage.heals_after(|| {
            test.sql(MISSED);
            cap("1MB");
            wait_until("the slot to be invalidated", || {
                test.sql("select pg_logical_emit_message(false, 'filler', ''), pg_switch_wal()");
                test.sql("checkpoint");
                test.value("select wal_status from pg_replication_slots") == "lost"
            });
            cap("-1");
        });
    });
}

#[test]
fn a_resync_keeps_the_slot_for_a_history_unless_the_slot_cannot_deliver() {
    let test = Fixture::new();
    test.sql(NOTES);
    let history =
        "\n[[route]]\nname = 'history'\ntable = 'notes'\nindex = '$TEST-history'\nmode = 'append'";
    let file = test.file(&format!("{ROUTE}{history}")).write();
    let resync = || {
        test.walroute(&["run", &file, "--until-caught-up", "--resync"])
            .run()
            .succeeds()
    };
    test.catch_up(&file);

    test.sql("delete from notes where id = 1");
    resync();
    let events = test.cluster.documents("$TEST-history");
    assert_eq!(
        events
            .iter()
            .filter(|event| event.source["operation"] == "delete")
            .count(),
        1
    );

    test.sql("drop publication walroute_$TEST");
    test.sql(MISSED);
    test.sql("create publication walroute_$TEST for table notes");
    resync().says("new slot");
    test.assert_mirror("notes");
}

#[test]
fn a_named_slot_that_is_there_before_the_state_is_followed_from_where_it_stands() {
    let test = Fixture::new();
    test.sql(NOTES);
    let file = test.file(ROUTE).source("slot = 'own_$TEST'").write();
    test.catch_up(&file);

    test.cluster
        .send("DELETE", "/walroute-$TEST-state", json!(null));
    test.sql(MISSED);
    test.catch_up(&file);
    test.assert_mirror("notes");
}

#[test]
fn a_different_database_behind_the_url_stops_the_run() {
    let postgres = PrivatePostgres::with_settings("");
    let test = Fixture::new();
    test.sql(NOTES);
    test.catch_up(&test.file(ROUTE).write());

    let other = Fixture::on(Some(&postgres), None);
    other.sql(NOTES);
    other.sql(MISSED);
    let file = test.file(ROUTE).source_url(&other.database_url()).write();
    let refused = test.walroute(&["run", &file, "--until-caught-up"]).run();
    refused
        .exits(1)
        .says("different database")
        .says("walroute run --resync");
    assert_eq!(other.value("select count(*) from pg_publication"), "0");
    test.assert_mirror("notes");

    test.walroute(&["run", &file, "--until-caught-up", "--resync"])
        .run()
        .succeeds();
    other.assert_documents(
        &test.expand("$TEST-notes"),
        "select id as _id, to_jsonb(notes) as _source from notes",
    );
}

/// The copy has the slot and the timeline, so only the log's contents can tell it from the original.
fn heals_after_a_restore(afterwards: &str) {
    across_an_outage(|postgres, test, outage| {
        let backup = postgres.data_folder().with_extension("backup");
        outage.heals_after(|| {
            postgres.stop();
            let mut copy = Command::new("cp");
            copy.arg("-a").args([&postgres.data_folder(), &backup]);
            assert!(copy.status().unwrap().success());
            postgres.start();
        });
        test.sql("select pg_switch_wal()");
        test.sql(MISSED);
        outage.pipeline.expect_mirrors(&["notes"]);

        outage.heals_after(|| {
            restore(postgres, &backup);
            test.sql("insert into notes values (100, 'before the old position')");
            test.sql(afterwards);
        });
    });
}

#[test]
fn a_restored_database_whose_log_is_shorter_than_the_position_is_made_up_for() {
    heals_after_a_restore("");
}

#[test]
fn a_restored_database_whose_log_has_passed_the_position_is_made_up_for() {
    heals_after_a_restore(
        "do $$ begin for segment in 1..3 loop
             perform pg_logical_emit_message(false, 'filler', ''), pg_switch_wal();
         end loop; end $$;
         insert into notes values (101, 'past the old position')",
    );
}

#[test]
fn a_slot_whose_state_is_lost_stops_the_run() {
    let test = Fixture::new();
    test.sql(NOTES);
    let file = test.file(ROUTE).write();
    test.catch_up(&file);

    test.cluster
        .send("DELETE", "/walroute-$TEST-state", json!(null));
    test.sql(MISSED);
    assert_stops_until_resynced(&test, &file, "no state");
}

#[test]
fn transactions_arrive_whole_in_commit_order_without_what_was_rolled_back() {
    let postgres = PrivatePostgres::with_settings("logical_decoding_work_mem = 64kB");
    let test = Fixture::on(Some(&postgres), None);
    test.sql(NOTES);
    let file = test.file(ROUTE).write();
    test.catch_up(&file);
    let insert = |first: u32| {
        format!(
            "insert into notes select id, md5(id::text) from generate_series({first}, {first} + 999) id"
        )
    };

    let (early, abandoned) = (test.session(), test.session());
    early.sql(&format!(
        "begin; {}; savepoint part; {}; rollback to part",
        insert(1000),
        insert(2000)
    ));
    abandoned.sql(&format!("begin; {}", insert(3000)));
    test.sql("update notes set title = 'first to commit' where id = 1");
    // The confirmed position passes the early transaction's changes.
    test.catch_up(&file);
    test.assert_mirror("notes");

    early.sql("update notes set title = 'last to commit' where id = 1; savepoint other; delete from notes where id = 2; commit");
    abandoned.sql("rollback");
    test.catch_up(&file);
    assert_eq!(test.value("select count(*) from notes"), "1019");
    test.assert_mirror("notes");
}
