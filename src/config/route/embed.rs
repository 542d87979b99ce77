//! `embed`: related rows that are folded into a route's documents.

use std::sync::Arc;

use super::{RouteSettings, TablePattern};
use crate::Result;
use crate::config::setting::{Section, Setting};
use crate::config::{Name, Span, keys, names};
use crate::expr::Zone;

#[derive(Clone, Debug)]
pub struct EmbedSettings {
    pub name: Name,
    pub table: TableName,
    pub on: Option<On>,
    /// A junction table, and its link to the table above.
    pub through: Option<(TableName, Option<On>)>,
    pub many: Option<bool>,
    /// Each column, and whether it is descending.
    pub order_by: Vec<(Name, bool)>,
    pub limit: Option<u64>,
    pub pluck: Option<Name>,
    pub aggregate: Option<(Aggregate, Option<Name>)>,
    pub flatten: bool,
    pub nested: bool,
    /// Its `filter`, `include`, `exclude`, `fields` and `embed`, which mean what they do in a route.
    pub shaping: Arc<RouteSettings>,
}

#[derive(Clone, Debug)]
pub struct TableName {
    /// `None` is the schema of the table above, or else `public`.
    pub schema: Option<String>,
    pub table: String,
    pub span: Span,
}

#[derive(Clone, Debug)]
pub enum On {
    /// The columns of one of the foreign keys between the two tables.
    ForeignKey(Vec<Name>),
    /// The table's own columns, each with the column above that it equals.
    Columns(Vec<(Name, Name)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    Count,
    Sum,
    Avg,
    Min,
    Max,
}

impl Aggregate {
    const ALL: [Self; 5] = [Self::Count, Self::Sum, Self::Avg, Self::Min, Self::Max];

    pub fn name(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::Sum => "sum",
            Self::Avg => "avg",
            Self::Min => "min",
            Self::Max => "max",
        }
    }
}

pub(super) fn read(section: &Section, zone: Zone) -> Result<Vec<EmbedSettings>> {
    let embeds = section.read("embed", Setting::entries)?;
    embeds
        .iter()
        .flatten()
        .map(|it| read_embed(it, zone))
        .collect()
}

fn read_embed(setting: &Setting, zone: Zone) -> Result<EmbedSettings> {
    let section = setting.section(&keys::EMBED)?;
    if let Some(fault) = names::field_name_fault(setting.key) {
        return Err(setting.refuse(fault, "choose another name, and name the table in `table`"));
    }
    let name = Name {
        text: setting.key.to_owned(),
        span: setting.key_span.clone(),
    };
    let by_name = || TableName {
        schema: None,
        table: name.text.clone(),
        span: name.span.clone(),
    };
    let is_on = |key| {
        section
            .read(key, Setting::boolean)
            .map(|it| it == Some(true))
    };
    let aggregate = section.read("aggregate", |it| {
        it.choice(&Aggregate::ALL.map(|it| (it.name(), it)))
    })?;
    let embed = EmbedSettings {
        table: section.read("table", read_table)?.unwrap_or_else(by_name),
        on: section.read("on", read_on)?,
        through: section.read("through", read_through)?,
        many: section.read("many", Setting::boolean)?,
        order_by: section.read("order_by", read_order)?.unwrap_or_default(),
        limit: section.read("limit", |it| it.integer(1..=u32::MAX.into()))?,
        pluck: section.read("pluck", Setting::name)?,
        aggregate: aggregate.zip(Some(section.read("of", Setting::name)?)),
        flatten: is_on("flatten")?,
        nested: is_on("nested")?,
        shaping: RouteSettings::of_section(setting.section(&keys::EMBED)?, zone, "")?.into(),
        name,
    };
    check(&embed, &section)?;
    Ok(embed)
}

fn check(embed: &EmbedSettings, section: &Section) -> Result<()> {
    section.needs("of", "aggregate")?;
    match &embed.aggregate {
        None => {}
        Some((Aggregate::Count, _)) => section.forbid(
            "of",
            "has no meaning for `count`, which counts rows",
            "remove it, or leave rows out with `filter`",
        )?,
        Some(_) => drop(section.require("of", "\"amount\"")?),
    }
    for key in [
        "many", "order_by", "limit", "pluck", "include", "exclude", "fields",
    ] {
        section.excludes(key, "aggregate")?;
    }
    let is_a_value = embed.pluck.is_some() || embed.aggregate.is_some();
    if embed.flatten && (is_a_value || embed.nested || embed.many == Some(true)) {
        section.forbid(
            "flatten",
            "needs one row's fields",
            "remove it, or remove `many`, `nested`, `pluck` and `aggregate`",
        )?;
    }
    if embed.nested && is_a_value {
        section.forbid(
            "nested",
            "needs objects",
            "remove it, or remove `pluck` and `aggregate`",
        )?;
    }
    Ok(())
}

fn read_table(setting: &Setting) -> Result<TableName> {
    let pattern = TablePattern::read(setting)?;
    let (schema, table) = (pattern.exact()).ok_or_else(|| {
        setting.refuse("must name one table", "write its name without `*` or `?`")
    })?;
    let is_qualified = schema != "public"
        || pattern
            .text
            .trim()
            .trim_start_matches('"')
            .starts_with("public.");
    Ok(TableName {
        schema: is_qualified.then(|| schema.to_owned()),
        table: table.to_owned(),
        span: setting.span.clone(),
    })
}

fn read_on(setting: &Setting) -> Result<On> {
    let pair = |entry: &Setting| {
        let own = Name {
            text: entry.key.to_owned(),
            span: entry.key_span.clone(),
        };
        Ok((own, entry.name()?))
    };
    let on = match setting.value.is_table() {
        true => On::Columns(setting.entries()?.iter().map(pair).collect::<Result<_>>()?),
        false => On::ForeignKey(super::fields::read_names(setting)?),
    };
    match &on {
        On::Columns(it) if it.is_empty() => {}
        On::ForeignKey(it) if it.is_empty() => {}
        _ => return Ok(on),
    }
    Err(setting.refuse(
        "is empty",
        "name a foreign key's column, or write { its_column = \"column_above\" }",
    ))
}

fn read_through(setting: &Setting) -> Result<(TableName, Option<On>)> {
    if !setting.value.is_table() {
        return Ok((read_table(setting)?, None));
    }
    let section = setting.section(&keys::THROUGH)?;
    Ok((
        read_table(section.require("table", "\"film_actor\"")?)?,
        section.read("on", read_on)?,
    ))
}

fn read_order(setting: &Setting) -> Result<Vec<(Name, bool)>> {
    let column = |item: &Setting| {
        let mut name = item.name()?;
        let direction = name
            .text
            .trim()
            .rsplit_once(' ')
            .map(|(column, it)| (column.trim_end(), it.to_lowercase()));
        let (column, is_descending) = match direction {
            Some((column, it)) if it == "desc" || it == "asc" => (column, it == "desc"),
            _ => (&*name.text, false),
        };
        name.text = column.to_owned();
        Ok((name, is_descending))
    };
    setting.items().iter().map(column).collect()
}
