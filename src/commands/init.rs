//! `init`: an expression file for a database's tables, with what else would fit them in comments.

use std::collections::HashSet;
use std::path::Path;

use crate::config::{MAX_PIPELINE_NAME, Secret, index_name_fault};
use crate::record::{FieldType, Origin};
use crate::route::METADATA_FIELDS;
use crate::runtime::preflight;
use crate::source::postgres::catalog::{Catalog, Facts, ForeignKey, Table};
use crate::source::postgres::connect::{Connector, without_password};
use crate::{Error, Result};

pub struct Request<'a> {
    pub url: &'a Secret,
    /// An environment variable that holds the URL.
    pub variable: Option<&'a str>,
    pub name: Option<&'a str>,
    pub target: &'a str,
}

pub async fn init(request: &Request<'_>) -> Result<String> {
    let connector = Connector::new(request.url, Path::new("."))?;
    let catalog = Catalog::connect(&connector).await?;
    let facts = catalog.facts().await?;
    let mut tables = catalog
        .tables(&catalog.table_names().await?, &|_| true)
        .await?;
    tables.retain(|table| table.partition_of.is_none());
    let draft = Draft {
        routes: routes(&tables, &facts),
        foreign_keys: catalog.foreign_keys().await?,
    };
    if draft.routes.iter().all(|route| route.obstacle.is_some()) {
        let none = Error::failed(format!(
            "{} has no table that can be mirrored",
            connector.describe()
        ));
        let none = match tables.is_empty() {
            true => none.with_help("check the database's name in the URL"),
            false => none,
        };
        let obstacles = draft.routes.into_iter().filter_map(|route| route.obstacle);
        return Err(none.followed_by(obstacles));
    }
    let routes = draft.routes.iter().map(|route| draft.route(route));
    Ok([head(request, &facts)?].into_iter().chain(routes).collect())
}

fn head(request: &Request, facts: &Facts) -> Result<String> {
    let name = request
        .name
        .map_or_else(|| plain(&facts.database, MAX_PIPELINE_NAME), str::to_owned);
    let url = match (request.variable, without_password(request.url.expose())?) {
        (Some(variable), _) => format!("url = \"${{env('{variable}')}}\""),
        (None, None) => format!("url = {}", text(request.url.expose().trim())),
        (None, Some(url)) => {
            tracing::warn!("the password is left out of the file; set PGPASSWORD to it");
            let note = "# The password comes from PGPASSWORD or ~/.pgpass.";
            format!("{note}\nurl = {}", text(&url))
        }
    };
    Ok(format!(
        r#"# Test this file with `walroute check`, and start it with `walroute run`.

# Names the replication slot, the publication and the state.
name = {}

[source]
{url}

[target]
urls = [{}]
# auth = {{ type = "basic", username = "walroute", password = "${{env('SEARCH_PASSWORD')}}" }}
# auth = {{ type = "aws" }}

# [metrics]
# listen = "127.0.0.1:9464"
"#,
        text(&name),
        text(request.target)
    ))
}

struct Draft<'a> {
    routes: Vec<Route<'a>>,
    foreign_keys: Vec<ForeignKey>,
}

struct Route<'a> {
    table: &'a Table,
    index: String,
    is_default_index: bool,
    obstacle: Option<Error>,
}

fn routes<'a>(tables: &'a [Table], facts: &Facts) -> Vec<Route<'a>> {
    let default_index = |table: &Table| table.schema.origin.default_index();
    let mut reserved: HashSet<_> = tables.iter().map(default_index).collect();
    let mut taken = HashSet::new();
    let route = |table: &'a Table| {
        let mut index = default_index(table);
        let is_default_index = index_name_fault(&index).is_none()
            && !index.starts_with('.')
            && taken.insert(index.clone());
        if !is_default_index {
            let stem = plain(&index, 200);
            let numbered = (2..).map(|number| format!("{stem}_{number}"));
            let mut names = [stem.clone()].into_iter().chain(numbered);
            index = names
                .find(|it| reserved.insert(it.clone()))
                .unwrap_or(index);
        }
        Route {
            table,
            index,
            is_default_index,
            obstacle: preflight::obstacle_to_mirroring(table, facts),
        }
    };
    tables.iter().map(route).collect()
}

impl Draft<'_> {
    fn route(&self, route: &Route) -> String {
        let mut lines = vec![
            "[[route]]".to_owned(),
            format!("table = {}", text(&pattern(&route.table.schema.origin))),
        ];
        if !route.is_default_index {
            lines.push(format!("index = {}", text(&route.index)));
        }
        let schema = &route.table.schema;
        for name in schema.names().filter(|it| METADATA_FIELDS.contains(it)) {
            lines.push(format!("fields.{name}.rename = \"column{name}\""));
        }
        let (settings, comments) = match &route.obstacle {
            None => (
                lines,
                [
                    without_secrets(route),
                    vectors(route),
                    by_time(route),
                    self.as_child(route),
                ]
                .concat(),
            ),
            Some(obstacle) => {
                let reason = format!("Left out: {obstacle}");
                (Vec::new(), [vec![reason], lines].concat())
            }
        };
        // A name with a line break in it must not end its comment.
        let comments = comments.iter().flat_map(|it| it.split(char::is_control));
        let comments = comments.map(|line| format!("# {line}"));
        let lines: Vec<_> = settings.into_iter().chain(comments).collect();
        format!("\n{}\n", lines.join("\n"))
    }

    fn as_child(&self, child: &Route) -> Vec<String> {
        let origin = &child.table.schema.origin;
        let keys = self.foreign_keys.iter();
        let mut keys = keys.filter(|it| it.table == *origin && it.parent != *origin && it.not_null);
        let is_parent = |key: &ForeignKey, route: &Route| {
            let schema = &route.table.schema;
            route.obstacle.is_none()
                && schema.origin == key.parent
                && schema.position(&key.parent_column).as_slice() == schema.key
        };
        let found = keys.find_map(|key| {
            let parent = self.routes.iter().find(|route| is_parent(key, route))?;
            Some((field(&key.column)?, parent))
        });
        let Some((column, parent)) = found else {
            return Vec::new();
        };
        let (own, parents) = (plain(&child.index, 200), plain(&parent.index, 200));
        let parent_table = &parent.table.schema.origin;
        vec![
            format!("Or, as children of `{parent_table}`, for has_child and has_parent queries:"),
            format!("index = {}", text(&parent.index)),
            format!("id = \"{own}-${{primary_key}}\""),
            format!("parent_id = \"{parents}-{column}\""),
            format!(r#"join = {{ field = "relation", name = "{own}", parent = "{parents}" }}"#),
            format!("  and in the route of `{parent_table}`, which then takes no other offer:"),
            format!("  id = \"{parents}-${{primary_key}}\""),
            format!(r#"  join = {{ field = "relation", name = "{parents}" }}"#),
        ]
    }
}

fn without_secrets(route: &Route) -> Vec<String> {
    let is_secret = |name: &&str| {
        let name = name.to_lowercase();
        ["passw", "secret", "token", "api_key"]
            .iter()
            .any(|it| name.contains(it))
    };
    let names: Vec<_> = route
        .table
        .schema
        .names()
        .filter(is_secret)
        .map(text)
        .collect();
    match names.is_empty() {
        true => Vec::new(),
        false => vec![
            "Every column is indexed. To keep out those that look like secrets:".to_owned(),
            format!("exclude = [{}]", names.join(", ")),
        ],
    }
}

/// Each product has a type of its own, and `init` does not ask the cluster.
fn vectors(Route { table, .. }: &Route) -> Vec<String> {
    let mut lines = Vec::new();
    for field in table.schema.fields.iter().filter(|it| is_word(&it.name)) {
        if let FieldType::Vector {
            dimensions: Some(size),
        } = field.kind
        {
            let mapping = match field.name.is_ascii() {
                true => format!("fields.{}.mapping", field.name),
                false => format!("fields.\"{}\".mapping", field.name),
            };
            lines.push(format!(
                r#"{mapping} = {{ type = "knn_vector", dimension = {size} }}"#
            ));
            lines.push(format!(
                r#"  or in Elasticsearch: {mapping} = {{ type = "dense_vector", dims = {size} }}"#
            ));
        }
    }
    if !lines.is_empty() {
        let heading = [
            "For nearest-neighbour search, in OpenSearch:",
            "settings.knn = true",
        ];
        lines.splice(..0, heading.map(str::to_owned));
    }
    lines
}

/// A time that every row has, and that is least likely to change.
fn by_time(Route { table, index, .. }: &Route) -> Vec<String> {
    use FieldType::{Date, Instant, LocalTimestamp};
    let is_changing = |name: &str| ["updat", "modif", "chang", "last"].map(|it| name.contains(it));
    let columns = table.schema.fields.iter().zip(&table.columns);
    let times = columns
        .filter(|(field, column)| {
            column.not_null && matches!(field.kind, Instant | LocalTimestamp | Date)
        })
        .map(|(_, column)| (column.name.to_lowercase(), &column.name))
        .filter(|(name, _)| !is_changing(name).contains(&true))
        .filter_map(|(lower, name)| Some((!lower.contains("creat"), name, field(name)?)));
    let Some((_, name, time)) = times.min_by_key(|(is_other, ..)| *is_other) else {
        return Vec::new();
    };
    let stem = plain(index, 200);
    vec![
        format!("Or, an index for each month of `{name}`, searched as `{stem}-all`:"),
        format!("index = \"{stem}-${{YYYY()}}-${{MM()}}\""),
        format!("time_basis = \"{time}\""),
        format!("alias = \"{stem}-all\""),
    ]
}

/// The expression for a column whose name needs no escaping.
fn field(name: &str) -> Option<String> {
    is_word(name).then(|| format!("${{record:value('/{name}')}}"))
}

fn is_word(name: &str) -> bool {
    name.chars().all(|it| it.is_alphanumeric() || it == '_')
}

fn pattern(origin: &Origin) -> String {
    let part = |name: &str| match is_word(name) {
        true => name.to_owned(),
        false => format!("\"{}\"", name.replace('"', "\"\"")),
    };
    let table = part(origin.table.as_deref().unwrap_or_default());
    match origin.schema_or_public() {
        "public" => table,
        schema => format!("{}.{table}", part(schema)),
    }
}

/// A TOML string that a setting reads back as exactly this text.
fn text(text: &str) -> String {
    toml::Value::from(text.replace("${", "${'${'}")).to_string()
}

/// Small letters, digits and inner `_`, which suit every kind of name.
fn plain(name: &str, longest: usize) -> String {
    let name = name.to_ascii_lowercase();
    let words = name.split(|it: char| !it.is_ascii_alphanumeric());
    let mut plain = Vec::from_iter(words.filter(|word| !word.is_empty())).join("_");
    plain.truncate(longest);
    if plain.is_empty() {
        "data".to_owned()
    } else {
        plain
    }
}
