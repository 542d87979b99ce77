//! One session with the database: start, run the engine's effects, and wind down with everything
//! confirmed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use super::cleaner::Cleaner;
use super::feed::Feed;
use super::readers::Readers;
use super::requests::Inbox;
use super::run::{Run, RunProgress};
use super::shared::Shared;
use super::start::{self, Locked};
use super::store::Store;
use super::watch::Watch;
use crate::delivery::Owner;
use crate::delivery::{Lanes, Setback, Writer};
use crate::engine::state::CollectionState;
use crate::engine::{Engine, Interruption, Receipt};
use crate::record::Position;
use crate::source::postgres::catalog::Catalog;
use crate::source::postgres::publication::Publication;
use crate::source::postgres::stream::{Stream, StreamOptions};
use crate::{Error, ErrorKind, Result};

const TICK: Duration = Duration::from_millis(250);
/// How long a failure waits for the writes before it.
const TIME_TO_SETTLE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Stopped,
    CaughtUp,
    /// The next session starts at once.
    Rewind,
}

type Receipts = UnboundedReceiver<(Receipt, Vec<Setback>)>;

pub async fn run(run: &Run<'_>, progress: &mut RunProgress) -> Result<Ending> {
    let locked = run
        .stop
        .run_until_cancelled(start::lock(run, progress))
        .await;
    let Some(locked) = locked.transpose()?.flatten() else {
        return Ok(Ending::Stopped);
    };
    let Locked {
        connector,
        catalog,
        mut replication,
        router,
        document,
        engine,
        course,
    } = locked;
    let engine = Arc::new(Shared::new(engine));
    let store = Store::new(engine.clone(), run.destination.failures.clone(), document);
    let (writer, mut receipts) = Writer::new(
        run.config,
        &run.destination,
        router.routes(),
        engine.clone(),
    );
    let lanes = writer.lanes.clone();
    let mut feed = Feed {
        engine: &engine,
        store: &store,
        writer,
        monitor: run.monitor,
    };
    // Its own connection, since a look may have to wait for a lock and the stream's questions must not.
    let watched = Catalog::connect(&connector).await?;
    watched.limit_lock_waits().await?;
    let watch = Watch::new(run, &engine, &watched, router);
    let inbox = Inbox::new(run, &engine, &store);
    let set_up = async {
        let from = start::set_up(
            run,
            progress,
            (&catalog, &mut replication, course),
            &watch,
            &mut feed,
        )
        .await?;
        if progress.options.serves_command {
            inbox.collect().await?;
        }
        Result::<_>::Ok(from)
    };
    let Some(from) = run.stop.run_until_cancelled(set_up).await.transpose()? else {
        return Ok(Ending::Stopped);
    };
    let options = StreamOptions {
        slot: run.source.slot.clone(),
        publications: Publication::new(run.source).names(),
        from,
        tables: watch.followed(),
        last_commit: engine.lock().state().last_commit,
    };
    let mut stream =
        Some(Stream::start(replication, catalog.clone(), options, store.confirmed()).await?);
    tracing::info!("following the slot `{}` from {from}", run.source.slot);
    run.monitor.report(&engine.lock());

    let readers = Readers {
        engine: &engine,
        connector: &connector,
        slot: &run.source.slot,
        tables: watch.followed(),
        writers: Default::default(),
        snapshots: Default::default(),
    };
    let cleaner = Cleaner {
        engine: &engine,
        destination: &run.destination,
        owner: Owner::new(run.config),
    };
    let work = async {
        let ended = match &mut stream {
            None => Ok(Ending::Stopped),
            Some(stream) => tokio::select! {
                ended = until_the_end(run, &engine, &lanes, &inbox, progress.goal) => ended,
                failed = take_receipts(run, &engine, &mut receipts) => failed.map(never),
                failed = feed.run(stream, &watch) => failed.map(never),
                failed = readers.run(run.source.snapshot_workers) => failed.map(never),
                failed = cleaner.run() => failed.map(never),
                failed = watch.run(&store) => failed.map(never),
                failed = store.save_regularly(&catalog) => failed.map(never),
                failed = inbox.run() => failed.map(never),
                failed = tick(run, &engine, &readers) => failed.map(never),
                failed = hurry(&engine, &lanes) => failed.map(never),
            },
        };
        // Letting go first frees a server that is shutting down.
        stream.take_if(|_| matches!(&ended, Err(error) if error.kind() == ErrorKind::Unavailable));
        // No write may outlive its session.
        let settle = async {
            lanes.drained().await;
            while let Ok((receipt, setbacks)) = receipts.try_recv() {
                engine.lock().written(receipt, setbacks);
            }
            engine
                .lock()
                .note_unsearchable(run.destination.screen.report.take());
            store.save().await
        };
        match ended {
            Err(error) if error.kind() != ErrorKind::Unavailable => {
                let _ = timeout(TIME_TO_SETTLE, settle).await;
                Err(error)
            }
            ended => {
                if ended.is_err() {
                    run.monitor.enter(super::Phase::Reconnecting);
                }
                settle.await.and(ended)
            }
        }
    };
    let ended = tokio::select! {
        ended = work => ended,
        failed = lanes.run() => failed.map(never),
    };
    if let Some(stream) = stream {
        stream.close().await;
    }
    let parked = Error::all(
        engine
            .lock()
            .state()
            .routed()
            .filter_map(CollectionState::parked_error),
    );
    match (ended?, parked) {
        (Ending::CaughtUp, Some(parked)) if !progress.options.serves_command => Err(parked),
        (ending, _) => Ok(ending),
    }
}

fn never(never: Infallible) -> Ending {
    match never {}
}

/// Waits for a reason to end, and then for the work that is under way.
async fn until_the_end(
    run: &Run<'_>,
    engine: &Shared,
    lanes: &Lanes<Receipt>,
    inbox: &Inbox<'_>,
    goal: Option<Position>,
) -> Result<Ending> {
    let reach = async {
        match goal {
            Some(goal) => {
                lanes
                    .without_lingering(engine.until(|it| it.has_reached(goal) && inbox.is_idle()))
                    .await
            }
            None => std::future::pending().await,
        }
    };
    let ending = tokio::select! {
        biased;
        interruption = engine.next(Engine::take_interruption) => match interruption {
            Interruption::Rewind => Ending::Rewind,
            Interruption::Stop(error) => return Err(error),
        },
        () = reach => Ending::CaughtUp,
        () = run.stop.cancelled() => Ending::Stopped,
    };
    engine.tell(Engine::wind_down);
    engine.until(Engine::is_settled).await;
    Ok(ending)
}

async fn take_receipts(
    run: &Run<'_>,
    engine: &Shared,
    arriving: &mut Receipts,
) -> Result<Infallible> {
    let mut receipts = Vec::new();
    while arriving.recv_many(&mut receipts, usize::MAX).await > 0 {
        engine.tell(|engine| {
            engine.note_unsearchable(run.destination.screen.report.take());
            for (receipt, setbacks) in receipts.drain(..) {
                engine.written(receipt, setbacks);
                run.monitor.batch_written();
            }
        });
    }
    std::future::pending().await
}

async fn tick(run: &Run<'_>, engine: &Shared, readers: &Readers<'_>) -> Result<Infallible> {
    loop {
        engine.tell(|engine| {
            engine.tick(Utc::now());
            run.monitor.report(engine);
        });
        readers.drop_unused_snapshots();
        sleep(TICK).await;
    }
}

/// Keeps the lanes from lingering while something waits for them.
async fn hurry(engine: &Shared, lanes: &Lanes<Receipt>) -> Result<Infallible> {
    loop {
        engine.until(Engine::is_hurried).await;
        lanes
            .without_lingering(engine.until(|it| !it.is_hurried()))
            .await;
    }
}
