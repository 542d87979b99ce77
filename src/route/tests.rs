//! What routes make of records, with no server.

use std::path::Path;
use std::sync::Arc;

use chrono::DateTime;

use super::{Feed, OldAddress, Outcome, Output, Plan, Router};
use crate::config::Config;
use crate::record::{
    Cell, Field, FieldType, Operation, Origin, Position, Provenance, Record, Row, Schema,
    Transaction,
};

use Operation::{Create, Delete, Truncate, Update};

/// A route on `notes (id, shelf, body)`, whose key is `id`.
struct Notes {
    plan: Arc<Plan>,
}

impl Notes {
    fn with_default_identity(keys: &str) -> Self {
        Self::new(keys, false)
    }

    fn with_full_identity(keys: &str) -> Self {
        Self::new(keys, true)
    }

    fn new(keys: &str, is_full: bool) -> Self {
        let text = format!(
            "name = 'n'\nsource.url = 'postgres://db'\ntarget.urls = 'a'\n[[route]]\ntable = 'notes'\n{keys}"
        );
        let config = Config::parse(&text, Path::new("n.toml")).unwrap();
        let field = |name: &str| Field {
            name: name.into(),
            kind: FieldType::Text,
            in_identity: is_full || name == "id",
            generated: false,
        };
        let origin = Origin {
            table: Some("notes".into()),
            ..Origin::default()
        };
        let schema = Schema::new(origin, ["id", "shelf", "body"].map(field).into(), vec![0]);
        let mut router = Router::new(&config.routes, Feed::Postgres, true).unwrap();
        Self {
            plan: router.plans(&schema)[0].clone(),
        }
    }

    /// Rows are cells between commas; `?` was not sent, and `~` is null.
    fn record(&self, operation: Operation, old: Option<&str>, new: &str) -> Record {
        fn cell(text: &str) -> Cell<'_> {
            match text {
                "?" => Cell::Unknown,
                "~" => Cell::Null,
                text => Cell::Text(text.as_bytes()),
            }
        }
        let row = |cells: &str| Row::from_cells(cells.split(',').map(cell));
        let transaction = Arc::new(Transaction {
            xid: 1,
            commit: Position(0xAB),
            committed_at: DateTime::UNIX_EPOCH,
        });
        let provenance = Provenance::Stream {
            operation,
            transaction,
            ordinal: 2,
        };
        Record {
            schema: self.plan.schema.clone(),
            provenance,
            value: row(new),
            old: old.map(row),
        }
    }

    fn change(&self, operation: Operation, new: &str) -> String {
        self.outcome(&self.record(operation, None, new))
    }

    fn update(&self, old: &str, new: &str) -> String {
        self.outcome(&self.record(Update, Some(old), new))
    }

    /// The steps in words, without the document.
    fn outcome(&self, record: &Record) -> String {
        let change = match self.plan.route(record, &mut Output::with_capacity(0)) {
            Outcome::Change(change) => change,
            Outcome::Unsupported(_) => return "Unsupported".into(),
            other => return format!("{other:?}"),
        };
        let old_address = match change.old_address {
            OldAddress::None => None,
            OldAddress::At(address) => Some(format!("Remove {address}")),
            OldAddress::Unknown(sought) => Some(format!("Locate {}", sought.id)),
        };
        let write = change
            .write
            .map(|action| format!("{:?} {}", action.verb, action.address));
        let fault = change
            .fault
            .map(|fault| format!("Reason in {}", fault.split(':').next().unwrap()));
        Vec::from_iter([old_address, write, fault].into_iter().flatten()).join(", ")
    }

    fn document(&self, operation: Operation, new: &str) -> String {
        let mut output = Output::with_capacity(0);
        self.plan
            .route(&self.record(operation, None, new), &mut output);
        String::from_utf8(output.documents).unwrap()
    }
}

#[test]
fn distinct_keys_never_give_one_id() {
    let values = [
        "", "a", "-", "--", "a-", "-a", "|", "a|", "\\", "a\\", "\\|", "\\-",
    ];
    for delimiter in ["|", "--", "-|"] {
        let notes =
            Notes::with_full_identity(&format!("id = ['id', 'shelf']\ndelimiter = '{delimiter}'"));
        let mut ids = std::collections::HashSet::new();
        for (one, other) in values
            .iter()
            .flat_map(|one| values.map(|other| (one, other)))
        {
            assert!(
                ids.insert(notes.change(Create, &format!("{one},{other},x"))),
                "{one} {delimiter} {other}"
            );
        }
    }
}

#[test]
fn only_a_list_of_several_fields_is_escaped() {
    let id = |keys| Notes::with_full_identity(keys).change(Create, "a|b,c,x");
    assert_eq!(id(""), "Index notes/a|b");
    assert_eq!(id("id = ['id', 'shelf']"), r"Index notes/a\|b|c");
    assert_eq!(
        id("id = ['id', 'shelf']\nescape_delimiter = false"),
        "Index notes/a|b|c"
    );
    assert_eq!(
        id("id = ['id', 'shelf']\ndelimiter = ''"),
        "Index notes/a|bc"
    );
}

#[test]
fn a_null_in_the_address_is_a_fault_and_an_empty_routing_is_left_out() {
    for (keys, setting) in [
        ("id = 'note-${shelf}'", "id"),
        ("index = 'notes-${str:toLower(shelf)}'", "index"),
        ("routing = ['shelf']", "routing"),
        (
            "index = 'notes-${YYYY()}'\ntime_basis = '${shelf}'",
            "time_basis",
        ),
        (
            "parent_id = ['shelf']\njoin = { field = 'r', name = 'note', parent = 'shelf' }",
            "parent_id",
        ),
    ] {
        assert_eq!(
            Notes::with_full_identity(keys).change(Create, "1,~,x"),
            format!("Reason in {setting}")
        );
    }
    let notes = Notes::with_full_identity("routing = ['shelf']");
    assert_eq!(notes.change(Create, "1,,x"), "Index notes/1");
    assert_eq!(notes.change(Create, ",a,x"), "Reason in id");
    assert_eq!(
        notes.change(Create, &format!("{},a,x", "é".repeat(257))),
        "Reason in id"
    );
}

#[test]
fn a_time_basis_matters_only_where_a_date_function_reads_it() {
    let idle = Notes::with_full_identity("time_basis = '${shelf}'");
    assert_eq!(idle.change(Create, "1,~,x"), "Index notes/1");
    let in_document =
        Notes::with_full_identity("time_basis = '${shelf}'\nfields.year.value = '${YYYY()}'");
    assert!(
        in_document
            .document(Create, "1,2026-01-31,x")
            .ends_with(r#""year":"2026"}"#)
    );
    assert_eq!(in_document.change(Delete, "1,~,x"), "Remove notes/1");
}

#[test]
fn a_changed_address_removes_the_old_document() {
    let notes = Notes::with_full_identity("index = 'Notes-${shelf}'");
    assert_eq!(notes.update("1,a,x", "1,a,y"), "Index notes-a/1");
    assert_eq!(
        notes.update("1,a,x", "1,A,y"),
        "Remove notes-a/1, Reason in index"
    );
    assert_eq!(
        notes.update("1,a,x", "1,b,x"),
        "Remove notes-a/1, Index notes-b/1"
    );
    assert_eq!(
        notes.update("1,a,x", "2,a,x"),
        "Remove notes-a/1, Index notes-a/2"
    );
    assert_eq!(notes.update("1,~,x", "1,a,x"), "Index notes-a/1");
    assert_eq!(
        notes.update("1,a,x", "1,~,x"),
        "Remove notes-a/1, Reason in index"
    );

    let literal = Notes::with_default_identity("mode = 'literal'");
    assert_eq!(literal.change(Update, "1,a,x"), "Update notes/1");
    assert_eq!(
        literal.update("1,?,?", "2,a,x"),
        "Remove notes/1, Index notes/2"
    );
}

#[test]
fn an_old_address_outside_the_identity_is_looked_up() {
    let notes = Notes::with_default_identity("routing = ['shelf']");
    assert_eq!(notes.change(Create, "1,a,x"), "Index notes/1?routing=a");
    assert_eq!(
        notes.change(Update, "1,a,x"),
        "Locate 1, Index notes/1?routing=a"
    );
    assert_eq!(
        notes.update("1,?,?", "2,a,x"),
        "Locate 1, Index notes/2?routing=a"
    );
    assert_eq!(notes.change(Delete, "1,?,?"), "Locate 1");
    assert_eq!(
        Notes::with_default_identity("").change(Update, "1,a,x"),
        "Index notes/1"
    );
}

#[test]
fn a_row_that_stops_passing_the_filter_loses_its_document_only_where_rows_are_followed() {
    for (mode, outcome) in [
        ("mirror", "Remove notes/1"),
        ("merge", "Remove notes/1"),
        ("literal", ""),
        ("append", ""),
    ] {
        let notes = Notes::with_default_identity(&format!(
            "mode = '{mode}'\nfilter = \"${{shelf == 'a'}}\""
        ));
        assert_eq!(notes.change(Create, "1,b,x"), "", "{mode}");
        assert_eq!(notes.change(Update, "1,b,x"), outcome, "{mode}");
        assert!(notes.change(Delete, "1,?,?").contains(" notes/"), "{mode}");
    }
    let notes = Notes::with_full_identity("filter = \"${shelf == 'a'}\"");
    assert_eq!(notes.update("1,b,x", "1,c,x"), "");
    assert_eq!(notes.update("1,b,x", "1,a,x"), "Index notes/1");
}

#[test]
fn the_row_is_read_only_when_the_action_needs_a_value_that_was_not_sent() {
    for (keys, outcome) in [
        ("", "NeedsRow"),
        ("exclude = ['body']", "Index notes/1"),
        (
            "exclude = ['body']\nfilter = '${not empty body}'",
            "NeedsRow",
        ),
        ("mode = 'merge'", "Upsert notes/1"),
        ("mode = 'merge'\nfilter = '${not empty shelf}'", "NeedsRow"),
        (
            "mode = 'merge'\nfields.size.value = '${str:length(body)}'",
            "NeedsRow",
        ),
        ("mode = 'literal'", "Update notes/1"),
        ("mode = 'literal'\noperation = 'index'", "NeedsRow"),
        ("mode = 'append'", "Create notes/0-AB-2"),
    ] {
        assert_eq!(
            Notes::with_default_identity(keys).change(Update, "1,a,?"),
            outcome,
            "{keys}"
        );
    }
    let merge = Notes::with_default_identity("mode = 'merge'");
    assert_eq!(merge.document(Update, "1,a,?"), r#"{"id":"1","shelf":"a"}"#);
    assert_eq!(merge.update("1,?,?", "2,a,?"), "NeedsRow");
}

#[test]
fn a_truncate_sweeps_only_a_mirror_that_wants_it() {
    for (keys, outcome) in [
        ("", "Sweep"),
        ("truncate = false", "Unsupported"),
        ("mode = 'merge'", "Unsupported"),
        (
            "mode = 'literal'\non_unsupported = 'use_default'",
            "Unsupported",
        ),
        ("mode = 'append'", "Create notes/0-AB-2"),
    ] {
        assert_eq!(
            Notes::with_default_identity(keys).change(Truncate, "?,?,?"),
            outcome,
            "{keys}"
        );
    }
}

#[test]
fn a_history_leaves_out_what_is_computed_from_values_that_were_not_sent() {
    let notes =
        Notes::with_default_identity("mode = 'append'\nfields.body.value = '${sha256(body)}'");
    let expected = r#"{"id":"1","@timestamp":"1970-01-01T00:00:00Z","operation":"delete"}"#;
    assert_eq!(notes.document(Delete, "1,?,?"), expected);
}

#[test]
fn a_route_may_write_the_fields_of_a_history_itself() {
    let keys =
        "mode = 'append'\nfields.shelf.rename = '@timestamp'\nfields.operation.value = 'seen'";
    let expected = r#"{"id":"1","@timestamp":"2026-01-31","body":"x","operation":"seen"}"#;
    assert_eq!(
        Notes::with_default_identity(keys).document(Create, "1,2026-01-31,x"),
        expected
    );
}
