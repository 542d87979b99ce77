//! `run`: one session with the database after another, until told to stop.
//!
//! Trouble with the cluster is waited out where it occurs, with the replication connection kept
//! alive. Trouble with the database ends the session, and the next one starts from the state, just
//! as a new process would.

mod collections;
mod columns;
mod continuity;
mod copy;
mod feeder;
mod readers;
mod rehearsal;
mod rereads;
mod session;
mod settle;
mod start;
mod watch;

use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::rehearsal::Rehearsal;
use super::{Monitor, Phase, endpoints};
use crate::config::{Config, SourceSettings};
use crate::delivery::{Destination, Summary};
use crate::error::one_of;
use crate::record::Position;
use crate::source::postgres::connect::Connector;
use crate::source::postgres::failure::needs_new_slot;
use crate::target::Client;
use crate::{Error, ErrorKind, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// Inside the ten seconds that Docker gives before it kills.
const TIME_TO_STOP: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, Default)]
pub struct RunOptions {
    pub until_caught_up: bool,
    pub resync: Option<Resync>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Resync {
    All,
    Routes(Vec<String>),
}

impl Resync {
    fn covers(&self, route: &str) -> bool {
        match self {
            Self::All => true,
            Self::Routes(names) => names.iter().any(|name| name == route),
        }
    }
}

/// What every session of one `run` works with.
struct Run<'a> {
    config: &'a Config,
    source: &'a SourceSettings,
    connector: Connector,
    destination: Destination,
    monitor: &'a Monitor,
    stop: CancellationToken,
}

/// What one session hands on to the next.
struct Agenda {
    /// Taken once it is in the state.
    resync: Option<Resync>,
    resync_slot: ResyncSlot,
    until_caught_up: bool,
    /// Where the log ended when the first session began.
    goal: Option<Position>,
    /// Until the database has been reached once, its absence is most likely a mistake.
    has_connected: bool,
    is_caught_up: bool,
}

/// What a resync of everything has made of the slot that it found. Only streaming from a slot shows
/// whether it can still deliver.
#[derive(Clone, Copy, PartialEq)]
enum ResyncSlot {
    Undecided,
    Kept,
    Useless,
}

pub async fn run(
    config: &Config,
    options: RunOptions,
    monitor: &Monitor,
    stop: impl Future<Output = ()>,
) -> Result<Summary> {
    let work = run_until_stopped(config, options, monitor, stop);
    endpoints::serving(config.metrics_listen, monitor, work).await
}

async fn run_until_stopped(
    config: &Config,
    options: RunOptions,
    monitor: &Monitor,
    stop: impl Future<Output = ()>,
) -> Result<Summary> {
    let source = config.require_source()?;
    check_resync(config, options.resync.as_ref())?;
    let connector = Connector::new(&source.url, &source.folder)?;
    let mut stop = pin!(stop);
    let unfinished = || {
        Error::failed("stopped before catching up")
            .with_help("nothing is lost; run it again to go on")
    };
    let client = tokio::select! {
        client = Client::connect(&config.target) => client?.with_retries(config.target.bulk.max_retries),
        () = &mut stop => return if options.until_caught_up { Err(unfinished()) } else { Ok(Summary::default()) },
    };

    let destination = Destination::new(config, client, monitor.metrics.clone());
    let run = Run {
        config,
        source,
        connector,
        destination,
        monitor,
        stop: CancellationToken::new(),
    };
    let RunOptions {
        until_caught_up,
        resync,
    } = options;
    let mut agenda = Agenda {
        resync,
        resync_slot: ResyncSlot::Undecided,
        until_caught_up,
        goal: None,
        has_connected: false,
        is_caught_up: false,
    };
    let deadline = async {
        stop.await;
        tracing::info!("stopping");
        run.stop.cancel();
        sleep(TIME_TO_STOP).await;
        tracing::warn!("stopped with writes unconfirmed; the next start repeats them");
    };
    tokio::select! {
        ended = run.sessions(&mut agenda) => ended?,
        () = deadline => {}
    }
    if until_caught_up && !agenda.is_caught_up {
        return Err(unfinished());
    }
    Ok(run.destination.summary())
}

impl Run<'_> {
    async fn sessions(&self, agenda: &mut Agenda) -> Result<()> {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let began = Instant::now();
            let error = match session::run(self, agenda).await {
                Err(error) if error.kind() == ErrorKind::Unavailable && agenda.has_connected => {
                    error
                }
                Err(error) if agenda.resync_slot == ResyncSlot::Kept && needs_new_slot(&error) => {
                    tracing::warn!("{}; starting again with a new slot", error.message());
                    (agenda.resync, agenda.resync_slot) = (Some(Resync::All), ResyncSlot::Useless);
                    continue;
                }
                ended => return ended,
            };
            self.monitor.enter(Phase::Reconnecting);
            tracing::warn!("{}; reconnecting", error.message());
            pause = if began.elapsed() > 10 * LONGEST_PAUSE {
                SHORTEST_PAUSE
            } else {
                (pause * 2).min(LONGEST_PAUSE)
            };
            if self.stop.run_until_cancelled(sleep(pause)).await.is_none() {
                return Ok(());
            }
        }
    }
}

fn check_resync(config: &Config, resync: Option<&Resync>) -> Result<()> {
    let names = || config.routes.iter().map(|route| route.name.as_str());
    let Some(Resync::Routes(asked)) = resync else {
        return Ok(());
    };
    let Some(name) = asked
        .iter()
        .find(|name| names().all(|known| known != *name))
    else {
        return Ok(());
    };
    let help = one_of(name, "routes", &Vec::from_iter(names()));
    Err(Error::usage(format!("there is no route `{name}` to resync")).with_help(help))
}
