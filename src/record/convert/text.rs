//! Strings, binary data and values that are JSON already.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::IgnoredAny;

use super::{ConvertError, Result, number};

fn utf8(text: &[u8]) -> Result<&str> {
    str::from_utf8(text).map_err(|_| ConvertError::NotUtf8)
}

#[inline]
pub(super) fn write(text: &[u8], out: &mut Vec<u8>) -> Result {
    if is_plain(text) {
        write_plain(text, out);
    } else {
        write_escaped(utf8(text)?, out);
    }
    Ok(())
}

/// Appends a JSON string, quotes included.
#[inline]
pub fn write_string(text: &str, out: &mut Vec<u8>) {
    if is_plain(text.as_bytes()) {
        write_plain(text.as_bytes(), out);
    } else {
        write_escaped(text, out);
    }
}

/// ASCII that needs no escape, as most text is. With no early exit, the compiler tests many bytes at once.
#[inline]
fn is_plain(text: &[u8]) -> bool {
    let is_special = |byte: u8| (byte.cast_signed() < 0x20) | (byte == b'"') | (byte == b'\\');
    !text.iter().fold(false, |any, byte| any | is_special(*byte))
}

#[inline]
fn write_plain(text: &[u8], out: &mut Vec<u8>) {
    out.reserve(text.len() + 2);
    out.push(b'"');
    out.extend_from_slice(text);
    out.push(b'"');
}

fn write_escaped(text: &str, out: &mut Vec<u8>) {
    let mut rest = text.as_bytes();
    out.reserve(rest.len() + 2);
    out.push(b'"');
    while let Some(at) = find_escape(rest) {
        out.extend_from_slice(&rest[..at]);
        write_escape(rest[at], out);
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
    out.push(b'"');
}

#[inline]
fn find_escape(text: &[u8]) -> Option<usize> {
    const BLOCK: usize = 16;
    let escaped = |byte: &u8| (*byte < 0x20) | (*byte == b'"') | (*byte == b'\\');
    // With no early exit inside a block, the compiler tests all of it at once.
    let clean = |block: &[u8; BLOCK]| !block.iter().fold(false, |any, byte| any | escaped(byte));
    let (blocks, _) = text.as_chunks();
    let skipped = BLOCK * blocks.iter().take_while(|block| clean(block)).count();
    if text.len() - skipped < BLOCK && text.last_chunk().is_some_and(clean) {
        return None;
    }
    Some(skipped + text[skipped..].iter().position(escaped)?)
}

fn write_escape(byte: u8, out: &mut Vec<u8>) {
    match byte {
        b'"' | b'\\' => out.extend_from_slice(&[b'\\', byte]),
        b'\n' => out.extend_from_slice(b"\\n"),
        b'\r' => out.extend_from_slice(b"\\r"),
        b'\t' => out.extend_from_slice(b"\\t"),
        _ => {
            let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
            out.extend_from_slice(&[b'\\', b'u', b'0', b'0', digit(byte >> 4), digit(byte & 15)]);
        }
    }
}

/// Turns `\x0aff` into a base64 string.
pub(super) fn write_base64(text: &[u8], out: &mut Vec<u8>) -> Result {
    // A whole number of base64's three-byte groups, so that only the last block is padded.
    const BLOCK: usize = 192;
    const INVALID: ConvertError = ConvertError::Invalid("bytea");
    let digits = text.strip_prefix(b"\\x").ok_or(INVALID)?;
    let (mut bytes, mut encoded) = ([0; BLOCK], [0; BLOCK / 3 * 4]);
    out.push(b'"');
    for digits in digits.chunks(2 * BLOCK) {
        let bytes = &mut bytes[..digits.len() / 2];
        hex::decode_to_slice(digits, bytes).map_err(|_| INVALID)?;
        let length = STANDARD.encode_slice(bytes, &mut encoded);
        out.extend_from_slice(&encoded[..length.map_err(|_| INVALID)?]);
    }
    out.push(b'"');
    Ok(())
}

/// Most fields of a record from a file are these, and need no parser.
#[inline]
fn is_plain_scalar(json: &[u8]) -> bool {
    match json {
        [b'"', text @ .., b'"'] => is_plain(text),
        _ => number::is_json(json),
    }
}

pub(super) fn write_json(text: &[u8], out: &mut Vec<u8>) -> Result {
    if is_plain_scalar(text) {
        out.extend_from_slice(text);
        return Ok(());
    }
    if !text.is_ascii() {
        utf8(text)?;
    }
    serde_json::from_slice::<IgnoredAny>(text).map_err(|_| ConvertError::Invalid("JSON value"))?;
    let text = text.trim_ascii();
    let start = out.len();
    out.extend_from_slice(text);
    // Valid JSON has raw line breaks only between tokens, where a space means the same.
    if matches!(text.first(), Some(b'{' | b'[')) {
        for at in memchr::memchr2_iter(b'\n', b'\r', text) {
            out[start + at] = b' ';
        }
    }
    Ok(())
}
