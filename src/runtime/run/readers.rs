//! The copy's connections, on a thread of their own.
//!
//! Postgres sends a table several times faster than it decodes changes, and receiving and cutting
//! its rows is about a quarter of the work on each.

use futures_util::future::try_join_all;
use tokio::runtime::{Builder, Runtime};

use crate::source::postgres::connect::Connector;
use crate::source::postgres::snapshot::Snapshot;
use crate::{Error, Result};

pub struct Readers {
    pub thread: Thread,
    /// At least one. Each works only while the thread lives.
    pub snapshots: Vec<Snapshot>,
}

/// Dropping it cancels what it runs.
pub struct Thread(Option<Runtime>);

impl Readers {
    /// `exported` names a new slot's snapshot; without it, each reader takes one of its own.
    pub async fn open(
        connector: &Connector,
        count: usize,
        exported: Option<&str>,
    ) -> Result<Option<Self>> {
        if count == 0 {
            return Ok(None);
        }
        let thread = Thread::start()?;
        let open = |_| {
            let (connector, exported) = (connector.clone(), exported.map(str::to_owned));
            thread.run(async move {
                match exported {
                    Some(name) => Snapshot::import(&connector, &name).await,
                    None => Snapshot::now(&connector).await,
                }
            })
        };
        let snapshots = try_join_all((0..count).map(open)).await?;
        Ok(Some(Self { thread, snapshots }))
    }
}

impl Thread {
    fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build();
        let runtime =
            runtime.map_err(|error| Error::failed("cannot start a thread").because(&error))?;
        Ok(Self(Some(runtime)))
    }

    pub fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.0.as_ref().map(|runtime| runtime.spawn(work));
        async {
            let cut_short = || Error::failed("the copy was cut short");
            (task.ok_or_else(cut_short)?.await).map_err(|error| cut_short().because(&error))?
        }
    }
}

impl Drop for Thread {
    /// A runtime's own drop waits, which a task must not.
    fn drop(&mut self) {
        self.0
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}
