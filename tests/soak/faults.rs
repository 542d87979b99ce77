//! Rounds of changes under a steady rain of faults, each ending in the check against Postgres.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::nodes::{VICTIM, wait_until_whole};
use crate::support::{
    Fault, Fixture, Gate, HttpProxy, PrivateOpenSearch, PrivatePostgres, Request, TcpProxy,
    Workload,
};

const CHANGES_BETWEEN_CHECKS: u32 = 3;

/// Decides the faults, and counts the ones that struck.
struct Injector {
    random: fastrand::Rng,
    struck: BTreeMap<&'static str, usize>,
    gate: Gate,
    /// Off while a process starts, as one that fails then gives up.
    is_on: bool,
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
        let actions = request.actions().len();
        let (name, fault) = match self.random.u8(..100) {
            0..4 => ("429 for a request", Fault::Status(429)),
            4..8 => ("503", Fault::Status(503)),
            8..12 => ("reply lost", Fault::LoseReply),
            12..16 => ("reply cut off", Fault::CutReply),
            16 => ("silent connection", Fault::Silence),
            17 => ("request lands late", Fault::Hold(self.gate.clone())),
            18..24 if actions > 0 => {
                let refused = (0..actions).filter(|item| *item == 0 || self.random.bool());
                ("429 for items", Fault::RefuseItems(refused.collect()))
            }
            24..26 if actions > 10 => ("413", Fault::Status(413)),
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
    let injector = Arc::new(Mutex::new(Injector {
        random: random.fork(),
        struck: BTreeMap::new(),
        gate: Gate::default(),
        is_on: false,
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
        .file(Workload::ROUTES)
        .source_url(&network.url)
        .target_urls(&Vec::from_iter(proxies.iter().map(|proxy| &proxy.url)))
        .bulk("max_actions = 20\nconcurrency = 6\ntimeout = '2s'")
        .write();
    let run = || {
        injector.lock().unwrap().is_on = false;
        test.walroute(&["run", &file]).spawn()
    };

    let mut walroute = run();
    walroute.wait_for_log("streaming");
    let mut round = u32::from(seed) << 15;
    let (mut checks, mut node_losses, mut is_node_down) = (0, 0, false);
    while total() < faults || node_losses == 0 || is_node_down {
        for _ in 0..CHANGES_BETWEEN_CHECKS {
            round += 1;
            if random.u8(..10) == 0 {
                workload.truncate(round);
            }
            workload.change(round);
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
        land_late_requests();
        workload.assert_mirrored();
        proxies.iter().for_each(HttpProxy::forget_requests);
        checks += 1;
        println!("check {checks} passed, after {} faults", total());
    }

    let injector = injector.lock().unwrap();
    println!("\nSeed {seed}, {} s", start.elapsed().as_secs());
    for (fault, count) in &injector.struck {
        println!("{count:>6}  {fault}");
    }
    println!("{:>6}  faults in all", injector.total());
    println!("{checks:>6}  checks: no difference and no dead letter");
}
