//! Changes that the publication kept from the stream.

use crate::support::{Fixture, Follower, Timing, mirrors, whole_rows};

const TABLES: &str = "
    create table notes (id int primary key, title text); create table tags (like notes including all);
    insert into notes select id, 'note' from generate_series(1, 20) id; insert into tags table notes";

const MISSED: &str = "
    insert into notes select max(id) + 1, 'new' from notes; update notes set title = title || '!';
    delete from notes where id = (select min(id) from notes)";

fn with_named_publication(test: &Fixture, timing: Timing) -> Follower<'_> {
    test.sql(TABLES);
    test.sql("create publication mine for table notes, tags");
    let file = test.file(&mirrors(&["notes", "tags"]));
    Follower::start(test, timing, file.source("publication = 'mine'").write())
}

/// Each is one transaction, which leaves the publication as it found it.
fn gaps(publication: &str) -> [String; 2] {
    let alter = format!("alter publication {publication}");
    [
        format!("{alter} drop table notes; {MISSED}; {alter} add table notes"),
        format!(
            "{alter} set (publish = 'insert'); {MISSED};
             {alter} set (publish = 'insert, update, delete, truncate')"
        ),
    ]
}

#[test]
fn a_gap_in_the_pipelines_own_publication_is_made_up_for() {
    Timing::each(|test, timing| {
        test.sql(TABLES);
        let file = test.file(&mirrors(&["notes", "tags"])).write();
        let mut pipeline = Follower::start(test, timing, file);
        let for_good = format!("alter publication walroute_$TEST drop table notes; {MISSED}");
        for gap in gaps("walroute_$TEST").iter().chain([&for_good]) {
            test.sql(gap);
            pipeline.expect_mirrors(&["notes"]);
        }
        test.sql(MISSED);
        pipeline.expect_mirrors(&["notes", "tags"]);
    });
}

#[test]
fn a_gap_in_a_named_publication_is_made_up_for() {
    Timing::each(|test, timing| {
        let mut pipeline = with_named_publication(test, timing);
        for gap in gaps("mine") {
            test.sql(&gap);
            pipeline.expect_mirrors(&["notes"]);
        }

        // Row filters came with Postgres 15.
        if test.postgres_is_at_least(15) {
            for condition in ["where (id > 10)", "where (id < 15)", ""] {
                test.sql(&format!(
                    "alter publication mine set table tags, notes {condition}"
                ));
                pipeline.expect(
                    "$TEST-notes",
                    &format!("{} {condition}", whole_rows("notes")),
                );
            }
        }
    });
}

#[test]
fn a_table_that_leaves_a_named_publication_is_parked_until_it_returns() {
    Timing::each(|test, timing| {
        let mut pipeline = with_named_publication(test, timing);
        test.sql("alter publication mine drop table notes");
        test.sql(MISSED);
        test.sql("delete from tags where id = 1");
        pipeline.expect_parked(&[("notes", "alter publication")], &["tags"]);

        test.sql("alter publication mine add table notes");
        pipeline.expect_mirrors(&["notes", "tags"]);
        pipeline.expect_live("notes");
    });
}

#[test]
fn a_publication_that_is_gone_or_younger_than_the_slot_is_made_up_for() {
    Timing::each(|test, timing| {
        test.sql(TABLES);
        let mut pipeline = Follower::start(test, timing, test.file(&mirrors(&["notes"])).write());
        let gone = format!("drop publication walroute_$TEST; {MISSED}");
        let younger = format!(
            "{gone}; create publication walroute_$TEST for table notes with (publish_via_partition_root)"
        );
        for change in [&gone, MISSED, &younger, MISSED] {
            test.sql(change);
            pipeline.expect_mirrors(&["notes"]);
        }
    });
}
