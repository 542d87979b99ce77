//! The metrics and health endpoints of a running process.

use super::{Process, Reply, Request};

/// Holds the server's URL. The file needs `[metrics]`.
pub struct Endpoints(pub String);

impl Endpoints {
    pub fn of(walroute: &mut Process) -> Self {
        let line = walroute.wait_for_log("serving metrics at ");
        let url = line.rsplit(' ').next().unwrap();
        Self(url.trim_end_matches("/metrics").to_owned())
    }

    pub fn get(&self, path: &str) -> Reply {
        let request = Request {
            method: "GET".into(),
            target: path.into(),
            headers: Vec::new(),
            body: Default::default(),
        };
        request.send(&self.0).unwrap()
    }

    pub fn metric(&self, series: &str) -> f64 {
        let text = self.get("/metrics").body;
        let start = format!("walroute_{series} ");
        let value = text.lines().find_map(|line| line.strip_prefix(&start));
        value
            .unwrap_or_else(|| panic!("no {series} in {text}"))
            .parse()
            .unwrap()
    }
}
