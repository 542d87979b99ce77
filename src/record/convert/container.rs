//! Arrays, composites and hstore.

use super::literal::Literal;
use super::{ConvertError, FieldType, NULL, Result, separate, text, write_string, write_value};

/// Postgres's own limit.
const MAX_DIMENSIONS: usize = 6;

pub(super) fn write_array(
    element: &FieldType,
    delimiter: u8,
    text: &[u8],
    out: &mut Vec<u8>,
    nulled: &mut u64,
) -> Result {
    let mut literal = Literal::new(text, "array");
    // Bounds, as in `[0:1]={a,b}`, have no place in JSON.
    if literal.eat(b"[") {
        literal.item(b"=", b"")?;
        literal.expect(b"=")?;
    }
    literal.expect(b"{")?;
    let mut array = Array {
        literal,
        element,
        delimiter,
    };
    array.write_dimension(1, out, nulled)?;
    array.literal.finish()
}

struct Array<'a> {
    literal: Literal<'a>,
    element: &'a FieldType,
    delimiter: u8,
}

impl Array<'_> {
    /// Starts after the opening brace.
    fn write_dimension(&mut self, depth: usize, out: &mut Vec<u8>, nulled: &mut u64) -> Result {
        if depth > MAX_DIMENSIONS {
            return Err(self.literal.invalid());
        }
        out.push(b'[');
        if !self.literal.eat(b"}") {
            loop {
                if self.literal.eat(b"{") {
                    separate(out);
                    self.write_dimension(depth + 1, out, nulled)?;
                } else {
                    self.write_element(out, nulled)?;
                }
                if !self.literal.eat(&[self.delimiter]) {
                    break;
                }
            }
            self.literal.expect(b"}")?;
        }
        out.push(b']');
        Ok(())
    }

    fn write_element(&mut self, out: &mut Vec<u8>, nulled: &mut u64) -> Result {
        let start = out.len();
        let item = self.literal.item(&[self.delimiter, b'}'], b"NULL")?;
        separate(out);
        write_nullable(self.element, item.as_deref(), out, nulled)?;
        // The cluster refuses a document with a null among its points.
        let is_spatial = matches!(self.element, FieldType::Point | FieldType::Geometry(_));
        if is_spatial && out.ends_with(NULL) {
            out.truncate(start);
        }
        Ok(())
    }
}

fn write_nullable(
    kind: &FieldType,
    item: Option<&[u8]>,
    out: &mut Vec<u8>,
    nulled: &mut u64,
) -> Result {
    match item {
        Some(text) => write_value(kind, text, out, nulled)?,
        None => out.extend_from_slice(NULL),
    }
    Ok(())
}

pub(super) fn write_composite(
    attributes: &[(String, FieldType)],
    text: &[u8],
    out: &mut Vec<u8>,
    nulled: &mut u64,
) -> Result {
    let mut literal = Literal::new(text, "composite");
    literal.expect(b"(")?;
    out.push(b'{');
    for (position, (name, kind)) in attributes.iter().enumerate() {
        if position > 0 && !literal.eat(b",") {
            return Err(ConvertError::OtherAttributes);
        }
        separate(out);
        write_string(name, out);
        out.push(b':');
        write_nullable(kind, literal.item(b",)", b"")?.as_deref(), out, nulled)?;
    }
    if !literal.eat(b")") {
        return Err(ConvertError::OtherAttributes);
    }
    out.push(b'}');
    literal.finish()
}

pub(super) fn write_hstore(text: &[u8], out: &mut Vec<u8>) -> Result {
    let mut literal = Literal::new(text, "hstore");
    let mut more = !text.is_empty();
    out.push(b'{');
    while more {
        let key = literal.item(b"=", b"")?.ok_or(literal.invalid())?;
        literal.expect(b"=>")?;
        separate(out);
        text::write(&key, out)?;
        out.push(b':');
        match literal.item(b",", b"NULL")? {
            Some(value) => text::write(&value, out)?,
            None => out.extend_from_slice(NULL),
        }
        more = literal.eat(b", ");
    }
    out.push(b'}');
    literal.finish()
}
