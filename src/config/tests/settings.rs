//! Everything but routes: the file itself, the source and the target.

use std::fs;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;
use crate::config::{Auth, ClusterVersion, DeadLetterPlace, Pem, TargetSettings, keys};

const MANUAL: &str = include_str!("../../../docs/configuration.md");

fn target(keys: &str) -> TargetSettings {
    accepted(&with_target(keys)).target
}

fn urls(target: &TargetSettings) -> Vec<&str> {
    target.urls.iter().map(url::Url::as_str).collect()
}

#[test]
fn the_name_gives_the_slot_the_state_and_the_dead_letters() {
    let config = accepted(&with_route(""));
    let source = config.source.unwrap();
    assert_eq!([source.slot, source.publication], ["walroute_shop"; 2]);
    assert!(source.copies && !source.slot_is_named && !source.publication_is_named);
    assert_eq!(config.target.state_index, "walroute-shop-state");
    let index = DeadLetterPlace::Index("walroute-shop-dead".into());
    assert_eq!(config.dead_letters.place, index);
}

#[test]
fn without_a_source_the_file_gives_the_name_and_the_folder() {
    let text = "[target]\nurls = 'search:9200'\n[[route]]\nindex = 'logs'";
    let config = Config::parse(text, Path::new("etc/My Logs.toml")).unwrap();
    assert_eq!(
        [&config.name, &config.routes[0].name],
        ["My Logs", "default"]
    );
    let file = DeadLetterPlace::File("etc/My Logs.dead.jsonl".into());
    assert_eq!(config.dead_letters.place, file);
}

#[test]
fn urls_are_read_as_people_write_them() {
    let listed = target("urls = ['a:9200, https://b/search', 'http://[::1]:9201//']");
    let meant = ["http://a:9200/", "https://b/search/", "http://[::1]:9201/"];
    assert_eq!(urls(&listed), meant);

    let signed_in = target("urls = ['https://me:p%40s,s@a', 'https://b']");
    assert_eq!(urls(&signed_in), ["https://a/", "https://b/"]);
    assert!(matches!(&signed_in.auth, Auth::Basic { username, password }
        if username == "me" && password.expose() == "p@s,s"));
}

#[test]
fn a_cloud_id_gives_the_url() {
    for (decoded, url) in [
        ("eu.example.io$abc$kib", "https://abc.eu.example.io/"),
        ("eu.example.io:9243$abc$", "https://abc.eu.example.io:9243/"),
        (
            "eu.example.io:443$abc:9244",
            "https://abc.eu.example.io:9244/",
        ),
    ] {
        let keys = format!("cloud_id = 'prod:{}'", STANDARD.encode(decoded));
        assert_eq!(urls(&target(&keys)), [url]);
    }
}

#[test]
fn an_aws_host_gives_the_region_and_the_service() {
    for (host, region, service) in [
        ("s.eu-west-1.es.amazonaws.com", Some("eu-west-1"), "es"),
        ("s.cn-north-1.es.amazonaws.com.cn", Some("cn-north-1"), "es"),
        ("s.aos.us-east-2.on.aws", Some("us-east-2"), "es"),
        ("c.us-east-1.aoss.amazonaws.com", Some("us-east-1"), "aoss"),
        ("search.example.com", None, "es"),
    ] {
        let target = target(&format!("urls = 'https://{host}'\nauth.type = 'aws'"));
        assert!(matches!(&target.auth, Auth::Aws(aws)
            if aws.region.as_deref() == region && aws.service == service));
        let version = (service == "aoss").then_some(ClusterVersion::Serverless);
        assert_eq!(target.version, version);
    }
}

#[test]
fn every_kind_of_setting_can_come_from_env_or_file() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
    write("password", "\u{feff}a${b} \r\n");
    write("lanes", "7\n");
    write("ca.pem", "-----BEGIN CERTIFICATE-----\n");
    let keys = r#"urls = "https://${env('CARGO_PKG_NAME')}"
        auth = { type = "basic", username = "me", password = "${file('password')}" }
        tls = { ca = "${file('ca.pem')}", cert = "me.crt", key = "me.key" }
        discover_nodes = "${env('WALROUTE_UNSET', 'true')}"
        bulk = { concurrency = "${file('lanes')}", max_bytes = "2MiB", linger = "250ms" }"#;
    write("shop.toml", &with_target(keys));
    let target = Config::read(&folder.path().join("shop.toml"))
        .unwrap()
        .target;
    assert_eq!(urls(&target), ["https://walroute/"]);
    assert!(matches!(&target.auth, Auth::Basic { password, .. } if password.expose() == "a${b} "));
    assert!(matches!(target.tls.ca, Some(Pem::Text(_))));
    let key = folder.path().join("me.key");
    assert!(matches!(target.tls.identity, Some((_, Pem::File(path))) if path == key));
    assert!(target.discover_nodes);
    assert_eq!(
        (target.bulk.concurrency, target.bulk.max_bytes),
        (7, 2 << 20)
    );
    assert_eq!(target.bulk.linger, Duration::from_millis(250));
}

#[test]
fn files_as_editors_save_them_give_the_same_settings() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("shop.toml");
    let read = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let config = Config::read(&path).map_err(|error| error.to_string())?;
        Ok::<_, String>(format!("{config:?}"))
    };
    let clean = with_route("fields.note.value = '''\nzwölf\n十二'''");
    let expected = read(clean.as_bytes()).unwrap();
    let windows = format!("\u{feff}{}", clean.trim_end().replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    let saved: [Vec<u8>; 3] = [
        windows.clone().into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for bytes in saved {
        assert_eq!(read(&bytes).unwrap(), expected);
    }
    assert!(read(b"\n# caf\xe9").unwrap_err().starts_with("line 2 of"));
    assert!(
        read(&vec![b'#'; (4 << 20) + 1])
            .unwrap_err()
            .contains("limit of 4")
    );
}

#[test]
fn a_target_that_cannot_work_is_refused_with_the_reason() {
    assert_refused(
        with_target,
        r#"
        version = 'opensearch-2' => [target] needs `urls`
        urls = [] => is empty
        urls = 'ftp://a' => not HTTP
        urls = 'http://a/?pretty' => in `params`
        urls = ['a:b@c', 'a:x@d'] => different credentials
        urls = 'a:b@c' ; auth = { type = 'bearer', token = 't' } => a user name in a URL
        urls = 'a' ; cloud_id = 'b' => together with `urls`
        cloud_id = 'prod:abc' => not an Elastic Cloud ID
        urls = 'a.eu-west-1.es.amazonaws.com' ; auth = { type = 'aws', region = 'x' } => names the region
        "#,
    );
    assert_refused(
        |keys| with_target(&format!("urls = 'https://a'\n{keys}")),
        r#"
        auth = { type = 'basic', username = 'me' } => needs `password`
        auth = { type = 'basic', token = 't' } => no effect with this `type`
        auth = { type = 'bearer', token = 'Bearer t' } => without `Bearer`
        auth = { type = 'aws', access_key_id = 'A' } => needs `secret_access_key`
        auth = { type = 'aws', service = 'aoss' } ; version = 'opensearch-2' => contradicts
        auth.type = 'aws' ; discover_nodes = true => hosted cluster
        auth = { type = 'bearer', token = "${env('WALROUTE_UNSET')}" } => not set
        auth = { type = 'bearer', token = "${file('absent')}" } => cannot read `absent`
        tls.cert = 'c.pem' => needs `key`
        tls.keystore_password = 'p' => needs `keystore`
        headers.Content-Type = 'text/plain' => set by walroute
        headers.X-Id = "a\nb" => control character
        params.filter_path = 'took' => cannot be set in `params`
        state_index = 'State' => capital letter
        bulk.concurrency = 0 => from 1 to 256
        bulk.timeout = 30 => with a unit
        bulk.max_bytes = 'big' => must be a size
        [dead_letters] ; index = 'a' ; path = 'b' => together with `index`
        [dead_letters] ; index = 'walroute-shop-state' => the state's index
        [metrics] ; listen = 9464 => an IP address and a port
        "#,
    );
}

#[test]
fn names_that_postgres_would_refuse_or_cut_short_are_refused() {
    let named = |name: &str| with_route("").replace("'shop'", &format!("'{name}'"));
    accepted(&named(&"a".repeat(46)));
    assert!(refusal(&named(&"a".repeat(47))).contains("longer than 46"));
    assert!(refusal(&named("My-Shop")).contains("did you mean `my_shop`?"));
    assert!(refusal(&with_route("").replace("name = 'shop'", "")).contains("needs `name`"));
    let source = |key: &str| with_route("").replace("[target]", &format!("{key}\n[target]"));
    assert!(refusal(&source("slot = 'My-Slot'")).contains("Postgres refuses"));
    let publication = format!("publication = '{}'", "é".repeat(28));
    assert!(refusal(&source(&publication)).contains("up to 55 bytes"));
}

#[test]
fn the_manual_names_every_key() {
    for key in keys::ALL.iter().flat_map(|table| table.names()) {
        let forms = [format!("`{key}`"), format!("{key}]")];
        assert!(forms.iter().any(|form| MANUAL.contains(form)), "{key}");
    }
}

#[test]
fn the_manuals_examples_are_accepted() {
    let blocks = MANUAL.split("```toml\n").skip(1);
    let blocks: Vec<_> = blocks.filter_map(|b| b.split("```").next()).collect();
    assert_eq!(accepted(&blocks.concat()).routes.len(), 4);
}
