//! An exclusion that cannot be kept stops its route, and a load spares a pipeline's index.

use serde_json::json;

use crate::support::{Fixture, mirrors};

const USERS: &str = r#"
    create table users (id int primary key, pin text, custom jsonb, note text);
    insert into users values (1, 'planted', '{"ssn": "planted", "a": [{"b": 1}]}', 'note')"#;

fn file(test: &Fixture, lines: &str) -> String {
    test.file(&(mirrors(&["users"]) + lines)).write()
}

fn assert_nothing_planted(test: &Fixture) {
    let sources = test.sources("$TEST-users").to_string();
    assert!(
        sources.contains("note") && !sources.contains("planted"),
        "{sources}"
    );
}

#[test]
fn a_migration_that_would_let_an_excluded_value_out_parks_the_route() {
    for migration in [
        "alter table users alter custom type text",
        "create table fresh as select id, pin as code, custom, note from users;
         alter table fresh add primary key (id); drop table users; alter table fresh rename to users",
    ] {
        let test = Fixture::new();
        test.sql(USERS);
        let file = file(&test, "exclude = ['pin', 'custom.ssn']");
        test.catch_up(&file);
        test.sql(migration);
        test.walroute(&["run", &file, "--until-caught-up"]).run().exits(1).says("parked");
        assert_nothing_planted(&test);
    }
}

#[test]
fn a_path_is_masked_or_excluded_as_written_or_else_refused() {
    let test = Fixture::new();
    test.sql(USERS);
    for path in ["custom.a[0].b", "custom.*.b"] {
        let file = file(&test, &format!("exclude = ['{path}']"));
        test.walroute(&["check", &file])
            .run()
            .prints("has no wildcards");
    }
    let file = file(
        &test,
        "exclude = ['pin']\nfields.'custom.ssn'.value = 'masked'",
    );
    test.catch_up(&file);
    test.sql("alter table users rename note to note_password; update users set note_password = 'planted', pin = 'note'");
    test.sql("alter table users add note text default 'note'");
    test.catch_up(&file);
    assert_nothing_planted(&test);
}

#[test]
fn a_load_does_not_empty_the_index_of_a_pipeline() {
    let test = Fixture::new();
    test.sql(USERS);
    test.catch_up(&file(&test, ""));
    for setting in ["existing_data = 'delete'", "create_index = 'recreate'"] {
        let text = format!(
            "name = '$TEST_load'\ntarget.urls = '{}'\n[[route]]\nindex = '$TEST-users'\n{setting}",
            test.cluster.url
        );
        let loaded = test.load_lines(
            &test.write("load.toml", &text),
            "plain",
            &[json!({"id": 7})],
        );
        assert!(
            loaded.stderr.contains("writes the index"),
            "{}",
            loaded.stderr
        );
        test.assert_mirror("users");
    }
}
