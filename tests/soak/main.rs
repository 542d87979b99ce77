//! A long run of seeded faults on a three-node cluster. `scripts/soak` starts it.

mod faults;
mod nodes;
mod upheavals;
// Public, as this program needs only a part of it.
#[doc(hidden)]
#[expect(clippy::new_without_default)]
#[path = "../integration/support/mod.rs"]
pub mod support;

use clap::Parser;

use support::PrivateOpenSearch;

/// Injects faults into a running mirror, and checks it against Postgres again and again.
#[derive(Parser)]
#[command(bin_name = "scripts/soak")]
struct Arguments {
    /// Go on until this many have struck.
    #[arg(long, default_value_t = 10_000)]
    faults: usize,
    /// Picks the changes and the faults. Which request meets which fault also depends on timing.
    #[arg(long, default_value_t = 1)]
    seed: u16,
}

fn main() {
    let arguments = Arguments::parse();
    println!("Starting three OpenSearch nodes");
    let cluster = PrivateOpenSearch::with_nodes(3);
    nodes::lanes_leave_a_dead_node_and_return(&cluster);
    faults::soak(&cluster, arguments.faults, arguments.seed);
}
