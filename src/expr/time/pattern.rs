//! The patterns of Java's `SimpleDateFormat`, in US English, and how they write a time.

use std::iter::from_fn;

use chrono::{DateTime, Datelike, Days, NaiveDate, Timelike, Utc};

use super::Zone;

const LETTERS: &str = "GyYMLwWDdFEuaHkKhmsSzZX";

pub(super) const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub(super) const WEEKDAYS: [&str; 7] = [
    "Sunday",
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
];

/// A pattern such as `yyyy-MM-dd'T'HH:mm`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatePattern(pub(super) Vec<Piece>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Piece {
    Literal(char),
    /// A letter, and how often it is repeated.
    Field(char, usize),
}

impl DatePattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut pieces = Vec::new();
        let mut quoted = false;
        let mut rest = text.chars().peekable();
        while let Some(character) = rest.next() {
            if character == '\'' && rest.next_if_eq(&'\'').is_none() {
                quoted = !quoted;
            } else if quoted || !character.is_ascii_alphabetic() {
                pieces.push(Piece::Literal(character));
            } else if LETTERS.contains(character) {
                let width = 1 + from_fn(|| rest.next_if_eq(&character)).count();
                if character == 'X' && width > 3 {
                    return Err("a date pattern writes an offset as `X`, `XX` or `XXX`".into());
                }
                pieces.push(Piece::Field(character, width));
            } else {
                return Err(format!(
                    "`{character}` is not a letter of date patterns; put text in quotes: '{character}'"
                ));
            }
        }
        if quoted {
            return Err("a quote in the date pattern is never closed".into());
        }
        Ok(Self(pieces))
    }

    pub(in crate::expr) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(in crate::expr) fn write(&self, time: DateTime<Utc>, zone: Zone) -> String {
        let mut text = String::new();
        for piece in &self.0 {
            match *piece {
                Piece::Literal(character) => text.push(character),
                Piece::Field(letter, width) => text += &field(letter, width, time, zone),
            }
        }
        text
    }
}

fn field(letter: char, width: usize, time: DateTime<Utc>, zone: Zone) -> String {
    let local = zone.local(time);
    let name = |name: &str| if width < 4 { &name[..3] } else { name }.to_owned();
    let year = |date: NaiveDate| {
        if width == 2 {
            date.year_ce().1 % 100
        } else {
            date.year_ce().1
        }
    };
    let weekday = local.weekday().num_days_from_sunday();
    // A week starts on Sunday, and belongs to the year that its Saturday is in.
    let saturday = local
        .date()
        .checked_add_days(Days::new((6 - weekday).into()));
    let saturday = saturday.unwrap_or(local.date());
    let number = match letter {
        'G' => return if local.year_ce().0 { "AD" } else { "BC" }.into(),
        'M' | 'L' if width > 2 => return name(MONTHS[local.month0() as usize]),
        'E' => return name(WEEKDAYS[weekday as usize]),
        'a' => return if local.hour() < 12 { "AM" } else { "PM" }.into(),
        'z' => return zone.name(time, width > 3),
        'Z' | 'X' => return offset(letter, width, zone.offset(time).local_minus_utc() / 60),
        'y' => year(local.date()),
        'Y' => year(saturday),
        'M' | 'L' => local.month(),
        'w' => saturday.ordinal0() / 7 + 1,
        'W' => (local.day0() + 6 - weekday) / 7 + 1,
        'D' => local.ordinal(),
        'd' => local.day(),
        'F' => local.day0() / 7 + 1,
        'u' => local.weekday().number_from_monday(),
        'H' => local.hour(),
        'k' => (local.hour() + 23) % 24 + 1,
        'K' => local.hour() % 12,
        'h' => local.hour12().1,
        'm' => local.minute(),
        's' => local.second(),
        _ => local.nanosecond() / 1_000_000 % 1000,
    };
    let digits = number.to_string();
    "0".repeat(width.saturating_sub(digits.len())) + &digits
}

fn offset(letter: char, width: usize, minutes_east: i32) -> String {
    let sign = if minutes_east < 0 { '-' } else { '+' };
    let (hours, minutes) = (minutes_east.abs() / 60, minutes_east.abs() % 60);
    match (letter, width) {
        ('X', _) if minutes_east == 0 => "Z".into(),
        ('X', 1) => format!("{sign}{hours:02}"),
        ('X', 3) => format!("{sign}{hours:02}:{minutes:02}"),
        _ => format!("{sign}{hours:02}{minutes:02}"),
    }
}
