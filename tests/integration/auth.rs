//! Basic authentication, API keys, bearer tokens and extra headers, and where secrets must not go.

use std::io::{BufReader, Write};

use serde_json::json;

use crate::support::{ClosedPort, Fault, Fixture, HttpProxy, Listener, Request};

const BASIC: &str = "auth = { type = 'basic', username = 'app', password = 'hush:pä$$' }";
const BASIC_HEADER: &str = "Basic YXBwOmh1c2g6cMOkJCQ=";

#[track_caller]
fn assert_no_secret(text: &str) {
    for secret in ["hush", BASIC_HEADER.trim_start_matches("Basic ")] {
        assert!(!text.contains(secret), "`{secret}` in {text}");
    }
}

#[test]
fn every_request_carries_the_credentials_and_the_extra_headers() {
    let test = Fixture::new();
    for (auth, expected) in [
        (BASIC, BASIC_HEADER),
        (
            "auth = { type = 'api_key', key = 'aWQ6a2V5' }",
            "ApiKey aWQ6a2V5",
        ),
        (
            "auth = { type = 'api_key', key = 'id:key' }",
            "ApiKey aWQ6a2V5",
        ),
        (
            "auth = { type = 'bearer', token = 'a.b.c' }",
            "Bearer a.b.c",
        ),
    ] {
        let proxy = HttpProxy::start(&test.cluster.url);
        let file = test.sample_file(&proxy.url).target(auth);
        let file = file.target("headers = { X-Tenant = 'shop' }");
        test.load_sample(file).run().succeeds();
        test.take_sample();
        assert!(proxy.requests().iter().any(|request| request.is_bulk()));
        for request in proxy.requests() {
            assert_eq!(request.header("authorization"), Some(expected));
            assert_eq!(request.header("x-tenant"), Some("shop"));
        }
    }
}

#[test]
fn media_types_are_plain_with_and_without_credentials() {
    let test = Fixture::new();
    let proxy = HttpProxy::start(&test.cluster.url);
    for auth in ["", BASIC] {
        test.load_sample(test.sample_file(&proxy.url).target(auth))
            .run()
            .succeeds();
        test.take_sample();
    }
    for request in proxy
        .requests()
        .iter()
        .filter(|request| !request.body.is_empty())
    {
        let expected = if request.is_bulk() {
            "application/x-ndjson"
        } else {
            "application/json"
        };
        assert_eq!(request.header("content-type"), Some(expected));
        assert_eq!(request.header("accept"), Some("application/json"));
    }
}

#[test]
fn a_denial_names_its_fix_and_hides_what_the_server_echoes() {
    let test = Fixture::new();
    let proxy = HttpProxy::start(&test.cluster.url);
    for (auth, status, fix) in [
        ("", 401, "set `target.auth`"),
        (BASIC, 401, "refused the password of user `app`"),
        (BASIC, 403, "denies a permission to user `app`"),
        (
            "auth = { type = 'api_key', key = 'hush-key' }",
            401,
            "refused the API key",
        ),
        (
            "auth = { type = 'bearer', token = 'hush-token' }",
            401,
            "refused the bearer token",
        ),
    ] {
        proxy.set_rule(move |request| {
            let reason = format!("not accepted: {:?}", request.header("authorization"));
            let error = json!({"error": {"type": "security_exception", "reason": reason}});
            Fault::Reply(status, error.to_string())
        });
        let outcome = test
            .load_sample(test.sample_file(&proxy.url).target(auth))
            .run();
        assert_no_secret(&outcome.exits(1).says(fix).says("not accepted").stderr);
    }
}

#[test]
fn a_redirect_is_an_error_and_takes_no_secret_elsewhere() {
    let test = Fixture::new();
    let elsewhere = HttpProxy::start(&test.cluster.url);
    let location = format!("{}/?session=hush", elsewhere.url);
    let redirector = Listener::start(move |mut connection| {
        let mut reader = BufReader::new(connection);
        while Request::read(&mut reader).is_ok() {
            let head = format!("HTTP/1.1 307 Moved\r\nlocation: {location}\r\ncontent-length: 0");
            let _ = write!(connection, "{head}\r\n\r\n");
        }
    });
    let load = |settings| {
        let file = test.sample_file(&format!("http://{}", redirector.address()));
        let outcome = test.load_sample(file.target(settings)).run().exits(1);
        assert_no_secret(
            &outcome
                .says("redirects requests")
                .says(&elsewhere.url)
                .stderr,
        );
    };
    load(BASIC);
    load("headers = { X-Key = 'hush' }");
    load(
        "auth = { type = 'aws', region = 'eu-west-1', access_key_id = 'ID', \
         secret_access_key = 'hush', session_token = 'hush' }",
    );
    assert!(elsewhere.requests().is_empty());
    load("");
}

#[test]
fn no_secret_reaches_the_log_the_dead_letters_or_the_state() {
    let test = Fixture::new();
    test.sql("create table notes (id int primary key, n text); insert into notes values (1, '1'), (2, 'two')");
    test.cluster.send(
        "PUT",
        "/_ingest/pipeline/$TEST-hush",
        json!({"processors": []}),
    );
    let proxy = HttpProxy::start(&test.cluster.url);
    // Only the first trouble of an outage is logged, so it is the one whose error holds the URL.
    let mut faults = vec![Fault::Status(401), Fault::CutReply, Fault::LoseReply];
    proxy.set_rule(move |request| faults.pop_if(|_| request.is_bulk()).unwrap_or(Fault::Pass));
    let route =
        "[[route]]\ntable = 'notes'\nindex = '$TEST-notes'\nfields.n.mapping = { type = 'long' }";
    let file = test
        .file(route)
        .target(BASIC)
        .target("headers = { X-Key = 'hush-header' }");
    let file = file.target("params = { pipeline = '$TEST-hush' }");
    let run = |url: &str| {
        let file = file.clone().target_url(url).write();
        test.walroute(&["run", &file, "--until-caught-up", "--log-level", "trace"])
            .run()
    };

    let outcome = run(&proxy.url).exits(3).says("no complete reply");
    assert_no_secret(&(outcome.stdout + &outcome.stderr));
    for index in ["walroute-$TEST-dead", "walroute-$TEST-state"] {
        let documents = test.cluster.documents(index);
        assert!(!documents.is_empty());
        assert_no_secret(&format!("{documents:?}"));
    }
    let closed = ClosedPort::new();
    let outcome = run(&format!("http://{}", closed.address()));
    assert_no_secret(&outcome.exits(1).says("cannot connect").stderr);
}
