//! Everything that can be known to go wrong before anything is changed. `run` stops at the problems
//! that `check` reports.

mod cluster;
mod database;
mod dialect;

use std::sync::Arc;

pub use cluster::{index_findings, permission_findings};
pub use database::obstacle_to_mirroring;
use database::{access_findings, missing_tables, server_findings};
pub use dialect::dialect_findings;

use crate::Result;
use crate::config::{Config, Mode, SourceSettings};
use crate::finding::{Finding, Topic};
use crate::route::{self, Feed, Plan, Route, Router};
use crate::source::postgres::catalog::{Catalog, Facts, Table};
use crate::source::postgres::publication::{Inspection, Publication, RoutedTable};
use crate::source::postgres::slot;
use crate::target::Dialect;

/// The database as the routes see it.
pub struct SourceCatalog {
    pub facts: Facts,
    pub tables: Vec<Arc<Table>>,
    pub publication: Inspection,
    pub findings: Vec<Finding>,
}

impl SourceCatalog {
    pub const TOPICS: [Topic; 10] = [
        Topic::Privileges,
        Topic::RowSecurity,
        Topic::WalLevel,
        Topic::Slots,
        Topic::RetainedWal,
        Topic::Tables,
        Topic::Identity,
        Topic::Columns,
        Topic::IndexNames,
        Topic::Publication,
    ];

    pub fn plans(&self, router: &mut Router) -> Vec<Arc<Plan>> {
        let schemas = self.tables.iter().map(|table| &table.schema);
        schemas.flat_map(|it| router.plans(it).to_vec()).collect()
    }
}

/// Changes nothing.
pub async fn survey(
    source: &SourceSettings,
    catalog: &Catalog,
    router: &mut Router,
    dialect: Dialect,
) -> Result<SourceCatalog> {
    let facts = catalog.facts().await?;
    let slot = slot::find(catalog, &source.slot).await?;
    let mut findings = server_findings(&facts, source, slot.as_ref());

    let tables = routed_tables(source, catalog, router.routes()).await?;
    findings.extend(missing_tables(catalog, router.routes(), &tables).await?);
    findings.extend(
        tables
            .iter()
            .flat_map(|table| access_findings(table, &facts)),
    );

    let schemas: Vec<_> = tables.iter().map(|table| table.schema.clone()).collect();
    findings.extend(route::validate(router, &schemas, dialect.can_refresh()));
    let publication = Publication::new(source)
        .inspect(catalog, &published(&tables, router.routes()))
        .await?;
    let faults = publication.faults.iter().cloned();
    findings.extend(faults.map(|fault| Topic::Publication.problem(fault)));
    Ok(SourceCatalog {
        facts,
        tables,
        publication,
        findings,
    })
}

/// The routed tables, for a command that only reads them. Fails if a route does not fit its tables.
pub async fn valid_tables(
    source: &SourceSettings,
    catalog: &Catalog,
    router: &mut Router,
    dialect: Dialect,
) -> Result<Vec<Arc<Table>>> {
    let tables = routed_tables(source, catalog, router.routes()).await?;
    let schemas: Vec<_> = tables.iter().map(|table| table.schema.clone()).collect();
    let mut findings = missing_tables(catalog, router.routes(), &tables).await?;
    findings.extend(route::validate(router, &schemas, dialect.can_refresh()));
    Finding::refuse_problems(&findings).map(|()| tables)
}

/// The tables that the routes take, as the publication shows them.
pub async fn routed_tables(
    source: &SourceSettings,
    catalog: &Catalog,
    routes: &[Arc<Route>],
) -> Result<Vec<Arc<Table>>> {
    let mut tables = catalog
        .tables(&|origin| routes.iter().any(|route| route.settings.matches(origin)))
        .await?;
    // A partition's rows arrive under its root, unless a route names the partition itself.
    let names_exactly = |table: &Table| {
        let mut patterns = routes.iter().flat_map(|route| &route.settings.tables);
        patterns.any(|pattern| !pattern.is_glob() && pattern.matches(&table.schema.origin))
    };
    tables.retain(|table| table.partition_of.is_none() || names_exactly(table));
    Ok(Publication::new(source)
        .narrow(catalog, tables)
        .await?
        .into_iter()
        .map(Arc::new)
        .collect())
}

pub fn published<'a>(tables: &'a [Arc<Table>], routes: &[Arc<Route>]) -> Vec<RoutedTable<'a>> {
    let append_only = |table: &Table| {
        routes
            .iter()
            .filter(|route| route.settings.matches(&table.schema.origin))
            .all(|route| route.mode == Mode::Append)
    };
    tables
        .iter()
        .map(|table| RoutedTable {
            table,
            append_only: append_only(table),
        })
        .collect()
}

/// The routes as this kind of cluster takes them. Where types are gone, `type` must not be part of
/// an address, or no stored document would seem to be in its place.
pub fn router(config: &Config, feed: Feed, dialect: Dialect) -> Result<Router> {
    let mut routes = config.routes.clone();
    for route in &mut routes {
        if route.mapping_type.is_some() && !dialect.has_mapping_types() {
            tracing::warn!(
                "{}: `type` has no effect, as {} has no mapping types",
                route.span_of("type"),
                dialect.name()
            );
            Arc::make_mut(route).mapping_type = None;
        }
    }
    Router::new(&routes, feed, dialect.has_join())
}
