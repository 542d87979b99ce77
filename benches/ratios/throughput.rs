//! Copies, backlogs and loads, against the fastest way to merely move the same data.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::time::Instant;

use crate::cluster;
use crate::database::{Database, WORKLOAD};
use crate::pipeline::{ORDERS, Pipeline};
use crate::process::{Usage, measure};
use crate::report::{self, Target, median};
use crate::sink::Sink;

const ROWS: u64 = 500_000;
const BACKLOG: &str = "call backlog(5000, 500000)";
const ROUNDS: usize = 3;

fn rate(seconds: impl IntoIterator<Item = f64>) -> f64 {
    ROWS as f64 / median(seconds)
}

fn rate_of(usages: &[Usage]) -> f64 {
    rate(usages.iter().map(|usage| usage.seconds))
}

fn cpu_per_million(usages: &[Usage]) -> f64 {
    median(usages.iter().map(|usage| usage.cpu_seconds)) * 1e6 / ROWS as f64
}

pub fn into_null_sink() {
    let (database, sink) = (Database::with_orders(ROWS), Sink::start());
    let pipelines: Vec<_> = (0..ROUNDS)
        .map(|_| Pipeline::new(Some(&database), &sink.url, ORDERS))
        .collect();
    let catch_up = |pipeline: &Pipeline| {
        let usage = pipeline.catch_up();
        sink.expect(ROWS);
        usage
    };

    let round = |pipeline| (measure(&mut database.copy_to_nowhere()), catch_up(pipeline));
    let (baseline, walroute): (Vec<_>, Vec<_>) = pipelines.iter().map(round).unzip();
    report::ratio(
        "copy, against COPY",
        rate_of(&walroute),
        rate_of(&baseline),
        "rows/s",
        Target::AtLeast(0.7),
    );
    report::line(
        "copy, own CPU per million rows",
        cpu_per_million(&walroute),
        "s",
        Target::None,
        "",
    );

    (0..ROUNDS).for_each(|round| database.create_slot(&format!("baseline_{round}")));
    database.sql(BACKLOG);
    let end = database.sql("select pg_current_wal_lsn()");
    database.sql("checkpoint");
    let round = |(round, pipeline)| {
        (
            measure(
                database
                    .pg_recvlogical(&format!("baseline_{round}"))
                    .args(["--endpos", &end]),
            ),
            catch_up(pipeline),
        )
    };
    let (baseline, walroute): (Vec<_>, Vec<_>) = pipelines.iter().enumerate().map(round).unzip();
    report::ratio(
        "backlog, against pg_recvlogical",
        rate_of(&walroute),
        rate_of(&baseline),
        "changes/s",
        Target::AtLeast(1.25),
    );
    let (own, theirs) = (cpu_per_million(&walroute), cpu_per_million(&baseline));
    report::ratio(
        "backlog, own CPU against pg_recvlogical's",
        own,
        theirs,
        "s per million",
        Target::AtMost(0.7),
    );
}

pub fn into_cluster() {
    let (database, sink) = (Database::with_orders(ROWS), Sink::recording());
    // This one creates an index as walroute does, and leaves the writing to `replay`.
    let rendering = Pipeline::new(Some(&database), &sink.url, ORDERS);
    let real = Pipeline::new(Some(&database), &cluster::url(), ORDERS);
    rendering.catch_up();
    let bodies = sink.take_bodies();
    let index = format!("/{}", rendering.name);
    let mapping =
        cluster::ask("GET", &format!("{index}/_mapping"), "")[&rendering.name].to_string();
    // A cold cluster is several times slower.
    cluster::replay(&bodies);
    cluster::ask("DELETE", &index, "");
    cluster::ask("PUT", &index, &mapping);

    let compare = |what, bodies: &[_]| {
        cluster::settle();
        let ceiling = rate([cluster::replay(bodies)]);
        rendering.expect_equal(&database, "orders", "total");
        cluster::settle();
        report::ratio(
            what,
            rate_of(&[real.catch_up()]),
            ceiling,
            "a second",
            Target::AtLeast(0.85),
        );
        real.expect_equal(&database, "orders", "total");
        ceiling
    };
    compare("copy, against pre-rendered bodies", &bodies);
    database.write(BACKLOG);
    rendering.catch_up();
    let ceiling = compare("backlog, against pre-rendered bodies", &sink.take_bodies());
    drop((rendering, real, database));

    let database = Database::with_orders(1000);
    let hot = Pipeline::new(Some(&database), &cluster::url(), ORDERS);
    hot.catch_up();
    database.write("call hot_updates(5000)");
    report::ratio(
        "updates of 1,000 rows, against that ceiling",
        rate_of(&[hot.catch_up()]),
        ceiling,
        "a second",
        Target::AtLeast(3.0),
    );
    hot.expect_equal(&database, "orders", "total");
}

pub fn load() {
    let (database, sink) = (Database::with_orders(ROWS), Sink::start());
    let records = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &records,
        database.sql("select row_to_json(orders) from orders"),
    )
    .unwrap();
    let pipeline = Pipeline::new(None, &sink.url, "index = '$NAME'\nid = ['id']");
    let round = |_| {
        let started = Instant::now();
        let mut nowhere = BufWriter::new(std::fs::File::create("/dev/null").unwrap());
        for line in BufReader::new(records.reopen().unwrap()).lines() {
            let value: serde_json::Value = serde_json::from_str(&line.unwrap()).unwrap();
            serde_json::to_writer(&mut nowhere, &value).unwrap();
            nowhere.write_all(b"\n").unwrap();
        }
        let baseline = started.elapsed().as_secs_f64();
        let walroute = measure(
            pipeline
                .command("load")
                .arg(records.path())
                .arg("--format=plain"),
        );
        sink.expect(ROWS);
        (baseline, walroute.seconds)
    };
    let (baseline, walroute): (Vec<_>, Vec<_>) = (0..ROUNDS).map(round).unzip();
    report::ratio(
        "load, against serde_json::Value",
        rate(walroute),
        rate(baseline),
        "lines/s",
        Target::AtLeast(1.0),
    );
}

pub fn ten_times_the_rows() {
    let (database, sink) = (Database::new(WORKLOAD), Sink::start());
    let streaming = Pipeline::new(Some(&database), &sink.url, ORDERS);
    streaming.catch_up();
    database.insert_orders(10 * ROWS);
    let copying = Pipeline::new(Some(&database), &sink.url, ORDERS);
    for (what, pipeline) in [
        ("one transaction of 5 million rows", streaming),
        ("a copy of 5 million rows", copying),
    ] {
        let seconds = pipeline.catch_up().seconds;
        sink.expect(10 * ROWS);
        report::peak_memory(what, &format!("{:.0} rows/s", 10.0 * rate([seconds])));
    }
}
