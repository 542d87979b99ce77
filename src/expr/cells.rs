//! Turns a row's cells into values, borrowing their text where it can.

use base64::prelude::{BASE64_STANDARD, Engine};
use compact_str::format_compact;
use serde_json::Value as Json;

use super::error::{EvalError, Evaluated};
use super::time::Moment;
use super::value::Value;
use crate::record::items::{MAX_ITEMS, has_too_many_items};
use crate::record::{Cell, FieldType, Row, Schema, convert};

/// `None` when the record has no such field.
pub fn read<'a>(
    schema: &Schema,
    row: &'a Row,
    position: Option<usize>,
) -> Evaluated<Option<Value<'a>>> {
    let Some((position, field)) = position.and_then(|at| Some((at, schema.fields.get(at)?))) else {
        return Ok(None);
    };
    match row.cell(position) {
        Cell::Absent => Ok(None),
        Cell::Null | Cell::Unknown => Ok(Some(Value::Null)),
        Cell::Text(text)
            if has_too_many_items(text)
                && !matches!(field.kind, FieldType::Text | FieldType::Keyword) =>
        {
            Err(EvalError::located(format!(
                "the field `{}` has more than {MAX_ITEMS} items, which is too many for an \
                 expression; a field that no expression reads can be larger",
                field.name
            )))
        }
        Cell::Text(text) => typed(&field.kind, text).map(Some).ok_or_else(|| {
            let name = &field.name;
            EvalError::located(format!("the field `{name}` cannot be read as its type"))
        }),
    }
}

/// The whole row, as a map.
pub fn root<'a>(schema: &Schema, row: &'a Row) -> Evaluated<Value<'a>> {
    let mut entries = Vec::new();
    for (position, name) in schema.names().enumerate() {
        entries.extend(read(schema, row, Some(position))?.map(|value| (name.to_owned(), value)));
    }
    Ok(Value::map(entries))
}

/// The key's one value, or its values joined as a default id joins them. Null if one is null.
pub fn key<'a>(schema: &Schema, row: &'a Row) -> Evaluated<Value<'a>> {
    let part = |position: usize| read(schema, row, Some(position)).map(Value::from);
    match *schema.key {
        [] => Ok(Value::Null),
        [only] => part(only),
        _ => {
            let mut parts = Vec::new();
            for position in &schema.key {
                match part(*position)? {
                    Value::Null => return Ok(Value::Null),
                    value => parts.push(value.into_text().replace('\\', r"\\").replace('|', r"\|")),
                }
            }
            Ok(parts.join("|").into())
        }
    }
}

fn typed<'a>(kind: &FieldType, bytes: &'a [u8]) -> Option<Value<'a>> {
    let text = || str::from_utf8(bytes).ok();
    Some(match kind {
        FieldType::Boolean => Value::Boolean(bytes == b"t"),
        FieldType::Int16 | FieldType::Int32 | FieldType::Int64 => {
            Value::Long(text()?.parse().ok()?)
        }
        FieldType::Float32 | FieldType::Float64 => Value::Double(text()?.parse().ok()?),
        FieldType::Decimal(_) if bytes.last()?.is_ascii_digit() => Value::Decimal(text()?.into()),
        FieldType::Decimal(_) => Value::Double(text()?.parse().ok()?),
        FieldType::Text | FieldType::Keyword => text()?.into(),
        FieldType::Instant | FieldType::LocalTimestamp | FieldType::Date => {
            Value::Time(match (convert::read_time(kind, bytes).ok()?, kind) {
                (Some(time), FieldType::Instant) => Moment::Instant(time.and_utc()),
                (Some(time), FieldType::Date) => Moment::Date(time.date()),
                (Some(time), _) => Moment::Local(time),
                (None, _) if bytes.starts_with(b"-") => Moment::Earliest,
                (None, _) => Moment::Latest,
            })
        }
        FieldType::Json => raw_json(text()?.trim_ascii())?,
        FieldType::Built(kind) => from_json(serde_json::from_slice(bytes).ok()?, kind),
        _ => {
            let mut json = Vec::new();
            convert::write_json(kind, bytes, &mut json, &mut 0).ok()?;
            from_json(serde_json::from_slice(&json).ok()?, kind)
        }
    })
}

/// Sources have checked the JSON, so a scalar's first byte says what it is.
fn raw_json(text: &str) -> Option<Value<'_>> {
    Some(match text.as_bytes().first()? {
        b'"' if !text.contains('\\') => text[1..].strip_suffix('"')?.into(),
        b'-' | b'0'..=b'9' => exact_number(text).unwrap_or(Value::Decimal(text.into())),
        _ => from_json(serde_json::from_str(text).ok()?, &FieldType::Json),
    })
}

/// A long or a double, unless that would lose digits.
fn exact_number(text: &str) -> Option<Value<'static>> {
    fn significant(text: &str) -> impl Iterator<Item = u8> {
        let mantissa = text.split(['e', 'E']).next().unwrap_or(text);
        let digits = mantissa.trim_matches(['-', '0', '.']);
        digits.bytes().filter(u8::is_ascii_digit)
    }
    if !text.contains(['.', 'e', 'E']) {
        return text.parse().ok().map(Value::Long);
    }
    let double: f64 = text.parse().ok()?;
    let exact = significant(text).eq(significant(&format_compact!("{double:e}")));
    exact.then_some(Value::Double(double))
}

/// `kind` restores what JSON cannot tell apart: decimals, times and bytes.
fn from_json(json: Json, kind: &FieldType) -> Value<'static> {
    use FieldType::{Array, Bytes, Composite, Date, Decimal, Float32, Float64, Instant};
    use FieldType::{LocalTimestamp, Money, Multirange, Range};
    match (json, kind) {
        (json, Array { element, .. } | Range(element) | Multirange(element))
            if !json.is_array() =>
        {
            from_json(json, element)
        }
        (Json::Null, _) => Value::Null,
        (Json::Bool(value), _) => Value::Boolean(value),
        (Json::Number(number), _) => {
            let digits = number.as_str();
            let binary = match kind {
                Decimal(_) | Money { .. } => None,
                Float32 | Float64 => number.as_f64().map(Value::Double),
                _ => exact_number(digits),
            };
            binary.unwrap_or_else(|| Value::Decimal(digits.to_owned().into()))
        }
        (Json::String(text), _) => {
            let restored = match kind {
                Instant | LocalTimestamp | Date => Moment::parse(&text).map(Value::Time),
                Bytes => BASE64_STANDARD.decode(&text).ok().map(Value::Bytes),
                _ => None,
            };
            restored.unwrap_or_else(|| text.into())
        }
        (Json::Array(items), _) => Value::List(
            items
                .into_iter()
                .map(|item| from_json(item, kind))
                .collect(),
        ),
        (Json::Object(entries), _) => Value::map(entries.into_iter().map(|(name, json)| {
            let member = match kind {
                Composite(members) => members.iter().find(|m| m.0 == name).map(|m| &m.1),
                _ => None,
            };
            let value = from_json(json, member.unwrap_or(kind));
            (name, value)
        })),
    }
}
