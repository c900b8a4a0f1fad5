//! An in-memory network, on which a node can accept connections but can't open any.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use esker_host::network::{Chunk, Connection, Listener, Network, Reader, Writer};
use tokio::io::{AsyncWriteExt, DuplexStream, WriteHalf};
use tokio::sync::{Mutex, mpsc};

#[derive(Default)]
pub struct Pipes(parking_lot::Mutex<BTreeMap<String, mpsc::UnboundedSender<DuplexStream>>>);

impl Pipes {
    pub fn call(&self, address: &str) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        self.0.lock()[address].send(theirs).ok();
        ours
    }
}

#[async_trait]
impl Network for Pipes {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        let (door, callers) = mpsc::unbounded_channel();
        self.0.lock().insert(address.to_owned(), door);
        Ok(Box::new(Port(address.parse().map_err(io::Error::other)?, callers.into())))
    }

    async fn connect(&self, _: &str) -> io::Result<Connection> {
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}

struct Port(SocketAddr, Mutex<mpsc::UnboundedReceiver<DuplexStream>>);

#[async_trait]
impl Listener for Port {
    async fn accept(&self) -> io::Result<Connection> {
        let stream = self.1.lock().await.recv().await.ok_or(io::ErrorKind::NotConnected)?;
        let (reader, writer) = tokio::io::split(stream);
        Ok(Connection {
            subject: None,
            reader: Box::new(reader),
            writer: Box::new(Outlet(writer)),
            remote: self.0,
        })
    }

    fn address(&self) -> io::Result<SocketAddr> {
        Ok(self.0)
    }
}

struct Outlet(WriteHalf<DuplexStream>);

#[async_trait]
impl Writer for Outlet {
    async fn send(&mut self, chunks: &[Chunk]) -> io::Result<()> {
        for chunk in chunks {
            self.0.write_all(&chunk.bytes()?).await?;
        }
        Ok(())
    }

    fn relocate(self: Box<Self>, reader: Reader) -> io::Result<(Reader, Box<dyn Writer>)> {
        Ok((reader, self))
    }
}
