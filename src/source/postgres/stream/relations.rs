//! What the stream has said about each routed table's columns.
//!
//! A partition's changes arrive under its root's OID and with the root's identity flags, but the
//! old row holds what the partition's own identity covers, and NULL for the rest. Nothing in a
//! change names the partition. The server does describe it, straight after the root and before its
//! first change. So a column counts as part of the identity only while every partition heard of
//! has it in its own, and a NULL is never taken for an old value.

use std::sync::Arc;

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::record::Schema;
use crate::source::postgres::catalog::{Catalog, RelationColumn, Table};
use crate::source::postgres::pgoutput::Relation;

/// How a table's changes become rows.
pub struct Layout {
    pub schema: Arc<Schema>,
    /// The place in the schema of each column that is sent.
    pub places: Vec<usize>,
    /// The places where an old row holds no real value.
    pub outside_identity: Vec<usize>,
    columns: Vec<RelationColumn>,
    signature: Option<String>,
}

pub struct Relations {
    catalog: Arc<Catalog>,
    routed: HashMap<u32, Followed>,
    /// The descriptions that came since the last change.
    announced: Vec<Relation>,
}

struct Followed {
    table: Arc<Table>,
    layout: Option<Layout>,
    partitions: Partitions,
}

impl Relations {
    pub fn new(catalog: Arc<Catalog>, tables: Vec<Arc<Table>>) -> Self {
        let routed = |table: Arc<Table>| {
            let (layout, partitions) = Default::default();
            let routed = Followed {
                table,
                layout,
                partitions,
            };
            (routed.table.oid, routed)
        };
        Self {
            catalog,
            routed: tables.into_iter().map(routed).collect(),
            announced: Vec::new(),
        }
    }

    pub fn announce(&mut self, relation: Relation) {
        self.announced.push(relation);
    }

    pub fn has_news(&self) -> bool {
        !self.announced.is_empty()
    }

    /// Takes in the descriptions that precede a change to a row of `changed`, or else a truncate,
    /// before which one table's description can follow another's by chance.
    pub async fn learn(&mut self, changed: Option<u32>) -> Result<()> {
        if let [.., root, partition] = self.announced.as_slice()
            && changed == Some(root.oid)
            && partition.oid != root.oid
            && let Some(routed) = self.routed.get_mut(&root.oid)
        {
            routed.partitions.add(&partition.columns);
        }
        for Relation { oid, mut columns } in std::mem::take(&mut self.announced) {
            let Some(routed) = self.routed.get_mut(&oid) else {
                continue;
            };
            routed.partitions.correct(&mut columns);
            // The message leaves out generated columns, so only the catalog shows a new one.
            let signature = self.catalog.signature(oid).await?;
            let is_same = |it: &Layout| it.columns == columns && it.signature == signature;
            if routed.layout.as_ref().is_some_and(is_same) {
                continue;
            }
            let (schema, places) = self.catalog.schema_for(&routed.table, &columns).await?;
            let outside_identity = (0..schema.fields.len())
                .filter(|place| !schema.fields[*place].in_identity)
                .collect();
            routed.layout = Some(Layout {
                schema,
                places,
                outside_identity,
                columns,
                signature,
            });
        }
        Ok(())
    }

    /// `None` for a table that is not routed.
    pub fn layout(&self, oid: u32) -> Result<Option<&Layout>> {
        let undescribed = || Error::failed("the server sent a change before its table's columns");
        (self.routed.get(&oid))
            .map(|routed| routed.layout.as_ref().ok_or_else(undescribed))
            .transpose()
    }
}

/// For each column's name, whether all partitions so far have it in their identity.
#[derive(Default)]
struct Partitions(HashMap<String, bool>);

impl Partitions {
    fn add(&mut self, columns: &[RelationColumn]) {
        // A partition with no identity at all never sends an old row.
        if columns.iter().any(|column| column.in_identity) {
            for column in columns {
                *self.0.entry(column.name.clone()).or_insert(true) &= column.in_identity;
            }
        }
    }

    fn correct(&self, root: &mut [RelationColumn]) {
        for column in root {
            column.in_identity = *self.0.get(&column.name).unwrap_or(&column.in_identity);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each column, a capital if it is in the identity.
    fn columns(letters: &str) -> Vec<RelationColumn> {
        let column = |letter: char| RelationColumn {
            name: letter.to_lowercase().to_string(),
            type_oid: 25,
            type_modifier: -1,
            in_identity: letter.is_uppercase(),
        };
        letters.chars().map(column).collect()
    }

    #[test]
    fn a_roots_identity_is_what_all_its_partitions_send() {
        for (root, leaves, meant) in [
            ("ABC", &["ABC", "cAb", "ABC"][..], "Abc"),
            ("abc", &["ABC"], "ABC"),
            ("Abc", &["Abc", "abc"], "Abc"),
            ("ABc", &[], "ABc"),
        ] {
            let mut partitions = Partitions::default();
            for leaf in leaves {
                partitions.add(&columns(leaf));
            }
            let mut root = columns(root);
            partitions.correct(&mut root);
            assert_eq!(root, columns(meant));
        }
    }
}
