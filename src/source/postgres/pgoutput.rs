//! Decodes the replication stream: the walsender's envelope, and pgoutput's protocol 1 inside it.

use std::ops::Range;

use chrono::{DateTime, Utc};

use super::catalog::RelationColumn;
use crate::record::{Operation, Position, Slot, Transaction};

/// Postgres counts microseconds from the year 2000.
pub const EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the server sent a malformed replication message")]
pub struct Malformed;

type Result<T> = std::result::Result<T, Malformed>;

#[derive(Debug)]
pub enum Envelope<'a> {
    Data {
        /// In microseconds since 1970, by the server's clock.
        sent_at: i64,
        message: Message<'a>,
    },
    Keepalive {
        /// How far the server has read its log.
        position: Position,
        wants_reply: bool,
    },
}

#[derive(Debug)]
pub enum Message<'a> {
    Begin(Transaction),
    Commit {
        end: Position,
    },
    Relation(Relation),
    Change(Change<'a>),
    Truncate {
        relations: Vec<u32>,
    },
    /// Says nothing that a record needs.
    Other,
}

/// The columns that a table's changes hold from here on.
#[derive(Debug)]
pub struct Relation {
    pub oid: u32,
    pub columns: Vec<RelationColumn>,
}

/// An insert, update or delete whose rows are read only on demand.
#[derive(Debug)]
pub struct Change<'a> {
    pub operation: Operation,
    pub relation: u32,
    rows: Reader<'a>,
}

/// The cells of a change's rows, as places in the buffer that it was decoded from.
#[derive(Debug, PartialEq, Eq)]
pub struct Rows {
    pub old: Option<Box<[Slot]>>,
    pub new: Option<Box<[Slot]>>,
}

/// Decodes the CopyData body at `buffer[body]`.
pub fn decode(buffer: &[u8], body: Range<usize>) -> Result<Envelope<'_>> {
    let mut reader = Reader {
        rest: buffer.get(body.clone()).ok_or(Malformed)?,
        end: body.end,
    };
    match reader.byte()? {
        b'w' => {
            let _positions = reader.take(16)?;
            Ok(Envelope::Data {
                sent_at: reader.micros()?,
                message: message(reader)?,
            })
        }
        b'k' => {
            let (position, _sent_at) = (reader.position()?, reader.micros()?);
            Ok(Envelope::Keepalive {
                position,
                wants_reply: reader.byte()? != 0,
            })
        }
        _ => Err(Malformed),
    }
}

fn message(mut reader: Reader<'_>) -> Result<Message<'_>> {
    let operation = match reader.byte()? {
        b'I' => Operation::Create,
        b'U' => Operation::Update,
        b'D' => Operation::Delete,
        b'B' => {
            return Ok(Message::Begin(Transaction {
                commit: reader.position()?,
                committed_at: DateTime::<Utc>::from_timestamp_micros(reader.micros()?)
                    .ok_or(Malformed)?,
                xid: reader.u32()?,
            }));
        }
        b'C' => {
            let (_flags, _commit) = (reader.byte()?, reader.position()?);
            return reader.position().map(|end| Message::Commit { end });
        }
        b'R' => return relation(reader).map(Message::Relation),
        b'T' => {
            let (count, _options) = (reader.u32()?, reader.byte()?);
            let relations = (0..count).map(|_| reader.u32()).collect::<Result<_>>()?;
            return Ok(Message::Truncate { relations });
        }
        // Origin, Type, Message, and a Stream Abort that Postgres 18 can send under protocol 1.
        b'O' | b'Y' | b'M' | b'A' => return Ok(Message::Other),
        _ => return Err(Malformed),
    };
    Ok(Message::Change(Change {
        operation,
        relation: reader.u32()?,
        rows: reader,
    }))
}

fn relation(mut reader: Reader<'_>) -> Result<Relation> {
    let oid = reader.u32()?;
    let (_schema, _table, _identity) = (reader.name()?, reader.name()?, reader.byte()?);
    let columns = (0..reader.u16()?).map(|_| {
        Ok(RelationColumn {
            in_identity: reader.byte()? & 1 != 0,
            name: String::from_utf8_lossy(reader.name()?).into_owned(),
            type_oid: reader.u32()?,
            type_modifier: reader.u32()?.cast_signed(),
        })
    });
    Ok(Relation {
        oid,
        columns: columns.collect::<Result<_>>()?,
    })
}

impl Change<'_> {
    /// Reads rows of `width` cells, with the nth column that was sent at `places[n]`.
    pub fn rows(mut self, places: &[usize], width: usize) -> Result<Rows> {
        let mut row = |tags: &[u8]| match self.rows.rest.first() {
            Some(tag) if tags.contains(tag) => self.rows.row(places, width).map(Some),
            _ => Ok(None),
        };
        let (old, new) = (row(b"KO")?, row(b"N")?);
        match (self.operation, &old, &new) {
            (Operation::Create, None, Some(_))
            | (Operation::Update, _, Some(_))
            | (Operation::Delete, Some(_), None) => Ok(Rows { old, new }),
            _ => Err(Malformed),
        }
    }
}

#[derive(Debug)]
struct Reader<'a> {
    rest: &'a [u8],
    /// Where `rest` ends in the buffer.
    end: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..length).ok_or(Malformed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Malformed)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn byte(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn position(&mut self) -> Result<Position> {
        self.array().map(u64::from_be_bytes).map(Position)
    }

    fn micros(&mut self) -> Result<i64> {
        Ok(i64::from_be_bytes(self.array()?).saturating_add(EPOCH_MICROS))
    }

    fn name(&mut self) -> Result<&'a [u8]> {
        let name = self.take(memchr::memchr(0, self.rest).ok_or(Malformed)?)?;
        self.byte()?;
        Ok(name)
    }

    fn row(&mut self, places: &[usize], width: usize) -> Result<Box<[Slot]>> {
        let (_tag, count) = (self.byte()?, self.u16()?);
        if usize::from(count) != places.len() {
            return Err(Malformed);
        }
        let mut slots = vec![Slot::UNKNOWN; width].into_boxed_slice();
        for place in places {
            *slots.get_mut(*place).ok_or(Malformed)? = match self.byte()? {
                b't' => {
                    let length = self.u32()? as usize;
                    let start = self.end - self.rest.len();
                    self.take(length)?;
                    Slot::text(start..start + length)
                }
                b'n' => Slot::NULL,
                b'u' => Slot::UNKNOWN,
                _ => return Err(Malformed),
            };
        }
        Ok(slots)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::record::Row;

    const MESSAGES: [&[u8]; 7] = [
        b"B\0\0\0\x01\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\x03\0",
        b"C\0\0\0\0\x01\0\0\0\x02\0\0\0\x01\0\0\0\x30\0\0\0\0\0\0\0\x01",
        b"R\0\0\0\x07public\0t\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff",
        b"I\0\0\0\x07N\0\x02t\0\0\0\x011n",
        b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0222u",
        b"D\0\0\0\x07O\0\x02t\0\0\0\x011t\0\0\0\0",
        b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08",
    ];

    fn enveloped(message: &[u8]) -> Vec<u8> {
        [b"w".as_slice(), &[0; 24], message].concat()
    }

    fn decoded(buffer: &[u8]) -> Result<Message<'_>> {
        match decode(buffer, 0..buffer.len())? {
            Envelope::Data { message, .. } => Ok(message),
            Envelope::Keepalive { .. } => Ok(Message::Other),
        }
    }

    #[test]
    fn a_transaction_is_named_by_its_commit_and_confirmed_by_its_end() {
        let (begin, commit) = (enveloped(MESSAGES[0]), enveloped(MESSAGES[1]));
        let (Ok(Message::Begin(begin)), Ok(Message::Commit { end })) =
            (decoded(&begin), decoded(&commit))
        else {
            panic!("not a transaction");
        };
        assert_eq!(
            format!(
                "{} {} {} {end}",
                begin.xid, begin.committed_at, begin.commit
            ),
            "768 2000-01-01 00:00:00.000001 UTC 1/2 1/30"
        );
    }

    #[test]
    fn cells_land_in_their_places_and_the_rest_are_unknown() {
        let buffer = enveloped(MESSAGES[4]);
        let Ok(Message::Change(change)) = decoded(&buffer) else {
            panic!("not a change");
        };
        let rows = Rows {
            old: Some([Slot::NULL, Slot::UNKNOWN, Slot::text(38..39)].into()),
            new: Some([Slot::UNKNOWN, Slot::UNKNOWN, Slot::text(48..50)].into()),
        };
        assert_eq!(change.rows(&[2, 0], 3), Ok(rows));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_messages_neither_panic_nor_point_outside_the_buffer(
            message in select(&MESSAGES[..]),
            damage in prop::collection::vec(any::<(Index, u8)>(), 0..4),
            cut in prop::option::of(any::<Index>()),
        ) {
            let mut buffer = enveloped(message);
            for (place, byte) in damage {
                *place.get_mut(&mut buffer) = byte;
            }
            buffer.truncate(cut.map_or(buffer.len(), |cut| cut.index(buffer.len())));
            if let Ok(Message::Change(change)) = decoded(&buffer)
                && let Ok(Rows { old, new }) = change.rows(&[0, 1], 2)
            {
                for slots in [old, new].into_iter().flatten() {
                    prop_assert_eq!(Row::new(buffer.clone().into(), slots).cells().count(), 2);
                }
            }
        }
    }
}
