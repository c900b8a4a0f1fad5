//! The operating system's TCP, with `sendfile` for file ranges.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rustix::net::{SendAncillaryBuffer, SendFlags, sockopt};
use tokio::io::Interest;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpStream};

use super::{Chunk, Connection, Listener, Network, Reader, Writer, names};

/// A smaller range is copied and sent together with its neighbours, which is cheaper than a
/// `sendfile` call of its own.
const SENDFILE_BYTES_MIN: usize = 16 << 10;
/// Such copies are sent once they add up to this size, which bounds a connection's memory.
const COPIED_BYTES_MAX: usize = 256 << 10;
/// Linux's `IOV_MAX`.
const SLICES_MAX: usize = 1024;
/// A connection between nodes can be idle for days, and a firewall would silently drop it.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// The operating system's network.
pub struct Tcp;

#[async_trait]
impl Network for Tcp {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(TcpListener::bind(address).await?))
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        split(names::connect(address).await?)
    }
}

#[async_trait]
impl Listener for TcpListener {
    async fn accept(&self) -> io::Result<Connection> {
        split(TcpListener::accept(self).await?.0)
    }

    fn address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }
}

pub(super) fn tuned(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE / 3)?;
    Ok(stream)
}

fn split(stream: TcpStream) -> io::Result<Connection> {
    let remote = stream.peer_addr()?;
    let (reader, writer) = tuned(stream)?.into_split();
    Ok(Connection { reader: Box::new(reader), writer: Box::new(writer), remote, subject: None })
}

#[async_trait]
impl Writer for OwnedWriteHalf {
    async fn send(&mut self, chunks: &[Chunk]) -> io::Result<()> {
        let stream: &TcpStream = self.as_ref();
        let mut gathered = Vec::with_capacity(chunks.len());
        let mut copied_bytes = 0;
        for chunk in chunks {
            if copied_bytes >= COPIED_BYTES_MAX {
                send_memory(stream, &gathered, SendFlags::MORE).await?;
                gathered.clear();
                copied_bytes = 0;
            }
            match chunk {
                Chunk::Memory(bytes) => gathered.push(bytes.clone()),
                Chunk::File(part) => match part.file.descriptor() {
                    Some(file) if chunk.size_bytes() >= SENDFILE_BYTES_MIN => {
                        send_memory(stream, &gathered, SendFlags::MORE).await?;
                        gathered.clear();
                        send_file(stream, file.as_fd(), part.range.clone()).await?;
                    }
                    _ => {
                        gathered.push(part.read()?);
                        copied_bytes += chunk.size_bytes();
                    }
                },
            }
        }
        send_memory(stream, &gathered, SendFlags::empty()).await
    }

    fn relocate(self: Box<Self>, _: Reader) -> io::Result<(Reader, Box<dyn Writer>)> {
        let socket = TcpStream::as_fd((*self).as_ref()).try_clone_to_owned()?;
        // Dropping it would shut the socket down.
        self.forget();
        let Connection { reader, writer, .. } = split(TcpStream::from_std(socket.into())?)?;
        Ok((reader, writer))
    }
}

async fn send_memory(stream: &TcpStream, parts: &[Bytes], flags: SendFlags) -> io::Result<()> {
    let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    IoSlice::advance_slices(&mut rest, 0);
    while !rest.is_empty() {
        let some = &rest[..rest.len().min(SLICES_MAX)];
        let send = || {
            let control = &mut SendAncillaryBuffer::default();
            Ok(rustix::net::sendmsg(stream, some, control, flags | SendFlags::NOSIGNAL)?)
        };
        let sent = stream.async_io(Interest::WRITABLE, send).await?;
        IoSlice::advance_slices(&mut rest, sent);
    }
    Ok(())
}

async fn send_file(stream: &TcpStream, file: BorrowedFd<'_>, range: Range<u64>) -> io::Result<()> {
    let mut position = range.start;
    while position < range.end {
        let count = (range.end - position) as usize;
        let send = || Ok(rustix::fs::sendfile(stream, file, Some(&mut position), count)?);
        if stream.async_io(Interest::WRITABLE, send).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
