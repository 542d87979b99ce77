//! What one record means for one route.

use compact_str::CompactString;
use serde_json::Value;

use super::Reason;
use crate::action::{Action, Address};

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Change(Change),
    /// The record lacks cells: route the table's current row in its place.
    NeedsRow,
    /// Remove all of the table's documents.
    Sweep,
    /// Left to `on_unsupported`, with the reason.
    Unsupported(String),
}

/// A document to remove, a document to write, both or neither.
#[derive(Debug, Default, PartialEq)]
pub struct Change {
    pub old_address: OldAddress,
    pub write: Option<Action>,
    /// Left to `on_error`. The stale document goes all the same: once its row has no address, no
    /// later record could lead to it.
    pub fault: Option<Reason>,
}

/// Where the row's earlier document is, if it is not where the new one goes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum OldAddress {
    #[default]
    None,
    At(Address),
    /// Only the id is known; the rest of the address has to be looked up.
    Unknown(Sought),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sought {
    pub id: CompactString,
    /// The values of [`Plan::rest_of_key_names`](super::Plan::rest_of_key_names).
    pub rest_of_key: Option<Box<str>>,
}

impl Sought {
    /// `None` unless there are values, and all are known. The cluster spells fractions its own way.
    pub fn spell<'a>(values: impl Iterator<Item = Option<&'a Value>>) -> Option<Box<str>> {
        let spell = |value: &Value| match value.as_f64() {
            Some(number) if !value.is_i64() => format!("{number},"),
            _ => format!("{value},"),
        };
        let text: String = values.map(|it| it.map(spell)).collect::<Option<_>>()?;
        (!text.is_empty()).then(|| text.into())
    }
}

impl OldAddress {
    /// Nothing is left to remove at the address that is being written.
    pub fn unless(self, written: Option<&Address>) -> Self {
        match self {
            Self::At(old) if Some(&old) == written => Self::None,
            other => other,
        }
    }
}

impl Change {
    pub fn fault(fault: Reason) -> Self {
        Self {
            fault: Some(fault),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.old_address == OldAddress::None && self.write.is_none() && self.fault.is_none()
    }
}
