//! JSON whose keys come from data, against JSON whose keys are the same in every row.

use crate::cluster;
use crate::database::Database;
use crate::pipeline::{ORDERS, Pipeline};
use crate::report::{self, Target};

const ROWS: u32 = 100_000;

/// Rows a second in a copy into the cluster. `key` is SQL for the key of row `n`.
fn rate(key: &str) -> f64 {
    let database = Database::new(&format!(
        "create table orders (id int primary key, total numeric(10, 2), custom jsonb);
         insert into orders select n, n % 1000, jsonb_build_object('state', 'open', {key}, 'value ' || n)
         from generate_series(1, {ROWS}) n"
    ));
    let pipeline = Pipeline::new(Some(&database), &cluster::url(), ORDERS);
    cluster::settle();
    let seconds = pipeline.catch_up().seconds;
    pipeline.expect_equal(&database);
    pipeline.verify();
    f64::from(ROWS) / seconds
}

pub fn against_shared_keys() {
    let shared = rate("'key_000000'");
    report::ratio(
        "a JSON key for each row, against shared keys",
        rate("'key_' || to_char(n, 'FM000000')"),
        shared,
        "rows/s",
        Target::AtLeast(0.5),
    );
}
