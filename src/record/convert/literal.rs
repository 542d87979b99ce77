//! The punctuation and quoting that arrays, composites, ranges and hstore share.

use std::borrow::Cow;

use super::{ConvertError, Result};

/// The part of a literal that is still to be read.
pub(super) struct Literal<'a> {
    rest: &'a [u8],
    /// The type's name, for errors.
    what: &'static str,
}

impl<'a> Literal<'a> {
    pub fn new(text: &'a [u8], what: &'static str) -> Self {
        Self { rest: text, what }
    }

    pub fn invalid(&self) -> ConvertError {
        ConvertError::Invalid(self.what)
    }

    #[inline]
    pub fn eat(&mut self, token: &[u8]) -> bool {
        let rest = self.rest.strip_prefix(token);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    #[inline]
    pub fn expect(&mut self, token: &[u8]) -> Result {
        self.eat(token).then_some(()).ok_or(self.invalid())
    }

    pub fn finish(self) -> Result {
        self.rest.is_empty().then_some(()).ok_or(self.invalid())
    }

    /// Reads a quoted item, or a bare one up to any of `ends`. A bare `null` is `None`.
    #[inline]
    pub fn item(&mut self, ends: &[u8], null: &[u8]) -> Result<Option<Cow<'a, [u8]>>> {
        if self.eat(b"\"") {
            return self.quoted().map(Some);
        }
        let end = self.rest.iter().position(|byte| ends.contains(byte));
        let (bare, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        Ok((bare != null).then_some(bare.into()))
    }

    /// Arrays and hstore escape with a backslash; composites and ranges double the character.
    fn quoted(&mut self) -> Result<Cow<'a, [u8]>> {
        let mut unescaped = Vec::new();
        loop {
            let at = memchr::memchr2(b'"', b'\\', self.rest).ok_or(self.invalid())?;
            let (plain, rest) = self.rest.split_at(at);
            match rest {
                [b'\\', escaped, rest @ ..] | [b'"', escaped @ b'"', rest @ ..] => {
                    unescaped.extend_from_slice(plain);
                    unescaped.push(*escaped);
                    self.rest = rest;
                }
                [b'"', rest @ ..] => {
                    self.rest = rest;
                    if unescaped.is_empty() {
                        return Ok(plain.into());
                    }
                    unescaped.extend_from_slice(plain);
                    return Ok(unescaped.into());
                }
                _ => return Err(self.invalid()),
            }
        }
    }
}
