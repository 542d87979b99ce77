//! Writing an expression file around a test's routes.

use super::Fixture;

/// Its pipeline is named `$TEST`. Methods that take `settings` add lines of TOML to their table.
#[derive(Clone)]
#[must_use = "call `write`"]
pub struct ExpressionFile<'a> {
    fixture: &'a Fixture,
    name: String,
    has_source: bool,
    source_url: Option<String>,
    target_urls: Vec<String>,
    source: String,
    target: String,
    bulk: String,
    routes: String,
}

impl<'a> ExpressionFile<'a> {
    pub(super) fn new(fixture: &'a Fixture, routes: &str) -> Self {
        Self {
            fixture,
            name: fixture.name.clone(),
            has_source: true,
            source_url: None,
            target_urls: vec![fixture.cluster.url.clone()],
            source: String::new(),
            target: String::new(),
            bulk: String::new(),
            routes: routes.to_owned(),
        }
    }

    /// For a second pipeline. Keep `$TEST` in the name, so that its state is cleaned up.
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.to_owned();
        self
    }

    pub fn without_source(mut self) -> Self {
        self.has_source = false;
        self
    }

    pub fn source_url(mut self, url: &str) -> Self {
        self.source_url = Some(url.to_owned());
        self
    }

    pub fn target_urls(mut self, urls: &[impl AsRef<str>]) -> Self {
        self.target_urls = urls.iter().map(|url| url.as_ref().to_owned()).collect();
        self
    }

    pub fn target_url(self, url: &str) -> Self {
        self.target_urls(&[url])
    }

    pub fn source(mut self, settings: &str) -> Self {
        self.source += &format!("{settings}\n");
        self
    }

    pub fn target(mut self, settings: &str) -> Self {
        self.target += &format!("{settings}\n");
        self
    }

    pub fn bulk(mut self, settings: &str) -> Self {
        self.bulk += &format!("{settings}\n");
        self
    }

    /// Writes `<name>.toml` in the test's folder, over any earlier one, and returns its path.
    pub fn write(self) -> String {
        let mut text = format!("name = {:?}\n\n", self.name);
        if self.has_source {
            let url = self.source_url;
            let url = url.unwrap_or_else(|| self.fixture.database_url());
            text += &format!("[source]\nurl = {url:?}\n{}\n", self.source);
        }
        text += &format!("[target]\nurls = {:?}\n{}\n", self.target_urls, self.target);
        if !self.bulk.is_empty() {
            text += &format!("[target.bulk]\n{}\n", self.bulk);
        }
        text += &self.routes;
        self.fixture.write(&format!("{}.toml", self.name), &text)
    }
}

/// For each table a route that mirrors it into `$TEST-<table>`. Lines that are added go to the last.
pub fn mirrors(tables: &[&str]) -> String {
    let route = |table| format!("[[route]]\ntable = '{table}'\nindex = '$TEST-{table}'\n");
    tables.iter().map(route).collect()
}
