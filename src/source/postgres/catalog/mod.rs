//! What the database says about its tables, its settings and its log.

mod describe;
mod facts;
mod relation;
mod table;

use std::sync::Arc;

use postgres_protocol::escape::escape_identifier;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::types::{ToSql, Type};

use super::connect::{Connection, Connector};
use super::failure::explain;
use super::types::{self, Types};
use crate::error::{Error, Result};
use crate::record::{Origin, Position, Schema};

pub(super) use describe::SIGNATURE;
#[cfg(test)]
pub(super) use describe::sketch;
pub use facts::{Facts, ForeignKey};
pub use relation::RelationColumn;
pub use table::{Column, Identity, Leaf, Table};

pub(super) const POSTGRES_15: u32 = 150_000;
pub(super) const POSTGRES_17: u32 = 170_000;
pub(super) const POSTGRES_18: u32 = 180_000;

/// A connection for questions. No method leaves a transaction open, so tasks can share it.
pub struct Catalog {
    connection: Connection,
    server_version: u32,
    database: String,
}

#[derive(Clone, Debug)]
pub struct TableName {
    pub oid: u32,
    pub origin: Origin,
    pub kind: TableKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TableKind {
    /// Ordinary or partitioned.
    Table,
    Partition,
    View,
    MaterializedView,
    Foreign,
    Unlogged,
    Extension,
}

impl TableKind {
    /// Why a relation of this kind cannot be routed, to follow its name in a sentence.
    pub fn obstacle(self) -> Option<&'static str> {
        match self {
            Self::Table | Self::Partition => None,
            Self::View => Some("is a view, and Postgres streams only the changes of tables"),
            Self::MaterializedView => {
                Some("is a materialized view, and Postgres streams only the changes of tables")
            }
            Self::Foreign => Some("is a foreign table, whose changes happen in another server"),
            Self::Unlogged => Some("is unlogged, so its changes never reach the write-ahead log"),
            Self::Extension => Some("belongs to an extension"),
        }
    }
}

const NAMES: &str = "
SELECT json_build_array(c.oid::int8, n.nspname, c.relname, CASE
    WHEN c.relkind = 'v' THEN 'view'
    WHEN c.relkind = 'm' THEN 'materialized_view'
    WHEN c.relkind = 'f' THEN 'foreign'
    WHEN c.relpersistence = 'u' THEN 'unlogged'
    WHEN c.oid IN (SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
        THEN 'extension'
    WHEN c.relispartition THEN 'partition'
    ELSE 'table' END)::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f')
    AND n.nspname <> 'information_schema' AND NOT starts_with(n.nspname, 'pg_')
ORDER BY n.nspname, c.relname";

impl Catalog {
    pub async fn connect(connector: &Connector) -> Result<Self> {
        let connection = connector.client().await?;
        // The planner overrates catalog queries, and compiling one takes far longer than running it.
        let sql = "SELECT current_setting('server_version_num')::oid, current_database()::text,
                          set_config('jit', 'off', false)";
        let row = (connection.query_typed_one(sql, &[]).await)
            .map_err(|error| explain("read the server's version", &error))?;
        Ok(Self {
            server_version: row.get(0),
            database: row.get(1),
            connection,
        })
    }

    pub async fn closed(&self) {
        self.connection.closed().await;
    }

    /// As `server_version_num`: 170004 is 17.4.
    pub fn server_version(&self) -> u32 {
        self.server_version
    }

    /// Every relation that a user may take for a table, in order of name.
    pub async fn table_names(&self) -> Result<Vec<TableName>> {
        let names = self.ask("list the tables", NAMES, &[]).await?;
        let name = |(oid, schema, table, kind)| TableName {
            oid,
            origin: self.origin(schema, table),
            kind,
        };
        Ok(names.into_iter().map(name).collect())
    }

    /// The wanted tables and partitions among those that can be routed, in order of name.
    pub async fn tables(&self, wanted: &(dyn Fn(&Origin) -> bool + Sync)) -> Result<Vec<Table>> {
        let oids: Vec<u32> = (self.table_names().await?.iter())
            .filter(|name| name.kind.obstacle().is_none() && wanted(&name.origin))
            .map(|name| name.oid)
            .collect();
        self.describe(&oids, None).await
    }

    /// The schema for a Relation message, and the position in it of each column that is sent.
    pub async fn schema_for(
        &self,
        table: &Table,
        sent: &[RelationColumn],
    ) -> Result<(Arc<Schema>, Vec<usize>)> {
        let current = self.describe_again(table).await?;
        let types = self
            .types(sent.iter().map(|it| it.type_oid).collect())
            .await?;
        let kinds = (sent.iter())
            .map(|column| types.field_type(column.type_oid, column.type_modifier))
            .collect();
        let current = current.as_ref().unwrap_or(table);
        Ok(relation::schema_for(table, current, sent, kinds))
    }

    /// The end of the log that a stream could have been sent by now.
    pub async fn current_position(&self) -> Result<Position> {
        let sql = format!("SELECT to_json({CURRENT_POSITION})::text");
        self.ask_one("read the log's position", &sql, &[]).await
    }

    /// A position that follows every commit so far, and that a stream reaches within moments.
    ///
    /// An asynchronous commit is visible before it is flushed, so this is where the log is being
    /// inserted. An idle server may leave that part unflushed for long, and only flushed log is
    /// streamed: taking a transaction id makes this query commit, which the WAL writer flushes.
    pub async fn caught_up_position(&self) -> Result<Position> {
        let sql = "
            SELECT json_build_array(position, current_setting('wal_block_size')::int, CASE
                WHEN pg_is_in_recovery() THEN NULL
                WHEN position > pg_current_wal_flush_lsn() THEN pg_current_xact_id() END)::text
            FROM (SELECT CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
                              ELSE pg_current_wal_insert_lsn() END OFFSET 0) log(position)";
        let (position, page_size, _): (_, _, Option<String>) =
            self.ask_one("read the log's position", sql, &[]).await?;
        Ok(before_page_header(position, page_size))
    }

    /// A text that changes with the table's definition. `None` once it has been dropped.
    pub(super) async fn signature(&self, oid: u32) -> Result<Option<String>> {
        let sql = format!("SELECT to_json({SIGNATURE})::text FROM pg_class c WHERE c.oid = $1");
        let doing = "read a table's definition";
        Ok(self.ask(doing, &sql, &[(&oid, Type::OID)]).await?.pop())
    }

    /// The table as it is now, under its first origin, unless it has been dropped.
    pub(super) async fn describe_again(&self, table: &Table) -> Result<Option<Table>> {
        let oids = [table.oid];
        let mut found = self.describe(&oids, table.publication.as_deref()).await?;
        Ok(found.pop().map(|mut current| {
            let Schema { fields, key, .. } = &*current.schema;
            current.schema = table.schema_with(fields.clone(), key.clone());
            current
        }))
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(super) async fn ask<T: DeserializeOwned>(
        &self,
        doing: &str,
        sql: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<T>> {
        ask(&self.connection, doing, sql, parameters).await
    }

    pub(super) async fn ask_one<T: DeserializeOwned>(
        &self,
        doing: &str,
        sql: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<T> {
        let answer = self.ask(doing, sql, parameters).await?.pop();
        answer.ok_or_else(|| unexpected_answer(doing))
    }

    async fn types(&self, mut oids: Vec<u32>) -> Result<Types> {
        oids.sort_unstable();
        oids.dedup();
        let described = self
            .ask(
                "read the columns' types",
                types::QUERY,
                &[(&oids, Type::OID_ARRAY)],
            )
            .await?;
        Ok(Types::new(described, self.connection.money_scale()))
    }

    fn origin(&self, schema: String, table: String) -> Origin {
        Origin {
            database: Some(self.database.clone()),
            schema: Some(schema),
            table: Some(table),
        }
    }
}

pub(super) const CURRENT_POSITION: &str = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END";

/// Runs a query whose rows are each one JSON text, which lets one query, and so one snapshot,
/// answer with nested lists.
pub(super) async fn ask<T: DeserializeOwned>(
    connection: &Connection,
    doing: &str,
    sql: &str,
    parameters: &[(&(dyn ToSql + Sync), Type)],
) -> Result<Vec<T>> {
    let rows = connection.query_typed(sql, parameters).await;
    let parse = |row: &tokio_postgres::Row| {
        let json = row.try_get(0).map_err(|error| explain(doing, &error))?;
        serde_json::from_str(json).map_err(|error| unexpected_answer(doing).because(&error))
    };
    rows.map_err(|error| explain(doing, &error))?
        .iter()
        .map(parse)
        .collect()
}

pub(super) fn unexpected_answer(doing: &str) -> Error {
    Error::failed(format!(
        "cannot {doing}: the server's answer is not what Postgres sends"
    ))
}

fn quoted(schema: &str, table: &str) -> String {
    format!("{}.{}", escape_identifier(schema), escape_identifier(table))
}

/// When a record ends with its page, the insert position lies after the next page's header, but a
/// stream stops at the record's end. No record both starts and ends in a page's first 40 bytes (the
/// longest header), so going back to the page's start still asks for the whole of the last record.
fn before_page_header(position: Position, page_size: u64) -> Position {
    match position.0.checked_rem(page_size) {
        Some(offset @ ..=40) => Position(position.0 - offset),
        _ => position,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_position_to_wait_for_is_never_just_past_a_page_header() {
        let page = 0x0300_0000;
        let waited = [0, 24, 40, 48, 8184].map(|at| before_page_header(Position(page + at), 8192));
        assert_eq!(waited, [0, 0, 0, 48, 8184].map(|at| Position(page + at)));
    }
}
