//! Splits libpq's two spellings of a connection string into keys and values.
//!
//! A mistyped string can put its password anywhere, so no error here quotes any part of it.

use percent_encoding::percent_decode_str;

use crate::error::{Error, Result};

pub type Pairs = Vec<(String, String)>;

pub fn split(text: &str) -> Result<Pairs> {
    let text = text.trim();
    let pairs = match text.split_once("://") {
        Some(("postgres" | "postgresql", rest)) => split_url(rest),
        Some((scheme, _)) if !scheme.contains('=') => None,
        _ => split_keywords(text),
    };
    pairs.ok_or_else(|| malformed("is not a Postgres connection string"))
}

/// The same connection string with no password in it, or `None` if it holds none.
pub fn without_password(text: &str) -> Result<Option<String>> {
    let is_secret = |key: &str| key.ends_with("password");
    let (secrets, others): (Pairs, Pairs) = (split(text)?.into_iter())
        .filter(|(_, value)| !value.is_empty())
        .partition(|(key, _)| is_secret(key));
    if secrets.is_empty() {
        return Ok(None);
    }
    let as_url = url::Url::parse(text.trim()).ok().and_then(|mut url| {
        url.set_password(None).ok()?;
        let pairs = split(url.as_str()).ok()?.into_iter();
        let is_same = pairs
            .filter(|(_, value)| !value.is_empty())
            .eq(others.clone());
        is_same.then(|| url.into())
    });
    let keyword = |(key, value): &(String, String)| {
        format!(
            "{key}='{}'",
            value.replace('\\', r"\\").replace('\'', r"\'")
        )
    };
    Ok(as_url.or_else(|| Some(Vec::from_iter(others.iter().map(keyword)).join(" "))))
}

pub fn malformed(problem: &str) -> Error {
    Error::usage(format!("the database URL {problem}")).with_help(
        "write `postgres://user:password@host:5432/database`, with characters such as `/` \
         percent-encoded in the password, or `host=... dbname=... password='...'`",
    )
}

fn split_url(url: &str) -> Option<Pairs> {
    let mut pairs = Vec::new();
    let before_path = url.split('/').next()?;
    let rest = match before_path.rfind('@') {
        Some(at) => {
            let (user, password) = url[..at].split_once(':').unwrap_or((&url[..at], ""));
            pairs.extend([("user", user), ("password", password)]);
            &url[at + 1..]
        }
        None => url,
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    // A slash in the password has pushed the real host into the path.
    if database.contains('@') {
        return None;
    }
    let servers: Option<Vec<_>> = authority.split(',').map(host_and_port).collect();
    let (hosts, ports): (Vec<_>, Vec<_>) = servers?.into_iter().unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    pairs.extend([("host", &*hosts), ("port", &*ports), ("dbname", database)]);
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(match parameter.split_once('=')? {
            ("ssl", "true") => ("sslmode", "require"),
            pair => pair,
        });
    }
    let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    pairs
        .into_iter()
        .map(|(key, value)| Some((decode(key)?, decode(value)?)))
        .collect()
}

fn host_and_port(server: &str) -> Option<(&str, &str)> {
    let Some(bracketed) = server.strip_prefix('[') else {
        return Some(server.split_once(':').unwrap_or((server, "")));
    };
    match bracketed.split_once(']')? {
        (host, "") => Some((host, "")),
        (host, rest) => Some((host, rest.strip_prefix(':')?)),
    }
}

fn split_keywords(mut text: &str) -> Option<Pairs> {
    let mut pairs = Pairs::new();
    loop {
        let (key, rest) = text.split_once('=')?;
        let key = key.trim();
        if key.contains(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_') {
            return None;
        }
        let mut letters = rest.trim_start().chars();
        let quoted = letters.as_str().starts_with('\'');
        if quoted {
            letters.next();
        }
        let mut value = String::new();
        loop {
            match letters.next() {
                None if quoted => return None,
                None => break,
                Some('\'') if quoted => break,
                Some(space) if !quoted && space.is_whitespace() => break,
                Some('\\') => value.extend(letters.next()),
                Some(letter) => value.push(letter),
            }
        }
        pairs.push((key.into(), value));
        text = letters.as_str();
        if text.is_empty() {
            return Some(pairs);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str) -> String {
        let pairs = split(text).unwrap().into_iter();
        let given = pairs.filter(|(_, value)| !value.is_empty());
        given
            .map(|(key, value)| format!("{key}={value};"))
            .collect()
    }

    #[test]
    fn urls_and_keywords_say_the_same() {
        let meant = "user=app;password=p@s s'/;host=a,::1;port=1,2;dbname=café;sslmode=require;";
        for text in [
            "postgresql://app:p@s%20s'%2F@a:1,[::1]:2/caf%C3%A9?sslmode=require\n",
            r"user=app password = 'p@s s\'/'  host=a,::1 port=1,2 dbname=café sslmode=require",
        ] {
            assert_eq!(shown(text), meant);
        }
    }

    #[test]
    fn a_password_is_taken_out_wherever_it_stands() {
        for (text, bare) in [
            ("postgres://app@db/shop", None),
            (
                "postgres://app:s3@cret@db:1/shop",
                Some("postgres://app@db:1/shop"),
            ),
            (
                "postgres://app:s3#cret@db/shop",
                Some("user='app' host='db' dbname='shop'"),
            ),
            (
                "postgres://db/shop?pass%77ord=s3",
                Some("host='db' dbname='shop'"),
            ),
            (r"password=s3 dbname='it\'s'", Some(r"dbname='it\'s'")),
        ] {
            assert_eq!(without_password(text).unwrap().as_deref(), bare);
        }
    }

    #[test]
    fn a_socket_folder_can_be_the_host_or_a_parameter() {
        assert_eq!(shown("postgres://%2Ftmp/db"), "host=/tmp;dbname=db;");
        assert_eq!(shown("postgres:///db?host=/tmp"), "dbname=db;host=/tmp;");
    }
}
