//! What happens to tables and indices without a row being sent, and a partitioned table for it.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{Fixture, wait_for, whole_rows};

const PARTITIONS: u32 = 6;
const ROWS_IN_A_PARTITION: u32 = 60;

pub const ROUTE: &str = "
    [[route]]
    table = 'visits'
    index = 'visits-$TEST'
";

pub struct Upheavals<'a> {
    test: &'a Fixture,
    random: Rng,
}

impl<'a> Upheavals<'a> {
    pub fn create(test: &'a Fixture, random: Rng) -> Self {
        test.sql(
            "create type mood as enum ('mood 0');
             create table visits (id int primary key, round int, mood mood default 'mood 0', extra int default 0)
                 partition by range (id)",
        );
        for partition in 0..PARTITIONS {
            test.sql(&attach_filled(partition, 0));
        }
        // On a busy machine a round can outlast the default, and a held request would outlive its delete.
        let settings = json!({"settings": {"gc_deletes": "1h"}});
        let template = json!({"index_patterns": ["$TEST-*", "visits-$TEST"], "template": settings});
        test.cluster.send("PUT", "/_index_template/$TEST", template);
        Self { test, random }
    }

    /// Leaves most rows alone, so that a write that was lost earlier is not covered up.
    pub fn change(&self, round: u32) {
        let rows = PARTITIONS * ROWS_IN_A_PARTITION;
        self.test.sql(&format!(
            "update visits set round = {round} where lot(id, {round}) < 2;
             delete from visits where lot(id, {round}) = 2;
             insert into visits (id, round) select id, {round} from generate_series(0, {rows} - 1) id
             where lot(id, {round}) in (3, 4) on conflict do nothing"
        ));
    }

    /// Each changes every document of its table.
    pub fn migrate(&mut self, round: u32) {
        let sql = match self.random.u8(..5) {
            0 => "alter table events alter amount type numeric using amount + 1".to_owned(),
            1 => "alter table events alter tenant type text using 'tenant' || (abs(id) + length(tenant)) % 9".to_owned(),
            2 => {
                let name = self.test.value("select attname from pg_attribute where attrelid = 'notes'::regclass and attnum = 3");
                let other = if name == "title" { "heading" } else { "title" };
                format!("alter table notes rename {name} to {other}")
            }
            3 => format!("alter table visits drop extra, add extra int default {round}"),
            _ => {
                let label = self.test.value("select enum_first(null::mood)");
                format!("alter type mood rename value '{label}' to 'mood {round}'")
            }
        };
        self.test.sql(&sql);
    }

    /// Every range has a partition again afterwards, as the changes need.
    pub fn repartition(&mut self, round: u32) {
        let number = self.random.u32(..PARTITIONS);
        let (partition, bounds) = (format!("visits_{number}"), bounds(number));
        let edit = format!(
            "update {partition} set round = -{round} where id % 3 = 0; delete from {partition} where id % 7 = {round} % 7"
        );
        let transactions = match self.random.u8(..5) {
            0 => vec![format!("truncate {partition}")],
            1 => vec![
                format!("drop table {partition}"),
                attach_filled(number, round),
            ],
            2 => vec![format!(
                "drop table {partition}; create table {partition} partition of visits {bounds}"
            )],
            3 => vec![
                format!("alter table visits detach partition {partition}"),
                edit,
                format!("alter table visits attach partition {partition} {bounds}"),
            ],
            _ => vec![
                format!("alter table {partition} set unlogged"),
                edit,
                format!("alter table {partition} set logged"),
            ],
        };
        transactions.iter().for_each(|sql| drop(self.test.sql(sql)));
    }

    pub fn delete_an_index(&mut self) {
        let indices = [
            "$TEST-events-2026-01",
            "$TEST-events-2026-02",
            "$TEST-notes",
            "$TEST-folders",
            "visits-$TEST",
        ];
        let path = format!(
            "/{}?ignore_unavailable=true",
            self.random.choice(indices).unwrap()
        );
        self.test.cluster.send("DELETE", &path, Value::Null);
    }

    /// An index that a racing write has created has a guessed mapping here, and is yet to be replaced.
    pub fn wait_for_mappings(&self) {
        wait_for("every index to have its mappings", || {
            let path = "/$TEST-*,visits-$TEST*/_mapping/field/id";
            let reply = self.test.cluster.request("GET", path, Value::Null);
            let count = |text| reply.body.matches(text).count();
            let is_right = reply.status == 200
                && [count("long"), count("mapped_by")] == [count("full_name"); 2];
            is_right.then_some(()).ok_or(reply.body)
        });
    }

    pub fn wait_until_mirrored(&self) {
        self.test
            .wait_for_documents("visits-$TEST", &whole_rows("visits"));
    }

    #[track_caller]
    pub fn assert_mirrored(&self) {
        self.test
            .assert_documents("visits-$TEST", &whole_rows("visits"));
    }
}

fn bounds(partition: u32) -> String {
    let first = partition * ROWS_IN_A_PARTITION;
    format!(
        "for values from ({first}) to ({})",
        first + ROWS_IN_A_PARTITION
    )
}

fn attach_filled(partition: u32, round: u32) -> String {
    let first = partition * ROWS_IN_A_PARTITION;
    format!(
        "create table visits_{partition} (like visits including all);
         insert into visits_{partition} (id, round)
         select id, {round} from generate_series({first}, {first} + {ROWS_IN_A_PARTITION} - 1) id;
         alter table visits attach partition visits_{partition} {}",
        bounds(partition)
    )
}
