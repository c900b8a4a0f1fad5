//! Accepts connections and runs many handshakes at once, so that a silent client delays no other.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};

use super::handshake::Tls;
use super::stream::{self, Stream};
use crate::network::{Connection, Listener, Network};

/// A handshake is given up once this many later ones have begun.
const HANDSHAKES_MAX: usize = 512;

pub struct TlsListener {
    tls: Tls,
    socket: TcpListener,
    handshakes: Mutex<Handshakes>,
}

#[derive(Default)]
struct Handshakes {
    running: JoinSet<io::Result<Stream>>,
    latest: VecDeque<AbortHandle>,
}

impl TlsListener {
    pub fn new(tls: Tls, socket: TcpListener) -> TlsListener {
        TlsListener { tls, socket, handshakes: Mutex::default() }
    }

    /// The next connection whose handshake has succeeded.
    pub async fn next(&self) -> io::Result<Stream> {
        let Handshakes { running, latest } = &mut *self.handshakes.lock().await;
        loop {
            tokio::select! {
                biased;
                Some(ended) = running.join_next() => {
                    if let Ok(Ok(stream)) = ended {
                        return Ok(stream);
                    }
                }
                accepted = self.socket.accept() => {
                    let (tls, (socket, _)) = (self.tls.clone(), accepted?);
                    latest.push_back(running.spawn(async move { tls.answer(socket).await }));
                    let excess = latest.len().saturating_sub(HANDSHAKES_MAX);
                    latest.drain(..excess).for_each(|oldest| oldest.abort());
                }
            }
        }
    }
}

#[async_trait]
impl Listener for TlsListener {
    async fn accept(&self) -> io::Result<Connection> {
        loop {
            // A client that has already disconnected is not an error of the listener.
            if let Ok(connection) = stream::split(self.next().await?) {
                return Ok(connection);
            }
        }
    }

    fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

#[async_trait]
impl Network for Tls {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(TlsListener::new(self.clone(), TcpListener::bind(address).await?)))
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        stream::split(self.open(address).await?)
    }
}
