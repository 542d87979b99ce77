//! `verify`: every row's document against what the cluster holds, while both keep changing.
//!
//! The indices are scanned first, then the table. Whatever does not match is only a suspect, as it
//! may have been in flight. Once the pipeline has confirmed a position past the table's snapshot,
//! any change between the two reads has reached the cluster and raised its document's version. So a
//! document that still has the version of the scan is wrong for certain. A missing document has no
//! version, and is looked for several times over.
//!
//! Guarded by `verify::changes_in_flight_are_not_reported`.

mod gather;
mod judge;
mod report;
mod spill;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use report::{Difference, Kind, Report, RouteReport};

use super::audit::{Audit, Comparison, lookup_names};
use crate::config::{Config, Mode};
use crate::route::Plan;
use crate::runtime::{Monitor, Phase};
use crate::source::postgres::catalog::Table;
use crate::source::postgres::slot;
use crate::{Error, Result};

const BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// A running pipeline saves its progress every second.
const LONGEST_STANDSTILL: Duration = Duration::from_secs(120);
const LOOKS_FOR_THE_MISSING: usize = 3;

/// One route's documents of one table.
struct Subject {
    plan: Arc<Plan>,
    by: Vec<String>,
    comparison: Comparison,
    report: RouteReport,
}

pub async fn verify(config: &Config, repair: bool, monitor: &Monitor) -> Result<Report> {
    let mut audit = Audit::connect(config).await?;
    if !audit.client.dialect().can_refresh() {
        return Err(Error::failed(format!(
            "{} cannot be scanned",
            audit.client.dialect().name()
        ))
        .with_help("`walroute explain` compares one row"));
    }
    monitor.enter(Phase::Verifying);
    monitor.expect(
        0,
        audit
            .tables
            .iter()
            .map(|table| 2 * table.estimated_rows)
            .sum(),
    );
    let mut report = Report {
        is_running: true,
        routes: Vec::new(),
    };
    for table in audit.tables.clone() {
        let mut subjects = subjects(&mut audit, &table, &mut report.routes).await?;
        if subjects.is_empty() {
            continue;
        }
        let mut suspects = gather::suspects(&audit, &table, &mut subjects, monitor).await?;
        for look in 1..=LOOKS_FOR_THE_MISSING {
            if suspects.is_empty() {
                break;
            }
            report.is_running &= catch_up(&audit).await?;
            let is_last = look == LOOKS_FOR_THE_MISSING || !report.is_running;
            let judge = judge::Judge {
                audit: &mut audit,
                table: &table,
                subjects: &mut subjects,
                repair,
                is_last,
            };
            suspects = judge.all(suspects).await?;
        }
        report
            .routes
            .extend(subjects.into_iter().map(|subject| subject.report));
    }
    report.is_running &= slot::is_locked(&audit.catalog, &audit.source.slot).await?;
    Ok(report)
}

/// The table's routes that can be verified. The others go into `skipped`.
async fn subjects(
    audit: &mut Audit<'_>,
    table: &Table,
    skipped: &mut Vec<RouteReport>,
) -> Result<Vec<Subject>> {
    let state = audit.state().await?;
    let mut subjects = Vec::new();
    for plan in audit.router.plans(&table.schema).iter() {
        let route = &plan.route;
        let collection = state.collection_of(plan);
        let comparison = Comparison::of(route, audit.config);
        let mut report = RouteReport::new(plan, &comparison);
        let obstacle = match collection {
            _ if route.mode == Mode::Append => "a history holds more than the table does",
            _ if !plan.address_follows_from_row() => "its addresses do not follow from the rows",
            Some(it)
                if !it.retired
                    && it.copy.is_none()
                    && it.fingerprint == route.settings.fingerprint =>
            {
                subjects.push(Subject {
                    plan: plan.clone(),
                    by: lookup_names(plan),
                    comparison,
                    report,
                });
                continue;
            }
            Some(it) if it.copy.is_some() => "its copy is not complete",
            _ => "the pipeline has not run with it yet",
        };
        report.skipped = Some(obstacle);
        report.is_pending = route.mode != Mode::Append && plan.address_follows_from_row();
        skipped.push(report);
    }
    Ok(subjects)
}

/// Waits until everything committed so far is confirmed. False when no process is there to do that.
async fn catch_up(audit: &Audit<'_>) -> Result<bool> {
    let mut goal = None;
    let mut last_advance = (None, Instant::now());
    while slot::is_locked(&audit.catalog, &audit.source.slot).await? {
        if goal.is_none() {
            goal = Some(audit.catalog.caught_up_position().await?);
        }
        let state = audit.state().await?;
        if state.position >= goal {
            return Ok(true);
        }
        if last_advance.0 != state.saved_at {
            last_advance = (state.saved_at, Instant::now());
        } else if last_advance.1.elapsed() > LONGEST_STANDSTILL {
            return Err(Error::failed("the pipeline is running but not advancing, so its changes in flight cannot be told from faults")
                .with_help("see `walroute status` and its log"));
        }
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
    Ok(false)
}
