//! The start of a session: take the slot's lock, then bring the state, the publication, the indices
//! and the slot in line with the expression file. Each step is safe to repeat after a crash.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::collections::{self, Start};
use super::continuity::{self, Observed};
use super::readers::Readers;
use super::watch::note_shape;
use super::{Agenda, Resync, ResyncSlot, Run};
use crate::action::Version;
use crate::engine::state::{State, StateStore};
use crate::engine::{Versions, next_epoch};
use crate::finding::{Finding, Severity};
use crate::record::Position;
use crate::route::{Feed, Router};
use crate::runtime::Phase;
use crate::runtime::preflight::{self, SourceCatalog};
use crate::source::postgres::catalog::{Catalog, Table};
use crate::source::postgres::connect::{Connector, Replication};
use crate::source::postgres::publication::Publication;
use crate::source::postgres::slot;
use crate::{Error, ErrorKind, Result};

const BETWEEN_LOCK_ATTEMPTS: Duration = Duration::from_millis(500);

/// This process has the pipeline, with a fresh epoch and a publication that holds its tables.
pub struct Started {
    pub connector: Connector,
    pub catalog: Arc<Catalog>,
    pub replication: Replication,
    pub router: Router,
    pub tables: Vec<Arc<Table>>,
    pub state: Arc<StateStore>,
}

pub async fn start(run: &Run<'_>, agenda: &mut Agenda) -> Result<Started> {
    let client = &run.destination.client;
    let connector = run.connector.pinned().await?;
    let catalog = Arc::new(Catalog::connect(&connector).await?);
    let mut router = preflight::router(run.config, Feed::Postgres, client.dialect())?;
    let mut survey = preflight::survey(run.source, &catalog, &mut router, client.dialect()).await?;
    survey
        .findings
        .extend(preflight::dialect_findings(&router, client.dialect()));
    if !agenda.has_connected {
        let findings = cluster_findings(run, agenda, &mut router, &survey).await?;
        survey.findings.extend(findings);
    }
    Finding::refuse_problems(&survey.findings)?;
    let mut replication = connector.replication().await?;
    if !std::mem::replace(&mut agenda.has_connected, true) {
        Finding::log_warnings(&survey.findings);
    }
    if agenda.until_caught_up && agenda.goal.is_none() {
        agenda.goal = Some(catalog.caught_up_position().await?);
    }
    if wait_for_slot(run, &catalog, &mut replication).await? {
        survey = preflight::survey(run.source, &catalog, &mut router, client.dialect()).await?;
        Finding::refuse_problems(&survey.findings)?;
    }

    let state = StateStore::open(client, &run.config.target.state_index).await?;
    let tables = survey.tables.clone();
    let mut started = Started {
        connector,
        catalog,
        replication,
        router,
        tables,
        state: Arc::new(state),
    };
    started.check_continuity(run, agenda, &survey).await?;
    started.update_state(run, agenda, &survey)?;
    // Before the publication: a table that is added to it must not be taken for one that was there.
    started.state.save().await?;
    agenda.resync = None;
    let published = preflight::published(&started.tables, started.router.routes());
    Publication::new(run.source)
        .reconcile(&started.catalog, &published)
        .await?;
    Ok(started)
}

/// What may pass by itself, like a full disk, is waited out at the first write.
async fn cluster_findings(
    run: &Run<'_>,
    agenda: &Agenda,
    router: &mut Router,
    survey: &SourceCatalog,
) -> Result<Vec<Finding>> {
    let (config, client) = (run.config, &run.destination.client);
    let plans = survey.plans(router);
    let mut findings = preflight::permission_findings(config, client, &plans).await;
    for finding in &mut findings {
        if finding.error.kind() == ErrorKind::Unavailable {
            finding.severity = Severity::Warning;
        }
    }
    if findings.iter().any(Finding::is_problem) {
        return Ok(findings);
    }
    let mut state = State::read(client, &config.target.state_index)
        .await?
        .unwrap_or_default();
    // An index that is gone is no news to someone who asks for a resync.
    for collection in &mut state.collections {
        if (agenda.resync.as_ref()).is_some_and(|resync| resync.covers(&collection.route)) {
            collection.indices.clear();
        }
    }
    findings
        .extend(preflight::index_findings(config, client, router.routes(), &plans, &state).await?);
    Ok(findings)
}

/// Returns whether it had to wait.
async fn wait_for_slot(
    run: &Run<'_>,
    catalog: &Catalog,
    replication: &mut Replication,
) -> Result<bool> {
    let name = &run.source.slot;
    let is_read_elsewhere = async || {
        Ok::<_, Error>(
            slot::find(catalog, name)
                .await?
                .is_some_and(|slot| slot.active),
        )
    };
    let mut has_lock = false;
    for attempt in 0.. {
        has_lock = has_lock || slot::try_lock(replication, name).await?;
        if has_lock && !is_read_elsewhere().await? {
            return Ok(attempt > 0);
        }
        if attempt == 0 {
            tracing::info!("waiting for the slot `{name}`, which another process has");
            run.monitor.enter(Phase::Standby);
        }
        sleep(BETWEEN_LOCK_ATTEMPTS).await;
    }
    Ok(true)
}

impl Started {
    /// Leaves the state without a position when the slot has to be made anew.
    async fn check_continuity(
        &mut self,
        run: &Run<'_>,
        agenda: &mut Agenda,
        survey: &SourceCatalog,
    ) -> Result<()> {
        let before = self.state.lock().clone();
        let observed = continuity::observe(
            run.source,
            &self.catalog,
            &mut self.replication,
            &before,
            survey,
        )
        .await?;
        let is_resync = agenda.resync == Some(Resync::All);
        let obstacle = match is_resync {
            true => continuity::foreign_slot(&before, &observed),
            false => continuity::obstacle(&before, &observed, run.config),
        };
        obstacle.map_or(Ok(()), Err)?;

        // A copy and a sweep leave a mirror no use for the slot's changes. Other modes need them.
        let are_mirrors = self
            .router
            .routes()
            .iter()
            .all(|route| route.is_versioned());
        let is_useless =
            agenda.resync_slot == ResyncSlot::Useless || are_mirrors && !run.source.slot_is_named;

        let gap = continuity::gap(&before, &observed);
        let Observed { source, slot, .. } = observed;
        let position = match (&gap, &slot) {
            (Some(_), _) | (_, None) => None,
            _ if is_resync && is_useless => None,
            // The user's own slot is followed from where it stands.
            (None, Some(slot))
                if before.position.is_none() && run.source.slot_is_named && slot.lost.is_none() =>
            {
                slot.confirmed
            }
            (None, Some(_)) => before.position,
        };
        if let Some(gap) = &gap {
            tracing::warn!("{}; starting again with a new slot", gap.message());
        }
        if is_resync && position.is_some() {
            agenda.resync_slot = ResyncSlot::Kept;
        }
        if position.is_none() && slot.is_some() {
            slot::drop_anywhere(&mut self.replication, &source.slot).await?;
        }
        let mut state = self.state.lock();
        if position.is_none() {
            state
                .collections
                .iter_mut()
                .for_each(|collection| collection.since = Position::default());
        }
        (state.source, state.position) = (Some(source), position);
        Ok(())
    }

    fn update_state(&self, run: &Run<'_>, agenda: &Agenda, survey: &SourceCatalog) -> Result<()> {
        let wanted = collections::wanted(survey, self.router.routes());
        {
            let mut state = self.state.lock();
            state.epoch = next_epoch(state.epoch, chrono::Utc::now());
            // A repair needs a version, also before the first record.
            if state.version == Version::default() {
                state.version = Versions::of_epoch(state.epoch - 1).seal();
            }
            let version = Versions::of_epoch(state.epoch).stamp().removal();
            collections::reconcile(
                &mut state,
                &wanted,
                &Start {
                    resync: agenda.resync.as_ref(),
                    copies: run.source.copies,
                    version,
                },
            )?;
        }
        self.tables
            .iter()
            .for_each(|table| note_shape(&self.state, table));
        Ok(())
    }

    /// The tables that some route has yet to copy.
    pub fn tables_to_copy(&self) -> Vec<Arc<Table>> {
        let state = self.state.lock();
        let is_pending = |table: &&Arc<Table>| {
            state
                .collections
                .iter()
                .any(|it| it.table_oid == table.oid && it.copy.is_some())
        };
        self.tables.iter().filter(is_pending).cloned().collect()
    }

    /// Creates the slot if there is none, and returns the readers for the copy, if one is due.
    ///
    /// A copy begins at a slot's snapshot, which meets the stream exactly: the pipeline's own if it
    /// is new, or else a temporary one. Any later snapshot will do to go on with it.
    pub async fn open_slot(&mut self, run: &Run<'_>) -> Result<Option<Readers>> {
        let (has_slot, workers, is_beginning) = {
            let state = self.state.lock();
            let mut copies = state
                .collections
                .iter()
                .filter_map(|collection| collection.copy.as_ref())
                .peekable();
            let workers = if copies.peek().is_some() {
                run.source.snapshot_workers
            } else {
                0
            };
            (
                state.position.is_some(),
                workers,
                copies.any(|copy| !copy.started),
            )
        };
        if has_slot && !is_beginning {
            return Readers::open(&self.connector, workers, None).await;
        }

        let mut temporary = if has_slot {
            Some(self.connector.replication().await?)
        } else {
            None
        };
        let name = if has_slot {
            format!("walroute_copy_{:016x}", fastrand::u64(..))
        } else {
            run.source.slot.clone()
        };
        let creation = slot::create(
            temporary.as_mut().unwrap_or(&mut self.replication),
            &name,
            has_slot,
        );
        let patience = async {
            sleep(Duration::from_secs(5)).await;
            tracing::info!(
                "creating a slot has to wait for the transactions that are open on the server"
            );
            std::future::pending().await
        };
        let created = tokio::select! {
            created = creation => created?,
            never = patience => never,
        };
        let readers = Readers::open(&self.connector, workers, Some(&created.snapshot)).await?;

        self.begin_copies(created.position);
        self.state.save().await?;
        Ok(readers)
    }

    fn begin_copies(&self, snapshot: Position) {
        let mut state = self.state.lock();
        let had_slot = state.position.is_some();
        state.position.get_or_insert(snapshot);
        for collection in &mut state.collections {
            let Some(copy) = collection.copy.as_mut().filter(|copy| !copy.started) else {
                continue;
            };
            copy.started = true;
            // With no sweep to follow, documents that are there already need the earlier deletes.
            // A slot that is older than the pipeline may have fed this index before.
            let mut routes = self.router.routes().iter();
            let is_inherited = copy.first
                && had_slot
                && routes.any(|it| it.name() == collection.route && it.follows_rows());
            if copy.sweep_below.is_some() || collection.records == 0 && !is_inherited {
                collection.since = snapshot;
            }
        }
    }
}
