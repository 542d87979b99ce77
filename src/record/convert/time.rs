//! Dates and timestamps, rewritten as text because Postgres's years go further than chrono's.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime};

use super::{ConvertError, FieldType, Result, infinity};

const INVALID: ConvertError = ConvertError::Invalid("date or timestamp");

/// The pieces of `0044-03-15 10:00:00.5+00 BC`. All but the year are checked text.
struct Parts<'a> {
    /// As ISO 8601 counts: 1 BC is 0.
    year: i32,
    /// `-03-15`
    day: &'a [u8; 6],
    /// `10:00:00`, and the fraction with its point, if any. A date has neither.
    clock: Option<(&'a [u8; 8], &'a [u8])>,
}

impl<'a> Parts<'a> {
    #[inline]
    fn parse(kind: &FieldType, text: &'a [u8]) -> Option<Self> {
        let before_christ = text.strip_suffix(b" BC");
        let text = before_christ.unwrap_or(text);
        let (year, rest) = text.split_at(text.iter().position(|byte| !byte.is_ascii_digit())?);
        let (day, rest) = rest.split_first_chunk()?;
        if !(4..=7).contains(&year.len()) || !has_shape(day, b"-00-00") {
            return None;
        }
        let clock = match kind {
            FieldType::Date if rest.is_empty() => None,
            FieldType::LocalTimestamp => Some(parse_clock(rest)?),
            FieldType::Instant => Some(parse_clock(rest.strip_suffix(b"+00")?)?),
            _ => return None,
        };
        let year = decimal(year).cast_signed();
        Some(Self {
            year: before_christ.map_or(year, |_| 1 - year),
            day,
            clock,
        })
    }
}

#[inline]
fn parse_clock(text: &[u8]) -> Option<(&[u8; 8], &[u8])> {
    let (clock, fraction) = text.strip_prefix(b" ")?.split_first_chunk()?;
    let fraction_fits = match fraction {
        [] => true,
        [b'.', digits @ ..] => {
            (1..=9).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    };
    (fraction_fits && has_shape(clock, b"00:00:00")).then_some((clock, fraction))
}

/// Whether `text` is `shape` with any digit in place of each zero.
#[inline]
fn has_shape<const N: usize>(text: &[u8; N], shape: &[u8; N]) -> bool {
    text.iter().zip(shape).all(|(byte, shape)| match shape {
        b'0' => byte.is_ascii_digit(),
        _ => byte == shape,
    })
}

#[inline]
fn decimal(digits: &[u8]) -> u32 {
    let shift_in = |value, digit: &u8| value * 10 + u32::from(digit - b'0');
    digits.iter().fold(0, shift_in)
}

fn is_infinite(text: &[u8]) -> bool {
    matches!(text, b"infinity" | b"-infinity")
}

pub(super) fn write(kind: &FieldType, text: &[u8], out: &mut Vec<u8>) -> Result {
    if is_infinite(text) {
        out.extend_from_slice(infinity::stand_in(kind, text.starts_with(b"-")).as_bytes());
        return Ok(());
    }
    let parts = Parts::parse(kind, text).ok_or(INVALID)?;
    out.push(b'"');
    write_year(parts.year, out);
    out.extend_from_slice(parts.day);
    if let Some((clock, fraction)) = parts.clock {
        out.push(b'T');
        out.extend_from_slice(clock);
        out.extend_from_slice(fraction);
    }
    if matches!(kind, FieldType::Instant) {
        out.push(b'Z');
    }
    out.push(b'"');
    Ok(())
}

#[inline]
fn write_year(year: i32, out: &mut Vec<u8>) {
    if (0..=9999).contains(&year) {
        out.extend_from_slice(&[1000, 100, 10, 1].map(|unit| b'0' + (year / unit % 10) as u8));
    } else {
        out.extend_from_slice(format!("{year:+05}").as_bytes());
    }
}

/// Reads an `Instant` as UTC, a `LocalTimestamp`, or a `Date` at midnight. An infinity is `None`.
pub fn read_time(kind: &FieldType, text: &[u8]) -> Result<Option<NaiveDateTime>> {
    if is_infinite(text) {
        return Ok(None);
    }
    let Parts { year, day, clock } = Parts::parse(kind, text).ok_or(INVALID)?;
    let date = NaiveDate::from_ymd_opt(year, decimal(&day[1..3]), decimal(&day[4..]));
    let date = date.ok_or_else(|| match NaiveDate::from_yo_opt(year, 1) {
        Some(_) => INVALID,
        None => ConvertError::DistantYear,
    })?;
    let Some((clock, fraction)) = clock else {
        return Ok(Some(date.and_time(NaiveTime::MIN)));
    };
    let [hour, minute, second] = [0, 3, 6].map(|at| decimal(&clock[at..at + 2]));
    let fraction = fraction.get(1..).unwrap_or_default();
    let nanosecond = decimal(fraction) * 10u32.pow(9 - fraction.len() as u32);
    let time = date.and_hms_nano_opt(hour, minute, second, nanosecond);
    time.map(Some).ok_or(INVALID)
}
