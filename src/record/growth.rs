//! What a record's document takes beyond its text, so that a batch can be cut before it is rendered.
//!
//! Most values grow by a small factor. A sparse vector is written in full: `{}/1000000` takes 2 MB.

use super::{Batch, Cell, FieldType, Record, Schema};

/// `0,` for each dimension.
const BYTES_PER_DIMENSION: usize = 2;
/// The stream's batches are cut after so much.
const MOST_GROWTH: usize = 1 << 20;

/// The fields of a schema that can hold sparse vectors.
pub struct Growth(Vec<usize>);

impl Growth {
    pub fn of(schema: &Schema) -> Self {
        let fields = 0..schema.fields.len();
        Self(
            fields
                .filter(|it| grows(&schema.fields[*it].kind))
                .collect(),
        )
    }

    /// `text` is a row in any notation. Other cells that look like vectors only overstate it.
    pub fn of_text(&self, text: &[u8]) -> usize {
        match self.0.is_empty() {
            true => 0,
            false => dimensions(text) * BYTES_PER_DIMENSION,
        }
    }

    fn of_record(&self, record: &Record) -> usize {
        let of_field = |field: &usize| match record.value.cell(*field) {
            Cell::Text(text) => self.of_text(text),
            _ => 0,
        };
        self.0.iter().map(of_field).sum()
    }
}

fn grows(kind: &FieldType) -> bool {
    match kind {
        FieldType::SparseVector => true,
        FieldType::Array { element, .. } => grows(element),
        FieldType::Composite(attributes) => attributes.iter().any(|(_, kind)| grows(kind)),
        _ => false,
    }
}

/// Of all the vectors in the text.
fn dimensions(text: &[u8]) -> usize {
    let number_at = |start: usize| {
        let digits = text[start + 2..]
            .iter()
            .take_while(|it| it.is_ascii_digit());
        (digits.take(10)).fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
    };
    memchr::memmem::find_iter(text, b"}/").map(number_at).sum()
}

/// The growth of each record that has any, with its place.
pub fn growths(records: &[Record]) -> impl Iterator<Item = (usize, usize)> {
    let mut start = 0;
    let runs = records.chunk_by(|one, next| one.schema.id() == next.schema.id());
    runs.flat_map(move |run| {
        let growth = Growth::of(&run[0].schema);
        let places = start..start + if growth.0.is_empty() { 0 } else { run.len() };
        start += run.len();
        places.map(move |place| (place, growth.of_record(&records[place])))
    })
}

impl Batch {
    /// Takes out the records after the one with which the batch has grown too much. The position
    /// goes with them, as it is reached only at the end.
    pub fn split_off_growth(&mut self) -> Option<Self> {
        let mut total = 0;
        let (last, _) = growths(&self.records).find(|(_, bytes)| {
            total += bytes;
            total > MOST_GROWTH
        })?;
        let rest = self.records.split_off(last + 1);
        self.records.shrink_to_fit();
        (!rest.is_empty()).then(|| Self {
            records: rest,
            pinned_bytes: self.pinned_bytes,
            position: self.position.take(),
        })
    }
}
