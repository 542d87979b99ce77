//! A body in the form that is sent: compressed first, so that the signature covers those bytes.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue};
use ring::digest::{SHA256, digest};

use super::Body;
use crate::error::{Error, Result};

/// Compressing or hashing more than this would hold up the other lanes and the stream.
const INLINE_LIMIT: usize = 64 * 1024;

pub(super) struct Payload {
    pub bytes: Option<Bytes>,
    /// In hex; empty unless it was asked for.
    pub sha256: String,
    media_type: &'static str,
    gzipped: bool,
}

impl Payload {
    pub async fn prepare(body: Option<&Body>, gzip: bool, hash: bool) -> Result<Self> {
        let (bytes, media_type, gzipped) = match body {
            None => (None, "application/json", false),
            Some(Body::Json(bytes)) => (Some(bytes.clone()), "application/json", false),
            Some(Body::Ndjson(bytes)) => (Some(bytes.clone()), "application/x-ndjson", gzip),
        };
        let is_slow = (gzipped || hash) && bytes.as_ref().is_some_and(|b| b.len() > INLINE_LIMIT);
        let encode = move || {
            let bytes = bytes.map(|bytes| if gzipped { compress(&bytes) } else { bytes });
            let sha256 = if hash {
                hex::encode(digest(&SHA256, bytes.as_deref().unwrap_or_default()))
            } else {
                String::new()
            };
            Self {
                bytes,
                sha256,
                media_type,
                gzipped,
            }
        };
        if !is_slow {
            return Ok(encode());
        }
        tokio::task::spawn_blocking(encode)
            .await
            .map_err(|cause| Error::failed("cannot prepare a request's body").because(&cause))
    }

    pub fn describe_in(&self, headers: &mut HeaderMap) {
        if self.bytes.is_some() {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(self.media_type));
        }
        if self.gzipped {
            headers.insert(CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
    }
}

fn compress(bytes: &[u8]) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::with_capacity(bytes.len() / 4), Compression::fast());
    let compressed = encoder.write_all(bytes).and_then(|()| encoder.finish());
    compressed.expect("writing to memory cannot fail").into()
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[tokio::test]
    async fn the_hash_covers_the_compressed_bytes_at_any_size() {
        for lines in [1, INLINE_LIMIT] {
            let text = "{}\n".repeat(lines);
            let body = Body::Ndjson(text.clone().into());
            let payload = Payload::prepare(Some(&body), true, true).await.unwrap();
            let sent = payload.bytes.unwrap();
            assert_eq!(payload.sha256, hex::encode(digest(&SHA256, &sent)));
            let mut restored = String::new();
            flate2::read::GzDecoder::new(&sent[..])
                .read_to_string(&mut restored)
                .unwrap();
            assert_eq!(restored, text);
        }
    }

    #[tokio::test]
    async fn an_uncompressed_body_is_not_copied() {
        let bytes = Bytes::from(vec![b'\n'; 2 * INLINE_LIMIT]);
        let body = Body::Ndjson(bytes.clone());
        let payload = Payload::prepare(Some(&body), false, true).await.unwrap();
        assert_eq!(payload.bytes.unwrap().as_ptr(), bytes.as_ptr());
    }
}
