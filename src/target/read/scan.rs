//! Pages through all the documents of a scope.
//!
//! Asking for a scroll's next page moves it on, whether or not the reply arrives, so asking twice
//! would skip a page. After any doubt the scan starts again, and says so.

use http::Method;
use serde_json::{Value, json};

use super::Scope;
use super::hits::{Hit, IndexNames, Searched};
use crate::target::backoff::Backoff;
use crate::target::client::{Client, Failure};
use crate::target::transport::Request;
use crate::{Error, Result};

const PAGE_WITH_SOURCE: usize = 500;
const PAGE_OF_ADDRESSES: usize = 5000;
/// How long the caller may take over one page.
const KEEP_ALIVE: &str = "5m";

pub struct Scan {
    client: Client,
    index: String,
    body: Value,
    names: IndexNames,
    cursor: Cursor,
    /// Not reset by a good page, so that a scan which can never finish meets the limit.
    restarts: Backoff,
}

enum Cursor {
    Start,
    Scroll {
        id: String,
        remaining: u64,
    },
    /// Where there is no scroll: the last hit's sort values.
    After(Value),
    End,
}

impl Client {
    /// As of the last refresh, in no order. A missing index has no pages.
    pub fn scan(&self, scope: &Scope, with_source: bool) -> Scan {
        Scan::new(self, &scope.index, scope.query(None), with_source)
    }

    /// The documents that have one of the terms in a field, with only that field as their source.
    pub fn scan_by_terms(&self, scope: &Scope, field: &str, terms: &[String]) -> Scan {
        let query = scope.query(Some(json!({"terms": {field: terms}})));
        let mut scan = Scan::new(self, &scope.index, query, true);
        scan.body["_source"] = json!([field]);
        scan
    }
}

impl Scan {
    pub(super) fn new(client: &Client, index: &str, query: Value, with_source: bool) -> Self {
        let size = if with_source {
            PAGE_WITH_SOURCE
        } else {
            PAGE_OF_ADDRESSES
        };
        let sort = if client.dialect().scroll {
            json!(["_doc"])
        } else {
            json!(["_id", "_index"])
        };
        Self {
            client: client.clone(),
            index: index.to_owned(),
            body: json!({"query": query, "size": size, "sort": sort, "version": true, "_source": with_source}),
            names: IndexNames::new(&[index]),
            cursor: Cursor::Start,
            restarts: client.backoff(),
        }
    }

    pub(super) fn named_after(mut self, indices: &[&str]) -> Self {
        self.names = IndexNames::new(indices);
        self
    }

    pub(in crate::target) fn sorted_by(mut self, order: Value) -> Self {
        if let Some(sort) = self.body["sort"].as_array_mut() {
            sort.insert(0, order);
        }
        self
    }

    /// A scan that lost a reply begins again, so a document can come twice.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Hit>>> {
        let reply = match &self.cursor {
            Cursor::End => None,
            Cursor::Start | Cursor::After(_) => self.search().await?,
            Cursor::Scroll { id, .. } => match self.scroll(id).await? {
                Ok(reply) => Some(reply),
                Err(cause) => {
                    self.close().await;
                    self.cursor = Cursor::Start;
                    self.restarts.wait(&cause).await?;
                    self.search().await?
                }
            },
        };
        let mut hits = Vec::new();
        match reply {
            Some(reply) => {
                self.advance(&reply).await?;
                hits = self.names.hits(&self.client, reply.hits.hits).await?;
            }
            None => self.cursor = Cursor::End,
        }
        Ok(Some(hits).filter(|hits| !hits.is_empty()))
    }

    /// Ends the scan early. The cluster would otherwise keep its scroll for some minutes.
    pub async fn close(&mut self) {
        if let Cursor::Scroll { id, .. } = std::mem::replace(&mut self.cursor, Cursor::End) {
            let request = Request::new(Method::DELETE, ["_search", "scroll"])
                .json(&json!({"scroll_id": [id]}));
            // If this fails, the scroll expires.
            let _ = self.client.send(&request).await;
        }
    }

    async fn search(&mut self) -> Result<Option<Searched>> {
        if let Cursor::After(sort) = &self.cursor {
            self.body["search_after"] = sort.clone();
        }
        let dialect = self.client.dialect();
        let request = |list: &str| match dialect.search(list, &self.body) {
            request if dialect.scroll => request.query("scroll", KEEP_ALIVE),
            request => request,
        };
        let mut replies = self
            .client
            .ask_each(&[&self.index], "search", request)
            .await?;
        Ok(replies.pop().map(|(_, reply)| reply))
    }

    /// The inner error is a reason to start again.
    async fn scroll(&self, id: &str) -> Result<Result<Searched>> {
        let body = json!({"scroll": KEEP_ALIVE, "scroll_id": id});
        let request = Request::new(Method::POST, ["_search", "scroll"]).json(&body);
        match self.client.ask_once::<Searched>(&request).await {
            Ok(reply) if reply.hits.hits.is_empty() => Ok(Err(Error::unavailable(format!(
                "a scan of `{}` ended short",
                self.index
            )))),
            Ok(reply) => Ok(Ok(reply)),
            Err(Failure::Retry(cause)) => Ok(Err(cause)),
            Err(Failure::Refused(refusal)) => Ok(Err(Error::unavailable(refusal.summary()))),
            Err(Failure::Stop(error)) => Err(error),
        }
    }

    async fn advance(&mut self, reply: &Searched) -> Result<()> {
        let hits = &reply.hits.hits;
        if !self.client.dialect().scroll {
            let last = hits
                .last()
                .and_then(|hit| serde_json::to_value(hit.sort.as_ref()?).ok());
            self.cursor = last.map_or(Cursor::End, Cursor::After);
            return Ok(());
        }
        // Counting down from the total also catches a page that a proxy asked for twice.
        let expected = match self.cursor {
            Cursor::Scroll { remaining, .. } => Some(remaining),
            _ => reply.hits.total(),
        };
        let remaining = expected.map(|expected| expected.saturating_sub(hits.len() as u64));
        match (reply.scroll_id.clone(), remaining) {
            (Some(id), Some(remaining)) => self.cursor = Cursor::Scroll { id, remaining },
            (None, Some(0)) => {}
            _ => {
                return Err(Error::failed(format!(
                    "the cluster opened no scroll on `{}`",
                    self.index
                )));
            }
        }
        if remaining == Some(0) {
            self.close().await;
        }
        Ok(())
    }
}
