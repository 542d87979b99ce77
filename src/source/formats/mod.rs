//! Records from JSON Lines, in the formats `records`, `plain` and `debezium`.
//!
//! A line is split into its top-level members and no further: each cell is that member's JSON,
//! as a slice of the read buffer. A line that is no record is reported, and the rest goes on.

mod assemble;
mod cache;
mod chunks;
mod connect;
mod debezium;
mod envelope;
mod logical;
mod object;

#[cfg(test)]
mod tests;

use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;

use self::assemble::{Assembler, Headers, Parts};
use self::chunks::{Chunk, Chunks, MAX_LINE_MIB};
use self::debezium::Debezium;
use self::envelope::HeaderCache;
use self::object::Object;
use crate::record::{Batch, Provenance, Record};
use crate::{Error, Result};

/// Why a line is no record. It never holds the line's values.
type Reason = String;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// `{"headers": ..., "value": ..., "old": ...}`
    Records,
    /// Bare values.
    Plain,
    /// Change events, with or without the `payload` wrapper.
    Debezium,
}

/// What one read brought.
#[derive(Debug, Default)]
pub struct Lines {
    pub batch: Batch,
    pub malformed: Vec<Malformed>,
    /// Debezium's `null` lines, which follow a delete and carry no record.
    pub tombstones: u64,
    /// The input consumed, measured as UTF-8.
    pub bytes: u64,
}

impl Lines {
    /// Takes out the records from `place` on, with the malformed lines among them.
    pub fn split_off(&mut self, place: usize) -> Option<Self> {
        let first = line_number(self.batch.records.get(place)?);
        let earlier = self.malformed.partition_point(|line| line.number < first);
        let batch = Batch {
            records: self.batch.records.split_off(place),
            ..self.batch
        };
        self.batch.records.shrink_to_fit();
        Some(Self {
            batch,
            malformed: self.malformed.split_off(earlier),
            tombstones: 0,
            bytes: std::mem::take(&mut self.bytes),
        })
    }
}

pub fn line_number(record: &Record) -> u64 {
    match record.provenance {
        Provenance::Line { number, .. } => number,
        _ => 0,
    }
}

#[derive(Debug)]
pub struct Malformed {
    pub file: Arc<str>,
    pub number: u64,
    /// The line, with invalid UTF-8 replaced. Only one past the size limit is cut.
    pub text: String,
    pub reason: String,
}

pub struct Reader {
    name: Arc<str>,
    format: Format,
    chunks: Chunks,
    number: u64,
    /// Set by a line that ends in an opening bracket. The indented lines after it are pieces of
    /// its value, even those that would pass for records.
    within_indented: bool,
    headers: HeaderCache,
    debezium: Debezium,
    assembler: Assembler,
}

impl Reader {
    pub fn new(name: Arc<str>, input: Box<dyn Read + Send>, format: Format) -> Self {
        Self {
            name,
            format,
            chunks: Chunks::new(input),
            number: 0,
            within_indented: false,
            headers: HeaderCache::default(),
            debezium: Debezium::default(),
            assembler: Assembler::default(),
        }
    }

    /// Blocks until there is a whole line, and no longer. `None` is the end of the input.
    pub fn next_lines(&mut self) -> Result<Option<Lines>> {
        let chunk = self.chunks.next_chunk().map_err(|error| {
            Error::failed(format!("cannot read `{}`", self.name)).because(&error)
        })?;
        let mut lines = Lines::default();
        match chunk {
            None => return Ok(None),
            Some(Chunk::Lines(buffer)) => self.read_lines(&buffer, &mut lines),
            Some(Chunk::Oversized { beginning }) => {
                self.number += 1;
                let reason = format!(
                    "the line is longer than {MAX_LINE_MIB} MiB; {}",
                    object::ONE_PER_LINE
                );
                lines.malformed.push(self.malformed(&beginning, reason));
            }
        }
        lines.bytes = self.chunks.take_consumed();
        Ok(Some(lines))
    }

    fn read_lines(&mut self, buffer: &Bytes, lines: &mut Lines) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', buffer) {
            let line = &buffer[start..end];
            start = end + 1;
            self.number += 1;
            // Files that were joined end to end have their byte order marks in the middle.
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
            let line = line.strip_suffix(b"\r").unwrap_or(line);
            if line.trim_ascii().is_empty() {
                continue;
            }
            self.within_indented &= line[0].is_ascii_whitespace();
            match self.read_line(buffer, line) {
                Ok(Some(record)) => lines.batch.records.push(record),
                Ok(None) => lines.tombstones += 1,
                Err(reason) => {
                    self.within_indented |= matches!(line.trim_ascii(), [.., b'[' | b'{']);
                    lines.malformed.push(self.malformed(line, reason));
                }
            }
        }
        if !lines.batch.records.is_empty() {
            lines.batch.pinned_bytes = buffer.len();
        }
    }

    /// `None` is a tombstone.
    fn read_line(&mut self, buffer: &Bytes, line: &[u8]) -> Result<Option<Record>, Reason> {
        if self.within_indented {
            return Err(object::spread_over_lines());
        }
        let text = object::checked_text(line)?;
        let parts = match self.format {
            Format::Records => envelope::read(text, &mut self.headers)?,
            Format::Plain => Parts {
                headers: self.headers.none(),
                value: Object::from_line(text)?,
                old: None,
                columns: None,
            },
            Format::Debezium => match self.debezium.read(text, &mut self.headers)? {
                Some(parts) => parts,
                None => return Ok(None),
            },
        };
        let file = self.name.clone();
        let record = self.assembler.record(parts, buffer, file, self.number)?;
        Ok(Some(record))
    }

    fn malformed(&self, line: &[u8], reason: Reason) -> Malformed {
        Malformed {
            file: self.name.clone(),
            number: self.number,
            text: String::from_utf8_lossy(line).into_owned(),
            reason,
        }
    }
}

/// The record with these headers whose value is one JSON object, on any number of lines.
pub fn record_from(value_json: &str, headers: Vec<(String, String)>) -> Result<Record, String> {
    let buffer = Bytes::copy_from_slice(value_json.as_bytes());
    let parts = Parts {
        headers: &Headers::new(headers),
        value: Object::parse(object::checked_text(&buffer)?, "the record")?,
        old: None,
        columns: None,
    };
    Assembler::default().record(parts, &buffer, "--record".into(), 1)
}
