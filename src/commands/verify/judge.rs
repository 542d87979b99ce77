//! The second pass: each suspect is read again from both sides, and reported only if it was not in flight.

use super::gather::{RowSeen, Suspect};
use super::spill::Spill;
use super::{Difference, Kind, Subject};
use crate::Result;
use crate::action::{Action, OnConflict, Version};
use crate::commands::audit::{Audit, Expected, Key, row_digest};
use crate::source::postgres::catalog::Table;
use crate::target::Stored;

const BATCH_SUSPECTS: usize = 1000;
const BATCH_BYTES: usize = 2 << 20;

pub struct Judge<'a, 'b> {
    pub audit: &'a mut Audit<'b>,
    pub table: &'a Table,
    pub subjects: &'a mut [Subject],
    pub repair: bool,
    /// No further look follows, so a document that is missing now is reported.
    pub is_last: bool,
}

/// A difference, and what mends it.
struct Verdict {
    difference: Difference,
    deletes: Vec<Action>,
    needs_write: bool,
}

impl Judge<'_, '_> {
    /// Returns the suspects that need another look.
    pub async fn all(mut self, suspects: Spill<Suspect>) -> Result<Spill<Suspect>> {
        let mut undecided = Spill::new()?;
        let mut batches: Vec<(Vec<Suspect>, usize)> =
            self.subjects.iter().map(|_| Default::default()).collect();
        for suspect in suspects.items()? {
            let suspect = suspect?;
            let subject = suspect.subject;
            let (batch, bytes) = &mut batches[subject];
            *bytes += suspect
                .row
                .as_ref()
                .map_or(0, |row| row.2)
                .max(suspect.stored_bytes);
            batch.push(suspect);
            if batch.len() >= BATCH_SUSPECTS || *bytes >= BATCH_BYTES {
                self.batch(
                    subject,
                    std::mem::take(&mut batches[subject]).0,
                    &mut undecided,
                )
                .await?;
            }
        }
        for (subject, (batch, _)) in batches.into_iter().enumerate() {
            self.batch(subject, batch, &mut undecided).await?;
        }
        Ok(undecided)
    }

    async fn batch(
        &mut self,
        subject: usize,
        suspects: Vec<Suspect>,
        undecided: &mut Spill<Suspect>,
    ) -> Result<()> {
        let mut expected = self.unchanged_documents(subject, &suspects).await?;
        self.note_collisions(subject, &suspects, &mut expected)
            .await?;
        let own = expected
            .iter()
            .flatten()
            .map(|(action, _)| action.address.clone());
        let mut stored = self
            .audit
            .client
            .fetch(&Vec::from_iter(own))
            .await?
            .into_iter();
        let strays = suspects
            .iter()
            .flat_map(|suspect| &suspect.strays)
            .map(|(place, _)| place.clone().into());
        let mut strays_now = self
            .audit
            .client
            .fetch_fields(&Vec::from_iter(strays), &[])
            .await?
            .into_iter();

        let mut verdicts = Vec::new();
        for (suspect, expected) in suspects.into_iter().zip(expected) {
            let is_untouched = |((_, version), now): &(&(_, Version), Option<Stored>)| {
                now.as_ref().is_some_and(|it| it.version == *version)
            };
            let strays = suspect
                .strays
                .iter()
                .zip(strays_now.by_ref().take(suspect.strays.len()))
                .filter(is_untouched);
            let deletes: Vec<_> = strays
                .map(|((place, version), _)| {
                    Action::delete(place.clone().into()).versioned(*version, OnConflict::Yield)
                })
                .collect();
            let key = suspect.row.as_ref().map(|row| row.0.clone());
            let stored = expected.map(|(action, document)| {
                // Another routing that leads to the same shard is another address.
                let stored = stored
                    .next()
                    .flatten()
                    .filter(|stored| stored.routing == action.address.routing);
                (action.address, document, stored)
            });

            let (difference, needs_write) = match (stored, deletes.first()) {
                (None, Some(stray)) if suspect.row.is_none() => (
                    Difference::new(Kind::Extra, None, Some(&stray.address)),
                    false,
                ),
                (stored, Some(stray)) => {
                    let reason = stored
                        .as_ref()
                        .map(|(address, ..)| format!("it belongs at {address}"));
                    (
                        Difference {
                            reason,
                            ..Difference::new(Kind::Misplaced, key, Some(&stray.address))
                        },
                        true,
                    )
                }
                (Some((address, _, None)), None) if self.is_last => {
                    (Difference::new(Kind::Missing, key, Some(&address)), true)
                }
                (Some((_, _, None)), None) => {
                    undecided.push(&Suspect {
                        strays: Vec::new(),
                        ..suspect
                    })?;
                    continue;
                }
                (Some((address, document, Some(stored))), None)
                    if Some(stored.version) == suspect.version =>
                {
                    let fields = self.subjects[subject]
                        .comparison
                        .differences(&document, stored.source.as_deref());
                    if fields.is_empty() {
                        continue;
                    }
                    (
                        Difference {
                            fields,
                            ..Difference::new(Kind::Different, key, Some(&address))
                        },
                        true,
                    )
                }
                // The scan missed it: it is newer than the scan, or lacks its table's marker.
                (Some((_, _, Some(stored))), None) if suspect.version.is_none() => {
                    undecided.push(&Suspect {
                        version: Some(stored.version),
                        strays: Vec::new(),
                        ..suspect
                    })?;
                    continue;
                }
                _ => continue,
            };
            verdicts.push(Verdict {
                difference,
                deletes,
                needs_write,
            });
        }
        if self.repair {
            self.mend(subject, &mut verdicts).await?;
        }
        verdicts
            .into_iter()
            .for_each(|verdict| self.subjects[subject].report.note(verdict.difference));
        Ok(())
    }

    /// Reports the rows that still have the address of another row. No repair can help them, so
    /// they are judged no further.
    async fn note_collisions(
        &mut self,
        subject: usize,
        suspects: &[Suspect],
        expected: &mut [Option<(Action, Vec<u8>)>],
    ) -> Result<()> {
        let Subject {
            plan, by, report, ..
        } = &mut self.subjects[subject];
        let keys = Vec::from_iter(suspects.iter().filter_map(|it| it.rival.as_ref()));
        let rivals = self.audit.rows((plan, self.table), by, &keys).await?;
        let colliding = suspects
            .iter()
            .zip(expected)
            .filter(|(it, _)| it.rival.is_some());
        for (((suspect, own), rival), key) in colliding.zip(rivals).zip(keys) {
            if let Some(Expected::Document(other, _)) =
                rival.map(|row| self.audit.expected(&plan.route, &row))
                && own
                    .take_if(|(action, _)| action.address == other.address)
                    .is_some()
            {
                let own_key = suspect.row.as_ref().map(|row| row.0.clone());
                report.note(Difference {
                    reason: Some(format!("key ({}) has this address too", key.join(", "))),
                    ..Difference::new(Kind::Colliding, own_key, Some(&other.address))
                });
            }
        }
        Ok(())
    }

    /// The document of each suspect's row, unless the row has changed since the first pass.
    async fn unchanged_documents(
        &mut self,
        subject: usize,
        suspects: &[Suspect],
    ) -> Result<Vec<Option<(Action, Vec<u8>)>>> {
        let Subject { plan, by, .. } = &self.subjects[subject];
        let keys: Vec<&Key> = suspects
            .iter()
            .filter_map(|suspect| Some(&suspect.row.as_ref()?.0))
            .collect();
        let mut rows = self
            .audit
            .rows((plan, self.table), by, &keys)
            .await?
            .into_iter();
        let document = |suspect: &Suspect| {
            let RowSeen(_, digest, _) = suspect.row.as_ref()?;
            let row = rows.next()?.filter(|row| row_digest(row) == *digest)?;
            match self.audit.expected(&plan.route, &row) {
                Expected::Document(action, document) => Some((action, document)),
                Expected::Filtered | Expected::Unroutable(_) => None,
            }
        };
        Ok(suspects.iter().map(document).collect())
    }

    /// A stray is deleted at the very version that was judged, so a newer write stays.
    async fn mend(&mut self, subject: usize, verdicts: &mut [Verdict]) -> Result<()> {
        let deletes: Vec<_> = verdicts
            .iter_mut()
            .flat_map(|verdict| std::mem::take(&mut verdict.deletes))
            .collect();
        self.audit.sender.remove(&deletes).await?;
        verdicts
            .iter_mut()
            .for_each(|verdict| verdict.difference.repaired = true);

        let mut writes: Vec<_> = verdicts
            .iter_mut()
            .filter(|it| it.needs_write)
            .map(|it| &mut it.difference)
            .collect();
        let keys: Vec<&Key> = writes
            .iter()
            .filter_map(|difference| difference.key.as_ref())
            .collect();
        if keys.is_empty() {
            return Ok(());
        }
        let Subject { plan, by, .. } = &self.subjects[subject];
        let outcomes = self.audit.repair(plan, by, &keys).await?;
        for (difference, unmended) in writes
            .iter_mut()
            .zip(outcomes)
            .filter_map(|(it, outcome)| Some((it, outcome?)))
        {
            (difference.repaired, difference.reason) = (false, Some(unmended.reason));
        }
        Ok(())
    }
}
