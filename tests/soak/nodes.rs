//! Lanes spread over a real cluster's nodes, leave one that dies, and return to it.

use serde_json::Value;

use crate::support::{Fixture, HttpProxy, PrivateOpenSearch, Process, Workload, wait_until};

/// The node that dies. The checks ask node 0.
pub const VICTIM: usize = 2;

/// Until every shard has its replica, losing a node would lose documents.
pub fn wait_until_whole(test: &Fixture) {
    wait_until("three nodes and every replica", || {
        let path = "/_cluster/health?wait_for_status=green&wait_for_nodes=3&timeout=5s";
        test.cluster.request("GET", path, Value::Null).status == 200
    });
}

/// The bytes of bulk requests that clients have sent to each node since it started.
fn bytes_taken(test: &Fixture) -> [u64; 3] {
    ["node1", "node2", "node3"].map(|node| {
        let stats = test
            .cluster
            .get(&format!("/_nodes/{node}/stats/indexing_pressure"));
        let stats = stats["nodes"].as_object().unwrap().values().next().unwrap();
        let total = &stats["indexing_pressure"]["memory"]["total"];
        total["coordinating_in_bytes"].as_u64().unwrap()
    })
}

struct Pipeline<'a> {
    walroute: Process,
    test: &'a Fixture,
    round: u32,
}

impl<'a> Pipeline<'a> {
    fn start(test: &'a Fixture, urls: &[&String], target: &str) -> Self {
        Workload::create(test);
        let file = test.file(Workload::ROUTES).target_urls(urls).target(target);
        let walroute = test.stream(&file.bulk("concurrency = 6").write());
        Self {
            walroute,
            test,
            round: 0,
        }
    }

    fn write_and_check(&mut self) {
        self.round += 1;
        Workload::of(self.test).change(self.round);
        self.test.wait_until_confirmed(&mut self.walroute);
        Workload::of(self.test).assert_mirrored();
    }
}

pub fn lanes_leave_a_dead_node_and_return(cluster: &PrivateOpenSearch) {
    let tests = [(); 2].map(|()| Fixture::on(None, Some(&cluster.urls[0])));
    let only_the_victim = [&cluster.urls[VICTIM]];
    let mut discovering = Pipeline::start(&tests[0], &only_the_victim, "discover_nodes = true");
    discovering.write_and_check();
    let taken = bytes_taken(&tests[0]);
    println!("discover_nodes, given one URL: bytes taken by each node {taken:?}");
    assert!(taken.iter().all(|bytes| *bytes > 10_000));

    let proxies = Vec::from_iter(cluster.urls.iter().map(|url| HttpProxy::start(url)));
    let urls = Vec::from_iter(proxies.iter().map(|proxy| &proxy.url));
    let mut listed = Pipeline::start(&tests[1], &urls, "");
    let mut bulk_requests = || {
        proxies.iter().for_each(HttpProxy::forget_requests);
        listed.write_and_check();
        let count = |proxy: &HttpProxy| proxy.requests().iter().filter(|r| r.is_bulk()).count();
        Vec::from_iter(proxies.iter().map(count))
    };
    let spread = bulk_requests();
    println!("Three URLs: bulk requests to each node {spread:?}");
    assert!(!spread.contains(&0));

    wait_until_whole(&tests[0]);
    cluster.crash_node(VICTIM);
    discovering.write_and_check();
    // The first writes find out that it is dead.
    bulk_requests();
    let spread = bulk_requests();
    println!("With the last node dead: {spread:?}");
    assert!(spread[VICTIM] * 3 < spread.iter().sum());

    cluster.start_node(VICTIM);
    wait_until_whole(&tests[0]);
    wait_until("the discovering lanes to return", || {
        let before = bytes_taken(&tests[0])[VICTIM];
        discovering.write_and_check();
        bytes_taken(&tests[0])[VICTIM] > before + 5_000
    });
    let mut spread = Vec::new();
    wait_until("the listed lanes to return", || {
        spread = bulk_requests();
        spread[VICTIM] > 1
    });
    println!("With it back: {spread:?}");
}
