//! The headers of a request: the defaults, the user's own, and the credentials.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use http::header::{ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::aws::Signer;
use super::denial::Scheme;
use super::payload::Payload;
use crate::config::{Auth, Secret, TargetSettings};
use crate::error::{Error, Result};

pub(super) struct Authenticator {
    /// What every request carries.
    fixed: HeaderMap,
    signer: Option<Signer>,
    scheme: Scheme,
    secrets: Vec<Secret>,
}

impl Authenticator {
    pub async fn new(settings: &TargetSettings) -> Result<Self> {
        // Compressing a short reply costs both ends more than it saves on a local network.
        let encoding = if settings.bulk.gzip {
            "gzip"
        } else {
            "identity"
        };
        let defaults = [
            (ACCEPT, "application/json"),
            (ACCEPT_ENCODING, encoding),
            (USER_AGENT, concat!("walroute/", env!("CARGO_PKG_VERSION"))),
        ];
        let mut this = Self {
            fixed: defaults
                .into_iter()
                .map(|(name, value)| (name, HeaderValue::from_static(value)))
                .collect(),
            signer: None,
            scheme: Scheme::None,
            secrets: Vec::new(),
        };
        for (name, value) in &settings.headers {
            let setting = format!("target.headers.{name}");
            let name = HeaderName::try_from(name)
                .map_err(|_| Error::usage(format!("`{setting}` is not a header name")))?;
            this.fixed
                .insert(name, header_value(&setting, value.expose())?);
            this.secrets.push(value.clone());
        }
        match &settings.auth {
            Auth::None => {}
            Auth::Basic { username, password } => {
                this.scheme = Scheme::Basic {
                    username: username.clone(),
                };
                this.secrets.push(password.clone());
                this.authorize(
                    "Basic",
                    &BASE64.encode(format!("{username}:{}", password.expose())),
                )?;
            }
            Auth::ApiKey(key) => {
                this.scheme = Scheme::ApiKey;
                // The cluster hands out a key both as `id` and `api_key`, and already encoded.
                match key.expose().trim() {
                    pair if pair.contains(':') => this.authorize("ApiKey", &BASE64.encode(pair))?,
                    encoded => this.authorize("ApiKey", encoded)?,
                }
            }
            Auth::Bearer(token) => {
                this.scheme = Scheme::Bearer;
                this.authorize("Bearer", token.expose().trim())?;
            }
            Auth::Aws(aws) => {
                let signer = Signer::new(aws).await?;
                this.scheme = Scheme::Aws {
                    region: signer.region().to_owned(),
                    service: aws.service,
                };
                this.signer = Some(signer);
            }
        }
        Ok(this)
    }

    fn authorize(&mut self, scheme: &str, credentials: &str) -> Result<()> {
        let value = header_value("target.auth", &format!("{scheme} {credentials}"))?;
        self.fixed.insert(AUTHORIZATION, value);
        self.secrets.push(Secret::new(credentials));
        Ok(())
    }

    pub async fn headers(
        &self,
        method: &Method,
        url: &str,
        payload: &Payload,
    ) -> Result<HeaderMap> {
        let mut headers = self.fixed.clone();
        payload.describe_in(&mut headers);
        if let Some(signer) = &self.signer {
            signer
                .sign(method, url, &mut headers, &payload.sha256)
                .await?;
        }
        Ok(headers)
    }

    pub fn signs(&self) -> bool {
        self.signer.is_some()
    }

    /// After a denial: the credentials may have been revoked or replaced before their time.
    pub fn forget_credentials(&self) {
        if let Some(signer) = &self.signer {
            signer.forget_credentials();
        }
    }

    pub fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    /// The configured secrets that a server could echo.
    pub fn secrets(&self) -> &[Secret] {
        &self.secrets
    }
}

fn header_value(setting: &str, text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::from_str(text).map_err(|_| {
        Error::usage(format!("`{setting}` cannot be sent in a header"))
            .with_help("remove line breaks and control characters from it")
    })?;
    value.set_sensitive(true);
    Ok(value)
}
