//! `[source]`: the database, and the names of what the pipeline keeps in it.

use std::path::PathBuf;

use super::Secret;

#[derive(Clone, Debug)]
pub struct SourceSettings {
    pub url: Secret,
    /// Where the URL's relative paths start.
    pub folder: PathBuf,
    pub slot: String,
    /// The user named the slot, so it may be older than the pipeline.
    pub slot_is_named: bool,
    pub publication: String,
    /// The user named the publication, so it is used as it is.
    pub publication_is_named: bool,
    /// `snapshot = "initial"`.
    pub copies: bool,
    pub snapshot_workers: usize,
}
