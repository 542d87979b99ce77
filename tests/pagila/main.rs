//! Pagila goes through a script of migrations under live writes, with one `walroute run` that is never
//! restarted. The dump is not in the repository: `scripts/test --test pagila -- PAGILA.sql.gz`.
//! Before that, on a database of their own, its films embed their related rows.

mod films;
mod script;
// Public, as this program needs only a part of it.
#[doc(hidden)]
#[expect(clippy::new_without_default)]
#[path = "../integration/support/mod.rs"]
pub mod support;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use clap::Parser;
use flate2::read::GzDecoder;
use serde_json::Value;

use script::{ACTS, ROUTES, Step, WRITES};
use support::{
    Fixture, PrivatePostgres, Session, postgres_tool, wait_for, wait_until, while_repeating,
};

const WRITES_BETWEEN_STEPS: u32 = 40;

/// Migrates Pagila under a running mirror, and checks every document against its row.
#[derive(Parser)]
#[command(bin_name = "scripts/test --test pagila --")]
struct Arguments {
    /// Pagila's schema and data, as gzipped SQL
    dump: PathBuf,
    /// Picks the changes to the films and their related rows
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn main() {
    let arguments = Arguments::parse();
    let postgres = PrivatePostgres::with_settings("");
    let pagila = || {
        let test = Fixture::on(Some(&postgres), None);
        restore(&test, &arguments.dump);
        test
    };
    films::stay_equal_through_changes_and_kills(&pagila(), arguments.seed);
    migrate(&pagila());
}

fn migrate(test: &Fixture) {
    let start = Instant::now();
    let file = test.file(ROUTES).write();
    let mut walroute = test.walroute(&["run", &file]).spawn();

    let (application, writes) = (test.session(), AtomicU32::new(0));
    let write = || {
        let number = writes.load(Ordering::Relaxed);
        let sql = WRITES[number as usize % WRITES.len()];
        commit(&application, &sql.replace("{n}", &number.to_string()));
        writes.store(number + 1, Ordering::Relaxed);
    };
    for (number, (act, steps)) in ACTS.into_iter().enumerate() {
        while_repeating(write, || {
            for step in steps {
                take(test, step);
                let enough = writes.load(Ordering::Relaxed) + WRITES_BETWEEN_STEPS;
                wait_until("the application to write", || {
                    writes.load(Ordering::Relaxed) >= enough
                });
            }
            // Once this shows, the steps have been noticed, so the writes go on beside their backfills.
            test.sql(&format!(
                "alter table language add act_{number} bool default true"
            ));
            test.wait_for_documents("$TEST-language", &rows_of("language", "language_id"));
            test.wait_until_confirmed(&mut walroute);
        });
        test.wait_until_confirmed(&mut walroute);
        let documents = check(test);
        let (seconds, writes) = (start.elapsed().as_secs(), writes.load(Ordering::Relaxed));
        println!(
            "{act}: {documents} documents equal their rows, after {writes} writes and {seconds} s"
        );
    }

    test.walroute(&["verify", &file]).run().succeeds();
    let status = test.status(&file);
    let mut routes = status["routes"].as_array().unwrap().iter();
    assert!(routes.all(|route| route["status"] == "live"), "{status:#}");
    walroute.terminate().succeeds();
}

fn restore(test: &Fixture, dump: &Path) {
    let dump = File::open(dump).unwrap_or_else(|error| panic!("{}: {error}", dump.display()));
    let mut psql = postgres_tool("psql");
    psql.args(["--no-psqlrc", "--set=ON_ERROR_STOP=1", &test.database_url()]);
    let mut psql = psql
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    std::io::copy(&mut GzDecoder::new(dump), &mut psql.stdin.take().unwrap()).unwrap();
    assert!(psql.wait().unwrap().success(), "the dump did not load");
    test.sql(script::PREPARATION);
}

/// Foreign keys let a migration and a write deadlock, and either may be the victim.
#[track_caller]
fn commit(session: &Session, sql: &str) {
    wait_for("a transaction to commit", || match session.try_sql(sql) {
        Err(error) if !error.contains("deadlock detected") => panic!("{error}\nin: {sql}"),
        outcome => outcome,
    });
}

fn take(test: &Fixture, step: &Step) {
    match step {
        Step::Sql(sql) => commit(&test.session(), sql),
        Step::DropSlot => test.drop_slot(),
        Step::DeleteIndex(index) => drop(test.cluster.send(
            "DELETE",
            &format!("/{index}"),
            Value::Null,
        )),
        Step::AwaitParked(route) => {
            let file = test.path("$TEST.toml");
            test.wait_for_status(file.to_str().unwrap(), route, "parked");
        }
    }
}

fn rows_of(table: &str, id: &str) -> String {
    format!(
        "select '$TEST-{table}' as _index, concat_ws('|', {id}) as _id, to_jsonb(whole) as _source from {table} whole"
    )
}

/// Holds all indices against all tables, as the catalog has them now. Returns the number of rows.
fn check(test: &Fixture) -> String {
    let keys = test.sql(
        "select relname, substring(pg_get_constraintdef(key.oid) from '\\((.*)\\)')
         from pg_class join pg_constraint key on conrelid = pg_class.oid and contype = 'p'
         where relnamespace = 'public'::regnamespace and relname !~ '^(payment|staff)'",
    );
    let plain = keys
        .iter()
        .map(|key| rows_of(key[0].as_ref().unwrap(), key[1].as_ref().unwrap()));
    let expected =
        Vec::from_iter(plain.chain(script::SHAPED.map(String::from))).join(" union all ");
    test.assert_documents("$TEST-*", &expected);
    test.assert_no_dead_letters();
    test.value(&format!("select count(*) from ({expected}) documents"))
}
