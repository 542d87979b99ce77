//! The `walroute` command.

fn main() {}
