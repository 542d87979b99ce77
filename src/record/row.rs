//! A row: one cell for each field of its schema, as slices of the buffer it was read into.

use std::ops::Range;

use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell<'a> {
    /// The value as its source spells it; the field's type says how to read it.
    Text(&'a [u8]),
    Null,
    /// The record has no such field.
    Absent,
    /// The row has a value that the source did not send: an unchanged large value, a generated
    /// column, or a column outside the replica identity.
    Unknown,
}

/// Where a cell lies in its row's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot {
    start: u32,
    length: u32,
}

impl Slot {
    pub const NULL: Self = Self {
        start: 0,
        length: u32::MAX,
    };
    pub const ABSENT: Self = Self {
        start: 1,
        length: u32::MAX,
    };
    pub const UNKNOWN: Self = Self {
        start: 2,
        length: u32::MAX,
    };

    /// Sources refuse rows of 4 GiB and more, so the range fits.
    #[inline]
    pub fn text(range: Range<usize>) -> Self {
        Self {
            start: range.start as u32,
            length: range.len() as u32,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Row {
    buffer: Bytes,
    slots: Box<[Slot]>,
}

impl Row {
    #[inline]
    pub fn new(buffer: Bytes, slots: impl Into<Box<[Slot]>>) -> Self {
        Self {
            buffer,
            slots: slots.into(),
        }
    }

    /// Copies cells into a row of its own, away from the hot path.
    pub fn from_cells<'a>(cells: impl IntoIterator<Item = Cell<'a>>) -> Self {
        let mut buffer = Vec::new();
        let slot = |cell| match cell {
            Cell::Text(text) => {
                buffer.extend_from_slice(text);
                Slot::text(buffer.len() - text.len()..buffer.len())
            }
            Cell::Null => Slot::NULL,
            Cell::Absent => Slot::ABSENT,
            Cell::Unknown => Slot::UNKNOWN,
        };
        let slots: Box<[Slot]> = cells.into_iter().map(slot).collect();
        Self::new(buffer.into(), slots)
    }

    #[inline]
    pub fn cell(&self, field: usize) -> Cell<'_> {
        match self.slots.get(field).copied() {
            Some(Slot::NULL) => Cell::Null,
            Some(Slot::UNKNOWN) => Cell::Unknown,
            Some(Slot::ABSENT) | None => Cell::Absent,
            Some(Slot { start, length }) => {
                Cell::Text(&self.buffer[start as usize..][..length as usize])
            }
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        (0..self.slots.len()).map(|field| self.cell(field))
    }

    /// Whether the source sent every cell.
    pub fn is_whole(&self) -> bool {
        !self.slots.contains(&Slot::UNKNOWN)
    }

    /// A row from the stream has no cells for its route's embeds.
    pub fn knows(&self, fields: &[usize]) -> bool {
        fields.iter().all(|field| {
            self.slots
                .get(*field)
                .is_some_and(|it| *it != Slot::UNKNOWN)
        })
    }

    pub fn text_bytes(&self) -> usize {
        self.slots
            .iter()
            .filter(|slot| slot.length != u32::MAX)
            .map(|slot| slot.length as usize)
            .sum()
    }

    /// The memory that the row takes beside its buffer.
    pub fn overhead(&self) -> usize {
        size_of_val(&*self.slots)
    }
}
