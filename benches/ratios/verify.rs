//! `verify` against the copy that wrote the index.

use crate::cluster;
use crate::database::Database;
use crate::pipeline::{ORDERS, Pipeline};
use crate::process::measure;
use crate::report::{self, Target};

pub fn against_a_copy() {
    compare(
        "verify, against a copy",
        &Database::with_orders(500_000),
        500_000,
    );

    // Narrow rows: the memory depends on their number, and the cluster takes them sooner.
    let database = Database::new("create table orders (id int primary key, total int)");
    database.write("insert into orders select i, i % 1000 from generate_series(1, 10000000) i");
    compare("the same, 10 million narrow rows", &database, 10_000_000);
}

fn compare(what: &str, database: &Database, rows: u32) {
    let pipeline = Pipeline::new(Some(database), &cluster::url(), ORDERS);
    let copy = pipeline.catch_up().seconds;
    pipeline.expect_equal(database);
    report::peak_memory("peak memory of the copy", "");
    cluster::settle();
    let verify = measure(&mut pipeline.command("verify")).seconds;
    let rate = |seconds| f64::from(rows) / seconds;
    report::ratio(
        what,
        rate(verify),
        rate(copy),
        "rows/s",
        Target::AtLeast(1.0),
    );
    report::peak_memory("peak memory of verify", "");
}
