//! Paths into JSON in `exclude`.

use serde_json::json;

use super::{INDEX, ROUTE};
use crate::support::Fixture;

#[test]
fn an_excluded_path_reaches_neither_a_document_nor_a_dead_letter() {
    let test = Fixture::new();
    test.sql(
        r#"create type person as (name text, ssn text);
           create table t (id int primary key, custom jsonb, raw text, owner person, n text);
           alter table t replica identity full;
           insert into t select n, '{"ssn": "secret", "kids": [{"ssn": "secret", "age": 3}], "kids.ssn": "secret"}',
               '{"ssn": "secret", "ok": 1}', ('Ann', 'secret')::person, '1' from generate_series(1, 2) n"#,
    );
    let settings = "exclude = ['custom.ssn', 'custom.kids.ssn', 'raw.ssn', 'owner.ssn']
        fields = { custom.rename = 'extra', raw.parse_json = true, n.mapping.type = 'long' }";
    let file = test.file(&format!("{ROUTE}{settings}")).write();
    test.catch_up(&file);
    test.sql("update t set n = 'refused' where id = 2");
    let run = test.walroute(&["run", &file, "--until-caught-up"]).run();

    let document = json!({"id": 1, "extra": {"kids": [{"age": 3}]}, "raw": {"ok": 1}, "owner": {"name": "Ann"}, "n": "1"});
    assert_eq!(test.sources(INDEX), json!({"1": document}));
    let letters = test.printed_dead_letters(&file);
    assert_eq!(letters[0]["value"], json!({"id": 2, "n": "refused"}));
    let everything = format!("{run:?} {:?}", test.cluster.documents("*$TEST*"));
    assert!(!everything.contains("secret"), "{everything}");
}

#[test]
fn a_path_that_leads_nowhere_is_refused() {
    let test = Fixture::new();
    test.sql("create table t (id int primary key, custom jsonb, name text)");
    for path in ["custon.ssn", "name.first", "/custom/ssn"] {
        let file = test.file(&format!("{ROUTE}exclude = ['{path}']")).write();
        test.walroute(&["check", &file])
            .run()
            .exits(2)
            .prints(&format!("no column `{path}`"));
    }
}

#[test]
fn a_path_stays_out_when_its_column_is_renamed_and_is_no_obstacle_once_that_is_dropped() {
    let test = Fixture::new();
    let file = test.mirror_of(
        r#"create table t (id int primary key, custom jsonb); insert into t values (1, '{"ssn": "secret"}')"#,
        "exclude = ['custom.ssn']",
    );
    let mut walroute = test.stream(&file);
    test.sql("alter table t rename custom to extra; insert into t select 2, extra from t");
    walroute.wait_for_log("was renamed to `extra`");
    walroute.terminate();
    test.walroute(&["run", &file, "--until-caught-up"]).run();
    assert!(!test.sources(INDEX).to_string().contains("secret"));

    test.sql("alter table t drop extra");
    test.catch_up(&file);
    test.catch_up(&file);
    assert_eq!(test.sources(INDEX), json!({"1": {"id": 1}, "2": {"id": 2}}));
}
