//! Changes for which Postgres sends no rows, and losses in the cluster: the documents follow with no
//! restart and no person, whether the change met a running process or a stopped pipeline.

mod columns;
mod indices;
mod publications;
mod tables;

use crate::support::Fixture;

/// Makes a table for each case, so that one look at the catalog tries them all and no case covers
/// for another. `{t}` stands for the table.
struct Cases<'a>(&'a [(&'a str, &'a str)]);

impl Cases<'_> {
    fn tables(&self) -> Vec<&str> {
        self.0.iter().map(|(table, _)| *table).collect()
    }

    fn in_each(&self, test: &Fixture, sql: &str) {
        for (table, _) in self.0 {
            test.sql(&sql.replace("{t}", table));
        }
    }

    /// Each change is one transaction, so that only its outcome can be seen.
    fn change(&self, test: &Fixture) {
        for (table, change) in self.0 {
            test.sql(&change.replace("{t}", table));
        }
    }
}

/// A table to route beside others. Once its documents follow [`SILENT_CHANGE`], walroute has looked
/// at whatever changed before that.
const WITNESS: &str = "create table witness (id int primary key); insert into witness values (1)";
const SILENT_CHANGE: &str = "alter table witness add seen bool default true";
