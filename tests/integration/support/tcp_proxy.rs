//! A proxy in front of Postgres that breaks connections the way networks do.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use url::Url;

use super::Listener;

/// Has `cut`, `down` and `up` from [`Listener`].
pub struct TcpProxy {
    /// The URL that it was started with, but for the host and port.
    pub url: String,
    listener: Listener,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    accepted: AtomicUsize,
    /// This many connections, from the first, are dead.
    swallowed: AtomicUsize,
    bytes_from_server: AtomicUsize,
}

impl TcpProxy {
    pub fn start(url: &str) -> Self {
        let mut url = Url::parse(url).unwrap();
        let upstream = url.socket_addrs(|| Some(5432)).unwrap();
        let counts = Arc::new(Counts::default());
        let shared = counts.clone();
        let listener = Listener::start(move |client| {
            let number = shared.accepted.fetch_add(1, SeqCst);
            let is_dead = || number < shared.swallowed.load(SeqCst);
            let Ok(server) = TcpStream::connect(&upstream[..]) else {
                return;
            };
            let _ = server.set_nodelay(true);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    relay(&server, client, |bytes| {
                        shared.bytes_from_server.fetch_add(bytes, SeqCst);
                        !is_dead()
                    });
                    if !is_dead() {
                        let _ = client.shutdown(Shutdown::Both);
                    }
                });
                relay(client, &server, |_| !is_dead());
                let _ = server.shutdown(Shutdown::Both);
            });
        });
        url.set_host(Some("127.0.0.1")).unwrap();
        url.set_port(Some(listener.address().port())).unwrap();
        Self {
            url: url.into(),
            listener,
            counts,
        }
    }

    /// The open connections stay open but carry nothing, until the client gives up. New ones work.
    pub fn swallow(&self) {
        self.counts.swallowed.store(self.connections(), SeqCst);
    }

    pub fn bytes_from_server(&self) -> usize {
        self.counts.bytes_from_server.load(SeqCst)
    }

    /// How many it has accepted so far.
    pub fn connections(&self) -> usize {
        self.counts.accepted.load(SeqCst)
    }
}

impl Deref for TcpProxy {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, lets_through: impl Fn(usize) -> bool) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if lets_through(length) && to.write_all(&buffer[..length]).is_err() {
            return;
        }
    }
}
