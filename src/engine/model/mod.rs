//! A model with no I/O: generated histories go through the real routes, versions and clean-up, into
//! a cluster that delays, repeats and forgets, with a process that crashes at any step.

mod cluster;
mod database;
mod process;

use fastrand::Rng;

use cluster::Cluster;
use database::Database;
use process::{Process, Saved};

const HISTORIES: u64 = 1500;
const STEPS: usize = 250;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    WritesAreVersioned,
    EachStartHasANewEpoch,
    TheOldAddressIsDeleted,
    TheOldAddressGoesFirst,
    ADocumentsActionsKeepTheirOrder,
    AnUnknownAddressIsLookedUp,
    ALookUpWaitsForEarlierActions,
    ALookUpRefreshes,
    ACleanupLosesToLaterWrites,
    ATruncateSweeps,
    AResyncSweeps,
    MissingCellsAreReread,
    ARereadWaitsForItsCommit,
    AVacatedKeyIsReread,
    APositionWaitsForItsCleanup,
}

const RULES: [Rule; 15] = [
    Rule::WritesAreVersioned,
    Rule::EachStartHasANewEpoch,
    Rule::TheOldAddressIsDeleted,
    Rule::TheOldAddressGoesFirst,
    Rule::ADocumentsActionsKeepTheirOrder,
    Rule::AnUnknownAddressIsLookedUp,
    Rule::ALookUpWaitsForEarlierActions,
    Rule::ALookUpRefreshes,
    Rule::ACleanupLosesToLaterWrites,
    Rule::ATruncateSweeps,
    Rule::AResyncSweeps,
    Rule::MissingCellsAreReread,
    Rule::ARereadWaitsForItsCommit,
    Rule::AVacatedKeyIsReread,
    Rule::APositionWaitsForItsCleanup,
];

struct World {
    random: Rng,
    database: Database,
    cluster: Cluster,
    saved: Saved,
    removed: Option<Rule>,
}

impl World {
    fn has(&self, rule: Rule) -> bool {
        self.removed != Some(rule)
    }
}

/// Plays one history, lets the pipeline catch up, and compares the documents with the rows.
fn play(seed: u64, removed: Option<Rule>) -> Result<(), String> {
    let mut random = Rng::with_seed(seed);
    let database = Database::new(&mut random);
    let mut world = World {
        random,
        database,
        cluster: Cluster::default(),
        saved: Saved::default(),
        removed,
    };
    let mut process = Process::start(&mut world);
    for _ in 0..world.random.usize(20..STEPS) {
        match world.random.u8(0..100) {
            0..20 => world.database.commit(&mut world.random),
            20..26 => world.database.reveal_commits(),
            26..29 => world.cluster.refresh(),
            29..33 => world.cluster.land_a_late_request(&mut world.random),
            33..35 => world.cluster.forget_tombstones(),
            35..38 => {
                world.saved.wants_resync |= world.random.u8(0..6) == 0;
                process.crash(&mut world);
                process = Process::start(&mut world);
            }
            _ => process.step(&mut world)?,
        }
    }
    while !process.is_caught_up(&world) {
        if world.random.u8(0..10) == 0 {
            world.database.reveal_commits();
        }
        process.step(&mut world)?;
    }
    world.cluster.land_late_requests(&mut world.random);

    let (expected, found) = (
        world.database.expected_documents(),
        world.cluster.documents(),
    );
    if expected == found {
        Ok(())
    } else {
        Err(format!("expected {expected:#?}, found {found:#?}"))
    }
}

#[test]
fn every_history_converges() {
    for seed in 0..HISTORIES {
        play(seed, None).unwrap_or_else(|divergence| panic!("seed {seed}: {divergence}"));
    }
}

#[test]
fn every_rule_is_needed() {
    for rule in RULES {
        assert!(
            (0..HISTORIES).any(|seed| play(seed, Some(rule)).is_err()),
            "nothing diverges without {rule:?}"
        );
    }
}
