//! Every fault in every phase. Each cell waits until its fault has struck, changes more rows, and
//! ends in the same check: once walroute has confirmed the changes, every document equals its row.

use std::sync::{Arc, Mutex};

use crate::support::{
    Fault, Fixture, Gate, HttpProxy, PrivateOpenSearch, PrivatePostgres, Process, Request,
    Workload, wait_for,
};

/// Only for the cells that wait for it to run out.
const SHORT_TIMEOUT: &str = "timeout = '2s'";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Copy,
    Stream,
    Sweep,
}

const PHASES: [Phase; 3] = [Phase::Copy, Phase::Stream, Phase::Sweep];

/// What a request to the cluster is for.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Purpose {
    Write,
    Delete,
    Refresh,
    Search,
    SaveState,
}

impl Purpose {
    fn describes(self, request: &Request) -> bool {
        // Several, so that the request can be split and refused in part.
        let has_several = |operation| {
            let actions = request.actions().into_iter();
            let on_events = actions.filter(|action| action.index().contains("-events-"));
            on_events.filter(|a| a.operation == operation).count() > 1
        };
        let path = request.path();
        match self {
            Self::Write => has_several("index"),
            Self::Delete => has_several("delete"),
            Self::Refresh => path.ends_with("/_refresh"),
            Self::Search => path.ends_with("/_search"),
            Self::SaveState => path.contains("-state/") && request.method != "GET",
        }
    }
}

impl Phase {
    /// Until a fault has struck, nothing else happens that could cause such a bulk request: no
    /// change is made beside the copy, and no row is deleted or moved beside the truncate.
    fn bulk_request(self) -> &'static [Purpose] {
        match self {
            Self::Copy | Self::Stream => &[Purpose::Write],
            Self::Sweep => &[Purpose::Delete],
        }
    }

    fn every_request(self) -> &'static [Purpose] {
        use Purpose::{Delete, Refresh, SaveState, Search, Write};
        match self {
            Self::Copy => &[Write, SaveState],
            Self::Stream => &[Write, Refresh, Search, SaveState],
            Self::Sweep => &[Refresh, Search, Delete, SaveState],
        }
    }
}

/// One pipeline behind a proxy.
struct Cell {
    walroute: Process,
    proxy: HttpProxy,
    file: String,
    test: Fixture,
}

impl Cell {
    /// Brings a pipeline to `phase`, and returns once `fault` has struck one request for each of
    /// `purposes`.
    fn strike(test: Fixture, phase: Phase, purposes: &[Purpose], fault: Fault, bulk: &str) -> Self {
        eprintln!("phase: {phase:?}");
        let workload = Workload::create(&test);
        let proxy = HttpProxy::start(&test.cluster.url);
        let file = test.file(Workload::ROUTES).target_url(&proxy.url);
        let file = file.bulk("max_actions = 20").bulk(bulk).write();

        let unstruck = Arc::new(Mutex::new(purposes.to_vec()));
        let remaining = unstruck.clone();
        // A pipeline that fails before its first write gives up, and rightly so.
        let mut is_under_way = phase != Phase::Copy;
        let rule = move |request: &Request| {
            is_under_way |= request.is_bulk();
            let mut remaining = remaining.lock().unwrap();
            match remaining.iter().position(|next| next.describes(request)) {
                Some(position) if is_under_way => {
                    remaining.remove(position);
                    fault.clone()
                }
                _ => Fault::Pass,
            }
        };

        let mut walroute = if phase == Phase::Copy {
            proxy.set_rule(rule);
            test.walroute(&["run", &file]).spawn()
        } else {
            let walroute = test.stream(&file);
            proxy.set_rule(rule);
            walroute
        };
        match phase {
            Phase::Copy => {}
            Phase::Stream => workload.change(1),
            Phase::Sweep => workload.truncate(1),
        }
        wait_for("the fault to strike", || {
            assert!(walroute.is_running(), "walroute gave up");
            match &unstruck.lock().unwrap()[..] {
                [] => Ok(()),
                purposes => Err(format!("no request to {purposes:?} came")),
            }
        });
        Self {
            walroute,
            proxy,
            file,
            test,
        }
    }

    fn change_rows_and_check(&mut self) {
        Workload::of(&self.test).change(2);
        self.test.wait_until_confirmed(&mut self.walroute);
        Workload::of(&self.test).assert_mirrored();
    }
}

fn converges_after(fault: Fault, purposes: fn(Phase) -> &'static [Purpose], bulk: &str) {
    for phase in PHASES {
        let mut cell = Cell::strike(Fixture::new(), phase, purposes(phase), fault.clone(), bulk);
        cell.change_rows_and_check();
    }
}

#[test]
fn a_mirror_converges_after_requests_are_refused_with_429() {
    converges_after(Fault::Status(429), Phase::every_request, "");
}

#[test]
fn a_mirror_converges_after_items_are_refused_with_429() {
    let every_other = (0..20).step_by(2).collect();
    converges_after(Fault::RefuseItems(every_other), Phase::bulk_request, "");
}

#[test]
fn a_mirror_converges_after_503() {
    converges_after(Fault::Status(503), Phase::every_request, "");
}

#[test]
fn a_mirror_converges_after_413() {
    converges_after(Fault::Status(413), Phase::bulk_request, "");
}

#[test]
fn a_mirror_converges_after_lost_replies() {
    converges_after(Fault::LoseReply, Phase::every_request, "");
}

#[test]
fn a_mirror_converges_after_cut_off_replies() {
    converges_after(Fault::CutReply, Phase::every_request, "");
}

#[test]
fn a_mirror_converges_after_silent_connections() {
    converges_after(Fault::Silence, Phase::every_request, SHORT_TIMEOUT);
}

#[test]
fn a_request_that_lands_late_undoes_nothing() {
    for phase in PHASES {
        let gate = Gate::default();
        let purposes = [phase.bulk_request(), &[Purpose::SaveState]].concat();
        let hold = Fault::Hold(gate.clone());
        let mut cell = Cell::strike(Fixture::new(), phase, &purposes, hold, SHORT_TIMEOUT);
        cell.change_rows_and_check();

        assert!(gate.is_holding());
        gate.open();
        Workload::of(&cell.test).assert_mirrored();
        // The old state has landed too, and must not get in the way of the next one.
        Workload::of(&cell.test).change(3);
        cell.test.wait_until_confirmed(&mut cell.walroute);
        Workload::of(&cell.test).assert_mirrored();
    }
}

#[test]
fn a_mirror_converges_after_kill_9() {
    for phase in PHASES {
        let purposes = phase.bulk_request();
        let cell = Cell::strike(Fixture::new(), phase, purposes, Fault::Silence, "");
        cell.walroute.kill();
        cell.proxy.pass_everything();

        Workload::of(&cell.test).change(2);
        cell.test.catch_up(&cell.file);
        Workload::of(&cell.test).assert_mirrored();
    }
}

/// Stops a pipeline in each phase, restarts the server under all three, and lets them go on.
fn converges_after_a_restart(fixture: impl Fn() -> Fixture, stop: impl Fn(), start: impl Fn()) {
    let gate = Gate::default();
    let mut cells = PHASES.map(|phase| {
        let hold = Fault::Hold(gate.clone());
        Cell::strike(fixture(), phase, phase.bulk_request(), hold, "")
    });
    stop();
    gate.open();
    start();
    for (cell, phase) in cells.iter_mut().zip(PHASES) {
        eprintln!("checking: {phase:?}");
        cell.change_rows_and_check();
    }
}

#[test]
fn a_mirror_converges_after_postgres_crashes() {
    let server = PrivatePostgres::with_settings("");
    let fixture = || Fixture::on(Some(&server), None);
    converges_after_a_restart(fixture, || server.crash(), || server.start());
}

#[test]
fn a_mirror_converges_after_the_cluster_crashes() {
    let server = PrivateOpenSearch::borrow();
    let fixture = || Fixture::on(None, Some(&server.urls[0]));
    converges_after_a_restart(fixture, || server.crash_node(0), || server.start_node(0));
}
