//! Numbers, money and vectors, with their digits untouched.

use super::FieldType::{self, Float32};
use super::{ConvertError, Result, infinity, separate, write_counted_null};

/// A sparse vector is written in full, and Postgres allows one of a billion zeros.
const MAX_DIMENSIONS: usize = 1_000_000;

#[inline]
pub(super) fn write(kind: &FieldType, text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    if is_json(text) {
        out.extend_from_slice(text);
    } else if text == b"NaN" {
        write_counted_null(out, nulled);
    } else if is_not_finite(text) {
        out.extend_from_slice(infinity::stand_in(kind, text.starts_with(b"-")).as_bytes());
    } else {
        return Err(ConvertError::Invalid("number"));
    }
    Ok(())
}

#[inline]
pub fn is_json(text: &[u8]) -> bool {
    after_number(text).is_some_and(<[u8]>::is_empty)
}

pub(super) fn is_not_finite(text: &[u8]) -> bool {
    matches!(text, b"NaN" | b"Infinity" | b"-Infinity")
}

/// What follows the JSON number that `text` starts with.
#[inline]
fn after_number(text: &[u8]) -> Option<&[u8]> {
    let mut rest = match text.strip_prefix(b"-").unwrap_or(text) {
        [b'0', rest @ ..] => rest,
        whole => after_digits(whole)?,
    };
    if let [b'.', fraction @ ..] = rest {
        rest = after_digits(fraction)?;
    }
    match rest {
        [b'e' | b'E', b'+' | b'-', power @ ..] | [b'e' | b'E', power @ ..] => after_digits(power),
        _ => Some(rest),
    }
}

#[inline]
fn after_digits(text: &[u8]) -> Option<&[u8]> {
    let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then(|| &text[count..])
}

/// The digits of `-$1,234.56` count the currency's smallest unit, wherever the point stands.
pub(super) fn write_money(text: &[u8], scale: u8, out: &mut Vec<u8>) -> Result {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let units = smallest_units(unsigned).ok_or(ConvertError::Invalid("amount of money"))?;
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(units).as_bytes();
    let scale = usize::from(scale);
    let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
    if unsigned.len() < text.len() {
        out.push(b'-');
    }
    out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
    if scale > 0 {
        out.push(b'.');
        out.extend(std::iter::repeat_n(b'0', scale - fraction.len()));
        out.extend_from_slice(fraction);
    }
    Ok(())
}

fn smallest_units(amount: &[u8]) -> Option<u64> {
    let [b'$', whole @ .., b'.', tens, ones] = amount else {
        return None;
    };
    let whole = whole.iter().filter(|byte| **byte != b',');
    whole.chain([tens, ones]).try_fold(0u64, |units, byte| {
        let digit = char::from(*byte).to_digit(10)?;
        units.checked_mul(10)?.checked_add(digit.into())
    })
}

pub(super) fn write_vector(text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    let [b'[', elements @ .., b']'] = text else {
        return Err(ConvertError::Invalid("vector"));
    };
    out.push(b'[');
    for element in elements.split(|byte| *byte == b',') {
        separate(out);
        write(&Float32, element, out, nulled)?;
    }
    out.push(b']');
    Ok(())
}

/// Turns `{1:1.5,3:2}/4` into `[1.5,0,2,0]`.
pub(super) fn write_sparse_vector(text: &[u8], out: &mut Vec<u8>, nulled: &mut u64) -> Result {
    const INVALID: ConvertError = ConvertError::Invalid("sparse vector");
    let (entries, dimensions) = str::from_utf8(text)
        .ok()
        .and_then(|text| text.strip_prefix('{')?.split_once("}/"))
        .ok_or(INVALID)?;
    let dimensions: usize = dimensions.parse().map_err(|_| INVALID)?;
    if dimensions > MAX_DIMENSIONS {
        return Err(ConvertError::NoForm);
    }
    let write_zeros = |count: usize, out: &mut Vec<u8>| {
        for _ in 0..count {
            separate(out);
            out.push(b'0');
        }
    };
    let mut written = 0;
    out.push(b'[');
    for entry in entries.split_terminator(',') {
        let (place, element) = entry.split_once(':').ok_or(INVALID)?;
        let place: usize = place.parse().map_err(|_| INVALID)?;
        if place <= written || place > dimensions {
            return Err(INVALID);
        }
        write_zeros(place - written - 1, out);
        separate(out);
        write(&Float32, element.as_bytes(), out, nulled)?;
        written = place;
    }
    write_zeros(dimensions - written, out);
    out.push(b']');
    Ok(())
}
