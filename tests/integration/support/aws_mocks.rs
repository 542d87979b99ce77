//! AWS on loopback: STS, container credentials, instance metadata, and a domain that checks every
//! signature before it passes the request to the real cluster.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use chrono::{DateTime, SecondsFormat, SubsecRound, TimeDelta, Utc};
use serde_json::json;

use super::command::Walroute;
use super::sigv4::{Signature, sha256};
use super::{Fault, HttpProxy, Listener, Request};

const METADATA_TOKEN: &str = "metadata-session";

pub struct Aws {
    pub domain: HttpProxy,
    /// Serves all three sources of credentials.
    pub sources: Listener,
    account: Arc<Mutex<Account>>,
}

/// Every secret access key and session token holds [`Aws::SECRET`].
#[derive(Clone)]
pub struct Keys {
    pub id: String,
    pub secret: String,
    pub token: Option<String>,
    expiry: Option<DateTime<Utc>>,
}

pub struct Account {
    pub service: &'static str,
    /// Of the temporary keys issued from now on.
    pub lifetime: TimeDelta,
    /// How far the domain's clock is ahead.
    pub skew: TimeDelta,
    pub valid_keys: HashMap<String, Keys>,
    /// The ids of the keys that the sources have handed out, such as `ROLE1` or `INSTANCE2`.
    pub issued: Vec<String>,
    /// The key ids of the requests that the domain accepted, each once.
    pub signers: Vec<String>,
    pub refusals: usize,
    pub source_requests: usize,
}

impl Aws {
    pub const REGION: &str = "eu-west-1";
    pub const ROLE: &str = "arn:aws:iam::111122223333:role/search";
    pub const SECRET: &str = "hush";
    /// The web identity token, and the container's authorization token.
    pub const WORKLOAD_TOKEN: &str = "hush-workload";

    pub fn start(cluster_url: &str) -> Self {
        let account = Arc::new(Mutex::new(Account {
            service: "es",
            lifetime: TimeDelta::hours(1),
            skew: TimeDelta::zero(),
            valid_keys: HashMap::new(),
            issued: Vec::new(),
            signers: Vec::new(),
            refusals: 0,
            source_requests: 0,
        }));
        let (domain, shared) = (HttpProxy::start(cluster_url), account.clone());
        domain.set_rule(move |request| shared.lock().unwrap().admit(request));
        let shared = account.clone();
        let sources = Listener::start(move |mut connection| {
            let mut reader = BufReader::new(connection);
            while let Ok(request) = Request::read(&mut reader) {
                let (status, body) = shared.lock().unwrap().serve(&request);
                // Only the reply that grants a metadata session needs the first header.
                let _ = write!(
                    connection,
                    "HTTP/1.1 {status} Reply\r\nx-aws-ec2-metadata-token-ttl-seconds: 21600\r\n\
                     content-length: {}\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        Self {
            domain,
            sources,
            account,
        }
    }

    pub fn account(&self) -> MutexGuard<'_, Account> {
        self.account.lock().unwrap()
    }

    pub fn user_keys(&self, id: &str) -> Keys {
        self.account().create_keys(id.to_owned(), None)
    }

    pub fn session_keys(&self, id: &str) -> Keys {
        self.account()
            .create_keys(id.to_owned(), Some(Utc::now() + TimeDelta::hours(1)))
    }

    /// Points STS and the metadata service at these mocks, as if on an instance with a role.
    pub fn on_instance(&self, walroute: Walroute) -> Walroute {
        let url = format!("http://{}", self.sources.address());
        walroute
            .env("AWS_ENDPOINT_URL_STS", &url)
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &url)
            .env("AWS_EC2_METADATA_DISABLED", "false")
    }

    pub fn in_container(&self, walroute: Walroute) -> Walroute {
        let url = format!("http://{}/container", self.sources.address());
        self.on_instance(walroute)
            .env("AWS_CONTAINER_CREDENTIALS_FULL_URI", url)
            .env("AWS_CONTAINER_AUTHORIZATION_TOKEN", Self::WORKLOAD_TOKEN)
    }
}

impl Keys {
    /// As keys of `[target.auth]`.
    pub fn settings(&self) -> String {
        let token = self
            .token
            .iter()
            .map(|token| format!(", session_token = '{token}'"));
        let token: String = token.collect();
        format!(
            "access_key_id = '{}', secret_access_key = '{}'{token}",
            self.id, self.secret
        )
    }

    /// As lines of a profile.
    pub fn profile(&self) -> String {
        format!(
            "aws_access_key_id = {}\naws_secret_access_key = {}\n",
            self.id, self.secret
        )
    }

    fn expiration(&self) -> String {
        self.expiry
            .unwrap()
            .to_rfc3339_opts(SecondsFormat::Secs, true)
    }

    fn json(&self) -> String {
        let keys = json!({
            "Code": "Success",
            "AccessKeyId": self.id,
            "SecretAccessKey": self.secret,
            "Token": self.token,
            "Expiration": self.expiration(),
        });
        keys.to_string()
    }

    fn xml(&self, action: &str) -> String {
        let (Self { id, secret, .. }, expiration) = (self, self.expiration());
        let token = self.token.as_ref().unwrap();
        format!(
            "<{action}Response><{action}Result><Credentials><AccessKeyId>{id}</AccessKeyId>\
             <SecretAccessKey>{secret}</SecretAccessKey><SessionToken>{token}</SessionToken>\
             <Expiration>{expiration}</Expiration></Credentials></{action}Result></{action}Response>"
        )
    }
}

impl Account {
    fn create_keys(&mut self, id: String, expiry: Option<DateTime<Utc>>) -> Keys {
        let keys = Keys {
            secret: format!("{}/key+{id}", Aws::SECRET),
            token: expiry.map(|_| format!("{}/token+{id}==", Aws::SECRET)),
            id: id.clone(),
            expiry,
        };
        self.valid_keys.insert(id, keys.clone());
        keys
    }

    fn issue(&mut self, source: &str) -> Keys {
        let id = format!("{source}{}", self.issued.len() + 1);
        self.issued.push(id.clone());
        self.create_keys(id, Some(Utc::now().trunc_subsecs(0) + self.lifetime))
    }

    fn admit(&mut self, request: &Request) -> Fault {
        let verdict = match request.header("x-amz-content-sha256") {
            Some(hash) if hash == sha256(&request.body) => self.verify(request, self.service),
            _ => Err("The payload hash is missing or wrong.".to_owned()),
        };
        match verdict {
            Ok(key_id) => {
                if !self.signers.contains(&key_id) {
                    self.signers.push(key_id);
                }
                Fault::Pass
            }
            Err(message) => {
                self.refusals += 1;
                Fault::Reply(403, json!({"message": message}).to_string())
            }
        }
    }

    /// Returns the key's id, or the refusal as AWS words it.
    fn verify(&self, request: &Request, service: &str) -> Result<String, String> {
        let require = |holds: bool, message: &str| holds.then_some(()).ok_or(message.to_owned());
        let signature = Signature::of(request).ok_or("Missing Authentication Token")?;
        let is_signed = |name: &str| signature.headers.iter().any(|signed| signed == name);
        let is_complete = request
            .headers
            .iter()
            .all(|(name, _)| is_signed(name) || !(name == "host" || name.starts_with("x-amz-")));
        require(is_complete, "A header that must be signed is not.")?;
        require(
            service != "aoss" || !is_signed("content-length"),
            "Forbidden",
        )?;
        require(
            signature.region == Aws::REGION,
            "Credential should be scoped to a valid region.",
        )?;
        require(
            signature.service == service,
            &format!("Credential should be scoped to correct service: '{service}'."),
        )?;
        let earliest = Utc::now() + self.skew - TimeDelta::minutes(5);
        require(
            signature.time >= earliest,
            &format!(
                "Signature expired: {} is now earlier than {earliest}",
                signature.time
            ),
        )?;
        let keys = self.valid_keys.get(&signature.key_id);
        let keys = keys
            .filter(|keys| keys.token.as_deref() == request.header("x-amz-security-token"))
            .ok_or("The security token included in the request is invalid.")?;
        // By the time of signing, so that a busy machine's delays do not count.
        require(
            keys.expiry.is_none_or(|expiry| signature.time <= expiry),
            "The security token included in the request is expired",
        )?;
        require(
            signature.is_made_with(&keys.secret, request),
            &format!(
                "The request signature we calculated does not match the signature you provided.\
                 \n\nThe Canonical String for this request should have been\n'{}'",
                signature.canonical_request(request)
            ),
        )?;
        Ok(signature.key_id)
    }

    fn serve(&mut self, request: &Request) -> (u16, String) {
        self.source_requests += 1;
        let authorization = request.header("authorization");
        let body = match (request.method.as_str(), request.path()) {
            ("POST", "/") => return self.serve_sts(request),
            ("GET", "/container") if authorization == Some(Aws::WORKLOAD_TOKEN) => {
                self.issue("CONTAINER").json()
            }
            ("PUT", "/latest/api/token") => METADATA_TOKEN.to_owned(),
            _ if request.header("x-aws-ec2-metadata-token") != Some(METADATA_TOKEN) => {
                return (401, String::new());
            }
            (_, "/latest/meta-data/placement/region") => Aws::REGION.to_owned(),
            (_, "/latest/meta-data/iam/security-credentials/") => "search".to_owned(),
            (_, "/latest/meta-data/iam/security-credentials/search") => {
                self.issue("INSTANCE").json()
            }
            _ => return (404, String::new()),
        };
        (200, body)
    }

    fn serve_sts(&mut self, request: &Request) -> (u16, String) {
        let form: HashMap<_, _> = url::form_urlencoded::parse(&request.body).collect();
        let action = &*form["Action"];
        let source = match action {
            _ if form["RoleArn"] != Aws::ROLE => {
                Err("Not authorized to perform sts:AssumeRole".to_owned())
            }
            "AssumeRole" => self
                .verify(request, "sts")
                .map(|caller| format!("{caller}ROLE")),
            _ if form["WebIdentityToken"] == Aws::WORKLOAD_TOKEN => Ok("WEB".to_owned()),
            _ => Err("The web identity token is invalid".to_owned()),
        };
        match source {
            Ok(source) => (200, self.issue(&source).xml(action)),
            Err(message) => {
                let error = format!("<Code>AccessDenied</Code><Message>{message}</Message>");
                (
                    403,
                    format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>"),
                )
            }
        }
    }
}
