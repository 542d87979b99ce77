//! What the cluster's plain types make of a JSON value.

use std::fmt::LowerExp;
use std::str::FromStr;

use chrono::{NaiveDate, NaiveTime};
use compact_str::format_compact;
use serde_json::Value;

use crate::record::convert::is_number;

/// What dynamic mapping gives a date such as `2026/01/31`.
pub(super) const SLASHED_FORMAT: &str = "yyyy/MM/dd HH:mm:ss||yyyy/MM/dd||epoch_millis";
/// A `double` tells all decimals of so many digits apart.
pub(in crate::target::index) const DOUBLE_DIGITS: usize = 15;
const FLOAT_DIGITS: usize = 6;
/// The cluster's JSON parser reads no longer number.
pub(super) const LONGEST_NUMBER: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scalar {
    Boolean,
    Integer {
        least: i128,
        most: i128,
    },
    Float,
    Double,
    Date(DateStyle),
    Text,
    /// A date or a number in a form that only the user chooses.
    Custom,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DateStyle {
    Iso,
    Slashed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Exact,
    Rounded,
    /// The fraction is dropped.
    Truncated,
    AsText,
    /// Refused, or taken for something else.
    Unfit,
}

impl Scalar {
    pub const LONG: Self = Self::signed(64);

    const fn signed(bits: u32) -> Self {
        Self::Integer {
            least: -(1 << (bits - 1)),
            most: (1 << (bits - 1)) - 1,
        }
    }

    pub fn of(mapping: &Value) -> Option<Self> {
        Some(match mapping["type"].as_str()? {
            "boolean" => Self::Boolean,
            "byte" => Self::signed(8),
            "short" => Self::signed(16),
            "integer" => Self::signed(32),
            "long" => Self::LONG,
            "unsigned_long" => Self::Integer {
                least: 0,
                most: u64::MAX.into(),
            },
            "float" => Self::Float,
            "double" => Self::Double,
            "text" | "keyword" | "string" => Self::Text,
            "date" => match mapping["format"].as_str() {
                None => Self::Date(DateStyle::Iso),
                Some(format) if format.contains("date_optional_time") => Self::Date(DateStyle::Iso),
                Some(SLASHED_FORMAT) => Self::Date(DateStyle::Slashed),
                Some(_) => Self::Custom,
            },
            "date_nanos" | "half_float" | "scaled_float" => Self::Custom,
            _ => return None,
        })
    }

    /// For a value that is neither null nor an array.
    pub fn judge(self, json: &[u8]) -> Verdict {
        // The cluster reads a number or a boolean from a string too.
        let (text, is_string) = match json {
            [b'"', text @ .., b'"'] => (text, true),
            [b'{', ..] => return Verdict::Unfit,
            _ => (json, false),
        };
        let number = || {
            str::from_utf8(text)
                .ok()
                .filter(|it| it.len() <= LONGEST_NUMBER && is_number(text))
        };
        let verdict = match self {
            Self::Custom => Some(Verdict::Exact),
            Self::Text if is_string || matches!(text, b"true" | b"false") => Some(Verdict::Exact),
            Self::Text => number().map(|_| Verdict::AsText),
            Self::Boolean => matches!(text, b"true" | b"false").then_some(Verdict::Exact),
            Self::Integer { least, most } => number().and_then(|it| as_integer(it, least, most)),
            Self::Float => number().and_then(|it| as_float::<f32>(it, FLOAT_DIGITS)),
            Self::Double => number().and_then(|it| as_float::<f64>(it, DOUBLE_DIGITS)),
            Self::Date(style) => (date_style(text) == Some(style)).then_some(Verdict::Exact),
        };
        verdict.unwrap_or(Verdict::Unfit)
    }
}

fn as_integer(number: &str, least: i128, most: i128) -> Option<Verdict> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (whole, is_whole) = match number.contains(['e', 'E']) {
        false => (whole.parse().ok()?, fraction.bytes().all(|it| it == b'0')),
        true => {
            let value: f64 = number.parse().ok()?;
            (value as i128, value.fract() == 0.0)
        }
    };
    (least..=most).contains(&whole).then_some(match is_whole {
        true => Verdict::Exact,
        false => Verdict::Truncated,
    })
}

fn as_float<F>(number: &str, safe_digits: usize) -> Option<Verdict>
where
    F: FromStr + LowerExp + Into<f64> + Copy,
{
    if number.len() <= safe_digits && !number.contains(['e', 'E']) {
        return Some(Verdict::Exact);
    }
    let value: F = number
        .parse()
        .ok()
        .filter(|it: &F| (*it).into().is_finite())?;
    let spells = |text: &str| significant_digits(text).eq(significant_digits(number));
    // Not every program prints the shortest digits that give its float back.
    let decimals = significant_digits(number).count().saturating_sub(1);
    let is_exact = spells(&format_compact!("{value:e}"))
        || decimals <= safe_digits + 2 && spells(&format_compact!("{value:.decimals$e}"));
    Some(if is_exact {
        Verdict::Exact
    } else {
        Verdict::Rounded
    })
}

fn significant_digits(number: &str) -> impl Iterator<Item = u8> {
    let mantissa = number.split(['e', 'E']).next().unwrap_or(number);
    let digits = mantissa.trim_matches(['-', '0', '.']);
    digits.bytes().filter(u8::is_ascii_digit)
}

/// The date format, of those that dynamic mapping knows, that reads the text.
pub(super) fn date_style(text: &[u8]) -> Option<DateStyle> {
    let mut text = Reader(text);
    let (year, is_signed) = match () {
        () if text.eat(b"+") => (text.digits(5, 8)?, true),
        () if text.eat(b"-") => (text.digits(4, 8)?, true),
        () => (text.digits(4, 4)?, false),
    };
    let (style, between) = match text.0.first()? {
        b'-' => (DateStyle::Iso, b"-"),
        b'/' if !is_signed => (DateStyle::Slashed, b"/"),
        _ => return None,
    };
    let is_iso = style == DateStyle::Iso;
    let month = text.pair_after(between)?;
    let day = match text.0 {
        [] if is_iso => 1,
        _ => text.pair_after(between)?,
    };
    // Leap years repeat every 400, and chrono's years end before Postgres's.
    NaiveDate::from_ymd_opt((year % 400).cast_signed(), month, day)?;
    if !text.0.is_empty() {
        let hour = text.pair_after(if is_iso { b"T" } else { b" " })?;
        let (minute, second) = (text.pair_after(b":"), text.pair_after(b":"));
        NaiveTime::from_hms_opt(hour, minute.unwrap_or(0), second.unwrap_or(0))?;
        match is_iso {
            true => text.fraction_and_zone(second.is_some())?,
            false => second.map(drop)?,
        }
    }
    text.0.is_empty().then_some(style)
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn eat(&mut self, prefix: &[u8]) -> bool {
        let rest = self.0.strip_prefix(prefix);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn digits(&mut self, least: usize, most: usize) -> Option<u32> {
        let count = self
            .0
            .iter()
            .take(most)
            .take_while(|it| it.is_ascii_digit())
            .count();
        let digits = self.0.split_off(..count).filter(|_| count >= least)?;
        str::from_utf8(digits).ok()?.parse().ok()
    }

    /// Reads nothing unless both are there.
    fn pair_after(&mut self, prefix: &[u8]) -> Option<u32> {
        let mut rest = Self(self.0.strip_prefix(prefix)?);
        let pair = rest.digits(2, 2)?;
        *self = rest;
        Some(pair)
    }

    fn fraction_and_zone(&mut self, has_seconds: bool) -> Option<()> {
        if has_seconds && self.eat(b".") {
            self.digits(1, 9)?;
        }
        if !self.eat(b"Z") && (self.eat(b"+") || self.eat(b"-")) {
            let hours = self.digits(2, 2)?;
            let minutes = self.pair_after(b":").or_else(|| self.pair_after(b""));
            return (hours < 18 && minutes.unwrap_or(0) < 60).then_some(());
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    #[test]
    fn a_number_is_exact_only_if_a_search_can_tell_it_from_its_neighbours() {
        for (scalar, json, verdict) in [
            (Scalar::LONG, "-9223372036854775808", Exact),
            (Scalar::LONG, "9223372036854775808", Unfit),
            (Scalar::LONG, "4.00", Exact),
            (Scalar::LONG, "4.7", Truncated),
            (Scalar::LONG, "1e400", Unfit),
            (Scalar::LONG, r#""12""#, Exact),
            (Scalar::Double, r#""""#, Unfit),
            (Scalar::Double, "0.30000000000000004", Exact),
            (Scalar::Double, "0.10000000000000001", Exact),
            (Scalar::Double, "9007199254740993", Rounded),
            (Scalar::Double, "1e-400", Rounded),
            (Scalar::Double, "1e400", Unfit),
            (Scalar::Float, "16777217", Rounded),
            (Scalar::Text, "5", AsText),
        ] {
            assert_eq!(scalar.judge(json.as_bytes()), verdict, "{json}");
        }
    }

    #[test]
    fn dates_are_told_from_other_text() {
        let style = |text: &str| date_style(text.as_bytes());
        for text in [
            "2024-02-29",
            "2024-03",
            "-0043-03-15T12:00:00.5Z",
            "2024-03-01T10:00+0100",
        ] {
            assert!(style(text) == Some(DateStyle::Iso), "{text}");
        }
        assert!(style("2024/03/01 10:00:00") == Some(DateStyle::Slashed));
        for text in [
            "",
            "2024",
            "2023-02-29",
            "2024-03-01 10:00:00",
            "2024-03-01T24:00",
            "5551-1234",
        ] {
            assert!(style(text).is_none(), "{text}");
        }
    }
}
