//! Connections, and the length-prefixed frames that both clients and peers send over them.

mod frames;
mod names;
mod tcp;
pub mod tls;

use std::io;
use std::net::SocketAddr;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::io::AsyncRead;

use crate::disk::FileRange;

pub use frames::{BufferUsage, Buffers, Frames};
pub use tcp::Tcp;

/// Makes connections. An address is `host:port`.
#[async_trait]
pub trait Network: Send + Sync + 'static {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>>;
    async fn connect(&self, address: &str) -> io::Result<Connection>;
}

#[async_trait]
pub trait Listener: Send + Sync + 'static {
    async fn accept(&self) -> io::Result<Connection>;
    fn address(&self) -> io::Result<SocketAddr>;
}

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;

/// Both directions of one connection.
pub struct Connection {
    pub reader: Reader,
    pub writer: Box<dyn Writer>,
    pub remote: SocketAddr,
    /// The subject of the other side's verified certificate, as in `CN=app,O=shop`.
    pub subject: Option<String>,
}

#[async_trait]
pub trait Writer: Send + 'static {
    /// Sends all of `chunks`, in order. If this is cancelled, the connection is of no further use.
    async fn send(&mut self, chunks: &[Chunk]) -> io::Result<()>;
    /// A socket is registered with the runtime that created it. This moves it to the caller's
    /// runtime.
    fn relocate(self: Box<Self>, reader: Reader) -> io::Result<(Reader, Box<dyn Writer>)>;
}

/// A piece of an outgoing message.
#[derive(Clone)]
pub enum Chunk {
    Memory(Bytes),
    File(FileRange),
}

impl Chunk {
    /// The chunk's content. A file's range is read into a copy.
    pub fn bytes(&self) -> io::Result<Bytes> {
        match self {
            Chunk::Memory(bytes) => Ok(bytes.clone()),
            Chunk::File(part) => part.read(),
        }
    }

    pub fn size_bytes(&self) -> usize {
        match self {
            Chunk::Memory(bytes) => bytes.len(),
            Chunk::File(file) => (file.range.end - file.range.start) as usize,
        }
    }
}
