//! Where records come from.

pub mod postgres;
