//! Where records come from.

pub mod cursor;
pub mod file;
pub mod formats;
pub mod postgres;
pub mod read;
