//! What the stream does not tell: how far behind the slot is, changes to a table that Postgres
//! sends no rows for, and indices that someone has deleted.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Run;
use crate::engine::state::{Shape, StateStore};
use crate::route::Route;
use crate::runtime::preflight::{published, routed_tables};
use crate::source::postgres::catalog::{Catalog, Leaf, Table};
use crate::source::postgres::publication::Publication;
use crate::source::postgres::slot;
use crate::{Error, Result};

const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
/// The tables are described at every so many looks, and whenever the stream brings a new schema.
const LOOKS_PER_DESCRIPTION: u32 = 6;

pub struct Watch<'a> {
    pub run: &'a Run<'a>,
    pub catalog: &'a Catalog,
    pub state: &'a StateStore,
    pub routes: &'a [Arc<Route>],
    pub tables: &'a [Arc<Table>],
    pub new_schema: Arc<Notify>,
}

impl Watch<'_> {
    /// Ends when the database goes away, which also frees a server that waits for us to shut down.
    pub async fn run(&self) -> Result<Infallible> {
        tokio::select! {
            failed = self.look_regularly() => failed,
            failed = self.look_at_indices() => failed,
            () = self.catalog.closed() => Err(Error::unavailable("the database closed the connection")),
        }
    }

    async fn look_regularly(&self) -> Result<Infallible> {
        let mut announced = HashSet::default();
        let mut looks = 0u32;
        loop {
            self.measure_slot().await?;
            let has_new_schema = timeout(BETWEEN_LOOKS, self.new_schema.notified())
                .await
                .is_ok();
            looks = looks.wrapping_add(1);
            if has_new_schema || looks.is_multiple_of(LOOKS_PER_DESCRIPTION) {
                self.compare_tables(&mut announced).await?;
                // Many tables' first records come close together.
                sleep(Duration::from_secs(1)).await;
            }
        }
    }

    /// The cluster would create a deleted index at the next write, without its mappings and alias.
    async fn look_at_indices(&self) -> Result<Infallible> {
        let mut seen = BTreeMap::new();
        loop {
            sleep(BETWEEN_LOOKS).await;
            let names: Vec<String> = (self.state.lock().collections.iter())
                .filter(|it| !it.retired)
                .flat_map(|it| it.indices.iter().map(|index| index.name.clone()))
                .collect();
            let Some(now) = self.run.destination.client.index_uuids(&names).await else {
                continue;
            };
            let is_gone =
                |name: &&String| seen.get(*name).is_some_and(|it| now.get(*name) != Some(it));
            let gone: Vec<_> = names.iter().filter(is_gone).collect();
            if let Some(first) = gone.first() {
                self.note_deleted(&gone, &now);
                return Err(Error::unavailable(format!("index `{first}` was deleted")));
            }
            seen = now;
        }
    }

    fn note_deleted(&self, gone: &[&String], existing: &BTreeMap<String, String>) {
        for collection in &mut self.state.lock().collections {
            let route = &collection.route;
            for index in (collection.indices.iter_mut()).filter(|it| gone.contains(&&it.name)) {
                index.alias = None;
                let what = match existing.contains_key(&index.name) {
                    true => "was created anew, perhaps without its mappings: delete it again",
                    false => "is gone: if its documents are still wanted",
                };
                tracing::warn!(
                    "index `{}` {what}, then run `walroute run --resync '{route}'`",
                    index.name
                );
            }
        }
    }

    async fn measure_slot(&self) -> Result<()> {
        let Some(slot) = slot::find(self.catalog, &self.run.source.slot).await? else {
            return Ok(());
        };
        let end = self.catalog.current_position().await?;
        self.state.lock().note_end_of_log(end);
        let metrics = &self.run.monitor.metrics;
        metrics.lag_bytes.set(
            slot.confirmed
                .map_or(0, |confirmed| end.bytes_after(confirmed)) as i64,
        );
        metrics.retained_wal_bytes.set(slot.retained_bytes as i64);
        Ok(())
    }

    async fn compare_tables(&self, announced: &mut HashSet<String>) -> Result<()> {
        let now = routed_tables(self.run.source, self.catalog, self.routes).await?;
        let mut announce = |message: String| {
            if announced.insert(message.clone()) {
                tracing::warn!("{message}");
            }
        };
        for table in &now {
            let name = &table.schema.origin;
            match self
                .tables
                .iter()
                .find(|known| known.schema.origin == *name)
            {
                None => announce(format!(
                    "table `{name}` is new, and will be copied at the next start"
                )),
                Some(known) if known.oid != table.oid => {
                    return Err(Error::unavailable(format!("table `{name}` was replaced")));
                }
                // A migration can be between dropping one key and adding the next.
                Some(known)
                    if known.key_numbers() != table.key_numbers()
                        && !table.schema.key.is_empty() =>
                {
                    return Err(Error::unavailable(format!(
                        "the key of `{name}` has changed"
                    )));
                }
                Some(known) if !is_read_alike(known, table) => {
                    return Err(Error::unavailable(format!(
                        "a composite type or a deferrable constraint of `{name}` has changed"
                    )));
                }
                Some(_) => note_shape(self.state, table),
            }
        }
        for gone in self
            .tables
            .iter()
            .filter(|known| now.iter().all(|table| table.oid != known.oid))
        {
            let name = &gone.schema.origin;
            announce(format!(
                "table `{name}` has been dropped or renamed; its documents stay, and the next start needs the file to follow"
            ));
        }
        self.check_publication(now).await
    }

    /// Postgres says nothing when a table leaves the publication; its changes just stop.
    async fn check_publication(&self, mut tables: Vec<Arc<Table>>) -> Result<()> {
        tables.retain(|table| self.tables.iter().any(|known| known.oid == table.oid));
        let publication = Publication::new(self.run.source);
        let routed = published(&tables, self.routes);
        let missing = publication.inspect(self.catalog, &routed).await?.missing;
        let Some(table) = tables.iter().find(|table| missing.contains(&table.oid)) else {
            return Ok(());
        };
        let message = format!("table `{}` has left the publication", table.schema.origin);
        Err(match self.run.source.publication_is_named {
            true => Error::failed(message)
                .with_help("publish it again, then run `walroute run --resync`"),
            // The next session publishes it and copies it again.
            false => Error::unavailable(message),
        })
    }
}

/// What a session takes from the catalog once, because the stream never describes it.
fn is_read_alike(known: &Table, now: &Table) -> bool {
    known.composites() == now.composites()
        && known.deferrable_key == now.deferrable_key
        && known.deferrable_uniques == now.deferrable_uniques
}

/// Remembers a table's shape, and warns of what its older documents now lack.
pub fn note_shape(state: &StateStore, table: &Table) {
    let columns = table.columns.iter().map(|column| {
        (
            column.number,
            (column.name.clone(), column.sql_type.clone()),
        )
    });
    let partitions = table
        .leaves
        .iter()
        .filter(|leaf| leaf.oid != table.oid)
        .map(|leaf| (leaf.oid, leaf.file_node));
    let shape = Shape {
        columns: columns.collect(),
        partitions: partitions.collect(),
    };
    let mut state = state.lock();
    for collection in state
        .collections
        .iter_mut()
        .filter(|it| it.table_oid == table.oid && !it.retired)
    {
        let before = std::mem::replace(&mut collection.shape, shape.clone());
        if before.columns.is_empty() || collection.copy.as_ref().is_some_and(|copy| !copy.started) {
            continue;
        }
        for change in silent_changes(&before, &shape, table) {
            tracing::warn!(
                "table `{}`: {change}. Postgres sends no rows for that; `walroute run --resync '{}'` brings the documents in line",
                collection.table,
                collection.route
            );
        }
    }
}

fn silent_changes(before: &Shape, now: &Shape, table: &Table) -> Vec<String> {
    let mut changes = Vec::new();
    for (number, (name, sql_type)) in &before.columns {
        match now.columns.get(number) {
            None => changes.push(format!("column `{name}` was dropped")),
            Some((new_name, _)) if new_name != name => {
                changes.push(format!("column `{name}` was renamed to `{new_name}`"))
            }
            Some((_, new_type)) if new_type != sql_type => {
                changes.push(format!("column `{name}` was retyped to {new_type}"))
            }
            Some(_) => {}
        }
    }
    let added = table
        .columns
        .iter()
        .filter(|column| !before.columns.contains_key(&column.number));
    let filled = added.filter(|column| column.has_default || column.generated);
    changes
        .extend(filled.map(|column| format!("column `{}` was added with a default", column.name)));

    let attached = table
        .leaves
        .iter()
        .filter(|leaf| leaf.oid != table.oid && !before.partitions.contains_key(&leaf.oid));
    changes.extend(attached.map(|leaf| {
        format!(
            "partition {} is new, and may have been attached with rows",
            leaf.quoted_name
        )
    }));
    let file_before = |leaf: &Leaf| before.partitions.get(&leaf.oid).copied();
    // A truncate of the whole table, which is streamed, leaves no partition its file.
    if table
        .leaves
        .iter()
        .any(|leaf| file_before(leaf) == Some(leaf.file_node))
    {
        let emptied = table
            .leaves
            .iter()
            .filter(|leaf| file_before(leaf).is_some_and(|file| file != leaf.file_node));
        changes.extend(emptied.map(|leaf| {
            format!(
                "partition {} was truncated, or only rewritten",
                leaf.quoted_name
            )
        }));
    }
    if before
        .partitions
        .keys()
        .any(|oid| !now.partitions.contains_key(oid))
    {
        changes.push("a partition was detached or dropped".to_owned());
    }
    changes
}
