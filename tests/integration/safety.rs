//! The database and the cluster stay safe, and a lost reply does no harm.

use serde_json::json;

use crate::support::*;

const NOTES: &str = "[[route]]\ntable = 'notes'\nindex = '$TEST-notes'\n";

#[test]
fn a_load_whose_reply_is_lost_writes_each_line_once() {
    for (settings, documents) in [("", 2), ("mode = 'append'", 2), ("id = false", 4)] {
        let test = Fixture::new();
        let proxy = HttpProxy::start(&test.cluster.url);
        let mut is_first = true;
        proxy.set_rule(
            move |request| match request.is_bulk() && std::mem::take(&mut is_first) {
                true => Fault::LoseReply,
                false => Fault::Pass,
            },
        );
        let file = test.file(&format!("[[route]]\nindex = '$TEST'\n{settings}"));
        let file = file.without_source().target_url(&proxy.url);
        let file = file.bulk("concurrency = 1").write();
        let lines = [json!({"n": 1}), json!({"n": 1})];
        test.load_lines(&file, "plain", &lines).succeeds();
        assert_eq!(
            test.cluster.documents("$TEST").len(),
            documents,
            "{settings}"
        );
        test.load_lines(&file, "plain", &lines).succeeds();
        assert_eq!(test.cluster.documents("$TEST").len(), documents + 2);
    }
}

#[test]
fn a_certificate_that_fails_its_check_is_not_followed_by_clear_text() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let identity = ours.issue("localhost");
    let server = PrivatePostgres::create();
    server.write("server.crt", &identity.pem());
    server.write("server.key", &identity.key_pem());
    server.add_settings("ssl = on");
    server.start();
    let test = Fixture::on(Some(&server), None);
    test.sql("create table notes (id int primary key)");
    test.write("ours.pem", &ours.pem());
    test.write("other.pem", &other.pem());
    let check = |options: &str| {
        let url = format!("{}?{options}", test.database_url());
        let file = test.file(NOTES).source_url(&url).write();
        test.walroute(&["check", &file]).run()
    };
    check("sslrootcert=ours.pem").succeeds();
    check("sslrootcert=other.pem")
        .exits(1)
        .prints("set `sslrootcert`");
    check("sslrootcert=other.pem&sslmode=prefer")
        .exits(1)
        .prints("set `sslrootcert`");

    server.stop();
    server.add_settings("ssl = off");
    server.start();
    check("sslrootcert=ours.pem")
        .exits(1)
        .prints("does not offer TLS");
}

#[test]
fn walroute_is_never_the_synchronous_standby() {
    let server = PrivatePostgres::with_settings("synchronous_commit = local");
    let test = Fixture::on(Some(&server), None);
    test.sql("create table notes (id int primary key)");
    let url = format!("{}?application_name=search", test.database_url());
    let file = test.file(NOTES).source_url(&url).write();
    let set_standbys = |names: &str| {
        test.sql(&format!(
            "alter system set synchronous_standby_names = '{names}'"
        ));
        test.sql("select pg_reload_conf()");
        wait_until("the reload", || {
            test.value("show synchronous_standby_names") == names
        });
    };
    for names in ["*", "ANY 1 (replica, \"*\")", "replica,Search"] {
        set_standbys(names);
        let run = test.walroute(&["run", &file, "--until-caught-up"]).run();
        run.exits(1).says("would count as a standby");
    }
    set_standbys("FIRST 1 (replica, \"search, not\")");
    let walroute = test.stream(&file);
    set_standbys("*");
    walroute.wait().exits(1).says("would count as a standby");
}

#[test]
fn a_partitioned_table_is_published_only_if_new_partitions_get_an_identity() {
    for (unique, settings) in [("unique", ""), ("", "id = ['id']"), ("", "mode = 'append'")] {
        let test = Fixture::new();
        test.sql(&format!(
            "create table notes (id int not null {unique}) partition by range (id);
             create table low partition of notes for values from (0) to (10);
             alter table notes replica identity full; alter table low replica identity full"
        ));
        let file = test.file(&format!("{NOTES}{settings}")).write();
        let run = test.walroute(&["run", &file, "--until-caught-up"]).run();
        run.exits(1).says("a new partition").says("primary key");
        test.sql(
            "create table high partition of notes for values from (10) to (20);
             insert into notes values (11); update notes set id = 12",
        );
    }
}

#[test]
fn large_documents_are_read_in_pages_of_few_bytes() {
    let test = Fixture::new();
    test.sql(
        "create table notes (id int primary key, body text);
         insert into notes select i, repeat('x', case when i > 20 then 1500000 else 1 end)
         from generate_series(1, 32) i",
    );
    let proxy = HttpProxy::start(&test.cluster.url);
    let stored_only = "fields.body.mapping = { type = 'text', index = false }";
    let file = test.file(&format!("{NOTES}{stored_only}"));
    let file = file.target_url(&proxy.url).write();
    test.catch_up(&file);
    proxy.forget_requests();
    test.walroute(&["verify", &file]).run().succeeds();
    let requests = proxy.requests();
    let searches = requests.iter().filter(|it| it.path().ends_with("/_search"));
    let again = searches.map(|it| test.cluster.request("POST", it.path(), it.text().into()));
    let largest = again.map(|reply| reply.body.len()).max().unwrap();
    assert!((1_500_000..8 << 20).contains(&largest), "{largest}");
}

#[test]
fn a_child_whose_parent_is_placed_elsewhere_needs_routing() {
    let test = Folder::new();
    let route = |name: &str, join: &str, rest: &str| {
        format!(
            "[[route]]\ntable = '{name}'\nindex = 'shop'\nid = ['id']\n{rest}
             join = {{ field = 'relation', name = '{name}'{join} }}\n"
        )
    };
    let child = |name, parent: &str, rest: &str| {
        route(
            name,
            &format!(", parent = '{parent}'"),
            &format!("parent_id = ['up']\n{rest}"),
        )
    };
    let preview = |routes: &[String]| test.preview_lines(&routes.concat(), "records", "");
    let family = |last: &str| {
        [
            route("a", "", ""),
            child("b", "a", ""),
            child("c", "b", last),
        ]
    };
    preview(&family(""))
        .exits(2)
        .says("the id of the family's root");
    preview(&family("routing = ['root']")).succeeds();
    let by_tenant = [route("a", "", "routing = ['tenant']"), child("b", "a", "")];
    preview(&by_tenant)
        .exits(2)
        .says("route `b` needs `routing`");
}
