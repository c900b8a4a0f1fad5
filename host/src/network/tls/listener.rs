//! Takes connections and shakes hands with many at once, so that a silent one holds up no other.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};

use super::{Stream, Tls, stream};
use crate::network::{Connection, Listener};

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
            // One that has hung up already is no failure of the listener's.
            if let Ok(connection) = stream::split(self.next().await?) {
                return Ok(connection);
            }
        }
    }

    fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}
