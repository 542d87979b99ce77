//! The delay from an insert to its arrival at 200 commits a second, alone and beside a backfill,
//! and the cost of doing nothing.

use std::io::Read;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use regex::bytes::Regex;

use crate::cluster::{self, RUNTIME};
use crate::database::Database;
use crate::pipeline::{ORDERS, Pipeline, expect_equal};
use crate::process::Running;
use crate::report::{self, Target, median, percentile};
use crate::sink::Sink;

const COMMITS: usize = 1500;
/// The first commits meet a reader that is still starting.
pub const WARM_UP: usize = 300;
const BETWEEN_COMMITS: Duration = Duration::from_millis(5);
const ROUNDS: usize = 3;
const IDLE: Duration = Duration::from_secs(30);
const BACKFILLED_ROWS: u64 = 1_000_000;

type Arrivals = Vec<(Instant, Vec<u8>)>;

pub fn commit_to_sink() {
    let database = Database::with_orders(0);
    let (baseline, walroute): (Vec<_>, Vec<_>) = (0..ROUNDS)
        .map(|round| {
            (
                of_pg_recvlogical(&database, round),
                of_walroute(&database, round + 1 == ROUNDS),
            )
        })
        .unzip();
    for (name, share, most) in [("p50", 0.5, 1.5), ("p99", 0.99, 2.0)] {
        let of = |rounds: &[Vec<f64>]| {
            median(
                rounds
                    .iter()
                    .map(|delays| percentile(delays.iter().copied(), share)),
            )
        };
        report::ratio(
            &format!("{name}, against pg_recvlogical"),
            of(&walroute),
            of(&baseline),
            "ms",
            Target::AtMost(most),
        );
    }
}

/// From an insert into another table until the real cluster has acknowledged its document.
pub fn beside_a_backfill() {
    let database = Database::with_orders(BACKFILLED_ROWS);
    database.write("create table payments (like orders including all)");
    cluster::settle();
    let sink = Sink::forwarding();
    let route = "table = ['orders', 'payments']\nindex = '$NAME-${table_name}'";
    let pipeline = Pipeline::new(Some(&database), &sink.url, route);
    let running = Running::start(&mut pipeline.command("run"));
    sink.await_actions(1);

    let started = Instant::now();
    let is_backfilling = |_| {
        assert!(
            started.elapsed().as_secs() < 900,
            "the backfill does not end"
        );
        sink.unmarked_actions() < BACKFILLED_ROWS
    };
    let sent = insert_steadily(&database, "payments", is_backfilling);
    let rate = BACKFILLED_ROWS as f64 / started.elapsed().as_secs_f64();
    pipeline.await_caught_up(&database);
    running.note_memory();
    expect_equal(&format!("{}-orders", pipeline.name), &database);

    let delays = delays(&sent, sink.take_arrivals());
    let detail = format!("{} commits, beside {rate:.0} rows/s", delays.len());
    for (name, share, target) in [
        ("p50", 0.5, Target::None),
        ("p99", 0.99, Target::AtMost(500.0)),
    ] {
        let delay = percentile(delays.iter().copied(), share);
        report::line(
            &format!("{name} of another table's commits"),
            delay,
            "ms",
            target,
            &detail,
        );
    }
}

fn of_pg_recvlogical(database: &Database, round: usize) -> Vec<f64> {
    let slot = format!("baseline_{round}");
    database.write("truncate orders");
    database.create_slot(&slot);
    let mut reader = Running::start(database.pg_recvlogical(&slot).stdout(Stdio::piped()));
    let mut stdout = reader.0.stdout.take().unwrap();
    let (sender, arriving) = mpsc::channel();
    std::thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = stdout.read(&mut buffer) {
            let _ = sender.send((Instant::now(), buffer[..length].to_vec()));
        }
    });
    let sent = insert_steadily(database, "orders", |sent| sent < COMMITS);
    delays(
        &sent,
        std::iter::from_fn(|| arriving.recv_timeout(Duration::from_millis(500)).ok()).collect(),
    )
}

fn of_walroute(database: &Database, measures_idle: bool) -> Vec<f64> {
    database.write("truncate orders");
    let sink = Sink::recording();
    let pipeline = Pipeline::new(Some(database), &sink.url, ORDERS);
    pipeline.catch_up();
    let running = Running::start(&mut pipeline.command("run"));
    let sent = insert_steadily(database, "orders", |sent| sent < COMMITS);
    sink.await_actions(COMMITS as u64);
    if measures_idle {
        let before = running.cpu_seconds();
        std::thread::sleep(IDLE);
        let percent = 100.0 * (running.cpu_seconds() - before) / IDLE.as_secs_f64();
        report::line(
            "idle, share of a core",
            percent,
            "%",
            Target::AtMost(0.5),
            "",
        );
    }
    running.note_memory();
    delays(&sent, sink.take_arrivals())
}

fn insert_steadily(
    database: &Database,
    table: &str,
    goes_on: impl FnMut(usize) -> bool,
) -> Vec<Instant> {
    let sql = format!(
        "insert into {table} select id, customer_id, '<' || id || '>', total, note, tags, attrs, created_at from sample_order($1)"
    );
    commit_steadily(database, &sql, goes_on)
}

/// When each statement was sent. It and `goes_on` are given their number so far, which the
/// statement writes between angle brackets as its mark.
pub fn commit_steadily(
    database: &Database,
    sql: &str,
    mut goes_on: impl FnMut(usize) -> bool,
) -> Vec<Instant> {
    let (client, connection) = RUNTIME
        .block_on(tokio_postgres::connect(
            &database.url,
            tokio_postgres::NoTls,
        ))
        .unwrap();
    RUNTIME.spawn(connection);
    let statement = RUNTIME.block_on(client.prepare(sql)).unwrap();
    let start = Instant::now();
    let commit = |number: usize| {
        std::thread::sleep(
            (start + BETWEEN_COMMITS * number as u32).saturating_duration_since(Instant::now()),
        );
        let sent = Instant::now();
        RUNTIME
            .block_on(client.execute(&statement, &[&(number as i64)]))
            .unwrap();
        sent
    };
    (0..)
        .take_while(|sent| goes_on(*sent))
        .map(commit)
        .collect()
}

/// In milliseconds, until each mark first arrived.
pub fn delays(sent: &[Instant], arrivals: Arrivals) -> Vec<f64> {
    let mark = Regex::new("<([0-9]+)>").unwrap();
    let mut delays = vec![None; sent.len()];
    for (arrived, bytes) in &arrivals {
        for found in mark.captures_iter(bytes) {
            let number: usize = str::from_utf8(&found[1]).unwrap().parse().unwrap();
            delays[number].get_or_insert((*arrived - sent[number]).as_secs_f64() * 1000.0);
        }
    }
    delays
        .into_iter()
        .skip(WARM_UP)
        .map(|delay| delay.expect("a row never arrived"))
        .collect()
}
