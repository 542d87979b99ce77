//! The startup message and the password exchange.

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    self, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::Purpose;
use super::options::{ChannelBinding, Options};
use crate::config::Secret;
use crate::source::postgres::wire::{Wire, WireError};

const NO_PASSWORD: WireError = WireError::Mismatch {
    problem: "the server asks for a password, and none is given",
    help: "put it in `source.url`, in PGPASSWORD or in ~/.pgpass",
};

const NO_BINDING: WireError = WireError::Mismatch {
    problem: "the server does not offer the channel binding that the URL requires",
    help: "channel binding needs TLS that ends at Postgres, and `scram-sha-256` in pg_hba.conf",
};

const UNKNOWN_METHOD: WireError = WireError::Mismatch {
    problem: "the server asks for an authentication method that walroute lacks",
    help: "give this user `scram-sha-256`, `md5`, `password`, `cert` or `peer` in pg_hba.conf",
};

const NO_PROOF: WireError = WireError::Mismatch {
    problem: "the server did not prove that it knows the password",
    help: "check that the host in `source.url` is the database, with nothing in between",
};

pub async fn log_in(
    wire: &mut Wire,
    options: &Options,
    purpose: Purpose,
    password: Option<&Secret>,
    end_point: Option<Vec<u8>>,
) -> Result<(), WireError> {
    let mut parameters = vec![
        ("user", &*options.user),
        ("database", &options.database),
        ("application_name", &options.application_name),
        ("client_encoding", "UTF8"),
    ];
    parameters.extend((options.server_options.as_deref()).map(|text| ("options", text)));
    if purpose == Purpose::Replication {
        parameters.push(("replication", "database"));
    }
    wire.send(|output| frontend::startup_message(parameters, output))
        .await?;

    let password = password.map(|password| password.expose().as_bytes());
    match wire.receive().await? {
        Message::AuthenticationSasl(offer) => {
            let password = password.ok_or(NO_PASSWORD)?;
            scram(wire, &offer, password, options.channel_binding, end_point).await?;
        }
        _ if options.channel_binding == ChannelBinding::Require => return Err(NO_BINDING),
        Message::AuthenticationOk => {}
        Message::AuthenticationCleartextPassword => {
            let password = password.ok_or(NO_PASSWORD)?;
            wire.send(|output| frontend::password_message(password, output))
                .await?;
        }
        Message::AuthenticationMd5Password(challenge) => {
            let password = password.ok_or(NO_PASSWORD)?;
            let hash = md5_hash(options.user.as_bytes(), password, challenge.salt());
            wire.send(|output| frontend::password_message(hash.as_bytes(), output))
                .await?;
        }
        _ => return Err(UNKNOWN_METHOD),
    }
    loop {
        match wire.receive().await? {
            Message::AuthenticationOk | Message::BackendKeyData(_) => {}
            Message::ReadyForQuery(_) => return Ok(()),
            _ => return Err(WireError::Protocol),
        }
    }
}

async fn scram(
    wire: &mut Wire,
    offer: &AuthenticationSaslBody,
    password: &[u8],
    binding: ChannelBinding,
    end_point: Option<Vec<u8>>,
) -> Result<(), WireError> {
    let offered: Vec<_> = (offer.mechanisms().collect()).map_err(|_| WireError::Protocol)?;
    let (mechanism, binding) = match end_point.filter(|_| binding != ChannelBinding::Disable) {
        Some(data) if offered.contains(&SCRAM_SHA_256_PLUS) => (
            SCRAM_SHA_256_PLUS,
            sasl::ChannelBinding::tls_server_end_point(data),
        ),
        _ if binding == ChannelBinding::Require => return Err(NO_BINDING),
        _ if !offered.contains(&SCRAM_SHA_256) => return Err(UNKNOWN_METHOD),
        // Tells a server that did offer binding that its offer was stripped on the way.
        Some(_) => (SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
        None => (SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
    };
    let mut exchange = ScramSha256::new(password, binding);
    wire.send(|output| frontend::sasl_initial_response(mechanism, exchange.message(), output))
        .await?;
    let Message::AuthenticationSaslContinue(challenge) = wire.receive().await? else {
        return Err(NO_PROOF);
    };
    exchange.update(challenge.data()).map_err(|_| NO_PROOF)?;
    wire.send(|output| frontend::sasl_response(exchange.message(), output))
        .await?;
    let Message::AuthenticationSaslFinal(proof) = wire.receive().await? else {
        return Err(NO_PROOF);
    };
    exchange.finish(proof.data()).map_err(|_| NO_PROOF)
}
