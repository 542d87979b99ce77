//! Field paths: `/lines[0]/'unit price'`.

use std::iter::Peekable;
use std::str::Chars;

use super::value::Value;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path(Vec<Step>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Name(String),
    Index(usize),
}

impl Path {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let mut steps = Vec::new();
        let mut rest = text.chars().peekable();
        while let Some(opening) = rest.next().filter(|_| text != "/") {
            steps.push(match opening {
                '/' => Step::Name(name(&mut rest)?),
                '[' => Step::Index(index(&mut rest)?),
                _ => {
                    return Err(
                        "each step of a field path starts with `/` or `[`, as in `/tags[0]`",
                    );
                }
            });
        }
        Ok(Self(steps))
    }

    pub fn steps(&self) -> &[Step] {
        &self.0
    }

    /// The top-level field that the path starts in.
    pub fn field(&self) -> Option<&str> {
        match self.0.first()? {
            Step::Name(name) => Some(name),
            Step::Index(_) => None,
        }
    }

    /// Follows the steps after the first, from the top-level field's value.
    pub fn descend<'a>(&self, field: Value<'a>) -> Option<Value<'a>> {
        self.0
            .iter()
            .skip(1)
            .try_fold(field, |value, step| match (value, step) {
                (Value::Map(mut entries), Step::Name(name)) => entries.swap_remove(name),
                (Value::List(items), Step::Index(index)) => items.into_iter().nth(*index),
                _ => None,
            })
    }
}

fn name(rest: &mut Peekable<Chars>) -> Result<String, &'static str> {
    let mut name = String::new();
    let mut quote = None;
    if rest.peek().is_none() {
        return Err("a field path cannot end with `/`");
    }
    while let Some(&character) = rest.peek() {
        if quote.is_none() && matches!(character, '/' | '[' | ']') {
            // A doubled separator is the character itself.
            if rest.clone().nth(1) != Some(character) {
                break;
            }
            rest.next();
        }
        rest.next();
        match character {
            '\\' => {
                // StreamSets writes two backslashes before a quote, and reads one or two.
                rest.next_if_eq(&'\\');
                name.push(rest.next_if(|c| matches!(c, '\'' | '"')).unwrap_or('\\'));
            }
            '\'' | '"' if quote.is_none() => quote = Some(character),
            _ if quote == Some(character) => quote = None,
            _ => name.push(character),
        }
    }
    match quote {
        Some(_) => Err("a quote in the field path is never closed"),
        None => Ok(name),
    }
}

fn index(rest: &mut Peekable<Chars>) -> Result<usize, &'static str> {
    let digits: String = std::iter::from_fn(|| rest.next_if(char::is_ascii_digit)).collect();
    match (digits.parse(), rest.next()) {
        (Ok(index), Some(']')) => Ok(index),
        _ => Err("an index in a field path is a number in brackets, as in `/tags[0]`"),
    }
}
