//! A request and its reply as the rest of the module sees them, whatever the node.

use std::fmt::Write;
use std::time::Duration;

use bytes::Bytes;
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::error::{Error, Result};

/// All but the unreserved characters of RFC 3986, which is also what SigV4 escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

#[derive(Clone)]
pub struct Request {
    pub method: Method,
    /// Segments as they are, not yet escaped.
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
    pub body: Option<Body>,
    /// Lanes spread over the nodes. Other requests go to the first node that is up.
    pub lane: Option<usize>,
}

#[derive(Clone)]
pub enum Body {
    Json(Bytes),
    /// A bulk body, the only kind that `compression` applies to.
    Ndjson(Bytes),
}

#[derive(Clone, Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Bytes,
    pub retry_after: Option<Duration>,
}

impl Request {
    pub fn new(method: Method, segments: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            method,
            path: segments
                .into_iter()
                .map(|segment| segment.as_ref().to_owned())
                .collect(),
            query: Vec::new(),
            body: None,
            lane: None,
        }
    }

    pub fn query(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.query.push((name.into(), value.to_string()));
        self
    }

    pub fn json(mut self, body: &impl serde::Serialize) -> Self {
        let text = serde_json::to_vec(body).unwrap_or_default();
        self.body = Some(Body::Json(text.into()));
        self
    }

    pub fn ndjson(mut self, body: Bytes) -> Self {
        self.body = Some(Body::Ndjson(body));
        self
    }

    /// The escaped path and query, relative to a node's URL.
    pub(super) fn resource(&self) -> Result<String> {
        let mut resource = String::with_capacity(128);
        for (position, segment) in self.path.iter().enumerate() {
            // URLs resolve these even when escaped, so the request would reach something else.
            if matches!(segment.as_str(), "" | "." | "..") {
                return Err(
                    Error::failed(format!("the name `{segment}` cannot be part of a URL"))
                        .with_help("use a name that is not empty, `.` or `..`"),
                );
            }
            if position > 0 {
                resource.push('/');
            }
            resource.extend(utf8_percent_encode(segment, ESCAPED));
        }
        for (position, (name, value)) in self.query.iter().enumerate() {
            let separator = if position == 0 { '?' } else { '&' };
            let [name, value] = [name, value].map(|text| utf8_percent_encode(text, ESCAPED));
            write!(resource, "{separator}{name}={value}").expect("a string takes any text");
        }
        Ok(resource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_text_stays_inside_its_segment_or_parameter() {
        let request = Request::new(Method::GET, ["a:b", "_doc", "x/../y?z#%+ é"])
            .query("routing", "1&op=2 +")
            .query("size", 10);
        assert_eq!(
            request.resource().unwrap(),
            "a%3Ab/_doc/x%2F..%2Fy%3Fz%23%25%2B%20%C3%A9?routing=1%26op%3D2%20%2B&size=10"
        );
    }

    #[test]
    fn a_segment_that_would_address_something_else_is_refused() {
        for id in ["", ".", ".."] {
            assert!(
                Request::new(Method::DELETE, ["orders", "_doc", id])
                    .resource()
                    .is_err()
            );
        }
    }
}
