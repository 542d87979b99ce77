//! Documents with embedded rows: an order with its customer, items and tags.

use std::collections::HashMap;
use std::time::Instant;

use serde_json::{Value, json};

use crate::cluster;
use crate::database::Database;
use crate::latency::{WARM_UP, commit_steadily, delays};
use crate::pipeline::Pipeline;
use crate::process::{Running, measure};
use crate::report::{self, Target, median, percentile};
use crate::sink::Sink;

const ROUTE: &str = "
    table = 'orders'
    index = '$NAME'
    embed.customer = { include = ['name'], embed.country = { pluck = 'name' } }
    embed.items = { table = 'item', include = ['price'], embed.product = { pluck = 'name' } }
    embed.tags = { table = 'tag', through = 'order_tag', pluck = 'name' }";

const ORDERS: u64 = 100_000;
const TRANSACTIONS: u64 = 1000;
const CHANGES: u64 = 50 * TRANSACTIONS;
const COMMITS: usize = 900;
const ROUNDS: usize = 3;
const RENAME: &str = "update country set name = 'renamed' where id = 1";

fn shop(orders: u64) -> Database {
    let database = Database::new(include_str!("../related.sql"));
    // Checking the foreign keys would take most of the time.
    database.write(&format!(
        "set session_replication_role = replica; call fill({orders})"
    ));
    database
}

fn rate(seconds: f64) -> f64 {
    ORDERS as f64 / seconds
}

fn peak_memory(what: &str) {
    report::peak_memory_within(96.0, what, "");
}

pub fn into_null_sink() {
    let (database, sink) = (shop(ORDERS), Sink::start());
    let round = |_| {
        let pipeline = Pipeline::new(Some(&database), &sink.url, ROUTE);
        pipeline.create_indices();
        let mut statement = database.copy_to_nowhere("(select document from order_documents)");
        let times = (measure(&mut statement).seconds, pipeline.catch_up().seconds);
        sink.expect(ORDERS);
        times
    };
    let (baseline, walroute): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    report::ratio(
        "copy, against one SQL statement",
        rate(median(walroute)),
        rate(median(baseline)),
        "documents/s",
        Target::AtLeast(1.5),
    );
    peak_memory("peak memory");
}

pub fn into_cluster() {
    let database = shop(ORDERS);
    copy_and_backlog(&database);
    fan_out(&database);
    peak_memory("peak memory");
}

/// The seconds that the cluster takes for the copy's documents.
fn pre_rendered(database: &Database) -> f64 {
    let sink = Sink::recording();
    let rendering = Pipeline::new(Some(database), &sink.url, ROUTE);
    rendering.catch_up();
    let twin = format!("twin_{}", rendering.name);
    let bodies = cluster::redirect(&sink.take_bodies(), &rendering.name, &twin);
    cluster::settle();
    // A search has an index refresh each second for a while, and walroute's checks make one.
    cluster::ask("GET", &format!("/{twin}/_count"), "");
    let seconds = cluster::replay(&bodies);
    assert_eq!(cluster::count_and_sum(&twin, "id").0, ORDERS);
    seconds
}

fn copy_and_backlog(database: &Database) {
    let ceiling = rate(pre_rendered(database));
    let pipeline = Pipeline::new(Some(database), &cluster::url(), ROUTE);
    cluster::settle();
    let copy = rate(pipeline.catch_up().seconds);
    report::ratio(
        "copy, against pre-rendered bodies",
        copy,
        ceiling,
        "documents/s",
        Target::AtLeast(0.75),
    );

    let writes = || {
        let stats = cluster::ask("GET", &format!("/{}/_stats/indexing", pipeline.name), "");
        let counts = &stats["_all"]["primaries"]["indexing"];
        counts["index_total"].as_f64().unwrap() + counts["delete_total"].as_f64().unwrap()
    };
    database.write(&format!("call related_backlog({TRANSACTIONS}, {ORDERS})"));
    cluster::settle();
    let before = writes();
    let seconds = pipeline.catch_up().seconds;
    let written = writes() - before;
    report::line(
        "backlog, writes for each change",
        written / CHANGES as f64,
        "",
        Target::AtMost(1.5),
        &format!("{:.0} changes/s", CHANGES as f64 / seconds),
    );
    report::ratio(
        "backlog, against the copy",
        written / seconds,
        copy,
        "documents/s",
        Target::AtLeast(0.5),
    );
    expect_equal(&pipeline, database);
}

/// The copy that it is held against passes through the same proxy, which times the other changes.
fn fan_out(database: &Database) {
    database.write("update customer set country_id = 1");
    let sink = Sink::forwarding();
    let pipeline = Pipeline::new(Some(database), &sink.url, ROUTE);
    cluster::settle();
    let copy = rate(pipeline.catch_up().seconds);
    sink.expect(ORDERS);
    cluster::settle();

    let running = Running::start(&mut pipeline.command("run"));
    let new_order = "
        with new as (insert into orders values (1000000 + $1::int8, 'new', '<' || $1 || '>') returning id)
        insert into item select -id, id, 1, 1 from new";
    let mut started = Instant::now();
    let sent = commit_steadily(database, new_order, |sent| {
        if sent == WARM_UP {
            started = Instant::now();
            database.sql(RENAME);
        }
        assert!(started.elapsed().as_secs() < 300, "the walk does not end");
        sink.unmarked_actions() < ORDERS
    });
    let seconds = started.elapsed().as_secs_f64();
    pipeline.await_caught_up(database);
    running.note_memory();
    expect_equal(&pipeline, database);

    report::ratio(
        "one row in 100,000 documents, against the copy",
        rate(seconds),
        copy,
        "documents/s",
        Target::AtLeast(0.7),
    );
    let delays = delays(&sent, sink.take_arrivals());
    let detail = format!("{} commits", delays.len());
    report::line(
        "p99 of other commits meanwhile",
        percentile(delays, 0.99),
        "ms",
        Target::AtMost(500.0),
        &detail,
    );
}

pub fn update_of_a_child() {
    let database = shop(10_000);
    // The mark needs a text that the document shows.
    database.sql("alter table item add note text");
    let embedding = ROUTE.replace("['price']", "['price', 'note']");
    let typical_delay = |route: &str| {
        database.write("update item set note = null where note is not null");
        let sink = Sink::recording();
        let pipeline = Pipeline::new(Some(&database), &sink.url, route);
        pipeline.catch_up();
        sink.take_arrivals();
        let running = Running::start(&mut pipeline.command("run"));
        let update = "update item set note = '<' || $1 || '>' where id = 4 * $1::int8 + 1";
        let sent = commit_steadily(&database, update, |sent| sent < COMMITS);
        pipeline.await_caught_up(&database);
        running.note_memory();
        median(delays(&sent, sink.take_arrivals()))
    };
    let round = |_| {
        (
            typical_delay("table = 'item'\nindex = '$NAME'"),
            typical_delay(&embedding),
        )
    };
    let (plain, embedded): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    report::ratio(
        "p50, against a plain mirror",
        median(embedded),
        median(plain),
        "ms",
        Target::AtMost(3.0),
    );
    peak_memory("peak memory");
}

pub fn ten_times_the_rows() {
    let (database, sink) = (shop(10 * ORDERS), Sink::start());
    let pipeline = Pipeline::new(Some(&database), &sink.url, ROUTE);
    pipeline.catch_up();
    sink.expect(10 * ORDERS);
    peak_memory("a copy of a million documents");

    database.sql(RENAME);
    pipeline.catch_up();
    assert!(
        sink.unmarked_actions() >= ORDERS,
        "the output is incomplete"
    );
    peak_memory("one row in a tenth of them");

    database.sql("update item set price = price + 1 where id <= 500000");
    pipeline.catch_up();
    peak_memory("one transaction of 500,000 children");
}

/// Holds every field of every document against the view `order_documents`.
fn expect_equal(pipeline: &Pipeline, database: &Database) {
    let rows = database.sql("select id, document from order_documents");
    let mut expected: HashMap<_, _> = rows.lines().filter_map(|row| row.split_once('|')).collect();
    cluster::ask("POST", &format!("/{}/_refresh", pipeline.name), "");
    let path = format!("/{}/_search?scroll=1m&size=5000&sort=_doc", pipeline.name);
    let mut page = cluster::ask("POST", &path, "");
    loop {
        let next = json!({"scroll": "1m", "scroll_id": page["_scroll_id"]});
        let hits = page["hits"]["hits"].as_array_mut().unwrap();
        if hits.is_empty() {
            break;
        }
        for hit in hits {
            hit["_source"].as_object_mut().unwrap().remove("_walroute");
            let row = expected.remove(hit["_id"].as_str().unwrap());
            let row: Value = serde_json::from_str(row.unwrap_or("null")).unwrap();
            assert_eq!(hit["_source"], row, "a document differs from its rows");
        }
        page = cluster::ask("POST", "/_search/scroll", &next.to_string());
    }
    assert_eq!(expected.len(), 0, "documents are missing");
}
