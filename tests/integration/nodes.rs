//! Several nodes: spreading the lanes, leaving a dead node and returning to it, and discovery.

use serde_json::{Value, json};

use crate::support::{ClosedPort, Fault, Fixture, HttpProxy, PrivateOpenSearch, wait_until};

fn has_written(node: &HttpProxy) -> bool {
    node.requests().iter().any(|request| request.is_bulk())
}

fn listed(address: impl ToString) -> Value {
    json!({"roles": ["data"], "http": {"publish_address": address.to_string()}})
}

/// A proxy that calls itself `id`, and says that the cluster consists of `nodes`.
fn node(test: &Fixture, id: &'static str, nodes: Value) -> HttpProxy {
    let proxy = HttpProxy::start(&test.cluster.url);
    proxy.set_rule(move |request| match request.path() {
        "/_nodes/http" => Fault::Reply(200, json!({"nodes": nodes}).to_string()),
        "/_nodes/_local/http" => Fault::Reply(200, json!({"nodes": {id: {}}}).to_string()),
        _ => Fault::Pass,
    });
    proxy
}

#[test]
fn lanes_spread_over_the_nodes_and_a_dead_one_costs_no_retry() {
    let test = Fixture::new();
    let closed = ClosedPort::new();
    let dead = format!("http://{}", closed.address());
    let nodes = [(); 2].map(|()| HttpProxy::start(&test.cluster.url));
    let file = test
        .sample_file(&dead)
        .target_urls(&[&dead, &nodes[0].url, &nodes[1].url]);
    let outcome = test.load_sample(file.bulk("max_retries = 0")).run();
    outcome.succeeds().says(&format!("leaving node {dead}"));
    test.take_sample();
    assert!(nodes.iter().all(has_written));
}

#[test]
fn a_stream_leaves_a_failing_node_and_returns_to_it() {
    let test = Fixture::new();
    let [failing, healthy] = [(); 2].map(|()| HttpProxy::start(&test.cluster.url));
    let file = test
        .notes_file(&failing.url)
        .target_urls(&[&failing.url, &healthy.url]);
    let walroute = test.stream(&file.bulk("timeout = '3s'").write());
    let wait_for_return = || {
        test.wait_for_mirror("notes");
        failing.pass_everything();
        failing.forget_requests();
        wait_until("the node to be used again", || {
            test.add_notes();
            has_written(&failing)
        });
    };

    failing.down();
    test.add_notes();
    test.wait_for_mirror("notes");
    failing.up();
    wait_for_return();
    for fault in [Fault::Status(503), Fault::Silence] {
        failing.set_rule(move |_| fault.clone());
        test.add_notes();
        wait_for_return();
    }
    test.wait_for_mirror("notes");
    walroute.terminate().succeeds().says("is back in use");
}

#[test]
fn discovery_adds_only_addresses_where_the_listed_node_answers() {
    let test = Fixture::new();
    let unreachable = ClosedPort::new();
    let member = node(&test, "member", Value::Null);
    let stranger = node(&test, "of another cluster", Value::Null);
    let nodes = json!({
        "member": listed(member.address()),
        "behind a tunnel": listed(stranger.address()),
        "in a container": listed(unreachable.address()),
        "without http": {},
    });
    let configured = node(&test, "unlisted", nodes);

    test.load_sample(test.sample_file(&configured.url))
        .run()
        .succeeds();
    test.take_sample();
    assert!(member.requests().is_empty(), "discovery is off by default");

    configured.forget_requests();
    let file = test
        .sample_file(&configured.url)
        .target("discover_nodes = true");
    let outcome = test
        .load_sample(file.bulk("max_retries = 0"))
        .run()
        .succeeds();
    outcome.says(&format!(
        "not using the listed node http://{}",
        unreachable.address()
    ));
    test.take_sample();
    assert_eq!(
        [&configured, &member, &stranger].map(has_written),
        [true, true, false]
    );
}

#[test]
fn a_stream_goes_on_through_the_discovered_node_when_the_configured_one_dies() {
    let test = Fixture::new();
    let configured = HttpProxy::start(&test.cluster.url);
    let file = test
        .notes_file(&configured.url)
        .target("discover_nodes = true");
    let _walroute = test.stream(&file.write());
    configured.down();
    test.add_notes();
    test.wait_for_mirror("notes");
}

#[test]
fn a_cluster_that_lists_no_nodes_is_explained() {
    let test = Fixture::new();
    let proxy = HttpProxy::start(&test.cluster.url);
    proxy.set_rule(|request| match request.path() {
        "/_nodes/http" => Fault::Reply(200, "<html>".to_owned()),
        _ => Fault::Pass,
    });
    let file = test.sample_file(&proxy.url).target("discover_nodes = true");
    test.load_sample(file)
        .run()
        .exits(1)
        .says("remove `target.discover_nodes`");
}

#[test]
fn every_node_of_a_real_cluster_is_discovered_and_written_through() {
    let servers = PrivateOpenSearch::with_nodes(2);
    let test = Fixture::on(None, Some(&servers.urls[0]));
    let file = test
        .sample_file(&servers.urls[0])
        .target("discover_nodes = true");
    test.load_sample(file.bulk("concurrency = 6"))
        .run()
        .succeeds();
    test.take_sample();
    let usage = test.cluster.get("/_nodes/usage");
    let nodes = usage["nodes"].as_object().unwrap().values();
    let took_bulks = nodes.filter(|node| node["rest_actions"]["bulk_action"].is_number());
    assert_eq!(took_bulks.count(), 2, "{usage}");
}
