//! SigV4 and every source of AWS credentials, against mocks that check each signature themselves.

use chrono::TimeDelta;
use serde_json::json;

use crate::support::{Aws, ExpressionFile, Fixture, Outcome, wait_until};

fn start() -> (Fixture, Aws) {
    let test = Fixture::new();
    let aws = Aws::start(&test.cluster.url);
    (test, aws)
}

fn auth(settings: &str) -> String {
    format!(
        "auth = {{ type = 'aws', region = '{}', {settings} }}",
        Aws::REGION
    )
    .replace(",  }", " }")
}

fn sample_file<'a>(test: &'a Fixture, aws: &Aws, settings: &str) -> ExpressionFile<'a> {
    test.sample_file(&aws.domain.url).target(&auth(settings))
}

/// The load is complete, and one key, fetched at most once, signed all of it.
#[track_caller]
fn assert_signed_by(test: &Fixture, aws: &Aws, outcome: Outcome, key_id: &str) {
    assert_no_secret(&outcome.succeeds());
    test.take_sample();
    let (signers, refusals, issued) = {
        let mut account = aws.account();
        (
            std::mem::take(&mut account.signers),
            account.refusals,
            std::mem::take(&mut account.issued),
        )
    };
    assert_eq!((signers, refusals), (vec![key_id.to_owned()], 0));
    assert!(
        issued.last().is_none_or(|last| last == key_id),
        "{issued:?}"
    );
}

#[track_caller]
fn assert_no_secret(outcome: &Outcome) {
    assert!(!outcome.stderr.contains(Aws::SECRET), "{}", outcome.stderr);
}

#[test]
fn keys_in_the_file_sign_and_no_other_source_is_asked() {
    let (test, aws) = start();
    let ambient = aws.user_keys("AMBIENT");
    for keys in [aws.user_keys("USER"), aws.session_keys("SESSION")] {
        let load = aws
            .in_container(test.load_sample(sample_file(&test, &aws, &keys.settings())))
            .env("AWS_ACCESS_KEY_ID", &ambient.id)
            .env("AWS_SECRET_ACCESS_KEY", &ambient.secret);
        assert_signed_by(&test, &aws, load.run(), &keys.id);
    }
    let no_region = format!("auth = {{ type = 'aws', {} }}", ambient.settings());
    let load = test.load_sample(test.sample_file(&aws.domain.url).target(&no_region));
    aws.on_instance(load)
        .run()
        .exits(2)
        .says("target.auth.region");
    assert_eq!(aws.account().source_requests, 0);
}

#[test]
fn the_environment_supplies_keys_and_the_region() {
    let (test, aws) = start();
    let keys = aws.session_keys("ENVIRONMENT");
    let file = test
        .sample_file(&aws.domain.url)
        .target("auth = { type = 'aws' }");
    let load = aws
        .on_instance(test.load_sample(file))
        .env("AWS_REGION", Aws::REGION)
        .env("AWS_ACCESS_KEY_ID", &keys.id)
        .env("AWS_SECRET_ACCESS_KEY", &keys.secret)
        .env("AWS_SESSION_TOKEN", keys.token.unwrap());
    assert_signed_by(&test, &aws, load.run(), "ENVIRONMENT");
}

#[test]
fn a_named_profile_wins_over_the_environment_whatever_its_kind() {
    let (test, aws) = start();
    let (ambient, process) = (aws.user_keys("AMBIENT"), aws.user_keys("PROCESS"));
    let printed =
        json!({"Version": 1, "AccessKeyId": process.id, "SecretAccessKey": process.secret});
    let printed = test.write("printed.json", &printed.to_string());
    let (region, role, keys) = (Aws::REGION, Aws::ROLE, aws.user_keys("PROFILE").profile());
    let config = format!(
        "[profile keys]\nregion = {region}\n{keys}\
         [profile role]\nregion = {region}\nrole_arn = {role}\nsource_profile = keys\n\
         [profile process]\nregion = {region}\ncredential_process = cat {printed}\n"
    );
    let load = |profile: &str| {
        let auth = format!("auth = {{ type = 'aws', profile = '{profile}' }}");
        aws.on_instance(test.load_sample(test.sample_file(&aws.domain.url).target(&auth)))
            .env("AWS_CONFIG_FILE", test.write("config", &config))
            .env("AWS_ACCESS_KEY_ID", &ambient.id)
            .env("AWS_SECRET_ACCESS_KEY", &ambient.secret)
    };
    for (profile, signer) in [
        ("keys", "PROFILE"),
        ("role", "PROFILEROLE1"),
        ("process", "PROCESS"),
    ] {
        assert_signed_by(&test, &aws, load(profile).run(), signer);
    }
    let misspelt = load("kyes").env("AWS_REGION", region).run();
    misspelt.exits(1).says("from the profile `kyes`");
}

#[test]
fn a_role_is_assumed_with_the_given_keys_or_the_default_chain() {
    let (test, aws) = start();
    let role = format!("role_arn = '{}'", Aws::ROLE);
    let with_keys = format!("{role}, {}", aws.user_keys("USER").settings());
    for (settings, signer) in [(with_keys, "USERROLE1"), (role, "INSTANCE1ROLE2")] {
        let load = test.load_sample(sample_file(&test, &aws, &settings));
        assert_signed_by(&test, &aws, aws.on_instance(load).run(), signer);
    }
}

#[test]
fn a_web_identity_is_exchanged_for_keys() {
    let (test, aws) = start();
    let load = aws
        .on_instance(test.load_sample(sample_file(&test, &aws, "")))
        .env("AWS_ROLE_ARN", Aws::ROLE)
        .env(
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            test.write("token", Aws::WORKLOAD_TOKEN),
        );
    assert_signed_by(&test, &aws, load.run(), "WEB1");
}

#[test]
fn a_container_uses_its_own_role() {
    let (test, aws) = start();
    let load = test.load_sample(sample_file(&test, &aws, ""));
    assert_signed_by(&test, &aws, aws.in_container(load).run(), "CONTAINER1");
}

#[test]
fn an_instance_supplies_its_role_and_its_region() {
    let (test, aws) = start();
    let file = test
        .sample_file(&aws.domain.url)
        .target("auth = { type = 'aws' }");
    assert_signed_by(
        &test,
        &aws,
        aws.on_instance(test.load_sample(file)).run(),
        "INSTANCE1",
    );
}

#[test]
fn credentials_that_cannot_be_had_are_explained() {
    let (test, aws) = start();
    let nothing = test.load_sample(sample_file(&test, &aws, "")).run();
    nothing
        .exits(1)
        .says("cannot get AWS credentials from the default chain");

    let mut keys = aws.session_keys("SESSION");
    let untrusted = format!("role_arn = '{}-other', {}", Aws::ROLE, keys.settings());
    keys.secret += "typo";
    let mistyped = format!("role_arn = '{}', {}", Aws::ROLE, keys.settings());
    for (settings, cause) in [(untrusted, "Not authorized"), (mistyped, "does not match")] {
        let load = aws.on_instance(test.load_sample(sample_file(&test, &aws, &settings)));
        assert_no_secret(&load.run().exits(1).says("for the role").says(cause));
    }
    assert!(aws.domain.requests().is_empty());
}

#[test]
fn a_refused_signature_is_explained_without_the_token_that_aws_echoes() {
    let (test, aws) = start();
    let good = auth(&aws.session_keys("SESSION").settings());
    for (auth, fix) in [
        (
            good.replace("/key+", "/typo+"),
            "check the secret access key",
        ),
        (
            good.replace("'SESSION'", "'UNKNOWN'"),
            "check the access key id",
        ),
        (
            good.replace(Aws::REGION, "us-east-1"),
            "signed for `us-east-1`",
        ),
    ] {
        let load = test.load_sample(test.sample_file(&aws.domain.url).target(&auth));
        assert_no_secret(&load.run().exits(1).says(fix));
    }
}

#[test]
fn the_host_that_is_signed_is_the_one_a_tunnel_needs() {
    let (test, aws) = start();
    let file = sample_file(&test, &aws, &aws.user_keys("USER").settings());
    let file = file.target("headers = { Host = 'search.invalid', X-Amz-Tenant = 'shop' }");
    assert_signed_by(&test, &aws, test.load_sample(file).run(), "USER");
    for request in aws.domain.requests() {
        let hosts = request.headers.iter().filter(|(name, _)| name == "host");
        assert_eq!(
            hosts.map(|(_, host)| host).collect::<Vec<_>>(),
            ["search.invalid"]
        );
    }
}

#[test]
fn serverless_requests_are_signed_for_its_service() {
    let (test, aws) = start();
    aws.account().service = "aoss";
    let settings = format!("service = 'aoss', {}", aws.user_keys("USER").settings());
    let load = test.load_sample(sample_file(&test, &aws, &settings));
    assert_signed_by(&test, &aws, load.run(), "USER");
}

#[test]
fn odd_names_and_a_large_compressed_body_are_signed_as_sent() {
    let (test, aws) = start();
    test.cluster.send(
        "PUT",
        "/_ingest/pipeline/$TEST%20a%2Bb%26%C3%A9",
        json!({"processors": []}),
    );
    let mut random = fastrand::Rng::with_seed(1);
    let text: String = (0..2_000_000).map(|_| random.alphanumeric()).collect();
    let record = json!({"id": "a/b ?#%+é", "text": text});
    let file = test
        .file("[[route]]\nindex = '$TEST-é+%41&(=)'\nid = ['id']\nmappings = { dynamic = false }")
        .without_source()
        .target_url(&aws.domain.url)
        .target(&auth(&aws.user_keys("USER").settings()))
        .target("params = { pipeline = '$TEST a+b&é' }")
        .bulk("compression = 'gzip'")
        .write();
    let load = test.walroute(&["load", &file, "--format", "plain"]);
    load.stdin(record.to_string()).run().succeeds();

    let [document] = &test.cluster.documents("$TEST-*")[..] else {
        panic!("expected one document");
    };
    assert_eq!(document.index, test.expand("$TEST-é+%41&(=)"));
    assert!(document.source == record);
    let bulk = aws
        .domain
        .requests()
        .into_iter()
        .find(|request| request.is_bulk())
        .unwrap();
    assert_eq!(bulk.header("content-encoding"), Some("gzip"));
    assert!((1 << 20..text.len()).contains(&bulk.body.len()));
    assert_eq!(aws.account().refusals, 0);
}

#[test]
fn a_stream_renews_its_credentials_before_they_expire() {
    let (test, aws) = start();
    aws.account().lifetime = TimeDelta::seconds(3);
    let file = test.notes_file(&aws.domain.url).target(&auth("")).write();
    test.add_notes();
    let mut walroute = aws.in_container(test.walroute(&["run", &file])).spawn();
    walroute.wait_for_log("streaming");
    wait_until("three keys to have signed", || {
        test.add_notes();
        aws.account().signers.len() >= 3
    });
    test.wait_for_mirror("notes");
    assert_no_secret(&walroute.terminate().succeeds());
    assert_eq!(aws.account().refusals, 0);
}

#[test]
fn a_stream_loses_nothing_to_clock_skew_revoked_keys_or_an_absent_source() {
    let (test, aws) = start();
    let file = test.notes_file(&aws.domain.url).target(&auth("")).write();
    let mut walroute = aws.in_container(test.walroute(&["run", &file])).spawn();
    walroute.wait_for_log("streaming");

    aws.account().skew = TimeDelta::minutes(10);
    test.add_notes();
    walroute.wait_for_log("refused the time of the signature");
    aws.account().skew = TimeDelta::zero();
    test.wait_for_mirror("notes");

    aws.sources.down();
    aws.account().valid_keys.clear();
    test.add_notes();
    walroute.wait_for_log("cannot get AWS credentials");
    aws.sources.up();
    test.wait_for_mirror("notes");
    test.assert_no_dead_letters();
    assert_no_secret(&walroute.terminate().succeeds());
}

#[test]
fn keys_replaced_in_the_credentials_file_are_picked_up() {
    let (test, aws) = start();
    let save = |id| {
        test.write(
            "credentials",
            &format!("[default]\n{}", aws.user_keys(id).profile()),
        )
    };
    let file = test.notes_file(&aws.domain.url).target(&auth("")).write();
    let run = test
        .walroute(&["run", &file])
        .env("AWS_SHARED_CREDENTIALS_FILE", save("OLD"));
    let mut walroute = run.spawn();
    walroute.wait_for_log("streaming");

    save("NEW");
    aws.account().valid_keys.remove("OLD");
    test.add_notes();
    test.wait_for_mirror("notes");
    assert_eq!(aws.account().signers.clone(), ["OLD", "NEW"]);
}
