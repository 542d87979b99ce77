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
mod literal;
mod number;
mod range;
mod text;
mod time;

#[cfg(test)]
mod tests;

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
    #[error("GeoJSON has no curves; store the result of ST_CurveToLine, or exclude the column")]
    Curve,
    #[error("the geometry nests more than {} collections", geometry::MAX_DEPTH)]
    DeepGeometry,
    #[error(
        "the sparse vector has more than {} dimensions; exclude the column",
        number::MAX_DIMENSIONS
    )]
    WideVector,
}

type Result<T = ()> = std::result::Result<T, ConvertError>;

/// Appends one JSON value with no line break in it, or nothing if it fails.
///
/// `nulled` counts the NaNs and infinities that became null.
#[inline]
pub fn write_json(kind: &FieldType, text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    let start = out.len();
    write_value(kind, text, out, nulled).inspect_err(|_| out.truncate(start))
}

fn write_value(kind: &FieldType, text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    use FieldType::*;
    match kind {
        Boolean => write_boolean(text, out),
        Int16 | Int32 | Int64 | Float32 | Float64 | Decimal => number::write(text, out, nulled),
        Money { scale } => number::write_money(text, *scale, out),
        Text | Keyword => text::write(text, out),
        Instant | LocalTimestamp | Date => time::write(kind, text, out, nulled),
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
        Geometry { .. } => geometry::write_ewkb(text, out, nulled),
        Vector => number::write_vector(text, out, nulled),
        SparseVector => number::write_sparse_vector(text, out, nulled),
        Built(_) if text.starts_with(b"!") => Err(ConvertError::Invalid("embed")),
        Built(_) => {
            out.extend_from_slice(text);
            Ok(())
        }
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

/// Stands in for a NaN or an infinity, which JSON cannot spell.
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
