//! HTTP requests and replies: reading, sending and writing them, and the actions in a bulk body.

use std::io::{self, BufRead, Read};
use std::sync::LazyLock;

use serde_json::Value;

use super::block_on;
use super::wait::DEADLINE;

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    /// The path and the query, as sent.
    pub target: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    /// As sent, so perhaps compressed.
    pub body: Vec<u8>,
}

#[derive(Debug, Clone)]
pub struct Reply {
    pub status: u16,
    pub body: String,
}

#[derive(Debug, Clone)]
pub struct BulkAction {
    /// `index`, `create`, `update` or `delete`.
    pub operation: String,
    /// The inside of the action line: `_index`, `_id`, `routing`, `version` and so on.
    pub properties: Value,
    /// The action line and the document line, if it has one, as sent.
    pub lines: String,
}

impl BulkAction {
    pub fn index(&self) -> &str {
        self.properties["_index"].as_str().unwrap_or_default()
    }

    pub fn id(&self) -> &str {
        self.properties["_id"].as_str().unwrap_or_default()
    }
}

impl Request {
    /// Fails at the end of the connection too.
    pub fn read(connection: &mut impl BufRead) -> io::Result<Self> {
        let mut head = Vec::new();
        loop {
            let line = connection.lines().next();
            match line.ok_or(io::ErrorKind::UnexpectedEof)?? {
                line if line.is_empty() => break,
                line => head.push(line),
            }
        }
        let mut words = head.first().ok_or(io::ErrorKind::InvalidData)?.split(' ');
        let headers = head[1..].iter().filter_map(|line| line.split_once(':'));
        let mut request = Self {
            method: words.next().unwrap_or_default().to_owned(),
            target: words.next().unwrap_or_default().to_owned(),
            headers: headers
                .map(|(name, value)| (name.to_lowercase(), value.trim().to_owned()))
                .collect(),
            body: Vec::new(),
        };
        let length = request.header("content-length").unwrap_or("0");
        request.body = vec![0; length.parse().map_err(io::Error::other)?];
        connection.read_exact(&mut request.body)?;
        Ok(request)
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(known, _)| known == name)?;
        Some(value)
    }

    /// The body, decompressed.
    pub fn text(&self) -> String {
        let mut body: Box<dyn Read> = match self.header("content-encoding") {
            Some("gzip") => Box::new(flate2::read::GzDecoder::new(&self.body[..])),
            _ => Box::new(&self.body[..]),
        };
        io::read_to_string(&mut body).unwrap()
    }

    pub fn is_bulk(&self) -> bool {
        self.path().ends_with("/_bulk")
    }

    /// Empty unless this is a bulk request.
    pub fn actions(&self) -> Vec<BulkAction> {
        if !self.is_bulk() {
            return Vec::new();
        }
        let text = self.text();
        let mut lines = text.split_inclusive('\n');
        let mut actions = Vec::new();
        while let Some(line) = lines.next() {
            let action: serde_json::Map<_, _> = serde_json::from_str(line).unwrap();
            let (operation, properties) = action.into_iter().next().unwrap();
            let document = match operation.as_str() {
                "delete" => "",
                _ => lines.next().unwrap(),
            };
            actions.push(BulkAction {
                operation,
                properties,
                lines: [line, document].concat(),
            });
        }
        actions
    }

    /// Sends it to the server at `url`, with the headers that describe its body and no others.
    pub fn send(&self, url: &str) -> Result<Reply, String> {
        static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
            let builder = reqwest::Client::builder().no_proxy().timeout(DEADLINE);
            // A pooled connection would be dead after a server's restart.
            builder.pool_max_idle_per_host(0).build().unwrap()
        });
        let url = format!("{url}{}", self.target);
        let mut request = CLIENT.request(self.method.parse().unwrap(), url);
        for name in ["content-type", "content-encoding"] {
            if let Some(value) = self.header(name) {
                request = request.header(name, value);
            }
        }
        let reply = block_on(async {
            let response = request.body(self.body.clone()).send().await?;
            Ok(Reply {
                status: response.status().as_u16(),
                body: response.text().await?,
            })
        });
        reply.map_err(|error: reqwest::Error| format!("{error:?}"))
    }
}

impl Reply {
    /// Null when the body is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }

    /// The bytes that answer `request`.
    pub fn encode(&self, request: &Request) -> Vec<u8> {
        let body = match request.method.as_str() {
            "HEAD" => "",
            _ => &self.body,
        };
        let head = format!(
            "HTTP/1.1 {} Reply\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
            self.status,
            body.len()
        );
        [head.as_bytes(), body.as_bytes()].concat()
    }
}
