//! Requests from a command to the pipeline. They lie beside the state, so the cluster's credentials
//! guard them, and they reach the process on whichever machine it runs. If none runs, the command
//! drives the engine itself.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::run::Run;
use super::shared::Shared;
use super::store::Store;
use super::{Monitor, RunOptions};
use crate::Result;
use crate::config::Config;
use crate::engine::{Engine, Reply, Request};
use crate::source::postgres::catalog::Catalog;
use crate::source::postgres::slot;
use crate::target::{Client, Mailbox};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);
/// A repair sends one request after another.
const BETWEEN_QUICK_LOOKS: Duration = Duration::from_millis(50);
const STAYS_QUICK: Duration = Duration::from_secs(3);
/// A reply that is this old belongs to a command that was killed.
const REPLY_IS_KEPT: TimeDelta = TimeDelta::seconds(60);

#[derive(Serialize, Deserialize)]
struct Envelope {
    id: String,
    content: Content,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    Request(Request),
    Reply(Reply, DateTime<Utc>),
}

/// The pipeline's side.
pub(super) struct Inbox<'a> {
    mailbox: Mailbox,
    engine: &'a Shared,
    store: &'a Store,
    /// The id of the request that the engine has from each slot.
    taken: Mutex<BTreeMap<usize, String>>,
    /// A look that overlapped a reply could take its request a second time.
    turn: tokio::sync::Mutex<()>,
}

impl<'a> Inbox<'a> {
    pub fn new(run: &Run<'_>, engine: &'a Shared, store: &'a Store) -> Self {
        let mailbox = Mailbox::new(&run.client, &run.config.target.state_index);
        Self {
            mailbox,
            engine,
            store,
            taken: Mutex::default(),
            turn: Default::default(),
        }
    }

    fn taken(&self) -> MutexGuard<'_, BTreeMap<usize, String>> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_idle(&self) -> bool {
        self.taken().is_empty()
    }

    /// Returns whether there was a request.
    pub async fn collect(&self) -> Result<bool> {
        let _turn = self.turn.lock().await;
        for (slot, envelope) in self.mailbox.read().await?.into_iter().enumerate() {
            if let Some(Envelope {
                id,
                content: Content::Request(request),
            }) = envelope
                && !self.taken().contains_key(&slot)
            {
                self.taken().insert(slot, id);
                self.engine
                    .tell(|engine| engine.request(slot as u64, request));
            }
        }
        Ok(!self.is_idle())
    }

    pub async fn run(&self) -> Result<Infallible> {
        let look = async {
            let mut quick_until = Instant::now();
            loop {
                sleep(if Instant::now() < quick_until {
                    BETWEEN_QUICK_LOOKS
                } else {
                    BETWEEN_LOOKS
                })
                .await;
                if self.collect().await? {
                    quick_until = Instant::now() + STAYS_QUICK;
                }
            }
        };
        let answer = async {
            loop {
                let (slot, reply) = self.engine.next(Engine::next_reply).await;
                self.store.save().await?;
                let (slot, _turn) = (slot as usize, self.turn.lock().await);
                let id = self.taken().get(&slot).cloned().unwrap_or_default();
                let content = Content::Reply(reply, Utc::now());
                self.mailbox
                    .replace(slot, &Envelope { id, content })
                    .await?;
                self.taken().remove(&slot);
                // The end of the session may be waiting for this.
                self.engine.tell(|_| ());
            }
        };
        tokio::select! {
            failed = look => failed,
            failed = answer => failed,
        }
    }
}

/// A command's side.
pub struct Requester<'a> {
    pub config: &'a Config,
    pub client: &'a Client,
    pub catalog: &'a Catalog,
}

impl Requester<'_> {
    /// Returns once the pipeline has answered. `monitor` shows the engine, should this process run it.
    pub async fn ask(&self, request: Request, monitor: &Monitor) -> Result<Reply> {
        let mailbox = Mailbox::new(self.client, &self.config.target.state_index);
        let own = Envelope {
            id: uuid::Uuid::new_v4().to_string(),
            content: Content::Request(request),
        };
        loop {
            let slots = mailbox.read::<Envelope>().await?;
            let is_own = |it: &Option<Envelope>| it.as_ref().is_some_and(|it| it.id == own.id);
            let is_free = |it: &Option<Envelope>| {
                it.as_ref().is_none_or(|it| matches!(it.content, Content::Reply(_, time) if Utc::now() - time > REPLY_IS_KEPT))
            };
            match (
                slots.iter().position(is_own),
                slots.iter().position(is_free),
            ) {
                (Some(slot), _) => match slots.into_iter().nth(slot).flatten().map(|it| it.content)
                {
                    Some(Content::Reply(reply, _)) => {
                        mailbox.clear(slot).await?;
                        return reply
                            .refusal
                            .as_ref()
                            .map(|it| it.to_error())
                            .map_or(Ok(reply), Err);
                    }
                    _ => {
                        // Nobody would expect a request to be carried out after its command has failed.
                        if let Err(error) = self.wait_or_drive(monitor).await {
                            mailbox.clear(slot).await?;
                            return Err(error);
                        }
                    }
                },
                (None, Some(slot)) => {
                    if slots[slot].is_some() {
                        mailbox.clear(slot).await?;
                    }
                    mailbox.claim(slot, &own).await?;
                }
                (None, None) => self.wait_or_drive(monitor).await?,
            }
        }
    }

    /// Gives the running process a moment. If there is none, runs the pipeline until it has caught up.
    pub async fn wait_or_drive(&self, monitor: &Monitor) -> Result<()> {
        if !slot::is_locked(self.catalog, &self.config.require_source()?.slot).await? {
            let options = RunOptions {
                until_caught_up: true,
                serves_command: true,
                resync: None,
            };
            return Box::pin(super::run(
                self.config,
                options,
                monitor,
                std::future::pending(),
            ))
            .await
            .map(drop);
        }
        sleep(BETWEEN_QUICK_LOOKS).await;
        Ok(())
    }
}
