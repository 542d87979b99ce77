//! The cluster's addresses, from `urls` or `cloud_id`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;
use url::Url;

use super::setting::{Section, Setting};
use super::{Auth, Secret};
use crate::Result;

/// The addresses, and the credentials that were written in them.
pub(super) fn read(target: &Section) -> Result<(Vec<Url>, Option<Auth>)> {
    target.excludes("cloud_id", "urls")?;
    if let Some(setting) = target.get("cloud_id") {
        let url = decode_cloud_id(setting.word()?.trim()).ok_or_else(|| {
            let help = "copy the whole Cloud ID from the deployment's page";
            setting.refuse("is not an Elastic Cloud ID", help)
        })?;
        return Ok((vec![url], None));
    }
    let setting = target.require("urls", "[\"http://localhost:9200\"]")?;
    let mut urls = Vec::new();
    let mut credentials = None;
    for item in setting.items() {
        let text = item.word()?;
        // One variable can hold several URLs, unless a comma may be part of a password.
        let pieces = if text.contains('@') { 1 } else { usize::MAX };
        for text in text.splitn(pieces, ',') {
            let mut url = parse(&item, text.trim())?;
            if let Some(found) = take_credentials(&item, &mut url)?
                && *credentials.get_or_insert_with(|| found.clone()) != found
            {
                let help = "give one user name and password, in `auth`";
                return Err(item.refuse("has URLs with different credentials", help));
            }
            urls.push(url);
        }
    }
    if urls.is_empty() {
        return Err(setting.refuse("is empty", "list at least one URL"));
    }
    let auth = credentials.map(|(username, password)| Auth::Basic { username, password });
    Ok((urls, auth))
}

fn parse(setting: &Setting, text: &str) -> Result<Url> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let help = if text.contains('@') {
        "percent-encode the user name and password, or give them in `auth`"
    } else {
        "write it like \"https://search.example.com:9200\""
    };
    let mut url = Url::parse(&format!("{scheme}{text}"))
        .map_err(|error| setting.refuse(&format!("has an invalid URL: {error}"), help))?;
    // A `/`, `?` or `#` in a password ends the host early, and the rest would be logged as a path.
    if url[url::Position::BeforePath..].contains('@') {
        return Err(setting.refuse("has a URL with `@` after its host", help));
    }
    if !matches!(url.scheme(), "http" | "https") {
        let help = "start it with `http://` or `https://`";
        return Err(setting.refuse("has a URL that is not HTTP", help));
    }
    if url.query().is_some() || url.fragment().is_some() {
        let help = "give query parameters in `params`";
        return Err(setting.refuse("has a URL with `?` or `#`", help));
    }
    url.set_path(&format!("{}/", url.path().trim_end_matches('/')));
    Ok(url)
}

fn take_credentials(setting: &Setting, url: &mut Url) -> Result<Option<(String, Secret)>> {
    if url.username().is_empty() && url.password().is_none() {
        return Ok(None);
    }
    let invalid = || setting.refuse("has invalid credentials in a URL", "give them in `auth`");
    let decode = |text| {
        percent_decode_str(text)
            .decode_utf8()
            .map_err(|_| invalid())
    };
    let username = decode(url.username())?.into_owned();
    let password = Secret::new(decode(url.password().unwrap_or(""))?);
    let cleared = url.set_password(None).and(url.set_username(""));
    cleared.map_err(|()| invalid())?;
    Ok(Some((username, password)))
}

/// A Cloud ID is a label, a colon, and `domain$cluster$kibana` in Base64. A port may follow the
/// domain or the cluster.
fn decode_cloud_id(id: &str) -> Option<Url> {
    let encoded = id.rsplit(':').next()?.trim_end_matches('=');
    let decoded = String::from_utf8(STANDARD_NO_PAD.decode(encoded).ok()?).ok()?;
    let mut parts = decoded
        .split('$')
        .map(|part| part.split_once(':').unwrap_or((part, "")));
    let (domain, domain_port) = parts.next()?;
    let (cluster, port) = parts.next()?;
    let port = if port.is_empty() { domain_port } else { port };
    let url = Url::parse(&format!("https://{cluster}.{domain}:{port}/")).ok()?;
    let is_host = !cluster.is_empty() && !domain.is_empty() && !decoded.contains(['@', '/', '?']);
    is_host.then_some(url)
}
