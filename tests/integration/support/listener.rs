//! A loopback port that serves each connection on a thread, and can cut or refuse them.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use tokio::net::TcpSocket;
use tokio::task::JoinHandle;

use super::block_on;
use super::wait::RUNTIME;

/// A port that refuses connections, and that nobody else can take meanwhile.
pub struct ClosedPort(TcpSocket);

impl ClosedPort {
    pub fn new() -> Self {
        Self(bind((Ipv4Addr::LOCALHOST, 0).into()))
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

pub struct Listener {
    port: ClosedPort,
    serve: Arc<dyn Fn(&TcpStream) + Send + Sync>,
    connections: Arc<Mutex<HashMap<SocketAddr, Arc<TcpStream>>>>,
    acceptor: Mutex<Option<JoinHandle<()>>>,
}

impl Listener {
    /// A connection is closed when `serve` returns.
    pub fn start(serve: impl Fn(&TcpStream) + Send + Sync + 'static) -> Self {
        let listener = Self {
            port: ClosedPort::new(),
            serve: Arc::new(serve),
            connections: Arc::default(),
            acceptor: Mutex::default(),
        };
        listener.up();
        listener
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// Closes the open connections, and goes on accepting new ones.
    pub fn cut(&self) {
        for connection in self.connections.lock().unwrap().values() {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    /// Closes the open connections, and refuses new ones until [`Self::up`].
    pub fn down(&self) {
        if let Some(acceptor) = self.acceptor.lock().unwrap().take() {
            acceptor.abort();
            let _ = block_on(acceptor);
        }
        self.cut();
    }

    pub fn up(&self) {
        let mut acceptor = self.acceptor.lock().unwrap();
        assert!(acceptor.is_none(), "it is up already");
        let socket = block_on(async { bind(self.address()).listen(128).unwrap() });
        let (serve, connections) = (self.serve.clone(), self.connections.clone());
        *acceptor = Some(RUNTIME.spawn(async move {
            loop {
                let Ok((connection, peer)) = socket.accept().await else {
                    continue;
                };
                let connection = Arc::new(connection.into_std().unwrap());
                connection.set_nonblocking(false).unwrap();
                let _ = connection.set_nodelay(true);
                connections.lock().unwrap().insert(peer, connection.clone());
                let (serve, connections) = (serve.clone(), connections.clone());
                std::thread::spawn(move || {
                    serve(&connection);
                    connections.lock().unwrap().remove(&peer);
                });
            }
        }));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.down();
    }
}
