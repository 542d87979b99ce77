//! `dead-letters --retry`: each letter is written again, and removed only once that has worked.
//!
//! A letter from Postgres only names its row. What is written is the row as it is now, so a retry
//! never overwrites a newer document or revives a deleted one.

mod records;

use std::collections::BTreeSet;

use foldhash::HashSet;
use indexmap::IndexMap;
use serde::Serialize;

use super::audit::{Audit, Key};
use crate::Result;
use crate::config::{Config, Mode};
use crate::delivery::{Cause, DeadLetter, DeadLetters};
use crate::engine::RepairFailure;
use crate::record::{OPERATION_HEADER, Operation};
use crate::runtime::Monitor;

#[derive(Debug, Default, Serialize)]
pub struct Retried {
    pub mended: u64,
    pub remaining: u64,
}

enum RetryOutcome {
    /// There is nothing to try, so the letter stays as it is.
    Untried,
    Mended,
    Failed(RepairFailure),
}

pub async fn retry(config: &Config) -> Result<Retried> {
    let client = crate::delivery::connect(config).await?;
    let store = DeadLetters::new(&config.dead_letters.place, &client);
    let mut resender = records::Resender::new(config, client);
    let mut audit = None;
    let mut retried = Retried {
        mended: retry_without_keys(config, &store).await?,
        remaining: 0,
    };
    let mut settled = HashSet::default();
    let mut reading = store.read().await?;
    while let Some(page) = reading.next_page().await? {
        let mut letters = page
            .iter()
            .map(|stored| DeadLetter::parse(&stored.json))
            .collect::<Result<Vec<_>>>()?;
        let mut fates: Vec<RetryOutcome> = letters.iter().map(|_| RetryOutcome::Untried).collect();
        if letters.iter().any(|letter| letter.error.table.is_some()) {
            let audit = match &mut audit {
                Some(audit) => audit,
                unconnected => unconnected.insert(Audit::connect(config).await?),
            };
            retry_rows(audit, &mut resender, &letters, &mut fates).await?;
        }
        resender.lines(&letters, &mut fates).await?;

        let mut rewritten = Vec::new();
        for ((stored, letter), fate) in page.into_iter().zip(&mut letters).zip(fates) {
            *if matches!(fate, RetryOutcome::Mended) {
                &mut retried.mended
            } else {
                &mut retried.remaining
            } += 1;
            match fate {
                RetryOutcome::Mended => drop(settled.insert(stored.id)),
                RetryOutcome::Failed(RepairFailure {
                    stage,
                    reason,
                    status,
                }) if reason != letter.error.reason => {
                    letter.error = Cause {
                        stage,
                        reason,
                        status,
                        ..letter.error.clone()
                    };
                    // An index replaces the letter in place; a file gets a new line.
                    settled.extend((stored.id != letter.id()).then_some(stored.id));
                    rewritten.push(&*letter);
                }
                RetryOutcome::Failed(_) | RetryOutcome::Untried => {}
            }
        }
        store.put(rewritten).await?;
    }
    store.remove(settled).await?;
    Ok(retried)
}

/// No request may name a withheld key, so the whole route is written again, and the pipeline removes
/// the letters of the rows that now succeed. Returns how many those were.
async fn retry_without_keys(config: &Config, store: &DeadLetters) -> Result<u64> {
    let (mut routes, mut before) = (BTreeSet::new(), 0u64);
    let mut reading = store.read().await?;
    while let Some(page) = reading.next_page().await? {
        before += page.len() as u64;
        for stored in page {
            let cause = DeadLetter::parse(&stored.json)?.error;
            routes.extend(cause.route.filter(|_| cause.withholds_key));
        }
    }
    let routes = config
        .routes
        .iter()
        .filter(|it| routes.contains(&it.name) && it.mode != Some(Mode::Append));
    let routes = Vec::from_iter(routes.map(|it| it.name.clone()));
    if routes.is_empty() {
        return Ok(0);
    }
    super::backfill(config, routes, &Monitor::new(config)).await?;
    Ok(before.saturating_sub(store.count().await?))
}

async fn retry_rows(
    audit: &mut Audit<'_>,
    resender: &mut records::Resender<'_>,
    letters: &[DeadLetter],
    fates: &mut [RetryOutcome],
) -> Result<()> {
    let mut groups: IndexMap<_, Vec<usize>> = IndexMap::new();
    for (
        place,
        Cause {
            route, table, key, ..
        },
    ) in letters.iter().map(|letter| &letter.error).enumerate()
    {
        if let (Some(route), Some(table)) = (route, table) {
            groups
                .entry((route, table, Vec::from_iter(key.keys().cloned())))
                .or_default()
                .push(place);
        }
    }
    for ((route, table, by), mut places) in groups {
        let Some(table) = audit
            .tables
            .iter()
            .find(|it| it.schema.origin.to_string() == *table)
            .cloned()
        else {
            continue;
        };
        let Some(plan) = audit
            .router
            .plans(&table.schema)
            .iter()
            .find(|it| it.route.name() == route)
            .cloned()
        else {
            continue;
        };
        if plan.route.mode == Mode::Append {
            resender
                .history(&mut audit.router, &plan, letters, &places, fates)
                .await?;
            continue;
        }
        // A truncate has no row, and only a mirror has surely removed a deleted row's document.
        let is_delete = |letter: &DeadLetter| {
            letter
                .headers
                .get(OPERATION_HEADER)
                .and_then(|it| Operation::parse(it))
                == Some(Operation::Delete)
        };
        places.retain(|place| {
            !by.is_empty()
                && !letters[*place].error.withholds_key
                && (plan.route.is_versioned() || !is_delete(&letters[*place]))
        });

        let mut by_key: IndexMap<Key, Vec<usize>> = IndexMap::new();
        places.into_iter().for_each(|place| {
            by_key
                .entry(letters[place].error.key.values().cloned().collect())
                .or_default()
                .push(place)
        });
        if by_key.is_empty() {
            continue;
        }
        let outcomes = audit
            .repair(&plan, &by, &Vec::from_iter(by_key.keys()))
            .await?;
        for (places, outcome) in by_key.values().zip(outcomes) {
            places.iter().for_each(|place| {
                fates[*place] = outcome
                    .clone()
                    .map_or(RetryOutcome::Mended, RetryOutcome::Failed)
            });
        }
    }
    Ok(())
}
