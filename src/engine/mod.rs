//! Why a mirror converges: after any mix of crashes, retries and replays, each row has exactly one
//! document, equal to the row.
//!
//! The hazard is order. A request can land after its timeout or its process's death, a replay
//! repeats old changes, and a row's old document may be at an address that the change does not name.
//! Positions cannot put these in order: they tie within a transaction and rewind after a restore.
//!
//! So every action carries a version that rises for as long as the pipeline exists ([`Versions`]),
//! and the cluster keeps the higher one whatever the order of arrival. Removing a document that must
//! first be found is then "delete whatever is older than this record" ([`Cleanup`]). That commutes
//! with every later write, so it runs beside the stream and only holds back the confirmed position.
//!
//! Guarded by `model::every_history_converges`, and by `model::every_rule_is_needed`.

mod batch;
mod cleanup;
pub mod state;
mod versions;

#[cfg(test)]
mod model;

pub use batch::{ActionBatch, Fault};
pub use cleanup::{Cleanup, Collection, DeleteById, DeletesById, Sweep};
pub use versions::{Stamp, Versions, next_epoch};

use crate::action::{Action, OnConflict};
use crate::record::{Operation, Record, Row};
use crate::route::{Change, OldAddress};

/// A change's actions. The removal goes first, as two routings can share a shard.
#[derive(Debug, Default)]
pub struct Steps {
    pub removal: Option<Action>,
    pub write: Option<Action>,
}

/// Turns a change into versioned actions, and notes in `cleanup` what has to be looked up.
#[inline]
pub fn steps(change: Change, stamp: Stamp, collection: Collection, cleanup: &mut Cleanup) -> Steps {
    let write = change
        .write
        .map(|write| write.versioned(stamp.write(), OnConflict::Stop));
    let removal = match change.old_address {
        OldAddress::None => None,
        OldAddress::At(address) => {
            Some(Action::delete(address).versioned(stamp.removal(), OnConflict::Stop))
        }
        OldAddress::Unknown(id) => {
            let written = write.as_ref().map(|write| &write.address);
            cleanup
                .strays
                .push(DeleteById::new(collection, id, stamp.removal(), written));
            None
        }
    };
    Steps { removal, write }
}

/// The old row of a record that gives up its key.
///
/// Under a deferrable key another row may hold that key already, and has just lost its document. So
/// the key is read again, and whichever row holds it is written.
pub fn vacated_key(record: &Record) -> Option<&Row> {
    vacated(record, &record.schema.key)
}

/// The same for any fields that an id can be made of.
pub fn vacated<'a>(record: &'a Record, fields: &[usize]) -> Option<&'a Row> {
    let old = record.old_row()?;
    let is_changed = fields
        .iter()
        .any(|field| old.cell(*field) != record.value.cell(*field));
    (is_changed || record.operation() == Some(Operation::Delete)).then_some(old)
}
