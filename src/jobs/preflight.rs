//! Everything that can be known to go wrong before anything is changed. `run` stops at the problems
//! that `check` reports.

use std::sync::Arc;

use postgres_protocol::escape::escape_identifier;

use crate::config::{Config, CreateIndex, Mode, SourceSettings, TablePattern};
use crate::error::did_you_mean;
use crate::route::{self, Feed, Finding, Route, Router};
use crate::source::postgres::catalog::{Catalog, Facts, Table, TableName};
use crate::source::postgres::publication::{Inspection, Publication, Routed};
use crate::source::postgres::slot::{self, SlotInfo};
use crate::target::Dialect;
use crate::{Error, Result};

/// The database as the routes see it.
pub struct Survey {
    pub tables: Vec<Arc<Table>>,
    pub publication: Inspection,
    pub findings: Vec<Finding>,
}

/// Changes nothing.
pub async fn survey(
    source: &SourceSettings,
    catalog: &Catalog,
    router: &mut Router,
    dialect: Dialect,
) -> Result<Survey> {
    let facts = catalog.facts().await?;
    let mut findings = server_findings(
        &facts,
        source,
        slot::find(catalog, &source.slot).await?.as_ref(),
    );
    findings.extend(
        dialect_problems(router, dialect)
            .into_iter()
            .map(Finding::Problem),
    );

    let tables = routed_tables(source, catalog, router.routes()).await?;
    findings.extend(missing_tables(catalog, router.routes(), &tables).await?);
    findings.extend(
        tables
            .iter()
            .flat_map(|table| access_problems(table, &facts))
            .map(Finding::Problem),
    );

    let schemas: Vec<_> = tables.iter().map(|table| table.schema.clone()).collect();
    findings.extend(route::validate(router, &schemas, dialect.can_refresh()));
    let publication = Publication::new(source)
        .inspect(catalog, &published(&tables, router.routes()))
        .await?;
    findings.extend(publication.faults.iter().cloned().map(Finding::Problem));
    Ok(Survey {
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

pub fn published<'a>(tables: &'a [Arc<Table>], routes: &[Arc<Route>]) -> Vec<Routed<'a>> {
    let append_only = |table: &Table| {
        routes
            .iter()
            .filter(|route| route.settings.matches(&table.schema.origin))
            .all(|route| route.mode == Mode::Append)
    };
    tables
        .iter()
        .map(|table| Routed {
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
                route.spot_of("type"),
                dialect.name()
            );
            Arc::make_mut(route).mapping_type = None;
        }
    }
    Router::new(&routes, feed, dialect.has_join())
}

/// What the routes ask for and this kind of cluster lacks.
pub fn dialect_problems(router: &Router, dialect: Dialect) -> Vec<Error> {
    let mut problems = Vec::new();
    for route in router.routes() {
        let settings = &route.settings;
        let mut refuse = |key: &str, lack: &str, help: &str| {
            problems.push(
                settings
                    .spot_of(key)
                    .error(format!("{} {lack}", dialect.name()), Some(help.to_owned())),
            );
        };
        if settings.create_index == CreateIndex::DataStream && !dialect.has_data_streams() {
            refuse(
                "create_index",
                "has no data streams",
                "use an `index` with date functions instead",
            );
        }
        if route.is_versioned() && settings.truncate && !dialect.can_refresh() {
            let help = "set `truncate = false`, which leaves a TRUNCATE to `on_unsupported`";
            refuse(
                "truncate",
                "cannot refresh, so a TRUNCATE could miss the newest documents",
                help,
            );
        }
    }
    problems
}

fn server_findings(
    facts: &Facts,
    source: &SourceSettings,
    slot: Option<&SlotInfo>,
) -> Vec<Finding> {
    let role = escape_identifier(&facts.role);
    let mut findings = Vec::new();
    let mut problem = |message: String, help: String| {
        findings.push(Finding::Problem(Error::failed(message).with_help(help)))
    };
    if facts.wal_level != "logical" {
        let help = match facts.is_rds {
            true => "set `rds.logical_replication` to 1 in the parameter group, and reboot",
            false => "run `ALTER SYSTEM SET wal_level = logical`, and restart Postgres",
        };
        problem(
            format!(
                "`wal_level` is `{}`, and must be `logical`",
                facts.wal_level
            ),
            help.into(),
        );
    }
    if !facts.can_replicate {
        let sql = if facts.is_rds {
            format!("GRANT rds_replication TO {role}")
        } else {
            format!("ALTER ROLE {role} REPLICATION")
        };
        problem(
            format!("role `{}` lacks the REPLICATION privilege", facts.role),
            format!("run `{sql}`"),
        );
    }
    if slot.is_none() && facts.free_slots == 0 {
        let help = format!(
            "drop an unused one, or run `ALTER SYSTEM SET max_replication_slots = {}` and restart",
            facts.max_slots + 10
        );
        problem("the server has no free replication slot".into(), help);
    }
    if slot.is_some_and(|slot| slot.plugin.as_deref() != Some("pgoutput")) {
        problem(
            format!("the slot `{}` is not a pgoutput slot", source.slot),
            "choose another `slot` under [source]".into(),
        );
    }

    let mut warning = |message: &str, help: &str| {
        findings.push(Finding::Warning(Error::failed(message).with_help(help)))
    };
    if facts.max_slot_wal_keep_size.is_none() {
        warning(
            "nothing caps the WAL that a stopped pipeline keeps on the database's disk",
            "run `ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'` with a size that the disk can spare, then `SELECT pg_reload_conf()`",
        );
    }
    if facts.synchronous_standby_names.contains('*') {
        warning(
            "`synchronous_standby_names` has `*`, so commits may wait for walroute",
            "name the standbys in `synchronous_standby_names`",
        );
    }
    findings
}

async fn missing_tables(
    catalog: &Catalog,
    routes: &[Arc<Route>],
    tables: &[Arc<Table>],
) -> Result<Vec<Finding>> {
    let names = catalog.table_names().await?;
    let patterns = routes.iter().flat_map(|route| &route.settings.tables);
    let unmatched = patterns.filter(|pattern| {
        !tables
            .iter()
            .any(|table| pattern.matches(&table.schema.origin))
    });
    Ok(unmatched
        .map(|pattern| missing_table(pattern, &names, tables.is_empty()))
        .collect())
}

/// A glob may be waiting for its first table, as long as there is something else to do.
fn missing_table(pattern: &TablePattern, names: &[TableName], has_no_table: bool) -> Finding {
    let text = &pattern.text;
    if pattern.is_glob() {
        let error = pattern.spot.error(
            format!("no table matches `{text}`"),
            Some("outside `public`, write `schema.pattern`".into()),
        );
        return if has_no_table {
            Finding::Problem(error)
        } else {
            Finding::Warning(error)
        };
    }
    let obstacle = names
        .iter()
        .find(|name| pattern.matches(&name.origin))
        .and_then(|name| name.kind.obstacle());
    Finding::Problem(match obstacle {
        Some(obstacle) => pattern.spot.error(
            format!("`{text}` {obstacle}"),
            Some("route an ordinary, logged table".into()),
        ),
        None => {
            let known: Vec<String> = names.iter().map(|name| name.origin.to_string()).collect();
            let elsewhere = names
                .iter()
                .find(|name| name.origin.table.as_ref() == Some(text));
            let help = elsewhere.map(|name| format!("did you mean `{}`?", name.origin));
            let help = help.or_else(|| did_you_mean(text, known.iter().map(String::as_str)));
            let help = help.unwrap_or_else(|| {
                "check the database in the URL; `walroute init` lists its tables".into()
            });
            pattern
                .spot
                .error(format!("the database has no table `{text}`"), Some(help))
        }
    })
}

fn access_problems(table: &Table, facts: &Facts) -> Vec<Error> {
    let (name, role) = (&table.schema.origin, escape_identifier(&facts.role));
    let mut problems = Vec::new();
    if !table.can_select {
        let schema = escape_identifier(name.schema_or_public());
        let help = format!(
            "run `GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT SELECT ON {} TO {role}`",
            table.quoted_name()
        );
        problems.push(
            Error::failed(format!(
                "role `{}` lacks the SELECT privilege on `{name}`",
                facts.role
            ))
            .with_help(help),
        );
    }
    if table.row_security_applies {
        let message = format!(
            "row-level security on `{name}` would hide rows from the copy that the stream then shows"
        );
        problems
            .push(Error::failed(message).with_help(format!("run `ALTER ROLE {role} BYPASSRLS`")));
    }
    problems
}
