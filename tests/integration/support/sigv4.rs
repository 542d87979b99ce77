//! AWS Signature Version 4 from the server's side, sharing no code with the library that signs.

use chrono::{DateTime, NaiveDateTime, Utc};
use ring::{digest, hmac};

use super::Request;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";

/// What a request's `Authorization` and `X-Amz-Date` headers claim.
pub struct Signature {
    pub key_id: String,
    pub region: String,
    pub service: String,
    pub time: DateTime<Utc>,
    pub headers: Vec<String>,
    hex: String,
}

impl Signature {
    pub fn of(request: &Request) -> Option<Self> {
        let fields = request.header("authorization")?.strip_prefix(ALGORITHM)?;
        let field = |name| {
            fields
                .split(',')
                .find_map(|field| field.trim().strip_prefix(name))
        };
        let scope: Vec<_> = field("Credential=")?.split('/').collect();
        let [key_id, day, region, service, "aws4_request"] = scope[..] else {
            return None;
        };
        let time = request
            .header("x-amz-date")
            .filter(|time| time.starts_with(day))?;
        Some(Self {
            key_id: key_id.to_owned(),
            region: region.to_owned(),
            service: service.to_owned(),
            time: NaiveDateTime::parse_from_str(time, "%Y%m%dT%H%M%SZ")
                .ok()?
                .and_utc(),
            headers: field("SignedHeaders=")?
                .split(';')
                .map(str::to_owned)
                .collect(),
            hex: field("Signature=")?.to_owned(),
        })
    }

    /// Over the bytes that arrived, whatever hash the request claims for them.
    pub fn canonical_request(&self, request: &Request) -> String {
        // Every service but S3 escapes the path a second time.
        let path: Vec<_> = request
            .path()
            .split('/')
            .map(|segment| escape(segment.as_bytes()))
            .collect();
        let query = request
            .target
            .split_once('?')
            .map_or("", |(_, query)| query);
        let mut pairs: Vec<_> = query
            .split_terminator('&')
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
            .map(|(name, value)| (escape(&unescape(name)), escape(&unescape(value))))
            .collect();
        pairs.sort();
        let pairs: Vec<_> = pairs
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect();
        let header = |name: &String| {
            let words: Vec<_> = request
                .header(name)
                .unwrap_or_default()
                .split_whitespace()
                .collect();
            format!("{name}:{}\n", words.join(" "))
        };
        [
            request.method.clone(),
            path.join("/"),
            pairs.join("&"),
            self.headers.iter().map(header).collect(),
            self.headers.join(";"),
            sha256(&request.body),
        ]
        .join("\n")
    }

    pub fn is_made_with(&self, secret: &str, request: &Request) -> bool {
        let day = self.time.format("%Y%m%d").to_string();
        let scope = [&day, &self.region, &self.service, "aws4_request"];
        let text = format!(
            "{ALGORITHM}\n{}\n{}\n{}",
            self.time.format("%Y%m%dT%H%M%SZ"),
            scope.join("/"),
            sha256(self.canonical_request(request).as_bytes())
        );
        let steps = scope.into_iter().chain([text.as_str()]);
        let signature = steps.fold(format!("AWS4{secret}").into_bytes(), |key, step| {
            let key = hmac::Key::new(hmac::HMAC_SHA256, &key);
            hmac::sign(&key, step.as_bytes()).as_ref().to_vec()
        });
        hex::encode(signature) == self.hex
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, bytes))
}

fn escape(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    bytes.iter().map(escape).collect()
}

fn unescape(text: &str) -> Vec<u8> {
    percent_encoding::percent_decode_str(text).collect()
}
