//! The real cluster: questions for it, and pre-rendered bulk bodies as its ceiling.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::runtime::Runtime;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
static CLIENT: LazyLock<reqwest::Client> =
    LazyLock::new(|| reqwest::Client::builder().no_proxy().build().unwrap());

const REQUESTS_IN_FLIGHT: usize = 4;

pub fn url() -> String {
    crate::setting("WALROUTE_TEST_OPENSEARCH")
}

async fn send(method: &str, path: &str, body: Bytes) -> (u16, Bytes) {
    let request = CLIENT
        .request(method.parse().unwrap(), url() + path)
        .header("content-type", "application/json");
    let reply = request.body(body).send().await.unwrap();
    (reply.status().as_u16(), reply.bytes().await.unwrap())
}

pub fn forward(method: &str, path: &str, body: Bytes) -> (u16, Bytes) {
    RUNTIME.block_on(send(method, path, body))
}

pub fn ask(method: &str, path: &str, body: &str) -> Value {
    serde_json::from_slice(&forward(method, path, body.to_owned().into()).1).unwrap()
}

/// The number of documents, and the sum of a field over them.
pub fn count_and_sum(indices: &str, field: &str) -> (u64, u64) {
    ask("POST", &format!("/{indices}/_refresh"), "");
    let query = format!(
        r#"{{"size":0,"track_total_hits":true,"aggs":{{"sum":{{"sum":{{"field":"{field}"}}}}}}}}"#
    );
    let reply = ask("POST", &format!("/{indices}/_search"), &query);
    let sum = reply["aggregations"]["sum"]["value"].as_f64().unwrap();
    (
        reply["hits"]["total"]["value"].as_u64().unwrap(),
        sum.round() as u64,
    )
}

/// Leaves the cluster nothing to do in the background of the next measurement.
pub fn settle() {
    ask("POST", "/*bench*/_refresh", "");
    ask("POST", "/*bench*/_flush", "");
    while ask("GET", "/_stats/merge", "")["_all"]["total"]["merges"]["current"]
        .as_u64()
        .is_some_and(|merges| merges > 0)
    {
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The same bodies for another index, which is created with the same mappings unless it exists.
pub fn redirect(bodies: &[Bytes], from: &str, to: &str) -> Vec<Bytes> {
    let mappings = &ask("GET", &format!("/{from}/_mapping"), "")[from];
    ask("PUT", &format!("/{to}"), &mappings.to_string());
    let redirected = |body: &Bytes| str::from_utf8(body).unwrap().replace(from, to).into();
    bodies.iter().map(redirected).collect()
}

/// Returns the seconds that it took.
pub fn replay(bodies: &[Bytes]) -> f64 {
    let started = Instant::now();
    let replies =
        stream::iter(bodies).map(|body| send("POST", "/_bulk?filter_path=errors", body.clone()));
    RUNTIME.block_on(
        replies
            .buffer_unordered(REQUESTS_IN_FLIGHT)
            .for_each(async |(_, reply)| {
                assert_eq!(reply, r#"{"errors":false}"#);
            }),
    );
    started.elapsed().as_secs_f64()
}
