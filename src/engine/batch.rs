//! A batch on its way out: its records' outcomes, gathered into actions and faults.

use std::sync::Arc;

use crate::action::Action;
use crate::delivery::{DeadLetter, RoutedAction};
use crate::engine::{self, Cleanup, Collection, Stamp, Steps, Sweep};
use crate::route::{Change, OldAddress, Outcome, Output, Plan};

#[derive(Debug)]
pub struct ActionBatch {
    pub output: Output,
    pub actions: Vec<RoutedAction>,
    /// With the place of the record, or of the next one for a line that is none.
    pub faults: Vec<(usize, Fault)>,
    pub cleanup: Cleanup,
}

#[derive(Debug)]
pub enum Fault {
    Unreadable(Box<DeadLetter>),
    Unroutable(Arc<Plan>, String),
    Unsupported(Arc<Plan>, String),
}

impl ActionBatch {
    pub fn new(records: usize, document_bytes: usize) -> Self {
        let output = Output::with_capacity(document_bytes);
        Self {
            output,
            actions: Vec::with_capacity(records),
            faults: Vec::new(),
            cleanup: Cleanup::default(),
        }
    }

    /// Adds one route's outcome for the record at a place, and says whether there was anything to do.
    /// A mirror of Postgres comes with its collection and the record's stamp.
    #[inline]
    pub fn add(
        &mut self,
        record: usize,
        plan: &Arc<Plan>,
        outcome: Outcome,
        mirror: Option<(Collection, Stamp)>,
    ) -> bool {
        match (outcome, mirror) {
            (Outcome::Change(change), _) if change.is_empty() => return false,
            (Outcome::Change(change), _) => self.add_change(record, plan, change, mirror),
            (Outcome::Sweep, Some((collection, stamp))) => {
                self.cleanup.sweeps.push(Sweep {
                    collection,
                    version: stamp.removal(),
                });
            }
            (Outcome::Unsupported(reason), _) => self
                .faults
                .push((record, Fault::Unsupported(plan.clone(), reason))),
            (Outcome::Sweep | Outcome::NeedsRow, _) => {
                let reason =
                    "the record lacks values, and the table has no key to read them by".into();
                self.faults
                    .push((record, Fault::Unroutable(plan.clone(), reason)));
            }
        }
        true
    }

    #[inline]
    fn add_change(
        &mut self,
        record: usize,
        plan: &Arc<Plan>,
        mut change: Change,
        mirror: Option<(Collection, Stamp)>,
    ) {
        if let Some(reason) = change.fault.take() {
            self.faults
                .push((record, Fault::Unroutable(plan.clone(), reason)));
        }
        let Steps { removal, write } = match (mirror, change) {
            (Some((collection, stamp)), change) => {
                engine::steps(change, stamp, collection, &mut self.cleanup)
            }
            (
                None,
                Change {
                    old_address: OldAddress::At(old),
                    write,
                    ..
                },
            ) => Steps {
                removal: Some(Action::delete(old)),
                write,
            },
            (None, Change { write, .. }) => Steps {
                removal: None,
                write,
            },
        };
        if let Some(action) = removal {
            // Ahead of the record's writes: a row can move from one route to another at one address.
            let first_of_record = self
                .actions
                .iter()
                .rposition(|routed| routed.record != record)
                .map_or(0, |it| it + 1);
            self.actions.insert(
                first_of_record,
                RoutedAction {
                    action,
                    plan: plan.clone(),
                    record,
                },
            );
        }
        if let Some(action) = write {
            self.actions.push(RoutedAction {
                action,
                plan: plan.clone(),
                record,
            });
        }
    }
}
