//! An expression file with default settings, and the commands that are measured on it.

use std::process::Command;

use tempfile::NamedTempFile;

use crate::cluster;
use crate::database::Database;
use crate::process::{Usage, measure};

pub const ORDERS: &str = "table = 'orders'\nindex = '$NAME'";

/// Its indices, whose names start with its own, are dropped with it.
pub struct Pipeline {
    pub name: String,
    file: NamedTempFile,
}

impl Pipeline {
    /// `$NAME` in the route becomes the pipeline's name.
    pub fn new(database: Option<&Database>, target: &str, route: &str) -> Self {
        let name = format!("bench_{:08x}", fastrand::u32(..));
        let source = database.map_or(String::new(), |database| {
            format!("source.url = '{}'", database.url)
        });
        let route = route.replace("$NAME", &name);
        let file = NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            format!("name = '{name}'\n{source}\ntarget.urls = ['{target}']\n[[route]]\n{route}\n"),
        )
        .unwrap();
        Self { name, file }
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_walroute"));
        command
            .args([name, "--log-level=error"])
            .arg(self.file.path());
        command
    }

    /// The whole process, with its start and its last confirmation.
    pub fn catch_up(&self) -> Usage {
        measure(self.command("run").arg("--until-caught-up"))
    }

    /// Checks the number of documents and the sum of a column against a table.
    pub fn expect_equal(&self, database: &Database, table: &str, column: &str) {
        let (count, sum) = cluster::count_and_sum(&format!("{}*", self.name), column);
        let expected = database.sql(&format!(
            "select count(*), round(sum({column})) from {table}"
        ));
        assert_eq!(
            format!("{count}|{sum}"),
            expected,
            "the documents differ from the rows"
        );
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        cluster::ask("DELETE", &format!("/{0}*,walroute-{0}*", self.name), "");
    }
}
