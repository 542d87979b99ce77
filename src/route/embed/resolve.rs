//! From the file's embeds and the catalog's tables to a tree, or to what is wrong with them.

use std::fmt::Write;
use std::sync::Arc;

use postgres_protocol::escape::escape_identifier;

use super::link::{Link, Related, are_comparable, candidates, choose};
use super::listing::{LISTING_FIELD, listing_field};
use super::{Embeds, Node, Shaping, Yield, widen};
use crate::config::{Aggregate, EmbedSettings, RouteSettings, Span, TableName};
use crate::error::one_of;
use crate::finding::{Finding, Topic};
use crate::record::{Field, FieldType, Origin};
use crate::route::validate::{column_findings, quoted};
use crate::route::{Plan, Route, distinct};
use crate::{Error, Result};

/// Finds a table by its schema and name, or says why it cannot be embedded.
pub type Tables<'a> = &'a dyn Fn(&TableName, &Origin) -> Result<&'a Related>;

struct Resolver<'a> {
    route: &'a Route,
    tables: Tables<'a>,
    nodes: Vec<Option<Node>>,
    signature: String,
    findings: Vec<Finding>,
}

/// The findings may hold problems even if there is a tree.
pub fn resolve<'a>(
    route: &'a Arc<Route>,
    root: &'a Related,
    tables: Tables<'a>,
) -> (Option<Embeds>, Vec<Finding>) {
    let (nodes, signature, findings) = Default::default();
    let mut resolver = Resolver {
        route,
        tables,
        nodes,
        signature,
        findings,
    };
    let resolved = resolver.below(&route.settings, root, None, "");
    let Resolver {
        nodes,
        signature,
        mut findings,
        ..
    } = resolver;
    let embeds = resolved.map(|(top, fields)| {
        let nodes = nodes.into_iter().flatten().collect();
        let mut embeds = Embeds {
            nodes,
            top,
            fields,
            root: (root.oid, root.schema.clone()),
            signature,
        };
        embeds
            .fields
            .extend(embeds.has_listing().then(listing_field));
        findings.extend(root_findings(route, &embeds));
        embeds
    });
    let embeds = embeds.map_err(|error| findings.push(Topic::Embeds.problem(error)));
    (embeds.ok(), findings)
}

impl<'a> Resolver<'a> {
    /// The nodes under a table, and the fields that they add to its rows.
    fn below(
        &mut self,
        settings: &RouteSettings,
        table: &Related,
        parent: Option<usize>,
        prefix: &str,
    ) -> Result<(Vec<usize>, Vec<Field>)> {
        let (mut children, mut fields) = (Vec::new(), Vec::<Field>::new());
        for embed in &settings.embeds {
            children.push(self.nodes.len());
            for field in self.embed(embed, table, parent, format!("{prefix}{}", embed.name.text))? {
                // An embed may take the place of the column that it is named after.
                let is_listed = |name: &str| {
                    settings
                        .include
                        .as_ref()
                        .is_none_or(|it| it.iter().any(|it| it.text == name))
                };
                let clashes = table.schema.position(&field.name).is_some_and(|place| {
                    table.schema.key.contains(&place) || embed.flatten && is_listed(&field.name)
                });
                if clashes || fields.iter().any(|it| it.name == field.name) {
                    let message = format!(
                        "the rows of `{}` would have two fields named `{}`",
                        table.schema.origin, field.name
                    );
                    let help = "in the embed, leave it out with `include` or `exclude`, or give it another name";
                    return Err(embed.name.span.error(message, Some(help.into())));
                }
                fields.push(field);
            }
        }
        Ok((children, fields))
    }

    fn embed(
        &mut self,
        embed: &EmbedSettings,
        above: &Related,
        parent: Option<usize>,
        path: String,
    ) -> Result<Vec<Field>> {
        let (span, origin) = (&embed.name.span, &above.schema.origin);
        let table = (self.tables)(&embed.table, origin)?;
        let (place, mut upper, mut parent) = (self.nodes.len(), above, parent);
        let link = match &embed.through {
            None => choose(
                candidates(above, table, embed.on.as_ref())?,
                (above, table),
                "on",
                span,
            )?,
            Some((name, on)) => {
                let junction = (self.tables)(name, origin)?;
                let mut ups = candidates(above, junction, on.as_ref())?;
                let mut downs = candidates(junction, table, embed.on.as_ref())?;
                prefer(&mut ups, |it| it.points_up);
                prefer(&mut downs, |it| !it.points_up);
                // Of two keys to one table, each leads one way.
                match (&ups[..], &downs[..]) {
                    ([up], _) => prefer(&mut downs, |it| it.above != up.own),
                    (_, [down]) => prefer(&mut ups, |it| it.own != down.above),
                    _ => {}
                }
                let up = choose(ups, (above, junction), "through.on", span)?;
                let down = choose(downs, (junction, table), "on", span)?;
                let mut node =
                    self.node(format!("{path}/"), parent, (above, junction), &up, span)?;
                node.children = vec![place + 1];
                node.used
                    .extend(junction.fields(&down.above).unwrap_or_default());
                node.used = distinct(node.used);
                self.nodes.push(Some(node));
                (upper, parent) = (junction, Some(place));
                down
            }
        };
        let mut node = self.node(path.clone(), parent, (upper, table), &link, span)?;
        let place = self.nodes.len();
        self.nodes.push(None);
        let (children, added) =
            self.below(&embed.shaping, table, Some(place), &format!("{path}."))?;
        let route = Arc::new(self.route.with_settings(embed.shaping.clone()));
        let plan = Plan::new(route, widen(&table.schema, &added), None);
        self.findings.extend(column_findings(&plan));
        let is_unique = embed.through.is_none() && table.is_unique(&link.own);
        let shaping = shape(embed, table, plan, is_unique)?;
        let links = children
            .iter()
            .flat_map(|it| &self.nodes[*it])
            .flat_map(|it| it.above.clone());
        let used = node.used.into_iter().chain(links).chain(shaping.used());
        node.used = distinct(used.filter(|it| *it < table.schema.fields.len()));
        let _ = write!(self.signature, "{} {:?};", shaping.is_list, shaping.order);
        let fields = shaping.fields.clone();
        self.nodes[place] = Some(Node {
            children,
            shaping: Some(shaping),
            ..node
        });
        Ok(fields)
    }

    fn node(
        &mut self,
        path: String,
        parent: Option<usize>,
        (above, table): (&Related, &Related),
        link: &Link,
        span: &Span,
    ) -> Result<Node> {
        let hidden = || {
            span.error(
                "the publication leaves out a column of this link".to_owned(),
                Some("publish it".into()),
            )
        };
        let (own, theirs) = table
            .fields(&link.own)
            .zip(above.fields(&link.above))
            .ok_or_else(hidden)?;
        for (table, columns) in [(table, &link.own), (above, &link.above)] {
            if !table.has_index(columns) {
                let (name, list) = (&table.schema.origin, sql_list(columns.iter()));
                let message = format!(
                    "no index of `{name}` starts with a column of the link ({}), so each change has the table scanned",
                    columns.join(", ")
                );
                let help = format!("run `CREATE INDEX ON {} ({list})`", quoted(name));
                self.findings
                    .push(Topic::Embeds.warning(Error::failed(message).with_help(help)));
            }
        }
        let fields = &table.schema.fields;
        let identity = Vec::from_iter((0..fields.len()).filter(|it| fields[*it].in_identity));
        let listed_by = (!own.iter().all(|it| identity.contains(it)) && !identity.is_empty())
            .then_some(identity);
        if let Some(identity) = &listed_by {
            self.findings
                .push(Topic::Embeds.warning(search_warning(table, identity, link)));
        }
        check_link((above, &theirs), (table, &own), span)?;
        let _ = write!(
            self.signature,
            "{path} {} {} {listed_by:?} ",
            table.oid,
            link.spelled()
        );
        let used = own
            .iter()
            .chain(&table.schema.key)
            .chain(listed_by.iter().flatten())
            .copied()
            .collect();
        Ok(Node {
            path,
            parent,
            children: Vec::new(),
            oid: table.oid,
            schema: table.schema.clone(),
            is_indexed: table.has_index(&link.own),
            own,
            above: theirs,
            used,
            listed_by,
            shaping: None,
        })
    }
}

fn check_link(
    (above, theirs): (&Related, &[usize]),
    (table, own): (&Related, &[usize]),
    span: &Span,
) -> Result<()> {
    let (name, fields) = (&table.schema.origin, &table.schema.fields);
    let refuse = |message: String, help: &str| Err(span.error(message, Some(help.into())));
    for (own, theirs) in own.iter().zip(theirs) {
        let (own, theirs) = (&fields[*own], &above.schema.fields[*theirs]);
        if !are_comparable(&own.kind, &theirs.kind) {
            let message = format!(
                "`{}` of `{name}` and `{}` of `{}` have types that cannot be compared",
                own.name, theirs.name, above.schema.origin
            );
            return refuse(message, "pair other columns in `on`");
        }
        if own.generated && !own.in_identity {
            let message = format!(
                "the link column `{}` of `{name}` is generated, so its changes do not say what it holds",
                own.name
            );
            return refuse(
                message,
                "link by an ordinary column, which a trigger may fill",
            );
        }
    }
    if table.has_identity && !fields.iter().any(|it| it.in_identity) {
        let help = format!(
            "give it a primary key, or run `ALTER TABLE {} REPLICA IDENTITY FULL`, also on each partition",
            quoted(name)
        );
        return refuse(
            format!("the partitions of `{name}` have no replica identity in common with it"),
            &help,
        );
    }
    Ok(())
}

/// A hash of a short key is soon undone. A serial number is no secret.
fn lists_hidden_key(node: &Node) -> bool {
    node.listed_by.iter().flatten().any(|place| {
        let Field { name, kind, .. } = &node.schema.fields[*place];
        let is_whole = matches!(kind, FieldType::Int16 | FieldType::Int32 | FieldType::Int64);
        node.hides(*place) && !(is_whole && (name == "id" || name.ends_with("_id")))
    })
}

/// Keeps the links that fit, if there are any.
fn prefer(links: &mut Vec<Link>, fits: impl Fn(&Link) -> bool) {
    if links.iter().any(&fits) {
        links.retain(fits);
    }
}

fn sql_list<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(names.map(|it| escape_identifier(it))).join(", ")
}

fn search_warning(table: &Related, identity: &[usize], link: &Link) -> Error {
    let (name, quoted) = (&table.schema.origin, quoted(&table.schema.origin));
    let kept = identity.iter().map(|it| &table.schema.fields[*it].name);
    let columns = sql_list(kept.filter(|it| !link.own.contains(it)).chain(&link.own));
    let index = escape_identifier(&format!(
        "{}_identity",
        name.table.as_deref().unwrap_or_default()
    ));
    Error::failed(format!(
        "the replica identity of `{name}` lacks ({}), so its updates and deletes search the index for their documents",
        link.own.join(", ")
    ))
    .with_help(format!(
        "that is right as it is. If those columns are NOT NULL, this is cheaper: \
         `CREATE UNIQUE INDEX {index} ON {quoted} ({columns}); ALTER TABLE {quoted} REPLICA IDENTITY USING INDEX {index}`"
    ))
}

fn built(name: &str, kind: FieldType) -> Field {
    Field {
        name: name.to_owned(),
        kind: FieldType::Built(kind.into()),
        in_identity: false,
        generated: false,
    }
}

fn shape(embed: &EmbedSettings, table: &Related, plan: Plan, is_unique: bool) -> Result<Shaping> {
    let (name, members) = (&embed.name, plan.members());
    let mut is_list = embed.many.unwrap_or(!is_unique) && embed.aggregate.is_none();
    let order = embed
        .order_by
        .iter()
        .map(|(column, is_descending)| Ok((table.field(column)?, *is_descending)));
    let mut order: Vec<_> = order.collect::<Result<_>>()?;
    let (yields, kind) = match (&embed.aggregate, &embed.pluck) {
        (Some((aggregate, Some(column))), _) => {
            let field = table.field(column)?;
            let kind = table.schema.fields[field].kind.clone();
            if let Aggregate::Min | Aggregate::Max = aggregate {
                order.push((field, *aggregate == Aggregate::Max));
                (Yield::Column(field), kind)
            } else {
                let no_number = || {
                    column.span.error(
                        format!("`{}` is not a number", column.text),
                        Some("choose another column in `of`".into()),
                    )
                };
                (
                    Yield::Total(*aggregate, Some(field)),
                    total_type(*aggregate, kind).ok_or_else(no_number)?,
                )
            }
        }
        (Some(_), _) => (Yield::Total(Aggregate::Count, None), FieldType::Int64),
        (None, Some(pluck)) => {
            let place = members
                .iter()
                .position(|(it, _)| *it == pluck.text)
                .ok_or_else(|| {
                    let names = Vec::from_iter(members.iter().map(|(it, _)| it.as_str()));
                    pluck.span.error(
                        format!("the embed has no field `{}`", pluck.text),
                        Some(one_of(&pluck.text, "fields", &names)),
                    )
                })?;
            (Yield::Member(place), members[place].1.clone())
        }
        (None, None) if embed.flatten && is_list => {
            let message = format!(
                "several rows of `{}` can match, and `flatten` needs one",
                table.schema.origin
            );
            return Err(name.span.error(
                message,
                Some("set `many = false`, and choose the row with `order_by`".into()),
            ));
        }
        (None, None) => (
            if embed.flatten {
                Yield::Members
            } else {
                Yield::Object
            },
            FieldType::Composite(members.clone()),
        ),
    };
    is_list &= yields != Yield::Members;
    let fields = match (yields, is_list) {
        (Yield::Members, _) => members
            .into_iter()
            .map(|(name, kind)| built(&name, kind))
            .collect(),
        (_, true) => vec![built(
            &name.text,
            FieldType::Array {
                element: kind.into(),
                delimiter: b',',
            },
        )],
        (_, false) => vec![built(&name.text, kind)],
    };
    let is_total = matches!(yields, Yield::Total(..));
    if is_unique || is_total {
        order.clear();
    } else {
        // Without a key, only rows that give the same value may tie.
        let ties = if table.schema.key.is_empty() {
            plan.whole_fields().to_vec()
        } else {
            table.schema.key.clone()
        };
        order.extend(
            ties.into_iter()
                .filter(|it| *it < table.schema.fields.len())
                .map(|it| (it, false)),
        );
    }
    let limit = if is_list || is_total || is_unique {
        embed.limit.map(|it| it as usize)
    } else {
        Some(1)
    };
    Ok(Shaping {
        settings: embed.clone(),
        plan,
        order,
        limit,
        is_list,
        yields,
        fields,
    })
}

/// As Postgres has it.
fn total_type(aggregate: Aggregate, kind: FieldType) -> Option<FieldType> {
    use FieldType::*;
    Some(match (aggregate, kind) {
        (Aggregate::Sum, Int16 | Int32) => Int64,
        (_, Int16 | Int32 | Int64 | Decimal(_)) => Decimal(None),
        (Aggregate::Avg, Float32) | (_, Float64) => Float64,
        (Aggregate::Sum, kind @ (Float32 | Money { .. })) => kind,
        _ => return None,
    })
}

impl Shaping {
    fn used(&self) -> Vec<usize> {
        let yielded = match self.yields {
            Yield::Object | Yield::Members => self.plan.whole_fields().to_vec(),
            Yield::Member(place) => self.plan.member_fields(place),
            Yield::Column(field) | Yield::Total(_, Some(field)) => vec![field],
            Yield::Total(_, None) => Vec::new(),
        };
        let order = self.order.iter().map(|(field, _)| *field);
        yielded
            .into_iter()
            .chain(order)
            .chain(self.plan.deciding_fields())
            .collect()
    }
}

/// What a route may not do with its embeds.
fn root_findings(route: &Arc<Route>, embeds: &Embeds) -> Vec<Finding> {
    let (settings, width) = (&route.settings, embeds.root.1.fields.len());
    let plan = Plan::new(route.clone(), embeds.widen(&embeds.root.1), None);
    let mut problems = Vec::new();
    if plan.address.id_fields.iter().any(|it| *it >= width) {
        let help = "make the id of the table's own columns".to_owned();
        problems.push(
            settings
                .span_of("id")
                .error("`id` reads an embed".to_owned(), Some(help)),
        );
    }
    if route.hides(LISTING_FIELD)
        || settings
            .fields
            .iter()
            .any(|it| it.name.text == LISTING_FIELD)
    {
        let message =
            format!("`{LISTING_FIELD}` is how changes find their documents, so it stays as it is");
        problems.push(settings.span.error(
            message,
            Some("take it out of `exclude` and `fields`".into()),
        ));
    }
    let named = plan.schema.names().filter(|it| *it == LISTING_FIELD);
    if embeds.has_listing() && named.count() > 1 {
        let message = format!("walroute needs the name `{LISTING_FIELD}` for a field of its own");
        problems.push(settings.span.error(
            message,
            Some("give the embed or the column another name".into()),
        ));
    }
    let hides_key = plan.lookup_names().iter().any(|it| route.hides(it));
    let mut place = width;
    for &top in &embeds.top {
        let end = embeds
            .top
            .iter()
            .copied()
            .find(|it| *it > top)
            .unwrap_or(embeds.nodes.len());
        let subtree = &embeds.nodes[top..end];
        let count = subtree
            .iter()
            .find_map(|it| it.shaping.as_ref())
            .map_or(0, |it| it.fields.len());
        let decides = plan
            .deciding_fields()
            .iter()
            .any(|it| (place..place + count).contains(it));
        place += count;
        for node in subtree
            .iter()
            .filter(|it| it.listed_by.is_some() && (decides || hides_key || lists_hidden_key(it)))
        {
            let table = &node.schema.origin;
            let why = match decides {
                true => {
                    "decides by those rows whether there is a document, so there may be none to find"
                }
                false => "withholds a key by which the document would have to be found",
            };
            let message = format!(
                "a change to `{table}` does not say which document it concerns, and route `{}` {why}",
                route.name()
            );
            let help = format!(
                "run `ALTER TABLE {} REPLICA IDENTITY FULL`, also on each partition if it has any",
                quoted(table)
            );
            problems.push(Error::failed(message).with_help(help));
        }
    }
    problems
        .into_iter()
        .map(|it| Topic::Embeds.problem(it))
        .collect()
}
