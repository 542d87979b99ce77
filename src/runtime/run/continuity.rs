//! Whether the slot still leads on from the state. Postgres skips forward without a word when a slot
//! is ahead of the position asked for, so a gap has to be found here, and is never streamed over.
//!
//! Guarded by the tests in `slot`.

use crate::config::{Config, SourceSettings};
use crate::engine::state::{Source, State};
use crate::record::Position;
use crate::runtime::preflight::SourceCatalog;
use crate::source::postgres::catalog::Catalog;
use crate::source::postgres::connect::Replication;
use crate::source::postgres::slot::{self, SlotInfo};
use crate::{Error, Result};

/// What the database says now.
pub struct Observed {
    pub source: Source,
    pub slot: Option<SlotInfo>,
    database: String,
    end_of_log: Position,
    /// The state's position is in this server's history.
    timeline_holds: bool,
    has_publication: bool,
}

pub async fn observe(
    settings: &SourceSettings,
    catalog: &Catalog,
    replication: &mut Replication,
    state: &State,
    survey: &SourceCatalog,
) -> Result<Observed> {
    let identity = slot::identify(replication).await?;
    let source = Source {
        system_id: identity.system_id.to_string(),
        database_oid: identity.database_oid,
        timeline: identity.timeline,
        slot: settings.slot.clone(),
    };
    let timeline_holds = match (&state.source, state.position) {
        (Some(known), Some(position)) if known.system_id == source.system_id => {
            slot::timeline_holds(replication, known.timeline, position).await?
        }
        _ => true,
    };
    Ok(Observed {
        slot: slot::find(catalog, &source.slot).await?,
        source,
        database: survey.facts.database.clone(),
        end_of_log: identity.position,
        timeline_holds,
        has_publication: survey.publication.exists,
    })
}

/// Why the pipeline cannot go on without a resync, or not with this slot at all.
pub fn obstacle(state: &State, observed: &Observed, config: &Config) -> Option<Error> {
    gap(state, observed)
        .or_else(|| foreign_slot(state, observed))
        .or_else(|| slot_without_state(state, observed, config))
}

/// Why changes since the state's position may be missing, if they may.
pub fn gap(state: &State, observed: &Observed) -> Option<Error> {
    let (position, known) = (state.position?, state.source.as_ref()?);
    let name = &observed.source.slot;
    let reason = match &observed.slot {
        _ if (&known.system_id, known.database_oid)
            != (&observed.source.system_id, observed.source.database_oid) =>
        {
            let error = Error::failed(
                "the URL leads to a different database than the one that this pipeline has followed",
            );
            return Some(error.with_help(
                "correct the URL, or follow this database from now on with `walroute run --resync`",
            ));
        }
        _ if known.slot != *name => format!(
            "the pipeline has followed the slot `{}`, not `{name}`",
            known.slot
        ),
        None => format!("the slot `{name}` is gone"),
        Some(SlotInfo {
            lost: Some(why), ..
        }) => format!("the slot `{name}` has been invalidated ({why})"),
        Some(SlotInfo {
            confirmed: Some(confirmed),
            ..
        }) if *confirmed > position => {
            format!(
                "the slot `{name}` is at {confirmed}, ahead of the pipeline at {position}: it was recreated or moved"
            )
        }
        Some(_) if observed.end_of_log < position || !observed.timeline_holds => {
            format!(
                "the database was restored or failed over to before {position}, which the pipeline had reached"
            )
        }
        Some(_) if !observed.has_publication => "the publication is gone".to_owned(),
        Some(_) => return None,
    };
    Some(Error::failed(format!("{reason}, so changes may be missing")).with_help(RESYNC))
}

const RESYNC: &str =
    "`walroute run --resync` copies the tables again and removes the documents whose rows are gone";

pub fn foreign_slot(state: &State, observed: &Observed) -> Option<Error> {
    let Source {
        system_id, slot, ..
    } = &observed.source;
    let is_ours = |known: &Source| known.system_id == *system_id && known.slot == *slot;
    let is_foreign = observed.slot.as_ref()?.database.as_ref() != Some(&observed.database)
        && !state.source.as_ref().is_some_and(is_ours);
    is_foreign.then(|| {
        Error::failed(format!(
            "the slot `{slot}` belongs to another database of this server"
        ))
        .with_help("give this pipeline another `name`")
    })
}

/// The user's own slot is followed from where it stands.
fn slot_without_state(state: &State, observed: &Observed, config: &Config) -> Option<Error> {
    let is_adopted =
        config.source.as_ref()?.slot_is_named && observed.slot.as_ref()?.lost.is_none();
    let (slot, index) = (&observed.source.slot, &config.target.state_index);
    (observed.slot.is_some() && state.source.is_none() && !is_adopted).then(|| {
        Error::failed(format!("the slot `{slot}` exists, but the cluster has no state in `{index}`")).with_help(
            "if another pipeline has this `name`, choose a new one; if the cluster has lost the state, run `walroute run --resync`",
        )
    })
}
