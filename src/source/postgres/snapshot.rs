//! Reads tables as they were at one moment.
//!
//! A snapshot does not protect a table that it has not locked yet. After `TRUNCATE`, or an
//! `ALTER TABLE` that rewrites it, an older snapshot sees the table empty, and no error says so. So
//! every read first locks its table and compares the catalog of the snapshot with that of now.
//! Only one table is locked at a time, so that a long copy holds up as little DDL as it can.

use std::ops::Range;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::catalog::{Leaf, Table, ask};
use super::connect::{Connection, Connector};
use super::failure::explain;
use super::rows::{Rows, select_list};
use crate::error::{Error, Result};
use crate::record::Record;

/// Runs one read at a time: finish or drop its [`Rows`] before the next call.
pub struct Snapshot {
    connection: Connection,
    locked: Option<Locked>,
}

struct Locked {
    oid: u32,
    schema_id: u64,
    leaves: Vec<Measured>,
}

#[derive(Deserialize)]
struct Measured {
    oid: u32,
    quoted_name: String,
    file_node: u32,
    pages: u32,
    /// The snapshot has its rows in another file, or outside the table.
    is_replaced: bool,
    /// For a partition that the role may read only through its root: the condition on its rows.
    through_root: Option<String>,
}

/// `pg_class` is as old as the snapshot, while the functions answer for now. A partition that is
/// younger than the snapshot has no rows in it.
const MEASURE: &str = "
SELECT json_build_object(
    'oid', relid::int8,
    'quoted_name', (pg_identify_object('pg_class'::regclass, relid, 0)).identity,
    'file_node', pg_relation_filenode(relid)::int8,
    'pages', pg_relation_size(relid) / current_setting('block_size')::int,
    'is_replaced', coalesce(c.relfilenode <> pg_relation_filenode(relid)
                            OR relid <> $1 AND NOT c.relispartition, relid = $1),
    'through_root', CASE WHEN relid <> $1 AND NOT coalesce(
            has_table_privilege(relid, 'SELECT') AND has_schema_privilege(c.relnamespace, 'USAGE')
            AND NOT row_security_active(relid), false)
        THEN coalesce(pg_get_partition_constraintdef(relid), 'true') END
)::text
FROM (SELECT relid::oid FROM pg_partition_tree($1) UNION SELECT $1) tree
LEFT JOIN pg_class c ON c.oid = relid
WHERE pg_relation_filenode(relid) IS NOT NULL
ORDER BY relid";

impl Snapshot {
    /// The snapshot that a new slot has exported.
    pub async fn import(connector: &Connector, name: &str) -> Result<Self> {
        Self::begin(
            connector,
            &format!("SET TRANSACTION SNAPSHOT {}", escape_literal(name)),
        )
        .await
    }

    pub async fn now(connector: &Connector) -> Result<Self> {
        Self::begin(connector, "SELECT").await
    }

    async fn begin(connector: &Connector, take: &str) -> Result<Self> {
        let connection = connector.client().await?;
        // A range of pages is cheapest read by one process, with nothing compiled.
        let sql = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {take};
             SET LOCAL jit = off; SET LOCAL max_parallel_workers_per_gather = 0; SAVEPOINT unlocked"
        );
        let begun = connection.batch_execute(&sql).await;
        begun.map_err(|error| explain("open a snapshot", &error))?;
        Ok(Self {
            connection,
            locked: None,
        })
    }

    /// The table's leaves with their exact sizes. Unlocks the table before it.
    ///
    /// Fails as unavailable when the table is no longer as described, or the snapshot can no longer
    /// read it: describe it again and take a new snapshot.
    pub async fn lock_and_measure(&mut self, table: &Table) -> Result<Vec<Leaf>> {
        let leaf = |leaf: &Measured| Leaf {
            oid: leaf.oid,
            quoted_name: leaf.quoted_name.clone(),
            file_node: leaf.file_node,
            pages: leaf.pages,
        };
        Ok(self.lock(table).await?.iter().map(leaf).collect())
    }

    /// The rows on some of a leaf's pages. A range that reaches the leaf's `pages` is open-ended.
    pub async fn read(&mut self, table: &Table, leaf: &Leaf, pages: Range<u32>) -> Result<Rows> {
        let is_same = |it: &&Measured| (it.oid, it.file_node) == (leaf.oid, leaf.file_node);
        let measured = self.lock(table).await?.iter().find(is_same);
        let measured = measured.ok_or_else(|| changed(table))?;
        let mut conditions = vec![format!("ctid >= '({},0)'", pages.start)];
        if pages.end < leaf.pages {
            conditions.push(format!("ctid < '({},0)'", pages.end));
        }
        let from = match &measured.through_root {
            None => format!("ONLY {}", measured.quoted_name),
            Some(bounds) => {
                // The bounds let the planner leave out the other partitions.
                conditions.extend([format!("tableoid = '{}'", leaf.oid), bounds.clone()]);
                table.own_rows()
            }
        };
        self.copy(table, &from, conditions, "ALL").await
    }

    pub async fn read_all(&mut self, table: &Table) -> Result<Rows> {
        self.lock(table).await?;
        self.copy(table, &table.own_rows(), Vec::new(), "ALL").await
    }

    /// The first rows that Postgres comes across.
    pub async fn sample(&mut self, table: &Table, count: usize) -> Result<Vec<Record>> {
        self.lock(table).await?;
        let limit = i64::try_from(count).unwrap_or(i64::MAX).to_string();
        let mut rows = self
            .copy(table, &table.own_rows(), Vec::new(), &limit)
            .await?;
        let mut records = Vec::new();
        while let Some(batch) = rows.next().await? {
            records.extend(batch.records);
        }
        Ok(records)
    }

    async fn copy(
        &self,
        table: &Table,
        from: &str,
        mut conditions: Vec<String>,
        limit: &str,
    ) -> Result<Rows> {
        let place = (table.schema.key.is_empty()).then_some("concat(tableoid, ':', ctid)");
        conditions.push(table.row_filter.as_deref().unwrap_or("true").into());
        let sql = format!(
            "COPY (SELECT {} FROM {from} WHERE ({}) LIMIT {limit}) TO STDOUT",
            select_list(table, place),
            conditions.join(") AND (")
        );
        let stream = self.connection.copy_out(&sql).await;
        let stream = stream.map_err(|error| explain(&reading(table), &error))?;
        Ok(Rows::new(stream, &table.schema, place.is_some()))
    }

    async fn lock(&mut self, table: &Table) -> Result<&[Measured]> {
        let (oid, schema_id) = (table.oid, table.schema.id());
        let locked = match self.locked.take() {
            Some(locked) if (locked.oid, locked.schema_id) == (oid, schema_id) => locked,
            _ => {
                self.lock_as_described(table).await?;
                let doing = reading(table);
                let leaves: Vec<Measured> =
                    ask(&self.connection, &doing, MEASURE, &[(&oid, Type::OID)]).await?;
                if leaves.iter().any(|leaf| leaf.is_replaced) {
                    return Err(changed(table));
                }
                Locked {
                    oid,
                    schema_id,
                    leaves,
                }
            }
        };
        Ok(&self.locked.insert(locked).leaves)
    }

    /// Queries are parsed against the catalog of now, so one shows the names and types that a read
    /// will meet.
    async fn lock_as_described(&self, table: &Table) -> Result<()> {
        let name = escape_literal(table.quoted_name());
        let mut tests = vec![format!("{name}::regclass::oid = '{}'", table.oid)];
        tests.extend(table.columns.iter().map(|column| {
            let name = escape_identifier(&column.name);
            format!("pg_typeof(t.{name})::oid = '{}'", column.type_oid)
        }));
        let sql = format!(
            "ROLLBACK TO unlocked; LOCK {rows} IN ACCESS SHARE MODE;
             SELECT {}, t.* FROM (SELECT) one LEFT JOIN {rows} t ON false",
            tests.join(" AND "),
            rows = table.own_rows(),
        );
        let messages = match self.connection.simple_query(&sql).await {
            Err(error) if names_nothing(&error) => return Err(changed(table)),
            answer => answer.map_err(|error| explain(&reading(table), &error))?,
        };
        let is_as_described = |message: &SimpleQueryMessage| {
            matches!(message, SimpleQueryMessage::Row(row) if row.get(0) == Some("t")
                && (table.has_column_list || row.len() == 1 + table.columns.len()))
        };
        match messages.iter().any(is_as_described) {
            true => Ok(()),
            false => Err(changed(table)),
        }
    }
}

/// Whether a statement failed over a schema, table or column that is not there.
pub(super) fn names_nothing(error: &tokio_postgres::Error) -> bool {
    matches!(
        error.code(),
        Some(
            &SqlState::INVALID_SCHEMA_NAME
                | &SqlState::UNDEFINED_TABLE
                | &SqlState::UNDEFINED_COLUMN
        )
    )
}

fn reading(table: &Table) -> String {
    format!("read table `{}`", table.schema.origin)
}

fn changed(table: &Table) -> Error {
    let table = &table.schema.origin;
    Error::unavailable(format!(
        "table `{table}` was altered, truncated or rewritten before it could be read"
    ))
}
