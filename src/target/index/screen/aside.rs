//! The field that holds the values that were set aside, and the way back from it.
//!
//! `"_unindexed": {"custom": [{"path": "/custom/priority", "value": "high"}]}`
//!
//! There is a list for each top-level field because an update merges objects and replaces lists: it
//! replaces the entries of the fields that it carries, and leaves the others.

use foldhash::HashSet;
use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::scalar::LONGEST_NUMBER;
use crate::record::convert::{is_number, write_string};
use crate::record::json::{self, Cut, Span};
use crate::target::index::mapping::LONGEST_KEY;

pub const ASIDE_FIELD: &str = "_unindexed";
/// Well within what the cluster and `verify` parse.
pub(super) const DEEPEST: usize = 48;

pub(super) struct Aside {
    /// The top-level field that it is in.
    pub member: String,
    /// A JSON Pointer.
    pub path: String,
    pub value: Span,
    pub cut: Cut,
}

/// The document with its values moved, and with the lists of the `cleared` fields emptied.
pub(super) fn rewrite(document: &[u8], asides: &[Aside], cleared: &[String]) -> Vec<u8> {
    let mut lists: IndexMap<&str, Vec<&Aside>> =
        cleared.iter().map(|it| (&**it, Vec::new())).collect();
    for aside in asides {
        lists.entry(&aside.member).or_default().push(aside);
    }
    let mut out = json::cut(document, asides.iter().map(|aside| aside.cut.clone()));
    out.pop();
    out.truncate(out.trim_ascii_end().len());
    write_key(ASIDE_FIELD, &mut out);
    out.push(b'{');
    for (member, list) in lists {
        write_key(member, &mut out);
        out.push(b'[');
        for aside in list {
            out.extend_from_slice(if out.ends_with(b"[") { b"{" } else { b",{" });
            write_key("path", &mut out);
            write_string(&aside.path, &mut out);
            let value = &document[aside.value.clone()];
            if is_portable(value, 0) {
                write_key("value", &mut out);
                out.extend_from_slice(value);
            } else {
                write_key("json", &mut out);
                write_string(&String::from_utf8_lossy(value), &mut out);
            }
            out.push(b'}');
        }
        out.push(b']');
    }
    out.extend_from_slice(b"}}");
    out
}

fn write_key(key: &str, out: &mut Vec<u8>) {
    if !out.ends_with(b"{") {
        out.push(b',');
    }
    write_string(key, out);
    out.push(b':');
}

/// Whether the cluster can parse the value, which it does even in a field that it does not index.
fn is_portable(value: &[u8], depth: usize) -> bool {
    let inner = |span: Span| depth < DEEPEST && is_portable(&value[span], depth + 1);
    match value.first() {
        Some(b'[') => json::items(value, 0).all(inner),
        Some(b'{') => {
            let mut keys = HashSet::default();
            json::members(value, 0).all(|member| {
                (member.key).is_some_and(|key| key.len() <= LONGEST_KEY && keys.insert(key))
                    && inner(member.value)
            })
        }
        _ if is_number(value) => {
            let number = String::from_utf8_lossy(value).parse();
            value.len() <= LONGEST_NUMBER && number.is_ok_and(f64::is_finite)
        }
        _ => true,
    }
}

/// Puts the values of a stored document back where its row has them.
pub fn restore(document: &mut Map<String, Value>) {
    let Some(Value::Object(lists)) = document.shift_remove(ASIDE_FIELD) else {
        return;
    };
    let mut whole = Value::Object(std::mem::take(document));
    for entry in lists.values().filter_map(Value::as_array).flatten() {
        put_back(&mut whole, entry);
    }
    if let Value::Object(whole) = whole {
        *document = whole;
    }
}

fn put_back(document: &mut Value, entry: &Value) -> Option<()> {
    let value = match entry.get("value") {
        Some(value) => value.clone(),
        None => serde_json::from_str(entry["json"].as_str()?).ok()?,
    };
    let (parent, last) = entry["path"].as_str()?.rsplit_once('/')?;
    let place = match document.pointer_mut(parent)? {
        Value::Array(items) => items.get_mut(last.parse::<usize>().ok()?)?,
        Value::Object(members) => {
            let key = last.replace("~1", "/").replace("~0", "~");
            members.entry(key).or_insert(Value::Null)
        }
        _ => return None,
    };
    // Anything else in its place is a difference, which must stay in sight.
    place.is_null().then(|| *place = value)
}
