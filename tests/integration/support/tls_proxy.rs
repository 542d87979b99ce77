//! A proxy that ends TLS in front of the real cluster.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use super::{Authority, Identity, Listener, Request};

pub struct TlsProxy {
    pub url: String,
    _listener: Listener,
}

impl TlsProxy {
    /// With `client_authority`, it insists on a client certificate issued by that.
    pub fn start(
        upstream: &str,
        identity: &Identity,
        client_authority: Option<&Authority>,
    ) -> Self {
        #[expect(deprecated, reason = "the one TLS stack of the build is ring")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier =
            client_authority.map_or_else(WebPkiClientVerifier::no_client_auth, |authority| {
                let mut roots = RootCertStore::empty();
                roots.add(authority.der().into()).unwrap();
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .build()
                    .unwrap()
            });
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(
                vec![identity.der().into()],
                identity.key_der().try_into().unwrap(),
            );
        let (config, upstream) = (Arc::new(config.unwrap()), upstream.to_owned());
        let listener = Listener::start(move |mut connection| {
            let _ = serve(connection, config.clone(), &upstream);
            // Closing with unread data would reset the connection, and the client would miss the alert.
            let _ = connection.shutdown(Shutdown::Write);
            let _ = io::copy(&mut connection, &mut io::sink());
        });
        Self {
            url: format!("https://{}", listener.address()),
            _listener: listener,
        }
    }
}

fn serve(connection: &TcpStream, config: Arc<ServerConfig>, upstream: &str) -> io::Result<()> {
    let session = ServerConnection::new(config).unwrap();
    let mut stream = BufReader::new(StreamOwned::new(session, connection));
    loop {
        let request = Request::read(&mut stream)?;
        let reply = request.send(upstream).map_err(io::Error::other)?;
        stream.get_mut().write_all(&reply.encode(&request))?;
        stream.get_mut().flush()?;
    }
}
