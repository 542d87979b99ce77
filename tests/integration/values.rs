//! Ordinary values of every shape: each row gets its document, and a search finds what SQL finds.

mod checks;
mod excluded;
mod free_form;
mod generated;
mod typed;

use serde_json::{Value, json};

use crate::support::Fixture;

const ROUTE: &str = "[[route]]\ntable = 't'\nindex = '$TEST-t'\n";
const INDEX: &str = "$TEST-t";
const NONE: [&str; 0] = [];

impl Fixture {
    /// Makes the table `t` and copies it. Returns the expression file.
    fn mirror_of(&self, sql: &str, settings: &str) -> String {
        self.sql(sql);
        let file = self.file(&format!("{ROUTE}{settings}")).write();
        self.catch_up(&file);
        file
    }

    fn ids(&self, query: Value) -> Vec<String> {
        self.found_ids(INDEX, query)
    }

    /// The fields and causes that `status` reports, as in `doc.priority other_type`.
    fn reported(&self, file: &str) -> Vec<String> {
        let status = self.walroute(&["status", file, "--json"]).run();
        let status: Value = serde_json::from_str(&status.stdout).unwrap();
        let values = status["unsearchable"].as_array().unwrap().iter();
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        (values.map(|it| format!("{} {}", text(&it["field"]), text(&it["flaw"])))).collect()
    }

    /// Every row has its document, and nothing of it is lost.
    #[track_caller]
    fn assert_whole(&self, file: &str) {
        self.assert_no_dead_letters();
        let documents = self.cluster.documents(INDEX).len();
        assert_eq!(documents.to_string(), self.value("select count(*) from t"));
        self.walroute(&["verify", file]).run().succeeds();
    }
}

fn term(field: &str, value: impl Into<Value>) -> Value {
    json!({"term": {field: value.into()}})
}

fn range(field: &str, side: &str, value: impl Into<Value>) -> Value {
    json!({"range": {field: {side: value.into()}}})
}

fn covers(field: &str, x: f64, y: f64) -> Value {
    json!({"geo_shape": {field: {"shape": {"type": "point", "coordinates": [x, y]}}}})
}
