//! Reads the items of a bulk reply.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::target::json;
use crate::target::refusal::{MISSING_INDEX, Refusal};

/// Keeps every item's status: with errors alone, items would lose their positions.
pub(super) const FILTER: &str = "errors,items.*.status,items.*.error,items.*.failure_store";

#[derive(Debug, PartialEq)]
pub(super) enum Outcome {
    Applied,
    Absent,
    Refused(Refusal),
}

#[derive(Deserialize)]
struct Reply {
    items: Vec<Item>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Item {
    #[serde(alias = "index", alias = "create", alias = "update")]
    Write(Status),
    Delete(Status),
}

#[derive(Deserialize)]
pub(super) struct Status {
    status: u16,
    error: Option<Box<Value>>,
    failure_store: Option<Box<Value>>,
}

/// `None` unless the body is whole and answers exactly `count` actions.
pub(super) fn parse(body: &[u8], count: usize) -> Option<Vec<Item>> {
    let in_general = || json::parse(body).map(|reply: Reply| reply.items);
    let items = parse_statuses(body, count).or_else(in_general)?;
    (items.len() == count).then_some(items)
}

/// The usual reply, byte for byte: filtered, and with no error. This is a cost for every action.
fn parse_statuses(body: &[u8], count: usize) -> Option<Vec<Item>> {
    let mut rest = body.strip_prefix(br#"{"errors":false,"items":["#)?;
    let mut items = Vec::with_capacity(count);
    loop {
        let deleted = rest.strip_prefix(br#"{"delete":{"status":"#);
        let digits = deleted
            .or_else(|| rest.strip_prefix(br#"{"index":{"status":"#))
            .or_else(|| rest.strip_prefix(br#"{"update":{"status":"#))
            .or_else(|| rest.strip_prefix(br#"{"create":{"status":"#))?;
        let (status, after) = match digits.split_first_chunk()? {
            (b"200}}", after) => (200, after),
            (b"201}}", after) => (201, after),
            (b"404}}", after) => (404, after),
            _ => return None,
        };
        let status = Status {
            status,
            error: None,
            failure_store: None,
        };
        items.push(if deleted.is_some() {
            Item::Delete(status)
        } else {
            Item::Write(status)
        });
        if after == b"]}" {
            return Some(items);
        }
        rest = after.strip_prefix(b",")?;
    }
}

impl Item {
    pub fn outcome(self) -> Outcome {
        let (deleting, item) = match self {
            Self::Write(status) => (false, status),
            Self::Delete(status) => (true, status),
        };
        let (status, is_diverted) = (
            item.status,
            item.failure_store.is_some_and(|it| *it == "used"),
        );
        match (status, item.error) {
            // Elasticsearch reports a success when it has kept a document that it refused.
            (200..300, None) if is_diverted => Outcome::Refused(Refusal::new(
                400,
                &json!({
                    "type": "failure_store",
                    "reason": "the data stream refused the document; its failure store has the cause",
                }),
            )),
            (200..300, None) => Outcome::Applied,
            (404, None) if deleting => Outcome::Absent,
            (_, error) => match Refusal::new(status, error.as_deref().unwrap_or(&Value::Null)) {
                refusal if deleting && refusal.is(MISSING_INDEX) => Outcome::Absent,
                refusal => Outcome::Refused(refusal),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_read_whatever_the_errors_flag_says() {
        let body = br#"{"errors":false,"items":[
            {"index":{"_id":"1","status":201,"_shards":{"total":1}}},
            {"delete":{"status":404}},
            {"delete":{"status":404,"error":{"type":"index_not_found_exception"}}},
            {"update":{"status":404,"error":{"type":"document_missing_exception"}}},
            {"create":{"status":429}}]}"#;
        let outcomes: Vec<_> = parse(body, 5)
            .unwrap()
            .into_iter()
            .map(Item::outcome)
            .collect();
        assert_eq!(
            outcomes[..3],
            [Outcome::Applied, Outcome::Absent, Outcome::Absent]
        );
        assert!(matches!(&outcomes[3], Outcome::Refused(refusal) if refusal.status == 404));
        assert!(matches!(&outcomes[4], Outcome::Refused(refusal) if refusal.status == 429));
    }

    #[test]
    fn the_usual_reply_reads_the_same_by_either_path() {
        let body = br#"{"errors":false,"items":[{"index":{"status":201}},{"delete":{"status":404}},{"update":{"status":404}},{"create":{"status":200}}]}"#;
        let outcomes = |items: Vec<Item>| items.into_iter().map(Item::outcome).collect::<Vec<_>>();
        let in_general: Reply = serde_json::from_slice(body).unwrap();
        assert_eq!(
            outcomes(parse_statuses(body, 4).unwrap()),
            outcomes(in_general.items)
        );
    }

    #[test]
    fn a_reply_that_is_cut_off_or_miscounted_acknowledges_nothing() {
        let body = br#"{"errors":false,"items":[{"index":{"status":201}}]}"#;
        assert!(parse(body, 1).is_some());
        assert!(parse(body, 2).is_none());
        assert!((0..body.len()).all(|end| parse(&body[..end], 1).is_none()));
        assert!(parse(br#"{"items":[{"index":{}}]}"#, 1).is_none());
        assert!(parse(br#"{"errors":false}"#, 1).is_none());
    }
}
