//! What embeds ask of a plan: of their root's, and of the one that shapes their own rows.

use super::Plan;
use crate::record::{FieldType, Record};
use crate::route::{Output, Reason};

impl Plan {
    /// Whether a change to an embedded row can move a document, or decide that there is none.
    pub fn moves_with_embeds(&self) -> bool {
        let is_built = |field: &usize| self.schema.fields[*field].kind.is_built();
        self.address.fields.iter().any(is_built) || self.deciding_fields().iter().any(is_built)
    }

    pub fn address_reads_embeds(&self) -> bool {
        (self.address.fields.iter()).any(|field| self.schema.fields[*field].kind.is_built())
    }

    /// The fields that say whether a row counts.
    pub(in crate::route) fn deciding_fields(&self) -> Vec<usize> {
        let expressions = self.filter.iter().chain(&self.operation);
        expressions.flat_map(|it| it.fields()).copied().collect()
    }

    /// The names and types of a row's members. `Json` stands for a type that is not known.
    pub fn members(&self) -> Vec<(String, FieldType)> {
        let known = self.document.types();
        let member = |name: &str| {
            let typed = known.iter().find(|(it, _)| it == name).cloned();
            typed.unwrap_or_else(|| (name.to_owned(), FieldType::Json))
        };
        self.document.names().map(member).collect()
    }

    pub(in crate::route) fn whole_fields(&self) -> &[usize] {
        &self.document.fields
    }

    pub(in crate::route) fn member_fields(&self, place: usize) -> Vec<usize> {
        self.document.member_fields(place)
    }

    pub(in crate::route) fn write_object(
        &self,
        row: &Record,
        output: &mut Output,
    ) -> Result<(), Reason> {
        let scope = self.scope(row, &row.value, output.now);
        self.document.write(&scope, None, output).map(drop)
    }

    pub(in crate::route) fn write_member(
        &self,
        row: &Record,
        place: usize,
        output: &mut Output,
    ) -> Result<(), Reason> {
        let scope = self.scope(row, &row.value, output.now);
        self.document.write_member(place, &scope, output)
    }
}
