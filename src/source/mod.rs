//! Where records come from.

pub mod file;
pub mod formats;
pub mod postgres;
