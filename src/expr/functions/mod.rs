//! The table of functions, which feeds the parser, the evaluator and the reference page.

mod basis;
mod call;
mod collection;
mod encoding;
mod math;
mod record;
#[cfg(test)]
mod reference;
mod text;
mod time;

use std::fmt;

pub use call::Call;
pub use record::type_constant;

use super::error::Evaluated;
use super::syntax::Argument;
use super::time::Grain;
use super::value::Value;

/// The functions that the parser replaces by their results.
pub const FOLDED: [&str; 2] = ["env", "file"];

/// Each group has a heading on the reference page.
const GROUPS: &[(&str, &[Function])] = &[
    ("Records", record::FUNCTIONS),
    ("The time basis", basis::FUNCTIONS),
    ("Times", time::FUNCTIONS),
    ("Text", text::FUNCTIONS),
    ("Hashes and encodings", encoding::FUNCTIONS),
    ("Numbers", math::FUNCTIONS),
    ("Lists and maps", collection::FUNCTIONS),
];

type Body = for<'a> fn(&Call<'a>) -> Evaluated<Value<'a>>;
type Check = fn(&[Argument]) -> Result<(), String>;

pub struct Function {
    pub name: &'static str,
    pub parameters: &'static [Parameter],
    pub reads: Reads,
    /// Refuses, at start, literal arguments that could never work.
    pub check: Check,
    pub summary: &'static str,
    body: Body,
}

/// What a literal argument is compiled into.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parameter {
    Any(&'static str),
    Path,
    /// A path that is expected to be missing at times.
    OptionalPath,
    Header,
    Regex,
    WholeRegex,
    Pattern,
    Zone,
    /// A zone that makes the result empty when it is unknown.
    LenientZone,
    Charset,
    Unit,
}

/// What a function's result depends on beside its arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reads {
    Arguments,
    Zone,
    Basis(Grain),
    Volatile,
    Record,
    Key,
    EveryField,
    Change,
}

const fn function(
    name: &'static str,
    parameters: &'static [Parameter],
    summary: &'static str,
    body: Body,
) -> Function {
    Function {
        name,
        parameters,
        reads: Reads::Arguments,
        check: |_| Ok(()),
        summary,
        body,
    }
}

impl Function {
    const fn reading(mut self, reads: Reads) -> Self {
        self.reads = reads;
        self
    }

    const fn checked(mut self, check: Check) -> Self {
        self.check = check;
        self
    }
}

pub fn all() -> impl Iterator<Item = &'static Function> {
    GROUPS.iter().flat_map(|(_, functions)| *functions)
}

pub fn find(name: &str) -> Option<&'static Function> {
    all().find(|function| function.name == name)
}

pub fn names<'a>() -> impl Iterator<Item = &'a str> {
    all().map(|function| function.name).chain(FOLDED)
}

/// The signature.
impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters: Vec<_> = self.parameters.iter().map(Parameter::to_string).collect();
        write!(f, "{}({})", self.name, parameters.join(", "))
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Any(name) => name,
            Self::Path | Self::OptionalPath => "path",
            Self::Header => "header",
            Self::Regex | Self::WholeRegex => "regex",
            Self::Pattern => "pattern",
            Self::Zone | Self::LenientZone => "zone",
            Self::Charset => "charset",
            Self::Unit => "unit",
        })
    }
}
