//! AWS Signature Version 4, made afresh for each attempt.

mod cache;
mod source;

use std::time::SystemTime;

use aws_sigv4::http_request::{
    PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use http::header::HOST;
use http::{HeaderMap, HeaderValue, Method};

use self::cache::CredentialsCache;
use self::source::Source;
use crate::config::AwsSettings;
use crate::error::{Error, Result};

pub(super) struct Signer {
    credentials: CredentialsCache,
    region: String,
    service: &'static str,
}

impl Signer {
    pub async fn new(settings: &AwsSettings) -> Result<Self> {
        let source = Source::new(settings).await?;
        Ok(Self {
            region: source.region().to_owned(),
            credentials: CredentialsCache::new(source),
            service: settings.service,
        })
    }

    pub fn region(&self) -> &str {
        &self.region
    }

    pub fn forget_credentials(&self) {
        self.credentials.forget();
    }

    /// Signs `Host` (the URL's, unless `headers` has one) and the `x-amz-` headers, and no others:
    /// proxies rewrite those, and Serverless refuses a signed `Content-Length`.
    pub async fn sign(
        &self,
        method: &Method,
        url: &str,
        headers: &mut HeaderMap,
        body_sha256: &str,
    ) -> Result<()> {
        let identity = self.credentials.get().await?.into();
        let mut settings = SigningSettings::default();
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let params = SigningParams::builder()
            .identity(&identity)
            .region(&self.region)
            .name(self.service)
            .time(SystemTime::now())
            .settings(settings)
            .build()
            .map_err(unsignable)?;
        let signed = headers
            .iter()
            .filter(|(name, _)| *name == HOST || name.as_str().starts_with("x-amz-"))
            .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let body = SignableBody::Precomputed(body_sha256.to_owned());
        let request =
            SignableRequest::new(method.as_str(), url, signed, body).map_err(unsignable)?;
        let (instructions, _) = sign(request, &params.into())
            .map_err(unsignable)?
            .into_parts();
        for header in instructions.into_parts().0 {
            let mut value = HeaderValue::from_str(header.value()).map_err(unsignable)?;
            value.set_sensitive(true);
            headers.insert(header.name(), value);
        }
        Ok(())
    }
}

fn unsignable(cause: impl std::error::Error + 'static) -> Error {
    Error::failed("cannot sign a request for AWS")
        .because(&cause)
        .with_help("check the credentials and the region for stray characters")
}

/// When AWS refuses a signature it goes on to quote the request, session token included.
pub(super) fn without_echoed_request(message: &str) -> &str {
    let lowercase = message.to_ascii_lowercase();
    let starts = ["\n", "the canonical", "x-amz-security-token"].map(|mark| lowercase.find(mark));
    message[..starts.into_iter().flatten().min().unwrap_or(message.len())].trim_end()
}
