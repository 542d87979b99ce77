//! What one record means for one route.

use compact_str::CompactString;

use super::{Fault, Plan};
use crate::action::{Action, Address};
use crate::record::Record;

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Change(Change),
    /// The record lacks cells: route it again with the table's current row.
    NeedsRow,
    /// Remove all of the table's documents.
    Sweep,
    /// Left to `on_unsupported`, with the reason.
    Unsupported(String),
}

/// A document to remove, a document to write, both or neither.
#[derive(Debug, Default, PartialEq)]
pub struct Change {
    pub stale: Stale,
    pub write: Option<Action>,
    /// Left to `on_error`. The stale document goes all the same: once its row has no address, no
    /// later record could lead to it.
    pub fault: Option<Fault>,
}

/// Where the row's earlier document is, if it is not where the new one goes.
#[derive(Debug, Default, PartialEq)]
pub enum Stale {
    #[default]
    Nowhere,
    At(Address),
    /// Only the id is known; the rest of the address has to be looked up.
    Somewhere(CompactString),
}

/// The row that a record's key names now.
#[derive(Clone, Copy, Debug)]
pub enum Current<'a> {
    NotRead,
    Gone,
    /// With the same route's plan for the row's schema, which may be newer than the record's.
    Row(&'a Plan, &'a Record),
}

impl Change {
    pub(super) fn fault(fault: Fault) -> Self {
        Self {
            fault: Some(fault),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.stale == Stale::Nowhere && self.write.is_none() && self.fault.is_none()
    }
}
