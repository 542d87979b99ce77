//! Rounds of changes under a steady rain of faults, each ending in the check against Postgres.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::nodes::{VICTIM, wait_until_whole};
use crate::support::{
    Fault, Fixture, Gate, HttpProxy, PrivateOpenSearch, PrivatePostgres, Request, TcpProxy,
    Workload,
};
use crate::upheavals::{self, Upheavals};

const CHANGES_BETWEEN_CHECKS: u32 = 3;

/// A lane spends most of its time backing off, so it takes many lanes and small requests to meet
/// many faults.
const BULK: &str = "max_actions = 4\nconcurrency = 48\ntimeout = '2s'";

#[derive(Clone, Copy)]
enum Upheaval {
    Migration,
    Partition,
    LostSlot,
    DeletedIndex,
}

const UPHEAVALS: [Option<Upheaval>; 8] = [
    None,
    Some(Upheaval::Migration),
    Some(Upheaval::Partition),
    Some(Upheaval::DeletedIndex),
    None,
    Some(Upheaval::Partition),
    Some(Upheaval::Migration),
    Some(Upheaval::LostSlot),
];

/// Decides the faults, and counts the ones that struck.
struct Injector {
    random: fastrand::Rng,
    struck: BTreeMap<&'static str, usize>,
    gate: Gate,
    /// The writes that were sent since the last check.
    attempted: HashSet<String>,
    /// Off while a process starts, as one that fails then gives up.
    is_on: bool,
    /// Off in a round that loses the slot or an index. Only the delete that follows it keeps a late
    /// write out, and that delete may be lost with them: a stated limit.
    holds_requests: bool,
}

impl Injector {
    fn count(&mut self, fault: &'static str) {
        *self.struck.entry(fault).or_default() += 1;
    }

    fn total(&self) -> usize {
        self.struck.values().sum()
    }

    fn fault_for(&mut self, request: &Request) -> Fault {
        self.is_on |= request.is_bulk();
        if !self.is_on {
            return Fault::Pass;
        }
        let sent = request.actions();
        let actions = sent.len();
        // A round lasts as long as its unluckiest lane and its clean-up, whose requests follow one
        // another. So most faults go to the first attempts of writes.
        let is_first_write = sent
            .iter()
            .find(|action| action.operation != "delete")
            .is_some_and(|write| self.attempted.insert(write.lines.clone()));
        let odds = if is_first_write { 90 } else { 250 };
        let (name, fault) = match self.random.u8(..odds) {
            0..6 => ("429 for a request", Fault::Status(429)),
            6..12 => ("503", Fault::Status(503)),
            12..18 => ("reply lost", Fault::LoseReply),
            18..24 => ("reply cut off", Fault::CutReply),
            24 if self.random.bool() => ("silent connection", Fault::Silence),
            24 if self.holds_requests => ("request lands late", Fault::Hold(self.gate.clone())),
            25..32 if actions > 0 => {
                let refused = (0..actions).filter(|item| *item == 0 || self.random.bool());
                ("429 for items", Fault::RefuseItems(refused.collect()))
            }
            32 if actions > 3 => ("413", Fault::Status(413)),
            _ => return Fault::Pass,
        };
        self.count(name);
        fault
    }
}

pub fn soak(cluster: &PrivateOpenSearch, faults: usize, seed: u16) {
    let start = Instant::now();
    let postgres = PrivatePostgres::with_settings("");
    let test = Fixture::on(Some(&postgres), Some(&cluster.urls[0]));
    let workload = Workload::create(&test);
    let mut random = fastrand::Rng::with_seed(seed.into());
    let mut upheavals = Upheavals::create(&test, random.fork());
    let injector = Arc::new(Mutex::new(Injector {
        random: random.fork(),
        struck: BTreeMap::new(),
        gate: Gate::default(),
        attempted: HashSet::new(),
        is_on: false,
        holds_requests: true,
    }));
    let count = |fault| injector.lock().unwrap().count(fault);
    let total = || injector.lock().unwrap().total();
    let land_late_requests = || {
        let gate = std::mem::take(&mut injector.lock().unwrap().gate);
        gate.open();
    };

    let network = TcpProxy::start(&test.database_url());
    let proxies = Vec::from_iter(cluster.urls.iter().map(|url| HttpProxy::start(url)));
    for proxy in &proxies {
        let injector = injector.clone();
        proxy.set_rule(move |request| injector.lock().unwrap().fault_for(request));
    }
    let file = test
        .file(&[Workload::ROUTES, upheavals::ROUTE].concat())
        .source_url(&network.url)
        .target_urls(&Vec::from_iter(proxies.iter().map(|proxy| &proxy.url)))
        .bulk(BULK)
        .write();
    let run = || {
        injector.lock().unwrap().is_on = false;
        test.walroute(&["run", &file]).spawn()
    };

    let mut walroute = run();
    test.wait_until_confirmed(&mut walroute);
    let mut round = u32::from(seed) << 15;
    let (mut checks, mut node_losses, mut is_node_down) = (0, 0, false);
    while total() < faults || node_losses == 0 || is_node_down {
        // In turn, so that a short run meets each. A check of the stream alone is the strictest.
        let upheaval = UPHEAVALS[checks % UPHEAVALS.len()];
        let is_loss = matches!(upheaval, Some(Upheaval::LostSlot | Upheaval::DeletedIndex));
        injector.lock().unwrap().holds_requests = !is_loss;
        land_late_requests();

        for change in 0..CHANGES_BETWEEN_CHECKS {
            round += 1;
            if random.u8(..10) == 0 {
                workload.truncate(round);
            }
            workload.change(round);
            upheavals.change(round);
            // The last changes come after it.
            if let Some(upheaval) = upheaval.filter(|_| change == 1) {
                count(match upheaval {
                    Upheaval::Migration => {
                        upheavals.migrate(round);
                        "migration"
                    }
                    Upheaval::Partition => {
                        upheavals.repartition(round);
                        "partition changed"
                    }
                    Upheaval::LostSlot => {
                        test.drop_slot();
                        "slot lost"
                    }
                    Upheaval::DeletedIndex => {
                        upheavals.delete_an_index();
                        "index deleted"
                    }
                });
            }
        }

        // These strike while the changes above are on their way.
        if node_losses == 0 && total() >= faults / 3 {
            wait_until_whole(&test);
            cluster.crash_node(VICTIM);
            count("node lost");
            (node_losses, is_node_down) = (1, true);
        } else if is_node_down && total() >= faults * 2 / 3 {
            cluster.start_node(VICTIM);
            is_node_down = false;
        }
        match random.u8(..6) {
            0 | 1 => {
                walroute.kill();
                // A dead process's request must land before its successor locates: a stated limit.
                land_late_requests();
                count("kill -9");
                round += 1;
                workload.change(round);
                walroute = run();
            }
            2 => {
                postgres.crash();
                postgres.start();
                count("Postgres crashed");
            }
            3 => {
                network.cut();
                count("Postgres connections cut");
            }
            _ => {}
        }

        test.wait_until_confirmed(&mut walroute);
        if upheaval.is_some() {
            // No position tells when it has been noticed.
            upheavals.wait_for_mappings();
            test.wait_for_documents("$TEST-*", Workload::EXPECTED);
            upheavals.wait_until_mirrored();
            test.wait_until_confirmed(&mut walroute);
        }
        land_late_requests();
        workload.assert_mirrored();
        upheavals.assert_mirrored();
        proxies.iter().for_each(HttpProxy::forget_requests);
        injector.lock().unwrap().attempted.clear();
        checks += 1;
        let seconds = start.elapsed().as_secs();
        println!(
            "check {checks} passed, after {} faults and {seconds} s",
            total()
        );
    }

    let injector = injector.lock().unwrap();
    println!("\nSeed {seed}, {} s", start.elapsed().as_secs());
    for (fault, count) in &injector.struck {
        println!("{count:>6}  {fault}");
    }
    println!("{:>6}  faults in all", injector.total());
    println!("{checks:>6}  checks: no difference and no dead letter");
}
