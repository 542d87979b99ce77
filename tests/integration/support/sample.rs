//! A small `load`, for tests about the way to the cluster and not about what travels on it.

use serde_json::{Value, json};

use super::command::Walroute;
use super::{ExpressionFile, Fixture};

/// Enough for every lane to get some.
const RECORDS: usize = 60;

fn records() -> impl Iterator<Item = Value> {
    (0..RECORDS).map(|number| json!({"id": format!("{number:02}"), "text": "sample"}))
}

impl Fixture {
    pub fn sample_file(&self, url: &str) -> ExpressionFile<'_> {
        let file = self.file("[[route]]\nindex = '$TEST-sample'\nid = ['id']");
        file.without_source().target_url(url)
    }

    pub fn load_sample(&self, file: ExpressionFile) -> Walroute {
        let lines: String = records().map(|record| format!("{record}\n")).collect();
        self.walroute(&["load", &file.write(), "--format", "plain"])
            .stdin(lines)
    }

    /// Checks that the whole sample arrived, and removes it for the next load.
    #[track_caller]
    pub fn take_sample(&self) {
        let documents = self.cluster.documents("$TEST-sample");
        let sources: Vec<_> = documents
            .into_iter()
            .map(|document| document.source)
            .collect();
        assert_eq!(sources, records().collect::<Vec<_>>());
        self.cluster.send("DELETE", "/$TEST-sample", Value::Null);
    }

    /// An empty table `notes (id, text)`, and a file that mirrors it through `url`.
    pub fn notes_file(&self, url: &str) -> ExpressionFile<'_> {
        self.sql("create table notes (id serial primary key, text text)");
        self.file("[[route]]\ntable = 'notes'\nindex = '$TEST-notes'")
            .target_url(url)
    }

    /// Enough rows for every lane to get some.
    pub fn add_notes(&self) {
        self.sql("insert into notes (text) select 'note' from generate_series(1, 40)");
    }
}
