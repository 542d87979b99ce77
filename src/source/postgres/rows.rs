//! Reads the text of `COPY ... TO STDOUT` into batches of records.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use memchr::{memchr, memchr2_iter};
use tokio_postgres::CopyOutStream;

use super::catalog::unexpected_answer;
use super::failure::explain;
use crate::error::Result;
use crate::record::{Batch, Growth, Provenance, Record, Row, Schema, Slot};

/// A batch ends with the row that takes it past this size, its records' own memory included.
const BATCH_BYTES: usize = 256 << 10;
/// Spares moving the buffer for a last row of ordinary size.
const SPARE_BYTES: usize = 16 << 10;

/// The rows of one `COPY`, which follow the schema's fields after at most one leading column.
pub struct Rows {
    stream: Option<Pin<Box<CopyOutStream>>>,
    decoder: Decoder,
}

impl Rows {
    /// With `has_place`, the leading column becomes each record's place.
    pub(super) fn new(stream: CopyOutStream, schema: &Arc<Schema>, has_place: bool) -> Self {
        Self {
            stream: Some(Box::pin(stream)),
            decoder: Decoder::new(schema, has_place),
        }
    }

    /// No batch is empty, and none is lost when this is cancelled.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        while let Some(stream) = &mut self.stream
            && !self.decoder.is_full()
        {
            // The server sends each row as one message.
            match stream.next().await {
                Some(Ok(line)) if self.decoder.push(&line) => {}
                Some(Ok(_)) => return Err(unexpected_answer(&self.doing())),
                Some(Err(error)) => return Err(explain(&self.doing(), &error)),
                None => self.stream = None,
            }
        }
        Ok(self.decoder.finish())
    }

    fn doing(&self) -> String {
        format!("read table `{}`", self.decoder.schema.origin)
    }
}

type Place = Option<Box<str>>;

struct Decoder {
    schema: Arc<Schema>,
    has_place: bool,
    buffer: Vec<u8>,
    rows: Vec<(Place, Box<[Slot]>)>,
    growth: Growth,
    /// What the rows will gain as documents.
    grown: usize,
}

impl Decoder {
    fn new(schema: &Arc<Schema>, has_place: bool) -> Self {
        Self {
            schema: Arc::clone(schema),
            has_place,
            buffer: Vec::new(),
            rows: Vec::new(),
            growth: Growth::of(schema),
            grown: 0,
        }
    }

    fn is_full(&self) -> bool {
        let record = size_of::<Record>() + self.schema.fields.len() * size_of::<Slot>();
        self.buffer.len() + self.grown + self.rows.len() * record >= BATCH_BYTES
    }

    /// Whether the line has the columns that it should.
    fn push(&mut self, line: &[u8]) -> bool {
        let Some(mut line) = line.strip_suffix(b"\n") else {
            return false;
        };
        let mut place = None;
        if self.has_place {
            let end = memchr(b'\t', line).unwrap_or(line.len());
            place = Some(String::from_utf8_lossy(&line[..end]).into());
            line = line.get(end + 1..).unwrap_or_default();
        }
        if self.buffer.capacity() == 0 {
            self.buffer
                .reserve_exact(line.len().max(BATCH_BYTES + SPARE_BYTES));
        }
        self.grown += self.growth.of_text(line);
        let offset = self.buffer.len();
        self.buffer.reserve_exact(line.len());
        self.buffer.extend_from_slice(line);

        let width = self.schema.fields.len();
        let mut slots = Vec::with_capacity(width);
        let (mut start, mut is_escaped) = (0, false);
        // A tab inside a value is written `\t`, so each real one ends a cell.
        for at in memchr2_iter(b'\t', b'\\', line) {
            if line[at] == b'\\' {
                is_escaped = true;
            } else {
                slots.push(self.cell(offset + start..offset + at, is_escaped));
                (start, is_escaped) = (at + 1, false);
            }
        }
        if width > 0 {
            slots.push(self.cell(offset + start..offset + line.len(), is_escaped));
        }
        let fits = slots.len() == width;
        self.rows.push((place, slots.into()));
        fits
    }

    #[inline]
    fn cell(&mut self, range: Range<usize>, is_escaped: bool) -> Slot {
        if !is_escaped {
            return Slot::text(range);
        }
        match &mut self.buffer[range.clone()] {
            [b'\\', b'N'] => Slot::NULL,
            text => Slot::text(range.start..range.start + unescape(text)),
        }
    }

    fn finish(&mut self) -> Option<Batch> {
        if self.rows.is_empty() {
            return None;
        }
        self.grown = 0;
        let buffer = Bytes::from(std::mem::take(&mut self.buffer).into_boxed_slice());
        let record = |(place, slots)| Record {
            schema: Arc::clone(&self.schema),
            provenance: Provenance::Copy { place },
            value: Row::new(buffer.clone(), slots),
            old: None,
        };
        Some(Batch {
            records: self.rows.drain(..).map(record).collect(),
            pinned_bytes: buffer.len(),
            position: None,
        })
    }
}

/// Undoes the escapes in place, and returns the new length. The server writes no numeric ones.
fn unescape(text: &mut [u8]) -> usize {
    let (mut read, mut written) = (0, 0);
    while let Some(plain) = memchr(b'\\', &text[read..])
        && let Some(&escaped) = text.get(read + plain + 1)
    {
        text.copy_within(read..read + plain, written);
        text[written + plain] = match escaped {
            b'b' => 0x08,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 0x0B,
            b'f' => 0x0C,
            b'r' => b'\r',
            itself => itself,
        };
        read += plain + 2;
        written += plain + 1;
    }
    text.copy_within(read.., written);
    written + text.len() - read
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Cell::{self, Null, Text};
    use crate::source::postgres::catalog::sketch::Sketch;

    fn decoder(columns: &str, has_place: bool) -> Decoder {
        Decoder::new(&Sketch::of(columns).table().schema, has_place)
    }

    #[test]
    fn nulls_escapes_and_empty_text_are_told_apart() {
        let mut decoder = decoder("a b c", false);
        assert!(decoder.push(b"\\N\t\\\\N\t\n"));
        assert!(decoder.push(b"a\\tb\\nc\\\\\t\\b\\f\\r\\v\t\xff\\\\x00 end\n"));
        let batch = decoder.finish().unwrap();
        let cells: Vec<Vec<Cell>> = batch
            .records
            .iter()
            .map(|it| it.value.cells().collect())
            .collect();
        assert_eq!(cells[0], [Null, Text(b"\\N"), Text(b"")]);
        assert_eq!(
            cells[1],
            [
                Text(b"a\tb\nc\\"),
                Text(b"\x08\x0c\r\x0b"),
                Text(b"\xff\\x00 end")
            ]
        );
        assert!(decoder.finish().is_none());
    }

    #[test]
    fn the_leading_column_is_the_place() {
        let mut decoder = decoder("a", true);
        assert!(decoder.push(b"7:(0,1)\tx\n"));
        let record = decoder.finish().unwrap().records.remove(0);
        assert_eq!(record.value.cell(0), Text(b"x"));
        assert!(
            matches!(record.provenance, Provenance::Copy { place: Some(it) } if &*it == "7:(0,1)")
        );
    }

    #[test]
    fn a_line_of_another_width_is_refused() {
        for line in [&b"1\n"[..], b"1\t2\t3\n", b"1\t2", b"", b"\\\n"] {
            assert!(!decoder("a b", false).push(line));
        }
    }

    #[test]
    fn a_batch_is_bounded_for_empty_rows_and_holds_a_huge_one_alone() {
        let mut decoder = decoder("a", false);
        while !decoder.is_full() {
            assert!(decoder.push(b"\n"));
        }
        assert!(size_of_val(&*decoder.finish().unwrap().records) <= BATCH_BYTES);

        let huge = [vec![b'x'; 4 * BATCH_BYTES], vec![b'\n']].concat();
        assert!(decoder.push(&huge) && decoder.is_full());
        assert_eq!(decoder.finish().unwrap().pinned_bytes, 4 * BATCH_BYTES);
    }
}
