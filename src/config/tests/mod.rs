//! Whole files in, settings or errors out.

mod errors;
mod routes;
mod settings;

use std::path::Path;

use super::{Config, RouteSettings};
use crate::{ErrorKind, Result};

const HEAD: &str = "name = 'shop'\n[source]\nurl = 'postgres://app@db/shop'\n";
const ROUTE: &str = "[[route]]\ntable = 'orders'\n";

fn parse(text: &str) -> Result<Config> {
    Config::parse(text, Path::new("shop.toml"))
}

fn with_target(keys: &str) -> String {
    format!("{HEAD}[target]\n{keys}\n{ROUTE}")
}

/// A file whose route, for `orders`, has `keys` from line 8 on.
fn with_route(keys: &str) -> String {
    format!("{}{keys}\n", with_target("urls = 'search:9200'"))
}

#[track_caller]
fn accepted(text: &str) -> Config {
    parse(text).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn route(keys: &str) -> RouteSettings {
    RouteSettings::clone(&accepted(&with_route(keys)).routes[0])
}

#[track_caller]
fn refusal(text: &str) -> String {
    let Err(error) = parse(text) else {
        panic!("accepted:\n{text}");
    };
    assert_eq!(error.kind(), ErrorKind::Usage);
    error.to_string()
}

/// Each line of `cases` is `keys => part of the error`, with ` ; ` for a line break.
#[track_caller]
fn assert_refused(file: impl Fn(&str) -> String, cases: &str) {
    for case in cases.trim().lines() {
        let (keys, reason) = case.trim().split_once(" => ").unwrap();
        let error = refusal(&file(&keys.replace(" ; ", "\n")));
        assert!(error.contains(reason), "{case}\n{error}");
    }
}
