//! Kafka Connect's logical types: the dates, times and decimals that events hold as integers and
//! base64, written as a Postgres source would write them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bigdecimal::BigDecimal;
use bigdecimal::num_bigint::BigInt;
use chrono::{DateTime, NaiveDate};
use foldhash::HashMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Reason;
use super::object::{Object, Value, quoted};

const MILLIS: i64 = 1_000;
const MICROS: i64 = 1_000_000;
const NANOS: i64 = 1_000_000_000;

/// What Debezium sends for the timestamps `infinity` and `-infinity`, whatever the unit.
const INFINITIES: [i64; 2] = [9_223_372_036_825_200_000, -9_223_372_036_832_400_000];

/// More than Postgres's longest numeric takes. Writing the digits costs the square of this.
const MAX_DECIMAL_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
struct ConnectSchema {
    field: Option<String>,
    name: Option<String>,
    parameters: Option<Parameters>,
    fields: Option<Vec<ConnectSchema>>,
    items: Option<Box<ConnectSchema>>,
}

#[derive(Deserialize)]
struct Parameters {
    scale: Option<String>,
}

/// The fields of an event's rows that need decoding.
pub struct LogicalFields(HashMap<String, Logical>);

impl LogicalFields {
    pub fn parse(json: &str) -> Result<Self, Reason> {
        let envelope: ConnectSchema =
            serde_json::from_str(json).map_err(|_| "`schema` is not a Kafka Connect schema")?;
        let fields = (envelope.fields.into_iter().flatten())
            .filter(|row| matches!(row.field.as_deref(), Some("before" | "after")))
            .flat_map(|row| row.fields.unwrap_or_default())
            .filter_map(|field| Some((field.field.clone()?, Logical::of(&field)?)));
        Ok(Self(fields.collect()))
    }

    pub fn decode(&self, row: &mut Object<'_>) -> Result<(), Reason> {
        for member in &mut row.members {
            if let Some((logical, json)) = self.0.get(&*member.name).zip(member.raw()) {
                member.value = Value::Decoded(logical.decode(json).ok_or_else(|| {
                    let name = quoted(&member.name);
                    format!("the field {name} is not of the type that `schema` gives it")
                })?);
            }
        }
        Ok(())
    }
}

enum Logical {
    Date,
    Time { per_second: i64 },
    Timestamp { per_second: i64 },
    Decimal { scale: Option<i32> },
    VariableDecimal,
    Array(Box<Logical>),
}

impl Logical {
    fn of(schema: &ConnectSchema) -> Option<Self> {
        if let Some(items) = &schema.items {
            return Some(Self::Array(Self::of(items)?.into()));
        }
        let (package, name) = schema.name.as_deref()?.rsplit_once('.')?;
        if !package.starts_with("io.debezium.") && package != "org.apache.kafka.connect.data" {
            return None;
        }
        Some(match name {
            "Date" => Self::Date,
            "Time" => Self::Time { per_second: MILLIS },
            "MicroTime" => Self::Time { per_second: MICROS },
            "NanoTime" => Self::Time { per_second: NANOS },
            "Timestamp" => Self::Timestamp { per_second: MILLIS },
            "MicroTimestamp" => Self::Timestamp { per_second: MICROS },
            "NanoTimestamp" => Self::Timestamp { per_second: NANOS },
            "Decimal" => Self::Decimal {
                scale: (schema.parameters.as_ref())
                    .and_then(|parameters| parameters.scale.as_ref()?.parse().ok()),
            },
            "VariableScaleDecimal" => Self::VariableDecimal,
            _ => return None,
        })
    }

    fn decode(&self, json: &str) -> Option<String> {
        match self {
            _ if json == "null" => Some(json.into()),
            Self::Date => Some(date(json.parse().ok()?)),
            Self::Time { per_second } => time(json.parse().ok()?, *per_second),
            Self::Timestamp { per_second } => Some(timestamp(json.parse().ok()?, *per_second)),
            Self::Decimal { scale } => decimal(json, (*scale)?),
            Self::VariableDecimal => {
                let parts = Object::parse(json, "a decimal").ok()?;
                decimal(parts.raw("value")?, parts.raw("scale")?.parse().ok()?)
            }
            Self::Array(item) => {
                let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
                let items = items.iter().map(|json| item.decode(json.get()));
                Some(format!(
                    "[{}]",
                    items.collect::<Option<Vec<_>>>()?.join(",")
                ))
            }
        }
    }
}

/// An infinity arrives as a count of days that no calendar reaches.
fn date(days: i32) -> String {
    NaiveDate::from_epoch_days(days).map_or("null".into(), |date| format!("\"{date}\""))
}

fn time(ticks: i64, per_second: i64) -> Option<String> {
    let seconds = ticks.checked_abs()? / per_second;
    // MySQL's times are durations, which can be negative or longer than a day.
    let sign = if ticks < 0 { "-" } else { "" };
    let clock = clock(seconds, ticks.abs() % per_second * (NANOS / per_second));
    Some(format!("\"{sign}{clock}\""))
}

fn timestamp(ticks: i64, per_second: i64) -> String {
    let seconds = ticks.div_euclid(per_second);
    let nanos = ticks.rem_euclid(per_second) * (NANOS / per_second);
    match DateTime::from_timestamp_secs(seconds) {
        Some(time) if !INFINITIES.contains(&ticks) => {
            let clock = clock(seconds.rem_euclid(86_400), nanos);
            format!("\"{}T{clock}\"", time.date_naive())
        }
        _ => "null".into(),
    }
}

fn clock(seconds: i64, nanos: i64) -> String {
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    let mut text = format!("{hour:02}:{minute:02}:{second:02}.{nanos:09}");
    text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
    text
}

/// `json` is the unscaled value as big-endian two's complement, in base64.
fn decimal(json: &str, scale: i32) -> Option<String> {
    // With `decimal.format=NUMERIC` it is a number already.
    if json.starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        return Some(json.into());
    }
    let encoded: String = serde_json::from_str(json).ok()?;
    let bytes = STANDARD.decode(encoded).ok()?;
    if bytes.is_empty() || bytes.len() > MAX_DECIMAL_BYTES {
        return None;
    }
    let unscaled = BigInt::from_signed_bytes_be(&bytes);
    Some(match i64::from(scale) {
        scale @ 0..=100 => BigDecimal::new(unscaled, scale).to_plain_string(),
        scale => format!("{unscaled}e{}", -scale),
    })
}
