//! One attempt at a bulk request, and a verdict on each of its actions.

mod encode;
mod items;
mod settle;

use bytes::Bytes;
use http::Method;

use self::items::Outcome;
use super::client::{Client, Failure, garbled};
use super::refusal::{Refusal, Remedy};
use super::transport::{Reply, Request};
use crate::Error;

#[derive(Debug)]
pub enum BulkReply {
    /// One for each action, in order.
    Items(Vec<Verdict>),
    /// Any of the actions may have been applied, or may still be.
    Retry(Error),
    /// As `Retry`, but one of several actions may be the cause.
    Ambiguous(Error),
    TooLarge,
    /// Nothing was applied, because of an action that the reply does not name.
    Refused(Rejection),
    Stop(Error),
}

#[derive(Clone, Debug)]
pub enum Verdict {
    Applied,
    /// A delete found no document, or no index.
    Absent,
    Conflict(Box<Rejection>),
    Retry(Box<Error>),
    /// A retry, which becomes this rejection if the record proves to be the cause.
    Ambiguous(Box<(Error, Rejection)>),
    Rejected(Box<Rejection>),
    /// The set-up is at fault, not the record.
    Stop(Box<Error>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    pub status: u16,
    /// The error's type alone, which is safe to log.
    pub kind: String,
    /// With its causes. It may quote the row, so it belongs in a dead letter and not in a log.
    pub reason: String,
}

impl Verdict {
    pub fn is_undecided(&self) -> bool {
        matches!(self, Self::Retry(_) | Self::Ambiguous(_))
    }
}

impl Rejection {
    /// Two requests that bring one new field, as `1` and as `1.5`, each propose a type for it. The
    /// loser is refused, though the winner's mapping may well take its document.
    pub fn may_be_mapping_race(&self) -> bool {
        self.kind == "illegal_argument_exception"
            && self.reason.contains("cannot be changed from type")
    }
}

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self {
            status: refusal.status,
            kind: refusal.kind().to_owned(),
            reason: refusal.in_full(),
        }
    }
}

impl Client {
    /// Sends `count` encoded actions, once.
    pub async fn bulk(&self, body: Bytes, count: usize, lane: Option<usize>) -> BulkReply {
        let mut request = bulk_request(body);
        for (key, value) in self
            .bulk_params
            .iter()
            .filter(|(key, _)| key != "filter_path")
        {
            request = request.query(key, value);
        }
        request.lane = lane;
        self.send_bulk(&request, count).await
    }

    async fn send_bulk(&self, request: &Request, count: usize) -> BulkReply {
        let reply = self.reach(request).await;
        if let Ok(reply @ Reply { status: 500, .. }) = &reply
            && let refusal = Refusal::of_reply(reply.status, &reply.body)
            && refusal.is_ambiguous()
        {
            return match count {
                1 => BulkReply::Items(vec![self.verdict(refusal)]),
                _ => BulkReply::Ambiguous(Error::unavailable(refusal.summary())),
            };
        }
        let body = match reply.and_then(|reply| self.body_of(reply)) {
            Ok(body) => body,
            Err(Failure::Retry(error)) => return BulkReply::Retry(error),
            Err(Failure::Stop(error)) => return BulkReply::Stop(error),
            Err(Failure::Refused(refusal)) => {
                return match refusal.remedy() {
                    Remedy::Split => BulkReply::TooLarge,
                    Remedy::Reject => BulkReply::Refused(refusal.into()),
                    Remedy::Stop(fix) => {
                        BulkReply::Stop(Error::failed(refusal.summary()).with_help(fix))
                    }
                    _ => BulkReply::Retry(Error::unavailable(refusal.summary())),
                };
            }
        };
        let Some(items) = items::parse(&body, count) else {
            return BulkReply::Retry(garbled());
        };
        let mut verdicts = Vec::with_capacity(count);
        for item in items {
            verdicts.push(match item.outcome() {
                Outcome::Applied => Verdict::Applied,
                Outcome::Absent => Verdict::Absent,
                // A shard's node refuses all of its share of the request for the size of that share.
                Outcome::Refused(it) if it.remedy() == Remedy::Split => return BulkReply::TooLarge,
                Outcome::Refused(refusal) => self.verdict(refusal),
            });
        }
        if !verdicts.iter().any(Verdict::is_undecided) {
            self.note_success();
        }
        BulkReply::Items(verdicts)
    }

    fn verdict(&self, refusal: Refusal) -> Verdict {
        if refusal.is_model_away() {
            return Verdict::Retry(Error::unavailable(refusal.summary()).into());
        }
        if refusal.is_ambiguous() {
            let cause = Error::unavailable(refusal.summary());
            return Verdict::Ambiguous(Box::new((cause, refusal.into())));
        }
        match self.failure(refusal, Refusal::denial) {
            Failure::Retry(error) => Verdict::Retry(error.into()),
            Failure::Stop(error) => Verdict::Stop(error.into()),
            Failure::Refused(refusal) => match refusal.remedy() {
                Remedy::Conflict => Verdict::Conflict(Box::new(refusal.into())),
                Remedy::Stop(fix) => {
                    Verdict::Stop(Error::failed(refusal.summary()).with_help(fix).into())
                }
                _ => Verdict::Rejected(Box::new(refusal.into())),
            },
        }
    }
}

fn bulk_request(body: Bytes) -> Request {
    Request::new(Method::POST, ["_bulk"])
        .query("filter_path", items::FILTER)
        .ndjson(body)
}
