//! Whether the slot still leads on from the state. Postgres skips forward without a word when a slot
//! is ahead of the position asked for, so a gap has to be found here, and is never streamed over.
//!
//! Guarded by the tests in `slot`.

use crate::Error;
use crate::jobs::state::{Source, State};
use crate::record::Position;
use crate::source::postgres::slot::SlotInfo;

/// What the database says now.
pub struct Observed<'a> {
    pub source: &'a Source,
    pub slot: Option<&'a SlotInfo>,
    pub end_of_log: Position,
    /// The state's position is in this server's history.
    pub timeline_holds: bool,
    pub has_publication: bool,
}

/// Why changes since the state's position may be missing, if they may.
pub fn gap(state: &State, observed: &Observed) -> Option<Error> {
    let (position, known) = (state.position?, state.source.as_ref()?);
    let name = &observed.source.slot;
    let reason = match observed.slot {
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

pub fn slot_without_state(slot: &str, state_index: &str) -> Error {
    Error::failed(format!("the slot `{slot}` exists, but the cluster has no state in `{state_index}`")).with_help(
        "if another pipeline has this `name`, choose a new one; if the cluster has lost the state, run `walroute run --resync`",
    )
}
