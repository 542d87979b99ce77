//! The foreign keys among some tables, with a name at each end.

use std::collections::HashMap;

use crate::record::Origin;
use crate::source::postgres::catalog::Table;

pub struct Key {
    pub table: Origin,
    pub columns: Vec<String>,
    pub parent: Origin,
    pub parent_columns: Vec<String>,
}

pub fn among(tables: &[Table]) -> Vec<Key> {
    let origins = tables.iter().map(|table| (table.oid, &table.schema.origin));
    let origins: HashMap<_, _> = origins.collect();
    let mut keys = Vec::new();
    for table in tables {
        keys.extend(table.foreign_keys.iter().filter_map(|key| {
            Some(Key {
                table: table.schema.origin.clone(),
                columns: key.columns.clone(),
                parent: Origin::clone(origins.get(&key.target)?),
                parent_columns: key.referenced.clone(),
            })
        }));
    }
    keys
}
