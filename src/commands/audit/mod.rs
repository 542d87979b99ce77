//! What `verify`, `explain` and `dead-letters --retry` share: they work beside a running pipeline,
//! read its state and never save it.

mod compare;
mod repair;

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

pub use compare::{Comparison, FieldDifference};
pub use repair::RepairFailure;

use crate::action::Action;
use crate::config::{Config, SourceSettings};
use crate::delivery::{Metrics, Sender};
use crate::engine::state::State;
use crate::record::{Cell, Record};
use crate::route::{Change, Current, Feed, Outcome, Output, Plan, Route, Router};
use crate::runtime::preflight;
use crate::source::postgres::catalog::{Catalog, Table};
use crate::source::postgres::connect::Connector;
use crate::source::postgres::reread::Rereader;
use crate::target::Client;
use crate::{Error, Result};

/// A row's key, in Postgres's text.
pub type Key = Vec<String>;

pub struct Audit<'a> {
    pub config: &'a Config,
    pub source: &'a SourceSettings,
    pub client: Client,
    pub connector: Connector,
    pub catalog: Catalog,
    pub router: Router,
    pub tables: Vec<Arc<Table>>,
    pub sender: Sender,
    rereader: Rereader,
}

/// What a route makes of a row as it is now.
pub enum Expected {
    Document(Action, Vec<u8>),
    Filtered,
    Unroutable(String),
}

impl<'a> Audit<'a> {
    pub async fn connect(config: &'a Config) -> Result<Self> {
        let source = config.require_source()?;
        let client = crate::delivery::connect(config).await?;
        let connector = Connector::new(&source.url, &source.folder)?
            .pinned()
            .await?;
        let catalog = Catalog::connect(&connector).await?;
        let mut router = preflight::router(config, Feed::Postgres, client.dialect())?;
        let tables =
            preflight::valid_tables(source, &catalog, &mut router, client.dialect()).await?;
        let sender = Sender::new(
            client.clone(),
            &config.target.bulk,
            Metrics::new(&config.routes),
        );
        let rereader = Rereader::connect(&connector).await?;
        Ok(Self {
            config,
            source,
            client,
            connector,
            catalog,
            router,
            tables,
            sender,
            rereader,
        })
    }

    pub async fn state(&self) -> Result<State> {
        State::read(&self.client, &self.config.target.state_index)
            .await?
            .ok_or_else(|| {
                Error::failed(format!(
                    "the pipeline `{}` has not run yet",
                    self.config.name
                ))
                .with_help("start it with `walroute run`")
            })
    }

    /// The current row for each key.
    pub async fn rows(
        &mut self,
        table: &Table,
        by: &[String],
        keys: &[&Key],
    ) -> Result<Vec<Option<Record>>> {
        let texts: Vec<Vec<&[u8]>> = keys
            .iter()
            .map(|key| key.iter().map(String::as_bytes).collect())
            .collect();
        let mut rows = vec![None; keys.len()];
        let mut reading = self.rereader.reread(table, by, &texts).await?;
        while let Some(found) = reading.next().await? {
            found
                .into_iter()
                .for_each(|(key, row)| rows[key] = Some(row));
        }
        Ok(rows)
    }

    pub fn expected(&mut self, route: &Route, row: &Record) -> Expected {
        let Some(plan) = self.router.plan(route, &row.schema) else {
            return Expected::Filtered;
        };
        let mut output = Output::with_capacity(0);
        match plan.route(row, Current::NotRead, &mut output) {
            Outcome::Change(Change {
                fault: Some(reason),
                ..
            })
            | Outcome::Unsupported(reason) => Expected::Unroutable(reason),
            Outcome::Change(Change {
                write: Some(write), ..
            }) if !write.document.is_empty() => Expected::Document(write, output.documents),
            _ => Expected::Filtered,
        }
    }
}

/// The columns by which a plan's rows are read again.
pub fn lookup_names(plan: &Plan) -> Vec<String> {
    plan.lookup_fields()
        .iter()
        .map(|field| plan.schema.fields[*field].name.clone())
        .collect()
}

pub fn digest(content: &impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(content)
}

/// Changes whenever a cell does.
pub fn row_digest(row: &Record) -> u64 {
    let mut hasher = foldhash::quality::FixedState::default().build_hasher();
    for cell in row.value.cells() {
        match cell {
            Cell::Text(text) => text.hash(&mut hasher),
            _ => usize::MAX.hash(&mut hasher),
        }
    }
    hasher.finish()
}
