//! Records from files: writing them, loading or previewing them, and reading what became of them.

use serde_json::{Value, json};

use super::{Fixture, Folder, Outcome};

/// A line of the `records` format.
pub fn record(operation: impl Into<Value>, value: Value) -> Value {
    json!({"headers": {"sdc.operation.type": operation.into()}, "value": value})
}

pub fn json_lines(values: &[Value]) -> String {
    values.iter().map(|value| format!("{value}\n")).collect()
}

impl Folder {
    /// `walroute load`, of a file named `records.jsonl`.
    #[track_caller]
    pub fn load_lines(&self, file: &str, format: &str, lines: &[Value]) -> Outcome {
        self.write("records.jsonl", &json_lines(lines));
        let arguments = ["load", file, "records.jsonl", "--format", format, "--json"];
        self.walroute(&arguments).run()
    }

    /// `walroute preview`, with no server. `settings` is the TOML after the target's `urls`.
    #[track_caller]
    pub fn preview_lines(&self, settings: &str, format: &str, lines: impl AsRef<[u8]>) -> Outcome {
        let text = format!("[target]\nurls = ['http://127.0.0.1:1']\n{settings}");
        let file = self.write("preview.toml", &text);
        let command = self.walroute(&["preview", &file, "-", "--format", format]);
        command.stdin(lines).run()
    }

    /// What `walroute dead-letters` prints.
    #[track_caller]
    pub fn printed_dead_letters(&self, file: &str) -> Vec<Value> {
        let outcome = self.walroute(&["dead-letters", file]).run();
        outcome.succeeds().json_lines()
    }
}

impl Fixture {
    /// The documents of an index pattern, as an object from id to source.
    #[track_caller]
    pub fn sources(&self, pattern: &str) -> Value {
        let mut sources = json!({});
        for document in self.cluster.documents(pattern) {
            assert!(sources.get(&document.id).is_none(), "twice: {document:?}");
            sources[document.id] = document.source;
        }
        sources
    }

    /// [`Self::sources`] without the field that walroute keeps for itself.
    pub fn visible_sources(&self, pattern: &str) -> Value {
        let mut sources = self.sources(pattern);
        for source in sources.as_object_mut().unwrap().values_mut() {
            source.as_object_mut().unwrap().remove("_walroute");
        }
        sources
    }

    /// The `properties` of an index's mapping.
    #[track_caller]
    pub fn mapped_fields(&self, index: &str) -> Value {
        let mappings = self.cluster.get(&format!("/{index}/_mapping"));
        let (_, first) = mappings.as_object().unwrap().iter().next().unwrap();
        first["mappings"]["properties"].clone()
    }

    /// The ids that a query finds, sorted.
    #[track_caller]
    pub fn found_ids(&self, pattern: &str, query: Value) -> Vec<String> {
        self.cluster.refresh(pattern);
        let path = format!("/{pattern}/_search?size=1000");
        let reply = self.cluster.send("POST", &path, json!({"query": query}));
        let hits = reply["hits"]["hits"].as_array().unwrap().iter();
        let mut ids = Vec::from_iter(hits.map(|hit| hit["_id"].as_str().unwrap().to_owned()));
        ids.sort();
        ids
    }
}
