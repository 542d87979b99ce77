//! The expression file, read into validated settings.

mod secret;
mod source;
mod target;

pub use secret::Secret;
pub use source::SourceSettings;
pub use target::*;
