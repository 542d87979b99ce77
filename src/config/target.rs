//! `[target]`: the cluster, how to reach it, and how hard to push it.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use url::Url;

use super::Secret;

#[derive(Clone, Debug)]
pub struct TargetSettings {
    /// At least one. None holds a user name or password, and each path ends in `/`.
    pub urls: Vec<Url>,
    pub auth: Auth,
    pub tls: TlsSettings,
    pub version: Option<ClusterVersion>,
    pub discover_nodes: bool,
    pub params: Vec<(String, String)>,
    /// Valid header names and values.
    pub headers: Vec<(String, Secret)>,
    pub state_index: String,
    pub bulk: BulkSettings,
}

#[derive(Clone, Debug)]
pub enum Auth {
    None,
    Basic { username: String, password: Secret },
    ApiKey(Secret),
    Bearer(Secret),
    Aws(AwsSettings),
}

#[derive(Clone, Debug)]
pub struct AwsSettings {
    /// As given, or else as the URL names it.
    pub region: Option<String>,
    /// `es` or `aoss`: as given, or else as the URL names it, or else `es`.
    pub service: &'static str,
    pub keys: Option<AwsKeys>,
    pub profile: Option<String>,
    pub role_arn: Option<String>,
}

#[derive(Clone, Debug)]
pub struct AwsKeys {
    pub access_key_id: String,
    pub secret_access_key: Secret,
    pub session_token: Option<Secret>,
}

#[derive(Clone, Debug)]
pub struct TlsSettings {
    pub ca: Option<Pem>,
    /// A certificate chain and its key.
    pub identity: Option<(Pem, Pem)>,
    pub truststore: Option<KeyStore>,
    pub keystore: Option<KeyStore>,
    pub verify_certificate: bool,
    pub verify_hostname: bool,
}

/// A PEM setting is a path, or the text itself when it comes from `env` or `file`.
#[derive(Clone, Debug)]
pub enum Pem {
    File(PathBuf),
    Text(Secret),
}

/// A PKCS#12 or JKS file.
#[derive(Clone, Debug)]
pub struct KeyStore {
    pub path: PathBuf,
    pub password: Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterVersion {
    OpenSearch(u8),
    Elasticsearch(u8),
    Serverless,
}

#[derive(Clone, Debug)]
pub struct BulkSettings {
    pub max_actions: usize,
    pub max_bytes: usize,
    pub linger: Duration,
    pub concurrency: usize,
    pub timeout: Duration,
    pub gzip: bool,
    pub max_retries: Option<u32>,
    pub max_actions_per_second: Option<NonZeroU64>,
    pub max_bytes_per_second: Option<NonZeroU64>,
}
