//! The one converter: a cell's text to JSON, by its field's type.
//!
//! The text is what Postgres prints with `DateStyle=ISO`, `TimeZone=UTC`, `IntervalStyle=iso_8601`,
//! `extra_float_digits=3`, `bytea_output=hex` and `lc_monetary=C`. It goes straight into the
//! output, so no value passes through a type that could round it or refuse it.
//!
//! A stray quote or newline would corrupt every later action of a bulk request, so no text is
//! copied unchecked. `whatever_the_text_the_output_is_one_line_of_json` guards that.

mod container;
mod geometry;
pub mod infinity;
mod literal;
mod number;
mod range;
mod text;
mod time;

#[cfg(test)]
mod tests;

pub use number::is_json as is_number;
pub use text::write_string;
pub use time::read_time;

use super::FieldType;

/// Why a cell has no JSON form. It never holds the cell's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConvertError {
    #[error("the text is not valid UTF-8")]
    NotUtf8,
    #[error("the value is not a valid {0}")]
    Invalid(&'static str),
    #[error("the value does not have its composite type's attributes; was the type altered?")]
    OtherAttributes,
    #[error("the year is too far from today to compute with")]
    DistantYear,
    /// A curve, collections that nest too deep, or a sparse vector that is too wide to write in full.
    /// Such a value is written as its text, so this never leaves the converter.
    #[error("the value has no JSON form")]
    NoForm,
}

type Result<T = ()> = std::result::Result<T, ConvertError>;

/// Appends one JSON value with no line break in it, or nothing if it fails.
///
/// `nulled` counts the values that became null, such as NaN.
#[inline]
pub fn write_json(kind: &FieldType, text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    let start = out.len();
    write_value(kind, text, out, nulled).inspect_err(|_| out.truncate(start))
}

fn write_value(kind: &FieldType, text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    use FieldType::*;
    match kind {
        Boolean => write_boolean(text, out),
        Int16 | Int32 | Int64 | Float32 | Float64 | Decimal(_) => {
            number::write(kind, text, out, nulled)
        }
        Money { scale } => number::write_money(text, *scale, out),
        Text | Keyword => text::write(text, out),
        Instant | LocalTimestamp | Date => time::write(kind, text, out),
        Bytes => text::write_base64(text, out),
        Json => text::write_json(text, out),
        Hstore => container::write_hstore(text, out),
        Composite(attributes) => container::write_composite(attributes, text, out, nulled),
        Array { element, delimiter } => {
            container::write_array(element, *delimiter, text, out, nulled)
        }
        Range(bound) => range::write(bound, text, out, nulled),
        Multirange(bound) => range::write_multirange(bound, text, out, nulled),
        Point => geometry::write_point(text, out, nulled),
        Geometry(column) => or_text(text, out, |out| {
            geometry::write_ewkb(*column, text, out, nulled)
        }),
        Vector { .. } => number::write_vector(text, out, nulled),
        SparseVector => or_text(text, out, |out| {
            number::write_sparse_vector(text, out, nulled)
        }),
        Built(_) if text.starts_with(b"!") => Err(ConvertError::Invalid("embed")),
        Built(_) => {
            out.extend_from_slice(text);
            Ok(())
        }
    }
}

/// Opens the object that holds the text of a value with no JSON form. No mapping of the value's type
/// takes that object, so it is never indexed as something else.
pub const AS_TEXT: &[u8] = br#"{"postgres_text":"#;

fn or_text(text: &[u8], out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> Result) -> Result {
    let start = out.len();
    match write(out) {
        Err(ConvertError::NoForm) => {
            out.truncate(start);
            out.extend_from_slice(AS_TEXT);
            text::write(text, out)?;
            out.push(b'}');
            Ok(())
        }
        outcome => outcome,
    }
}

fn write_boolean(text: &[u8], out: &mut Vec<u8>) -> Result {
    match text {
        b"t" => out.extend_from_slice(b"true"),
        b"f" => out.extend_from_slice(b"false"),
        _ => return Err(ConvertError::Invalid("boolean")),
    }
    Ok(())
}

const NULL: &[u8] = b"null";

/// Stands in for what neither JSON nor a search has, such as NaN.
fn write_counted_null(out: &mut Vec<u8>, nulled: &mut u64) {
    out.extend_from_slice(NULL);
    *nulled += 1;
}

/// Writes the comma before a member of an open array or object, unless it is the first.
fn separate(out: &mut Vec<u8>) {
    if !matches!(out.last(), Some(b'[' | b'{')) {
        out.push(b',');
    }
}
