//! The start of a session: take the slot's lock, then bring the state, the publication, the indices
//! and the slot in line with the expression file. Each step is safe to repeat after a crash.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::time::sleep;

use super::Phase;
use super::continuity::{self, Course};
use super::feed::Feed;
use super::preflight::{self, SourceCatalog};
use super::run::{Resync, ResyncSlot, Run, RunProgress};
use super::store::{open_state, read_state};
use super::watch::Watch;
use crate::delivery::{Owner, budget};
use crate::engine::state::State;
use crate::engine::{Asked, Engine, Interruption, Options};
use crate::finding::{Finding, Severity};
use crate::record::Position;
use crate::route::{self, Router};
use crate::source::postgres::catalog::Catalog;
use crate::source::postgres::connect::{Connector, Replication};
use crate::source::postgres::slot;
use crate::target::StateDocument;
use crate::{ErrorKind, Result};

const BETWEEN_LOCK_ATTEMPTS: Duration = Duration::from_millis(500);
const WAIT_UNTIL_NAMED: Duration = Duration::from_secs(2);

/// This process has the pipeline.
pub struct Locked {
    pub connector: Connector,
    pub catalog: Arc<Catalog>,
    pub replication: Replication,
    pub router: Router,
    pub document: StateDocument,
    pub engine: Engine,
    pub course: Course,
}

/// `None` when another process has the pipeline, and this one is no standby.
pub async fn lock(run: &Run<'_>, progress: &mut RunProgress) -> Result<Option<Locked>> {
    let (config, client) = (run.config, &run.client);
    let connector = run.connector.pinned().await?;
    let catalog = Arc::new(Catalog::connect(&connector).await?);
    let mut router = preflight::router(config, route::Feed::Postgres, client.dialect())?;
    if !progress.has_connected {
        test_everything(run, &catalog, &mut router).await?;
    }
    let mut replication = connector.replication().await?;
    progress.has_connected = true;
    if progress.options.until_caught_up && progress.goal.is_none() {
        progress.goal = Some(catalog.caught_up_position().await?);
    }
    if !wait_for_slot(
        run,
        &catalog,
        &mut replication,
        !progress.options.serves_command,
    )
    .await?
    {
        return Ok(None);
    }
    let (document, state) = open_state(client, &config.target.state_index).await?;
    let mut state = state.unwrap_or_default();
    let observed = continuity::observe(run.source, &catalog, &mut replication, &state).await?;
    let is_resync = progress.options.resync == Some(Resync::All);
    let gap = progress.gap.clone();
    let course = continuity::decide(
        &mut state,
        observed,
        config,
        router.routes(),
        is_resync,
        gap,
    )?;
    if let Some(gap) = &course.gap {
        tracing::warn!("{}; starting again with a new slot", gap.message());
    }
    if is_resync {
        progress.resync_slot = if course.from.is_some() {
            ResyncSlot::Kept
        } else {
            ResyncSlot::Replaced
        };
    }
    let options = Options {
        copies: run.source.copies,
        workers: run.source.snapshot_workers,
        budget: budget(&config.target.bulk),
    };
    let engine = Engine::new(
        state,
        router.clone(),
        options,
        run.monitor.metrics.clone(),
        Utc::now(),
    );
    Ok(Some(Locked {
        connector,
        catalog,
        replication,
        router,
        document,
        engine,
        course,
    }))
}

/// The tests of `check`. A route that has run as it is does not stop the start: it is parked.
async fn test_everything(run: &Run<'_>, catalog: &Catalog, router: &mut Router) -> Result<()> {
    let (config, client) = (run.config, &run.client);
    let state = read_state(&client.starting_up(), &config.target.state_index).await;
    let known = state
        .as_ref()
        .ok()
        .and_then(Option::as_ref)
        .cloned()
        .unwrap_or_default();
    let survey = preflight::survey(run.source, catalog, router, client.dialect(), &known).await?;
    let mut findings = cluster_findings(run, router, &survey, &known).await?;
    findings.splice(..0, preflight::dialect_findings(router, client.dialect()));
    findings.splice(..0, survey.findings);
    findings.retain(|it| !(it.is_problem() && preflight::only_parks(it, &known, router.routes())));
    Finding::refuse_problems(&findings)?;
    Finding::log_warnings(&findings);
    Ok(())
}

/// What may pass by itself, like a full disk, is waited out at the first write.
async fn cluster_findings(
    run: &Run<'_>,
    router: &mut Router,
    survey: &SourceCatalog,
    state: &State,
) -> Result<Vec<Finding>> {
    let (config, client) = (run.config, &run.client);
    let plans = survey.plans(router);
    let mut findings = preflight::permission_findings(config, client, &plans).await;
    for finding in &mut findings {
        if finding.error.kind() == ErrorKind::Unavailable {
            finding.severity = Severity::Warning;
        }
    }
    if !findings.iter().any(Finding::is_problem) {
        findings.extend(
            preflight::index_findings(config, client, router.routes(), &plans, state).await?,
        );
    }
    Ok(findings)
}

async fn wait_for_slot(
    run: &Run<'_>,
    catalog: &Catalog,
    replication: &mut Replication,
    stands_by: bool,
) -> Result<bool> {
    let name = &run.source.slot;
    let mut has_lock = false;
    for attempt in 0.. {
        has_lock = has_lock || slot::try_lock(replication, name).await?;
        if has_lock
            && !slot::find(catalog, name)
                .await?
                .is_some_and(|slot| slot.active)
        {
            break;
        }
        if !has_lock && !stands_by {
            return Ok(false);
        }
        if attempt == 0 {
            tracing::info!("waiting for the slot `{name}`, which another process has");
            run.monitor.enter(Phase::Standby);
        }
        sleep(BETWEEN_LOCK_ATTEMPTS).await;
    }
    Ok(true)
}

/// Applies the remedies, and returns where the stream starts.
pub async fn set_up(
    run: &Run<'_>,
    progress: &mut RunProgress,
    (catalog, replication, course): (&Catalog, &mut Replication, Course),
    watch: &Watch<'_>,
    feed: &mut Feed<'_>,
) -> Result<Position> {
    let (engine, store) = (feed.engine, feed.store);
    let resync = progress.options.resync.as_ref().map(Resync::routes);
    engine.lock().excuse(resync.clone());
    watch.look_at_everything().await?;
    let heirs = engine.lock().heirs();
    let marks = Owner::new(run.config)
        .old_marks(&run.client, &heirs)
        .await?;
    run.destination
        .failures
        .recall(run.config, &run.client)
        .await;
    let stopped = engine.tell(|engine| {
        engine.inherit(&marks);
        engine.excuse(None);
        course
            .gap
            .iter()
            .for_each(|gap| engine.note_gap(gap.message()));
        resync
            .iter()
            .for_each(|routes| engine.ask_for_backfill(routes, Asked::Resync));
        engine.take_interruption()
    });
    if let Some(Interruption::Stop(error)) = stopped {
        return Err(error);
    }
    store.save().await?;
    (progress.options.resync, progress.gap) = (None, None);
    if course.drops_slot {
        slot::drop_anywhere(replication, &run.source.slot).await?;
    }
    watch.publish(store, course.from.is_some()).await?;
    // Before the slot, which would hold WAL while someone mends an index.
    let chore = engine.lock().next_index_chore().unwrap_or_default();
    let unready = feed.ready_indices(chore).await;
    for (plan, error) in &unready {
        let is_new = engine
            .lock()
            .state()
            .collection_of(plan)
            .is_some_and(|it| it.indices.is_empty());
        if is_new && error.blocked_index().is_none() {
            return Err(error.clone());
        }
    }
    feed.hold_back(None, unready)?;
    let from = match course.from {
        Some(from) => from,
        None => {
            store.save().await?;
            create_slot(catalog, replication, &run.source.slot).await?
        }
    };
    engine.tell(|engine| engine.follow_from(from));
    engine.lock().take_must_save();
    store.save().await?;
    Ok(from)
}

async fn create_slot(
    catalog: &Catalog,
    replication: &mut Replication,
    name: &str,
) -> Result<Position> {
    let name_the_wait = async {
        let mut named = None;
        loop {
            sleep(WAIT_UNTIL_NAMED).await;
            let pid = slot::oldest_writer(catalog).await?;
            if let Some(pid) = pid.filter(|_| std::mem::replace(&mut named, pid) != pid) {
                tracing::info!(
                    "creating the slot has to wait for the open transaction of process {pid}"
                );
            }
        }
    };
    tokio::select! {
        created = slot::create(replication, name) => created,
        failed = name_the_wait => failed,
    }
}
