//! A pipeline that the last release with state format 1 left behind goes on from where it was.
//!
//! The states and indices in `upgrade/` are what commit 612c814 wrote for the tables and routes
//! there. Only what differs between servers is replaced, by names that start with `$`.

use regex::{Captures, Regex};
use serde_json::{Value, json};

use crate::support::{Fixture, HttpProxy, json_lines};

const COMPLETE: &str = include_str!("upgrade/complete.state");
const COPYING: &str = include_str!("upgrade/copying.state");
const RESYNCING: &str = include_str!("upgrade/resyncing.state");

/// The two unfinished copies have done the pages of `wide` below this, and so the ids.
const DONE: u32 = 2253;
const ROWS: u32 = 3000;

const NOTES: &str =
    "select '$TEST_notes' as _index, id as _id, to_jsonb(notes) as _source from $TEST_notes notes";
const EVENTS: &str = "select '$TEST_events-' || to_char(at, 'YYYY') as _index, id as _id, to_jsonb(events) as _source from $TEST_events events";
const WIDE: &str = "select '$TEST_wide' as _index, id as _id, to_jsonb(wide) - 'filler' as _source from $TEST_wide wide";

/// A stopped pipeline of the old release, with its slot, publications, indices and state.
struct Inherited {
    proxy: HttpProxy,
    file: String,
    epoch: u64,
    test: Fixture,
}

impl Inherited {
    /// It has the documents of `notes` and `events`.
    fn with_state(captured: &str) -> Self {
        let test = Fixture::new();
        test.sql(include_str!("upgrade/tables.sql"));
        test.sql(
            "create publication walroute_$TEST for table $TEST_notes, $TEST_events, $TEST_wide
                 with (publish_via_partition_root);
             create publication walroute_$TEST_inserts with (publish = 'insert, truncate', publish_via_partition_root)",
        );
        let failover = if test.postgres_is_at_least(17) {
            ", failover => true"
        } else {
            ""
        };
        let position = test.value(&format!(
            "select lsn from pg_create_logical_replication_slot('walroute_$TEST', 'pgoutput'{failover})"
        ));

        let indices: Value = serde_json::from_str(include_str!("upgrade/indices.json")).unwrap();
        for (name, index) in indices.as_object().unwrap() {
            test.cluster.send("PUT", &format!("/{name}"), index.clone());
        }
        let stored = for_this_server(&test, captured, &position);
        let epoch = stored["state"]["epoch"].as_u64().unwrap();
        test.cluster
            .send("PUT", "/walroute-$TEST-state/_doc/state", stored);

        let proxy = HttpProxy::start(&test.cluster.url);
        let file = test
            .file(include_str!("upgrade/routes.toml"))
            .target_url(&proxy.url)
            .write();
        let pipeline = Self {
            proxy,
            file,
            epoch,
            test,
        };
        pipeline.write(&format!("{NOTES} union all {EVENTS}"), epoch);
        pipeline
    }

    /// As the old release did in that epoch.
    fn write(&self, documents: &str, epoch: u64) {
        let version = (epoch << 22) + 1;
        let rows = self.test.sql(&format!(
            "select _index, _id, _source from ({documents}) documents"
        ));
        let lines = rows.iter().flat_map(|row| {
            let action = json!({"_index": row[0], "_id": row[1], "version": version, "version_type": "external_gte"});
            [json!({"index": action}), serde_json::from_str(row[2].as_ref().unwrap()).unwrap()]
        });
        let body = json_lines(&Vec::from_iter(lines));
        assert_eq!(
            self.test.cluster.send("POST", "/_bulk", body.into())["errors"],
            false
        );
    }

    #[track_caller]
    fn catch_up_and_check(&self) {
        self.test.catch_up(&self.file);
        let expected = [NOTES, EVENTS, WIDE].join(" union all ");
        self.test.assert_documents("$TEST_*", &expected);
        self.test.assert_no_dead_letters();
    }

    /// The pages that were done are not written again, and neither are the other tables.
    #[track_caller]
    fn assert_only_resumed(&self) {
        let written = self.proxy.written_ids("");
        // The changes of `BESIDE_THE_COPY` are streamed.
        let repeated = written
            .iter()
            .filter(|id| id.parse().is_ok_and(|id: u32| id < DONE && id % 500 != 100));
        assert_eq!(repeated.count(), 0);
    }
}

fn for_this_server(test: &Fixture, captured: &str, position: &str) -> Value {
    let of_table = Regex::new(r"\$(OID|FILE_NODE)\((\w+)\)").unwrap();
    let text = of_table.replace_all(captured, |found: &Captures| {
        let column = if &found[1] == "OID" {
            "oid"
        } else {
            "relfilenode"
        };
        test.value(&format!(
            "select {column} from pg_class where relname = '$TEST_{}'",
            &found[2]
        ))
    });
    let text = text
        .replace("$POSITION", position)
        .replace(
            "$SYSTEM_ID",
            &test.value("select system_identifier from pg_control_system()"),
        )
        .replace(
            "$DATABASE_OID",
            &test.value("select oid from pg_database where datname = '$TEST'"),
        );
    serde_json::from_str(&text).unwrap()
}

fn complete() -> Inherited {
    let pipeline = Inherited::with_state(COMPLETE);
    pipeline.write(WIDE, pipeline.epoch);
    pipeline
}

/// On pages that are done and on pages that are not.
const BESIDE_THE_COPY: &str = "
    update $TEST_wide set round = 1 where id % 500 = 100; delete from $TEST_wide where id % 500 = 101;
    update $TEST_wide set id = -id where id % 500 = 102";

#[test]
fn an_upgrade_alone_copies_nothing_again() {
    let pipeline = complete();
    let (test, file) = (&pipeline.test, &pipeline.file);
    // Neither needs the new release to have run.
    assert_eq!(test.route_status(file, "wide")["records"], ROWS);
    let report = test
        .walroute(&["check", file, "--json"])
        .run()
        .succeeds()
        .json_lines()
        .remove(0);
    let actions = report["plan"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|step| &step["action"]);
    assert_eq!(Vec::from_iter(actions), ["go on"; 3]);

    // The second start compares the catalog with what the first has made of the old state.
    for _ in 0..2 {
        pipeline.catch_up_and_check();
        assert_eq!(pipeline.proxy.actions().len(), 0);
    }
    assert_eq!(test.route_status(file, "wide")["status"], "live");
    test.walroute(&["verify", file]).run().succeeds();
}

#[test]
fn the_backlog_of_an_upgrade_is_streamed_into_the_indices_that_the_old_state_lists() {
    let pipeline = complete();
    pipeline.test.sql(
        "update $TEST_notes set title = 'changed' where id = 1;
         update $TEST_events set at = '2027-01-01' where id = 2; delete from $TEST_events where id in (3, 4)",
    );
    pipeline.catch_up_and_check();
    let mut written = pipeline.proxy.written_ids("");
    written.sort();
    assert_eq!(written, ["1", "2"]);
    assert_eq!(pipeline.test.cluster.behind("$TEST").len(), 3);
}

#[test]
fn a_migration_that_came_with_the_upgrade_is_noticed_and_so_is_a_later_one() {
    let pipeline = complete();
    let migrations = [
        "alter table $TEST_notes rename title to heading; truncate $TEST_events_low",
        "alter type pair rename attribute a to first; drop table $TEST_events_high",
    ];
    for migration in migrations {
        pipeline.test.sql(migration);
        pipeline.catch_up_and_check();
    }
    assert_eq!(pipeline.proxy.written_ids("_wide").len(), 0);
}

#[test]
fn a_first_copy_goes_on_after_an_upgrade() {
    let pipeline = Inherited::with_state(COPYING);
    // It had written more than it had saved.
    pipeline.write(&format!("{WIDE} where id < {DONE} + 400"), pipeline.epoch);
    pipeline.test.sql(BESIDE_THE_COPY);
    pipeline.catch_up_and_check();
    pipeline.assert_only_resumed();
}

#[test]
fn a_resync_goes_on_after_an_upgrade_and_sweeps_only_what_is_older_than_itself() {
    let pipeline = Inherited::with_state(RESYNCING);
    let stale = "select '$TEST_wide' as _index, id as _id, '{\"round\": -1}'::jsonb as _source";
    pipeline.write(
        &format!("{stale} from generate_series({DONE}, {ROWS} + 50) id"),
        pipeline.epoch - 6000,
    );
    pipeline.write(&format!("{WIDE} where id < {DONE}"), pipeline.epoch);
    pipeline.test.sql(BESIDE_THE_COPY);
    pipeline.catch_up_and_check();
    pipeline.assert_only_resumed();
}
