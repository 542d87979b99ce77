//! walroute deletes only what it wrote, and a row cannot steer a write into an index of others.

use serde_json::{Value, json};

use crate::support::*;

const TABLE: &str = "create table notes (id int primary key); insert into notes values (1), (2)";
const NOTES: &str = "[[route]]\ntable = 'notes'\nindex = '$TEST-notes'\n";

fn plant(test: &Fixture, path: &str) {
    test.cluster.send("PUT", path, json!({"owner": "others"}));
}

fn ids(test: &Fixture, pattern: &str) -> String {
    let documents = test.cluster.documents(pattern);
    Vec::from_iter(documents.into_iter().map(|it| it.id)).join(" ")
}

fn run(test: &Fixture, file: &str) -> Outcome {
    test.walroute(&["run", file, "--until-caught-up"]).run()
}

fn resync(test: &Fixture, file: &str) {
    let arguments = ["run", file, "--until-caught-up", "--resync"];
    test.walroute(&arguments).run().succeeds();
}

fn drop_pipeline(test: &Fixture, file: &str) {
    test.walroute(&["drop", file, "--yes"]).run().succeeds();
}

#[test]
fn a_mirror_starts_on_documents_of_others_only_when_told_what_to_do() {
    let test = Fixture::new();
    test.sql(TABLE);
    plant(&test, "/$TEST-notes/_doc/1");
    plant(&test, "/$TEST-notes/_doc/theirs");
    let before = test.cluster.documents("$TEST-notes");
    let file = test.file(NOTES).write();
    test.walroute(&["check", &file])
        .run()
        .exits(1)
        .prints("existing_data = \"keep\"");
    run(&test, &file).exits(1).says("holds 2 documents");
    assert_eq!(test.cluster.documents("$TEST-notes"), before);

    test.catch_up(
        &test
            .file(&format!("{NOTES}existing_data = 'delete'"))
            .write(),
    );
    test.assert_mirror("notes");
}

#[test]
fn kept_documents_outlast_every_sweep_and_repair() {
    let test = Fixture::new();
    test.sql(TABLE);
    plant(&test, "/$TEST-notes/_doc/a");
    plant(
        &test,
        "/$TEST-notes/_doc/b?version=1800000000000000&version_type=external",
    );
    plant(
        &test,
        "/$TEST-notes/_doc/c?version=1800000000000000000&version_type=external",
    );
    let file = test.file(&format!("{NOTES}existing_data = 'keep'")).write();
    test.catch_up(&file);
    plant(&test, "/$TEST-notes/_doc/d");
    let verified = test.walroute(&["verify", &file, "--repair"]).run();
    verified.succeeds().prints("4 foreign");
    test.sql("truncate notes; insert into notes values (3)");
    test.catch_up(&file);
    resync(&test, &file);
    test.sql("alter table notes add part int default 0, drop constraint notes_pkey, add primary key (id, part)");
    test.catch_up(&file);
    assert_eq!(ids(&test, "$TEST-notes"), "3|0 a b c d");
}

#[test]
fn a_strangers_document_goes_only_when_someone_asks() {
    let test = Fixture::new();
    test.sql(TABLE);
    let merged = "[[route]]\nname = 'merged'\ntable = 'notes'\nindex = '$TEST-merged'\nmode = 'merge'\non_unsupported = 'discard'";
    let file = test.file(&format!("{NOTES}{merged}")).write();
    test.catch_up(&file);
    plant(&test, "/$TEST-notes/_doc/a");
    plant(&test, "/$TEST-merged/_doc/a");
    test.sql("truncate notes; insert into notes values (1), (2)");
    test.catch_up(&file);
    assert_eq!(ids(&test, "$TEST-notes"), "1 2 a");

    test.walroute(&["verify", &file])
        .run()
        .exits(3)
        .prints("1 extra");
    test.walroute(&["verify", &file, "--repair"])
        .run()
        .succeeds();
    assert_eq!(ids(&test, "$TEST-notes"), "1 2");
    plant(&test, "/$TEST-notes/_doc/b");
    resync(&test, &file);
    assert_eq!(ids(&test, "$TEST-notes"), "1 2");
    assert_eq!(ids(&test, "$TEST-merged"), "1 2 a");
}

#[test]
fn a_second_pipeline_is_refused_until_the_first_is_dropped() {
    let test = Fixture::new();
    test.sql("create table notes (id int primary key)");
    let first = test.file(NOTES).write();
    test.catch_up(&first);
    let keeping = format!("{NOTES}existing_data = 'keep'\nid = 'second-${{id}}'");
    let second = test.file(&keeping).name("$TEST_second").write();
    let owner = test.expand("the pipeline `$TEST`");
    test.walroute(&["check", &second])
        .run()
        .exits(1)
        .prints(&owner);
    run(&test, &second)
        .exits(1)
        .says(&owner)
        .says("pipeline_field");

    test.sql("insert into notes values (1)");
    test.catch_up(&first);
    drop_pipeline(&test, &first);
    test.catch_up(&second);
    test.sql("truncate notes");
    resync(&test, &second);
    assert_eq!(ids(&test, "$TEST-notes"), "1");
}

#[test]
fn pipelines_that_share_an_index_each_stay_within_their_field() {
    let (test, other) = (Fixture::new(), Fixture::new());
    let route = format!("{NOTES}pipeline_field = 'shard'\nrouting = ['place']");
    let table = "create table notes (id int primary key, place text default 'here')";
    test.sql(&format!("{table}; insert into notes values (1), (2)"));
    other.sql(&format!("{table}; insert into notes values (3), (4)"));
    let first = test.file(&route).write();
    let second = test.file(&route).name("$TEST_second");
    let second = second.source_url(&other.database_url()).write();
    test.catch_up(&first);
    test.catch_up(&second).says("unless their keys never meet");
    assert_eq!(
        test.found_ids("$TEST-notes", json!({"term": {"shard": "$TEST_second"}})),
        ["3", "4"]
    );
    for file in [&first, &second] {
        test.walroute(&["verify", file, "--repair"])
            .run()
            .succeeds();
    }
    test.sql("truncate notes; insert into notes values (5)");
    test.catch_up(&first);
    resync(&test, &first);
    assert_eq!(ids(&test, "$TEST-notes"), "3 4 5");
}

const TENANTS: &str = "create table notes (id int primary key, tenant text)";

#[test]
fn a_new_start_takes_over_the_indices_that_no_row_leads_to() {
    let test = Fixture::new();
    test.sql(&format!(
        "{TENANTS}; insert into notes values (1, 'a'), (2, 'b'), (3, 'b')"
    ));
    let file = test
        .file("[[route]]\ntable = 'notes'\nindex = '$TEST-of-${tenant}'")
        .write();
    test.catch_up(&file);
    drop_pipeline(&test, &file);
    test.sql("delete from notes where id in (1, 3)");
    test.catch_up(&file);
    assert_eq!(ids(&test, "$TEST-of-*"), "2");
}

#[test]
fn a_tenant_named_like_an_index_of_others_is_a_record_error() {
    let test = Fixture::new();
    test.sql(&format!(
        "{TENANTS}; create table others (id int primary key)"
    ));
    plant(&test, "/$TEST-foreign/_doc/1");
    test.cluster.send("PUT", "/$TEST-empty", Value::Null);
    let neighbour = test.file("[[route]]\ntable = 'others'\nindex = '$TEST-others'");
    let neighbour = neighbour.name("$TEST_next").write();
    test.catch_up(&neighbour);
    let others = || {
        test.cluster
            .documents("$TEST-foreign,$TEST-empty,$TEST-others,walroute-$TEST_next-*")
    };
    let before = others();

    let route = "[[route]]\ntable = 'notes'\nindex = '${tenant}'\nalias = '$TEST-all'";
    let file = test.file(route).write();
    test.sql(
        "insert into notes select row_number() over (), name from unnest(array[
            '$TEST-foreign', '$TEST-empty', '$TEST-others', '$TEST-all', 'walroute-$TEST-state',
            'walroute-$TEST-dead', 'walroute-$TEST_next-state', 'walroute-$TEST_next-dead', '$TEST-fine']) name",
    );
    run(&test, &file).exits(3);
    assert_eq!(test.printed_dead_letters(&file).len(), 8);
    assert_eq!(ids(&test, "$TEST-all"), "9");
    test.sql(
        "alter table notes replica identity full; delete from notes where id = 1; truncate notes",
    );
    test.catch_up(&file);
    assert_eq!(others(), before);
    test.assert_no_dead_letters();
}

#[test]
fn tenants_that_differ_in_letter_case_do_not_share_an_index() {
    let test = Fixture::new();
    test.sql(&format!("{TENANTS}; insert into notes values (1, 'Acme')"));
    let file = test
        .file("[[route]]\ntable = 'notes'\nindex = '$TEST-of-${tenant}'")
        .write();
    test.catch_up(&file);
    test.sql("insert into notes values (2, 'acme'), (3, 'Acme')");
    run(&test, &file).exits(3).says("str:toLower");
    assert_eq!(ids(&test, "$TEST-of-acme"), "1 3");
    test.walroute(&["verify", &file])
        .run()
        .exits(3)
        .prints("1 unroutable");
}

#[test]
fn a_look_up_leaves_the_documents_of_other_rows_with_the_same_id() {
    let test = Fixture::new();
    test.sql(
        "create table bills (tenant text, no int, year int, primary key (tenant, no));
         insert into bills values ('a', 1, 2025), ('a-b', 1, 2025), ('c', 1, 2026), ('d', 1, 2026)",
    );
    let route = "[[route]]\ntable = 'bills'\nid = ['no']\nindex = '$TEST-of-${tenant}-${year}'\n";
    let hidden = test.file(&format!("{route}exclude = ['tenant']")).write();
    run(&test, &hidden).exits(1).says("REPLICA IDENTITY FULL");
    let file = test.file(route).write();
    test.catch_up(&file);
    let before = test.cluster.documents("$TEST-of-a-b-*");
    test.sql("update bills set year = 2027 where tenant in ('a', 'c'); delete from bills where tenant = 'd'");
    test.catch_up(&file);
    assert_eq!(test.cluster.documents("$TEST-of-a-b-*"), before);
    test.assert_documents(
        "$TEST-of-*",
        "select concat('$TEST-of-', tenant, '-', year) as _index, no as _id, to_jsonb(bills) as _source from bills",
    );
}

#[test]
fn the_survivor_of_two_rows_with_one_id_keeps_the_document() {
    let cases = [
        ("['a']", "('x', 'y'), ('x', 'z')", "a"),
        ("'${a}-${b}'", "('x-y', 'z'), ('x', 'y-z')", "a || '-' || b"),
    ];
    for (id, rows, expected) in cases {
        let test = Fixture::new();
        test.sql(&format!("create table notes (a text, b text, primary key (a, b)); insert into notes values {rows}"));
        let file = test.file(&format!("{NOTES}id = {id}")).write();
        test.walroute(&["check", &file])
            .run()
            .succeeds()
            .prints("can have one document");
        test.catch_up(&file);
        let verified = test.walroute(&["verify", &file]).run().exits(3);
        for key in rows.replace('\'', "").split_inclusive(')') {
            assert!(
                verified.stdout.contains(key.trim_start_matches([',', ' '])),
                "{verified:?}"
            );
        }
        test.sql("delete from notes where b = 'z'");
        test.catch_up(&file);
        let expected = format!("select {expected} as _id, to_jsonb(notes) as _source from notes");
        test.assert_documents("$TEST-notes", &expected);
    }
}

#[test]
fn nothing_is_deleted_for_a_mapping_that_the_cluster_refuses() {
    for clearing in ["create_index = 'recreate'", "existing_data = 'delete'"] {
        let test = Fixture::new();
        test.sql(
            "create table notes (id int primary key, body text); insert into notes values (1)",
        );
        plant(&test, "/$TEST-notes/_doc/a");
        plant(&test, "/$TEST-fine/_doc/b");
        let fine = "[[route]]\nname = 'fine'\ntable = 'notes'\nindex = '$TEST-fine'";
        let mistyped = "fields.body.mapping = { type = 'text', analyzer = 'englsh' }";
        let file = test
            .file(&format!(
                "{fine}\n{clearing}\n{NOTES}{clearing}\n{mistyped}"
            ))
            .write();
        run(&test, &file).exits(1).says("englsh");
        let line = json!({"headers": {"table": "notes"}, "value": {"id": 1}});
        test.load_lines(&file, "records", &[line])
            .exits(1)
            .says("englsh");
        assert_eq!(ids(&test, "$TEST-*"), "b a");
        assert_eq!(test.cluster.get("/$TEST-*").as_object().unwrap().len(), 2);
    }
}
