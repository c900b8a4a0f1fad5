//! The task that owns a socket. It writes frames in order, and hands each response to the caller
//! that waits for it.

use std::io;

use bytes::{Bytes, BytesMut};
use bytes_utils::SegmentedBuf;
use esker_host::network::Reader;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

const FRAME_BYTES_MAX: usize = 128 << 20;
const FRAMES_PER_WRITE_MAX: usize = 64;
pub(crate) const REQUESTS_IN_FLIGHT_MAX: usize = 1024;

type Writer = Box<dyn AsyncWrite + Send + Unpin>;
pub(crate) type Socket = (Reader, Writer);

pub(crate) struct Outgoing {
    /// One frame. It has two parts so that a batch can follow its request without a copy.
    pub parts: [Bytes; 2],
    /// `None` for a request that gets no answer.
    pub waiter: Option<Waiter>,
}

pub(crate) struct Waiter {
    pub correlation_id: i32,
    pub answer: oneshot::Sender<Bytes>,
}

/// Ends when the socket fails, or when nothing can send to `outgoing` any more.
pub(crate) async fn drive(
    (reader, writer): &mut Socket,
    outgoing: &mut mpsc::Receiver<Outgoing>,
    waiters: &mut (mpsc::Sender<Waiter>, mpsc::Receiver<Waiter>),
) -> io::Result<()> {
    tokio::select! {
        end = write(writer, outgoing, &waiters.0) => end,
        end = read(reader, &mut waiters.1) => end,
    }
}

async fn write(
    socket: &mut Writer,
    outgoing: &mut mpsc::Receiver<Outgoing>,
    waiters: &mpsc::Sender<Waiter>,
) -> io::Result<()> {
    let mut frames = Vec::new();
    while outgoing.recv_many(&mut frames, FRAMES_PER_WRITE_MAX).await > 0 {
        for waiter in frames.iter_mut().filter_map(|frame| frame.waiter.take()) {
            waiters.send(waiter).await.map_err(io::Error::other)?;
        }
        let parts = frames.drain(..).flat_map(|frame| frame.parts);
        socket.write_all_buf(&mut SegmentedBuf::from_iter(parts)).await?;
        socket.flush().await?;
    }
    Ok(())
}

async fn read(socket: &mut Reader, waiters: &mut mpsc::Receiver<Waiter>) -> io::Result<()> {
    let mut socket = BufReader::new(socket);
    // Once an answer has been dropped, the next one reuses its memory.
    let mut frame = BytesMut::new();
    loop {
        let size_bytes = socket.read_u32().await? as usize;
        if !(4..=FRAME_BYTES_MAX).contains(&size_bytes) {
            return Err(io::Error::other("the answer has an impossible length"));
        }
        frame.reserve(size_bytes);
        while frame.len() < size_bytes {
            let missing_bytes = (size_bytes - frame.len()) as u64;
            if (&mut socket).take(missing_bytes).read_buf(&mut frame).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        match waiters.try_recv() {
            Ok(waiter) if frame.starts_with(&waiter.correlation_id.to_be_bytes()) => {
                // Whoever asked may have stopped waiting.
                let _ = waiter.answer.send(frame.split().freeze());
            }
            _ => return Err(io::Error::other("the answer matches no request")),
        }
    }
}
