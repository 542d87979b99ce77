//! A pipeline deletes only what it wrote.
