//! What a 401 or 403 means to the user. No I/O.

use serde_json::Value;

use super::Reply;
use super::aws::without_echoed_request;
use crate::config::Secret;
use crate::error::Error;

const LONGEST_QUOTE: usize = 400;

/// How requests prove who sends them.
pub(super) enum Scheme {
    None,
    Basic {
        username: String,
    },
    ApiKey,
    Bearer,
    Aws {
        region: String,
        service: &'static str,
    },
}

/// Amazon answers an overload with a 403, which only its words tell from a missing permission.
pub(super) fn unless_throttled(reply: Reply) -> Reply {
    let is_throttled = || memchr::memmem::find(&reply.body, b"403 Request throttled").is_some();
    match reply.status {
        403 if is_throttled() => Reply {
            status: 429,
            ..reply
        },
        _ => reply,
    }
}

pub(super) fn explain(cluster: &str, reply: &Reply, scheme: &Scheme, secrets: &[Secret]) -> Error {
    let body: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let reason = ["/error/reason", "/error", "/message", "/Message"]
        .into_iter()
        .find_map(|pointer| body.pointer(pointer)?.as_str())
        .map(without_echoed_request)
        .unwrap_or_default();
    let kind = body
        .pointer("/error/type")
        .and_then(Value::as_str)
        .unwrap_or_default();

    let (what, help) = match (scheme, reply.status) {
        _ if kind == "cluster_block_exception" => (
            "blocks the request".into(),
            "free disk space on the cluster, or lift the block".into(),
        ),
        (Scheme::Aws { region, service }, _) if kind != "security_exception" => {
            explain_aws(reason, region, service)
        }
        (Scheme::Aws { .. }, _) => (
            "denies a permission to the AWS identity".into(),
            "map the IAM role to a role of the cluster that has the privileges in docs/connecting.md".into(),
        ),
        (Scheme::None, _) => (
            "wants credentials".into(),
            "set `target.auth`, such as `{ type = \"basic\", username = ..., password = ... }` or `{ type = \"aws\" }`".into(),
        ),
        (Scheme::Basic { username }, 401) => (
            format!("refused the password of user `{username}`"),
            "check `username` and `password` in `target.auth`".into(),
        ),
        (Scheme::ApiKey, 401) => (
            "refused the API key".into(),
            "set `target.auth.key` to a key that has not expired, encoded or as `id:api_key`".into(),
        ),
        (Scheme::Bearer, 401) => (
            "refused the bearer token".into(),
            "set `target.auth.token` to a token that has not expired".into(),
        ),
        (Scheme::Basic { username }, _) => (
            format!("denies a permission to user `{username}`"),
            "give the user the privileges in docs/connecting.md".into(),
        ),
        (Scheme::ApiKey | Scheme::Bearer, _) => (
            "denies a permission to these credentials".into(),
            "give them the privileges in docs/connecting.md".into(),
        ),
    };
    let mut message = format!("the cluster at {cluster} {what} (status {})", reply.status);
    if !reason.is_empty() {
        message = format!("{message}: {}", quote(reason, secrets));
    }
    Error::failed(message).with_help(help)
}

/// AWS tells these cases apart only in prose.
fn explain_aws(reason: &str, region: &str, service: &str) -> (String, String) {
    let reason = reason.to_lowercase();
    let says = |words: &str| reason.contains(words);
    let (what, help) = if says("signature expired") || says("not yet current") || says("skew") {
        (
            "refused the time of the signature",
            "this machine's clock is more than 5 minutes off: synchronise it".into(),
        )
    } else if says("token") && says("expired") {
        (
            "says that the AWS credentials have expired",
            "a fixed `session_token` cannot be renewed: use a profile, a role or the default chain"
                .into(),
        )
    } else if says("token") && says("invalid") {
        (
            "does not know the AWS credentials",
            "check the access key id; temporary keys also need their `session_token`".into(),
        )
    } else if says("valid region") {
        (
            "is in another AWS region",
            format!(
                "requests are signed for `{region}`: set `target.auth.region` to the cluster's"
            ),
        )
    } else if says("correct service") {
        (
            "is another AWS service",
            format!(
                "requests are signed for `{service}`: set `target.auth.service` to `es` for a domain, `aoss` for Serverless"
            ),
        )
    } else if says("signature") {
        (
            "refused the signature",
            "check the secret access key; behind a tunnel or proxy, set `Host` in `target.headers` to the cluster's own name".into(),
        )
    } else if service == "aoss" {
        (
            "denies a permission to the AWS identity",
            "allow `aoss:APIAccessAll` in IAM, and name the identity in the collection's data access policy".into(),
        )
    } else {
        (
            "denies a permission to the AWS identity",
            "allow `es:ESHttp*` on the domain, in IAM or in the domain's access policy".into(),
        )
    };
    (what.to_owned(), help)
}

fn quote(reason: &str, secrets: &[Secret]) -> String {
    let mut secrets: Vec<_> = secrets
        .iter()
        .map(Secret::expose)
        .filter(|s| !s.is_empty())
        .collect();
    // A short secret inside a long one must not leave the rest of the long one standing.
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let hidden = secrets.iter().fold(reason.to_owned(), |text, secret| {
        text.replace(secret, "***")
    });
    hidden
        .chars()
        .filter(|c| !c.is_control())
        .take(LONGEST_QUOTE)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn explained(scheme: &Scheme, status: u16, body: Value) -> String {
        let reply = Reply {
            status,
            body: body.to_string().into(),
            retry_after: None,
        };
        explain("https://c", &reply, scheme, &[Secret::new("hunter2")]).to_string()
    }

    fn aws() -> Scheme {
        Scheme::Aws {
            region: "eu-west-1".into(),
            service: "es",
        }
    }

    #[test]
    fn each_aws_refusal_gets_its_own_fix() {
        for (message, fix) in [
            (
                "Signature expired: 20260131T100000Z is now earlier than 20260131T101000Z",
                "clock",
            ),
            (
                "Signature not yet current: 20260131T110000Z is still later than",
                "clock",
            ),
            (
                "The security token included in the request is expired",
                "cannot be renewed",
            ),
            (
                "The security token included in the request is invalid.",
                "access key id",
            ),
            (
                "Credential should be scoped to a valid region.",
                "signed for `eu-west-1`",
            ),
            (
                "Credential should be scoped to correct service: 'aoss'.",
                "signed for `es`",
            ),
            (
                "The request signature we calculated does not match",
                "secret access key",
            ),
            (
                "User: arn:aws:iam::1:user/a is not authorized to perform: es:ESHttpPost",
                "es:ESHttp*",
            ),
        ] {
            let text = explained(&aws(), 403, json!({"message": message}));
            assert!(text.contains(fix) && text.contains(message), "{text}");
        }
    }

    #[test]
    fn echoed_secrets_are_left_out() {
        for separator in ["\n\n", " "] {
            let message = format!(
                "The request signature does not match.{separator}The Canonical String for this \
                 request should have been\n'POST\n/_bulk\nx-amz-security-token:TOKEN'"
            );
            assert!(!explained(&aws(), 403, json!({"message": message})).contains("TOKEN"));
        }
        let text = explained(&Scheme::Bearer, 401, json!({"error": "bad token hunter2"}));
        assert!(text.contains("bad token ***"), "{text}");
    }

    #[test]
    fn a_missing_permission_is_not_blamed_on_the_password() {
        let scheme = Scheme::Basic {
            username: "app".into(),
        };
        let reason = "no permissions for [indices:data/write/bulk]";
        let body = json!({"error": {"type": "security_exception", "reason": reason}});
        let text = explained(&scheme, 403, body.clone());
        assert!(
            text.contains(reason) && !text.contains("password"),
            "{text}"
        );
        assert!(explained(&aws(), 403, body).contains("map the IAM role"));
    }
}
