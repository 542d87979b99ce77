//! Why an exchange brought no reply, with the fix. Messages name the node, never a path or a query.

use std::error::Error as StdError;
use std::io;
use std::time::Duration;

use rustls::{AlertDescription as Alert, CertificateError};
use url::Url;

use crate::error::Error;

type Cause = dyn StdError + 'static;

pub(super) enum Failure {
    /// Nothing was sent, so another node can take the request.
    NotConnected(Error),
    /// The request may have been applied.
    Unanswered(Error),
    /// Nothing was sent, and another node would do no better.
    NoCredentials(Error),
}

impl Failure {
    pub fn of(node: &Url, cause: &Cause) -> Self {
        let name = name(node);
        let http = causes(cause).find_map(|cause| cause.downcast_ref::<reqwest::Error>());
        if let Some(destination) = http.and_then(reqwest::Error::url)
            && (destination.origin() != node.origin() || http.is_some_and(|e| e.is_redirect()))
        {
            return Self::redirected(node, destination);
        }
        let tls = causes(cause).find_map(|cause| cause.downcast_ref::<rustls::Error>());
        if let Some(error) = tls.and_then(|tls| refused_handshake(name, tls)) {
            return Self::NotConnected(error);
        }
        // The outer causes quote the URL with its query; the innermost says what happened.
        let reason = match causes(cause).last() {
            Some(reason) if !reason.is::<reqwest::Error>() => format!(": {reason}"),
            _ => String::new(),
        };
        if http.is_some_and(reqwest::Error::is_connect) {
            return Self::NotConnected(
                Error::unavailable(format!("cannot connect to the cluster at {name}{reason}"))
                    .with_help("check that the cluster is running and that `target.urls` is right"),
            );
        }
        let help = match node.scheme() {
            "http" => {
                "if this keeps happening, the port may expect TLS: try `https://` in `target.urls`"
            }
            _ => "if this keeps happening, see the logs of the node and of any proxy before it",
        };
        Self::Unanswered(
            Error::unavailable(format!(
                "the cluster at {name} sent no complete reply{reason}"
            ))
            .with_help(help),
        )
    }

    pub fn into_error(self) -> Error {
        let (Self::NotConnected(error) | Self::Unanswered(error) | Self::NoCredentials(error)) =
            self;
        error
    }

    pub fn timed_out(node: &Url, timeout: Duration) -> Self {
        let (name, timeout) = (name(node), humantime::format_duration(timeout));
        Self::Unanswered(
            Error::unavailable(format!(
                "the cluster at {name} did not answer within {timeout}"
            ))
            .with_help(
                "check that no firewall drops the traffic; \
                     for a slow cluster, raise `target.bulk.timeout` or lower `max_bytes`",
            ),
        )
    }

    pub fn redirected(node: &Url, destination: &Url) -> Self {
        let (name, origin) = (name(node), destination.origin().ascii_serialization());
        Self::Unanswered(
            Error::failed(format!("{name} redirects requests to an address at {origin}"))
                .with_help("put the cluster's own address in `target.urls`, not a dashboard's or a login page's"),
        )
    }
}

fn name(node: &Url) -> &str {
    node.as_str().trim_end_matches('/')
}

/// Unlike `source`, this also visits the error that an `io::Error` wraps.
fn causes(outermost: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(outermost), |&cause| {
        match cause.downcast_ref::<io::Error>() {
            Some(io) => io.get_ref().map(|inner| inner as &Cause),
            None => cause.source(),
        }
    })
}

/// The TLS errors that waiting does not cure.
fn refused_handshake(node: &str, cause: &rustls::Error) -> Option<Error> {
    let (message, help) = match cause {
        rustls::Error::InvalidCertificate(problem) => (
            format!("the certificate of {node} is not trusted"),
            match problem {
                CertificateError::NotValidForName
                | CertificateError::NotValidForNameContext { .. } => {
                    "use a host name that the certificate lists, or set `target.tls.verify_hostname = false`"
                }
                CertificateError::Expired
                | CertificateError::ExpiredContext { .. }
                | CertificateError::NotValidYet
                | CertificateError::NotValidYetContext { .. } => {
                    "renew the cluster's certificate, or correct this machine's clock"
                }
                _ => "set `target.tls.ca` or `truststore` to the authority that issued it",
            },
        ),
        rustls::Error::AlertReceived(
            Alert::CertificateRequired
            | Alert::BadCertificate
            | Alert::UnknownCA
            | Alert::CertificateUnknown
            | Alert::CertificateExpired
            | Alert::CertificateRevoked
            | Alert::UnsupportedCertificate
            | Alert::DecryptError
            | Alert::AccessDenied,
        ) => (
            format!("{node} wants a client certificate that it trusts"),
            "set `target.tls.cert` and `key`, or `keystore`, to one that the cluster accepts",
        ),
        rustls::Error::AlertReceived(Alert::HandshakeFailure | Alert::ProtocolVersion)
        | rustls::Error::PeerIncompatible(_) => (
            format!("{node} refused the TLS handshake"),
            "the cluster must offer TLS 1.2 or 1.3 with ECDHE; it may also want a client certificate",
        ),
        rustls::Error::InvalidMessage(_) => (
            format!("{node} does not speak TLS"),
            "use `http://` in `target.urls`, or the port that has TLS",
        ),
        _ => return None,
    };
    Some(Error::failed(message).because(cause).with_help(help))
}
