//! What `walroute status` says.

use serde_json::Value;

use super::{Fixture, wait_for};

impl Fixture {
    /// `walroute status FILE --json`, whatever its exit status.
    #[track_caller]
    pub fn status(&self, file: &str) -> Value {
        let outcome = self.walroute(&["status", file, "--json"]).run();
        let report = outcome.json_lines().pop();
        report.unwrap_or_else(|| panic!("no status: {outcome:?}"))
    }

    /// The route's first entry in the status, or null.
    #[track_caller]
    pub fn route_status(&self, file: &str, route: &str) -> Value {
        let status = self.status(file);
        let mut routes = status["routes"].as_array().unwrap().iter();
        let found = routes.find(|it| it["route"] == route);
        found.cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_status(&self, file: &str, route: &str, status: &str) {
        wait_for(&format!("`{route}` to be {status}"), || {
            let now = self.route_status(file, route);
            (now["status"] == status)
                .then_some(())
                .ok_or(now.to_string())
        });
    }

    /// The lag is to exceed what a healthy route shows between two saves of the state.
    #[track_caller]
    pub fn wait_for_lag(&self, file: &str, route: &str) {
        wait_for(&format!("`{route}` to show its lag"), || {
            let now = self.route_status(file, route);
            let lags = now["lag_seconds"].as_f64() >= Some(4.0);
            lags.then_some(()).ok_or(now.to_string())
        });
    }

    /// The messages and fixes of a route's notices, in lower case.
    #[track_caller]
    pub fn notices(&self, file: &str, route: &str) -> String {
        let status = self.status(file);
        let notices = status["notices"].as_array().into_iter().flatten();
        let text = |it: &Value| format!("{} {}\n", it["message"], it["fix"]).to_lowercase();
        notices
            .filter(|it| it["route"] == route)
            .map(text)
            .collect()
    }
}
