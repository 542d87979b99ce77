//! One session with the database: start, copy, stream, and wind down with everything confirmed.

use std::sync::Arc;
use std::time::Duration;

use super::copy::copy;
use super::feeder::Feeder;
use super::rereads::Rereads;
use super::settle::Settler;
use super::start::{Started, start};
use super::watch::Watch;
use super::{Agenda, Run};
use crate::delivery::Writer;
use crate::record::Position;
use crate::runtime::Phase;
use crate::source::postgres::publication::Publication;
use crate::source::postgres::stream::{Stream, StreamOptions};
use crate::{ErrorKind, Result};

/// How long a failure waits for the writes before it.
const TIME_TO_SETTLE: Duration = Duration::from_secs(10);

pub async fn run(run: &Run<'_>, agenda: &mut Agenda) -> Result<()> {
    let set_up = async {
        let mut started = start(run, agenda).await?;
        let (mut writer, receipts) = Writer::new(
            run.config,
            &run.destination,
            started.router.routes(),
            started.state.clone(),
        );
        let plans = started
            .tables
            .iter()
            .flat_map(|table| started.router.plans(&table.schema).to_vec())
            .collect();
        // Before the slot, which would hold WAL while someone mends an index.
        writer.indices.prepare_known(plans).await?;
        let readers = started.open_slot(run).await?;
        Result::<_>::Ok((started, writer, receipts, readers))
    };
    let Some(set_up) = run.stop.run_until_cancelled(set_up).await else {
        return Ok(());
    };
    let (started, writer, receipts, readers) = set_up?;

    let to_copy = started.tables_to_copy();
    let Started {
        connector,
        catalog,
        replication,
        router,
        tables,
        state,
    } = started;
    let routes = router.routes().to_vec();
    let lanes = writer.lanes.clone();
    let settler = Settler::new(&run.destination, &state, run.monitor);
    let mut feeder = Feeder::new(
        writer,
        router,
        Rereads::new(connector, &tables),
        &state,
        &settler,
        run,
    );
    let watch = Watch {
        run,
        catalog: &catalog,
        state: &state,
        routes: &routes,
        tables: &tables,
        new_schema: feeder.new_schema.clone(),
    };
    let mut stream = None;
    let flush = || lanes.without_lingering(settler.flush());

    let work = async {
        let feed = async {
            copy(readers, &to_copy, &mut feeder, &state, run.monitor).await?;
            if !to_copy.is_empty() {
                flush().await?;
                tracing::info!("the copy is complete");
            }
            let has_aliases = !feeder.writer.indices.aliases_to_take().is_empty();
            let aliases_due = if has_aliases {
                Some(catalog.caught_up_position().await?)
            } else {
                None
            };
            let from = state.lock().position.unwrap_or_default();
            let publications = Publication::new(run.source).names();
            let options = StreamOptions {
                slot: run.source.slot.clone(),
                publications,
                from,
                tables: tables.clone(),
            };
            let stream = stream.insert(
                Stream::start(
                    replication,
                    Arc::clone(&catalog),
                    options,
                    settler.confirmed(),
                )
                .await?,
            );
            tracing::info!("streaming from {from}");
            run.monitor.enter(Phase::Streaming);

            if aliases_due.is_some() {
                follow(stream, &mut feeder, aliases_due).await?;
                flush().await?;
                feeder.writer.indices.take_aliases().await?;
            }
            follow(stream, &mut feeder, agenda.goal).await
        };
        let fed = tokio::select! {
            fed = feed => fed.map(|()| true),
            failed = watch.run() => failed.map(|never| match never {}),
            () = run.stop.cancelled() => Ok(false),
        };
        match fed {
            Ok(is_caught_up) => flush().await.map(|()| is_caught_up),
            // Letting go first frees a server that is shutting down. No write may outlive its session.
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                stream = None;
                flush().await.and(Err(error))
            }
            Err(error) => {
                let _ = tokio::time::timeout(TIME_TO_SETTLE, flush()).await;
                Err(error)
            }
        }
    };
    let ended = tokio::select! {
        ended = work => ended,
        failed = lanes.run() => failed.map(|never| match never {}),
        failed = settler.run(receipts) => failed.map(|never| match never {}),
    };
    if let Some(stream) = stream {
        stream.close().await;
    }
    agenda.is_caught_up = ended?;
    Ok(())
}

/// Feeds the stream, for ever or until it has passed a position.
async fn follow(
    stream: &mut Stream,
    feeder: &mut Feeder<'_>,
    goal: Option<Position>,
) -> Result<()> {
    let mut reached = None;
    loop {
        let batch = stream.next().await?;
        // An idle stream repeats its position, which is no reason to save the state.
        if !batch.records.is_empty() || batch.position > reached {
            reached = reached.max(batch.position);
            feeder.stream(batch).await?;
        }
        if goal.is_some() && reached >= goal {
            return Ok(());
        }
    }
}
