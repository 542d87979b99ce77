//! Turns pgoutput's messages into records.

use std::sync::Arc;

use bytes::Bytes;

use super::relations::{Layout, Relations};
use crate::error::{Error, Result, Tag};
use crate::record::{
    Batch, Commit, Operation, Position, Provenance, Record, Row, Slot, Transaction,
};
use crate::source::postgres::failure::RESYNC_HELP;
use crate::source::postgres::pgoutput::{Change, Malformed, Message, Rows};

pub struct Assembler {
    pub relations: Relations,
    /// A transaction that was written before, and that the stream has yet to repeat.
    expected: Option<Commit>,
    /// The latest transaction to begin.
    transaction: Option<Arc<Transaction>>,
    is_open: bool,
    changes: u64,
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Error::failed(malformed.to_string())
    }
}

impl Assembler {
    pub fn new(relations: Relations, expected: Option<Commit>) -> Self {
        Self {
            relations,
            expected,
            transaction: None,
            is_open: false,
            changes: 0,
        }
    }

    /// A database that is restored from its files keeps its timeline, and uses its positions again.
    /// Only the absence of a transaction that it once had gives that away.
    pub fn check_history(&self, reached: Position) -> Result<()> {
        match self.expected.filter(|it| it.position < reached) {
            None => Ok(()),
            Some(Commit { position, .. }) => {
                let message = format!(
                    "the database was restored to before its commit at {position}, which the pipeline had written"
                );
                Err(Error::failed(message)
                    .tagged(Tag::Gap)
                    .with_help(RESYNC_HELP))
            }
        }
    }

    pub fn is_in_transaction(&self) -> bool {
        self.is_open
    }

    pub fn latest_transaction(&self) -> Option<&Transaction> {
        self.transaction.as_deref()
    }

    /// `buffer` is the one that `message` was decoded from.
    pub async fn add(
        &mut self,
        message: Message<'_>,
        buffer: &Bytes,
        batch: &mut Batch,
    ) -> Result<()> {
        match message {
            Message::Begin(transaction) => {
                self.expected
                    .take_if(|it| *it == Commit::from(&transaction));
                self.check_history(Position(transaction.commit.0 + 1))?;
                self.relations.begin(transaction.commit);
                self.transaction = Some(Arc::new(transaction));
                self.is_open = true;
                self.changes = 0;
            }
            Message::Commit { end } => {
                self.is_open = false;
                batch.position = Some(end);
            }
            Message::Relation(relation) => self.relations.announce(relation),
            Message::Change(change) => {
                self.relations.learn(Some(change.relation));
                let provenance = self.provenance(change.operation)?;
                let layout = match self.relations.layout(change.relation) {
                    Some(layout) => layout,
                    None => Box::pin(self.relations.lay_out(change.relation)).await?,
                };
                if let Some(layout) = layout {
                    let (value, old) = rows(change, layout)?;
                    batch.records.push(Record {
                        schema: layout.schema.clone(),
                        provenance,
                        value: Row::new(buffer.clone(), value),
                        old: old.map(|old| Row::new(buffer.clone(), old)),
                    });
                }
            }
            Message::Truncate { relations } => {
                self.relations.learn(None);
                for relation in relations {
                    let provenance = self.provenance(Operation::Truncate)?;
                    let layout = match self.relations.layout(relation) {
                        Some(layout) => layout,
                        None => Box::pin(self.relations.lay_out(relation)).await?,
                    };
                    if let Some(Layout { schema, .. }) = layout {
                        batch.records.push(Record {
                            schema: schema.clone(),
                            provenance,
                            value: Row::new(Bytes::new(), vec![Slot::UNKNOWN; schema.fields.len()]),
                            old: None,
                        });
                    }
                }
            }
            Message::Other => {}
        }
        Ok(())
    }

    /// Changes to other tables count too, so that a new route does not renumber a replay.
    fn provenance(&mut self, operation: Operation) -> Result<Provenance, Malformed> {
        let transaction = self.transaction.clone().filter(|_| self.is_open);
        let ordinal = self.changes;
        self.changes += 1;
        Ok(Provenance::Stream {
            operation,
            transaction: transaction.ok_or(Malformed)?,
            ordinal,
        })
    }
}

type Slots = Box<[Slot]>;

/// A record's value and old value.
fn rows(change: Change<'_>, layout: &Layout) -> Result<(Slots, Option<Slots>), Malformed> {
    let Rows { mut old, mut new } = change.rows(&layout.places, layout.schema.fields.len())?;
    if let Some(old) = &mut old {
        for (new, old) in new.iter_mut().flatten().zip(&*old) {
            // A value that is left out for being large and unchanged is never NULL.
            if *new == Slot::UNKNOWN && *old != Slot::NULL {
                *new = *old;
            }
        }
        for place in &layout.outside_identity {
            old[*place] = Slot::UNKNOWN;
        }
    }
    match new {
        Some(new) => Ok((new, old)),
        None => Ok((old.ok_or(Malformed)?, None)),
    }
}
