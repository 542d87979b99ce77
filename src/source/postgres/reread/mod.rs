//! Reads rows from their tables by key, as they are now.
//!
//! The stream can be far behind, so a table may have changed in any way since it was described.
//! Each read therefore locks the table and fetches its signature in the same transaction and round
//! trip as the rows, and starts again from a new description when the signature is another.

mod query;
mod visibility;

use std::sync::Arc;

use foldhash::HashMap;
use futures_util::FutureExt;
use futures_util::future::join3;
use tokio_postgres::error::SqlState;
use tokio_postgres::{CopyOutStream, SimpleQueryMessage};

use super::catalog::{Catalog, Column, SIGNATURE, Table, unexpected_answer};
use super::connect::Connector;
use super::failure::explain;
use super::rows::Rows;
use super::snapshot::names_nothing;
use crate::error::{Error, Result};
use crate::record::{Provenance, Record};
use visibility::Visibility;

/// How often one read follows a table that keeps changing.
const ATTEMPTS: usize = 5;

/// Runs one read at a time: finish or drop its [`Rereading`] before the next call.
pub struct Rereader {
    catalog: Catalog,
    visibility: Visibility,
    /// The tables that have changed, by the id of the schema that they were first described with.
    newer: HashMap<u64, Table>,
}

pub struct Rereading {
    rows: Option<Rows>,
}

impl Rereader {
    pub async fn connect(connector: &Connector) -> Result<Self> {
        let catalog = Catalog::connect(connector).await?;
        // Rows that were just written are in memory, and at the usual cost the planner would scan
        // a whole table for a few thousand of them.
        let sql = "SET random_page_cost = 0.1; SET max_parallel_workers_per_gather = 0";
        let set = catalog.connection().batch_execute(sql).await;
        set.map_err(|error| explain("prepare to read rows again", &error))?;
        Ok(Self {
            catalog,
            visibility: Visibility::default(),
            newer: HashMap::default(),
        })
    }

    /// A commit is streamed before other sessions see it, so a read that did not wait could return
    /// an older row than the change that asked for it.
    pub async fn wait_until_visible(&mut self, xids: &[u32]) -> Result<()> {
        self.visibility.wait(&self.catalog, xids).await
    }

    /// The whole rows whose columns `by` equal one of `keys`, each value in Postgres's text.
    /// The records have the table's origin, and the same schema for as long as the table does.
    pub async fn reread(
        &mut self,
        table: &Table,
        by: &[String],
        keys: &[Vec<&[u8]>],
    ) -> Result<Rereading> {
        let origin = &table.schema.origin;
        if by.is_empty() || keys.iter().any(|key| key.len() != by.len()) {
            return Err(query::wrong_width(table, by));
        }
        if keys.is_empty() {
            return Ok(Rereading { rows: None });
        }
        for _ in 0..ATTEMPTS {
            let current = self.newer.get(&table.schema.id()).unwrap_or(table);
            let failure = match query::follow(table, current, by) {
                Err(error) => Some(error),
                Ok(columns) => match self.start(current, &columns, keys).await {
                    Ok(Some(stream)) => {
                        let rows = Some(Rows::new(stream, &current.schema, true));
                        return Ok(Rereading { rows });
                    }
                    Ok(None) => None,
                    Err(error) if is_bad_value(&error) => {
                        return Err(query::bad_key(table, &columns));
                    }
                    Err(error) if names_nothing(&error) => Some(explain(&rereading(table), &error)),
                    Err(error) => return Err(explain(&rereading(table), &error)),
                },
            };
            let Some(mut newer) = self.catalog.describe_again(current).await? else {
                return Ok(Rereading { rows: None });
            };
            if let Some(error) = failure.filter(|_| newer.signature == current.signature) {
                return Err(error);
            }
            if (&newer.schema.fields, &newer.schema.key)
                == (&table.schema.fields, &table.schema.key)
            {
                newer.schema = Arc::clone(&table.schema);
            }
            self.newer.insert(table.schema.id(), newer);
        }
        Err(Error::unavailable(format!(
            "table `{origin}` keeps being altered while it is read"
        )))
    }

    /// None when the table is not as described.
    async fn start(
        &self,
        table: &Table,
        by: &[&Column],
        keys: &[Vec<&[u8]>],
    ) -> Result<Option<CopyOutStream>, tokio_postgres::Error> {
        let client = self.catalog.connection();
        let copy = client.prepare(&query::copy(table, by, keys)).await?;
        let lock = format!(
            "BEGIN READ ONLY; LOCK {} IN ACCESS SHARE MODE;
             SELECT {SIGNATURE} FROM pg_class c WHERE c.oid = '{}'",
            table.own_rows(),
            table.oid
        );
        // A request is queued when it is first polled. The COMMIT goes out with the others, so the
        // lock ends with the rows whether or not they are read; its answer follows theirs.
        let commit = async { drop(client.batch_execute("COMMIT").now_or_never()) };
        let (locked, stream, ()) =
            join3(client.simple_query(&lock), client.copy_out(&copy), commit).await;
        let is_as_described = |message: &SimpleQueryMessage| {
            matches!(message, SimpleQueryMessage::Row(row)
                if row.try_get(0).is_ok_and(|it| it == Some(&table.signature)))
        };
        locked?
            .iter()
            .any(is_as_described)
            .then_some(stream)
            .transpose()
    }
}

impl Rereading {
    /// Each row with the index of its key, in no order. A key that has no row is left out.
    pub async fn next(&mut self) -> Result<Option<Vec<(usize, Record)>>> {
        let Some(rows) = &mut self.rows else {
            return Ok(None);
        };
        let Some(batch) = rows.next().await? else {
            return Ok(None);
        };
        // The key's index travels where a copied row has its place.
        let indexed = |mut record: Record| match &mut record.provenance {
            Provenance::Copy { place } => Some((place.take()?.parse().ok()?, record)),
            _ => None,
        };
        let rows: Option<_> = batch.records.into_iter().map(indexed).collect();
        rows.map(Some)
            .ok_or_else(|| unexpected_answer("read rows again"))
    }
}

/// Data exceptions, and what extensions and domains answer to text that they cannot take.
fn is_bad_value(error: &tokio_postgres::Error) -> bool {
    error.code().is_some_and(|code| {
        code.code().starts_with("22")
            || matches!(*code, SqlState::SYNTAX_ERROR | SqlState::CHECK_VIOLATION)
    })
}

fn rereading(table: &Table) -> String {
    format!("read rows of table `{}`", table.schema.origin)
}
