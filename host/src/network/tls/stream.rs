//! A TLS stream as the two directions of a [`Connection`].

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use bytes_utils::SegmentedBuf;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::io::poll_write_buf;
use x509_cert::Certificate;
use x509_cert::der::Decode;

use crate::disk::FileRange;
use crate::network::{Chunk, Connection, Reader, Writer};

/// File ranges are copied and encrypted in pieces of this size. A mapping would spare the copy, but
/// it would send zeros in the place of an unreadable sector.
const PIECE_BYTES: usize = 64 << 10;

pub type Stream = tokio_rustls::TlsStream<TcpStream>;

/// The subject of the other side's certificate, in the form of RFC 4514.
pub fn subject(stream: &Stream) -> io::Result<Option<String>> {
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let parsed =
        shown.map(|der| Certificate::from_der(der)).transpose().map_err(io::Error::other)?;
    Ok(parsed.map(|certificate| certificate.tbs_certificate().subject().to_string()))
}

/// One direction of a stream.
struct StreamHalf(Arc<Mutex<Stream>>);

pub(super) fn split(stream: Stream) -> io::Result<Connection> {
    let subject = subject(&stream)?;
    let (remote, shared) = (stream.get_ref().0.peer_addr()?, Arc::new(Mutex::new(stream)));
    Ok(Connection {
        reader: Box::new(StreamHalf(shared.clone())),
        writer: Box::new(StreamHalf(shared)),
        remote,
        subject,
    })
}

impl AsyncRead for StreamHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(context, buffer)
    }
}

impl StreamHalf {
    async fn write_all(&self, parts: Vec<Bytes>) -> io::Result<()> {
        let mut rest = SegmentedBuf::from(parts);
        while rest.has_remaining() {
            let sent = poll_fn(|it| poll_write_buf(Pin::new(&mut *self.0.lock()), it, &mut rest));
            if sent.await? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for StreamHalf {
    async fn send(&mut self, chunks: &[Chunk]) -> io::Result<()> {
        let (mut parts, mut copied_bytes) = (Vec::new(), 0);
        for chunk in chunks {
            let FileRange { file, range } = match chunk {
                Chunk::File(part) => part,
                Chunk::Memory(bytes) => {
                    parts.push(bytes.clone());
                    continue;
                }
            };
            for start in range.clone().step_by(PIECE_BYTES) {
                let end = range.end.min(start + PIECE_BYTES as u64);
                let piece = FileRange { file: file.clone(), range: start..end }.read()?;
                copied_bytes += piece.len();
                parts.push(piece);
                if copied_bytes >= PIECE_BYTES {
                    self.write_all(std::mem::take(&mut parts)).await?;
                    copied_bytes = 0;
                }
            }
        }
        self.write_all(parts).await?;
        poll_fn(|context| Pin::new(&mut *self.0.lock()).poll_flush(context)).await
    }

    fn relocate(self: Box<Self>, reader: Reader) -> io::Result<(Reader, Box<dyn Writer>)> {
        let mut stream = self.0.lock();
        let socket = stream.get_mut().0;
        *socket = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
        drop(stream);
        Ok((reader, self))
    }
}
