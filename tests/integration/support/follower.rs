//! One scenario for both ways in which a change can meet a pipeline: running, or stopped.

use super::{Fixture, Process, whole_rows};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timing {
    /// One process sees every change, and must never end.
    Running,
    /// No process runs during a change. Each expectation starts one, which must know when it is done.
    Stopped,
}

impl Timing {
    /// Runs the scenario once for each, on a fixture of its own.
    pub fn each(scenario: impl Fn(&Fixture, Self)) {
        Self::each_on(Fixture::new, scenario);
    }

    pub fn each_on(fixture: impl Fn() -> Fixture, scenario: impl Fn(&Fixture, Self)) {
        for timing in [Self::Stopped, Self::Running] {
            eprintln!("timing: {timing:?}");
            scenario(&fixture(), timing);
        }
    }
}

/// A pipeline that has made its first copy.
pub struct Follower<'a> {
    test: &'a Fixture,
    pub file: String,
    walroute: Option<Process>,
}

impl<'a> Follower<'a> {
    #[track_caller]
    pub fn start(test: &'a Fixture, timing: Timing, file: String) -> Self {
        let mut walroute = (timing == Timing::Running).then(|| test.stream(&file));
        match &mut walroute {
            Some(walroute) => test.wait_until_confirmed(walroute),
            None => drop(test.catch_up(&file)),
        }
        Self {
            test,
            file,
            walroute,
        }
    }

    /// The documents come to be those of the query, and still are when all work is done.
    #[track_caller]
    pub fn expect(&mut self, pattern: &str, expected: &str) {
        self.expect_all(&[(pattern.to_owned(), expected.to_owned())]);
    }

    #[track_caller]
    pub fn expect_mirrors(&mut self, tables: &[&str]) {
        let mirror = |table: &&str| (format!("$TEST-{table}"), whole_rows(table));
        self.expect_all(&Vec::from_iter(tables.iter().map(mirror)));
    }

    #[track_caller]
    fn expect_all(&mut self, expectations: &[(String, String)]) {
        match &mut self.walroute {
            Some(walroute) => {
                for (pattern, expected) in expectations {
                    self.test.wait_for_documents(pattern, expected);
                }
                self.test.wait_until_confirmed(walroute);
            }
            None => drop(self.test.catch_up(&self.file)),
        }
        for (pattern, expected) in expectations {
            self.test.assert_documents(pattern, expected);
        }
        self.test.assert_no_dead_letters();
    }

    /// Each route is parked with a notice that holds its word, and the tables in `others` are followed.
    #[track_caller]
    pub fn expect_parked(&mut self, causes: &[(&str, &str)], others: &[&str]) {
        let (test, file) = (self.test, &self.file);
        if self.walroute.is_none() {
            let outcome = test.walroute(&["run", file, "--until-caught-up"]).run();
            outcome.exits(1).says("parked");
            others.iter().for_each(|table| test.assert_mirror(table));
        }
        for (route, word) in causes {
            test.wait_for_status(file, route, "parked");
            let notices = test.notices(file, route);
            assert!(notices.contains(word), "`{route}` has: {notices}");
        }
        if let Some(walroute) = &mut self.walroute {
            others.iter().for_each(|table| test.wait_for_mirror(table));
            assert!(walroute.is_running(), "walroute ended by itself");
        }
    }

    /// For after [`Self::expect`], once the cause of parking is gone.
    #[track_caller]
    pub fn expect_live(&self, route: &str) {
        self.test.wait_for_status(&self.file, route, "live");
        assert_eq!(self.test.notices(&self.file, route), "");
    }
}
