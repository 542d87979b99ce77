//! Which columns link two tables: a foreign key between them, or those that the file pairs.

use std::mem::discriminant;
use std::sync::Arc;

use crate::Result;
use crate::config::{Name, On, Span};
use crate::error::did_you_mean;
use crate::record::{FieldType, Reference, Schema};

/// What is known of a table that may take part in a tree.
#[derive(Clone, Debug)]
pub struct Related {
    pub oid: u32,
    pub schema: Arc<Schema>,
    pub has_identity: bool,
    pub foreign_keys: Vec<Reference>,
    /// The columns of each unique constraint.
    pub uniques: Vec<Vec<String>>,
    /// The first column of each index.
    pub indexed: Vec<String>,
}

/// The table's own columns, and those above that they equal.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Link {
    pub own: Vec<String>,
    pub above: Vec<String>,
    /// The foreign key is on this table, and not on the one above.
    pub points_up: bool,
}

impl Related {
    pub(super) fn field(&self, name: &Name) -> Result<usize> {
        self.schema.position(&name.text).ok_or_else(|| {
            let message = format!(
                "table `{}` has no column `{}`",
                self.schema.origin, name.text
            );
            name.span
                .error(message, did_you_mean(&name.text, self.schema.names()))
        })
    }

    pub(super) fn fields(&self, names: &[String]) -> Option<Vec<usize>> {
        names
            .iter()
            .map(|name| self.schema.position(name))
            .collect()
    }

    pub(super) fn is_unique(&self, columns: &[String]) -> bool {
        (self.uniques.iter()).any(|unique| unique.iter().all(|it| columns.contains(it)))
    }

    pub(super) fn has_index(&self, columns: &[String]) -> bool {
        self.indexed.iter().any(|it| columns.contains(it))
    }
}

/// Whether Postgres can compare the two. Text is compared with the other's text.
pub(super) fn are_comparable(one: &FieldType, other: &FieldType) -> bool {
    use FieldType::*;
    let family = |kind: &FieldType| match kind {
        Int16 | Int32 | Int64 | Float32 | Float64 | Decimal(_) => discriminant(&Int64),
        Instant | LocalTimestamp | Date => discriminant(&Date),
        kind => discriminant(kind),
    };
    *one == Text || *other == Text || family(one) == family(other)
}

impl Link {
    pub fn key_columns(&self) -> &[String] {
        if self.points_up {
            &self.own
        } else {
            &self.above
        }
    }

    /// As the value of `on`.
    pub fn spelled(&self) -> String {
        let key = |name: &String| match name
            .chars()
            .all(|it| it.is_ascii_alphanumeric() || it == '_')
        {
            true => name.clone(),
            false => format!("{name:?}"),
        };
        let pairs = self
            .own
            .iter()
            .zip(&self.above)
            .map(|(own, above)| format!("{} = {above:?}", key(own)));
        format!("{{ {} }}", Vec::from_iter(pairs).join(", "))
    }
}

fn of_foreign_keys(above: &Related, table: &Related) -> Vec<Link> {
    let between = |from: &'_ Related, to: &'_ Related, points_up| {
        let keys = from.foreign_keys.iter().filter(|it| it.target == to.oid);
        Vec::from_iter(keys.map(|it| {
            let (own, above) = (it.columns.clone(), it.referenced.clone());
            let (own, above) = if points_up {
                (own, above)
            } else {
                (above, own)
            };
            Link {
                own,
                above,
                points_up,
            }
        }))
    };
    [between(above, table, false), between(table, above, true)].concat()
}

/// The links that `on` allows.
pub(super) fn candidates(above: &Related, table: &Related, on: Option<&On>) -> Result<Vec<Link>> {
    let mut links = of_foreign_keys(above, table);
    match on {
        None => {}
        Some(On::ForeignKey(names)) => links.retain(|link| {
            let columns = link.key_columns();
            names.iter().all(|it| columns.contains(&it.text))
        }),
        Some(On::Columns(pairs)) => {
            for (own, theirs) in pairs {
                table.field(own)?;
                above.field(theirs)?;
            }
            let (own, above) = pairs
                .iter()
                .map(|(own, above)| (own.text.clone(), above.text.clone()))
                .unzip();
            links = vec![Link {
                own,
                above,
                points_up: false,
            }];
        }
    }
    Ok(links)
}

/// `key` is how the file would set the link: `on`, or `through.on`.
pub(super) fn choose(
    mut links: Vec<Link>,
    (above, table): (&Related, &Related),
    key: &str,
    span: &Span,
) -> Result<Link> {
    if links.len() == 1 {
        return Ok(links.remove(0));
    }
    let (one, other) = (&above.schema.origin, &table.schema.origin);
    let all = of_foreign_keys(above, table);
    let message = match (links.len(), all.len()) {
        (0, 0) => format!("no foreign key links `{other}` to `{one}`"),
        (0, _) => {
            format!("no foreign key between `{other}` and `{one}` has the columns in `{key}`")
        }
        _ => format!("the link of `{other}` to `{one}` is ambiguous"),
    };
    let offered = if links.is_empty() { all } else { links };
    let help = match Vec::from_iter(
        offered
            .iter()
            .map(|it| format!("`{key} = {}`", it.spelled())),
    ) {
        choices if choices.is_empty() => {
            format!(
                "pair the columns, as in `{key} = {{ its_column = \"column_above\" }}`, or name a junction table in `through`"
            )
        }
        choices => format!("write {}", choices.join(", or ")),
    };
    Err(span.error(message, Some(help)))
}
