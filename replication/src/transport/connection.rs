//! One outgoing connection, with many requests in flight.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::network::{Chunk, Frames, Writer};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::message::{self, Request, Response};

/// How many bytes a connection may have sent without an answer. A larger request is sent alone.
const IN_FLIGHT_BYTES_MAX: usize = 32 << 20;
/// Every request counts as at least this much, which bounds their number.
const REQUEST_BYTES_MIN: usize = 1 << 10;
/// Queued messages go out together, up to this many.
const WRITE_MESSAGES_MAX: usize = 256;

pub struct PeerConnection {
    outbox: mpsc::UnboundedSender<Vec<Chunk>>,
    room: Arc<Semaphore>,
    /// None once the connection has failed.
    pending: Mutex<Option<Pending>>,
}

#[derive(Default)]
struct Pending {
    last_number: u32,
    replies: BTreeMap<u32, (oneshot::Sender<Response>, OwnedSemaphorePermit)>,
}

fn broken<E>(_: E) -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

impl PeerConnection {
    /// Takes over a socket on which hellos have been exchanged. The connection works for as long as
    /// the returned future is polled.
    pub fn start(
        writer: Box<dyn Writer>,
        frames: Frames,
    ) -> (Arc<PeerConnection>, impl Future<Output = io::Error> + use<>) {
        let (outbox, queued) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(IN_FLIGHT_BYTES_MAX));
        let connection = Arc::new(PeerConnection {
            outbox,
            room,
            pending: Mutex::new(Some(Pending::default())),
        });
        let closer = CloseGuard(connection.clone());
        let driver = async move {
            let Err(error) = tokio::try_join!(write_all(writer, queued), closer.0.read_all(frames));
            error
        };
        (connection, driver)
    }

    /// Queues a request once there is room, and gives a future of its response.
    pub async fn send(
        &self,
        request: &Request,
        payloads: Vec<Bytes>,
    ) -> io::Result<impl Future<Output = io::Result<Response>> + use<>> {
        let size_bytes = payloads.iter().map(Bytes::len).sum::<usize>();
        let share = size_bytes.clamp(REQUEST_BYTES_MIN, IN_FLIGHT_BYTES_MAX) as u32;
        let share = self.room.clone().acquire_many_owned(share).await.map_err(broken)?;
        let (reply, response) = oneshot::channel();
        let mut pending = self.pending.lock();
        let pending = pending.as_mut().ok_or(()).map_err(broken)?;
        pending.last_number = pending.last_number.wrapping_add(1);
        pending.replies.insert(pending.last_number, (reply, share));
        self.outbox
            .send(message::encode(pending.last_number, request, payloads))
            .map_err(broken)?;
        Ok(async move { response.await.map_err(broken) })
    }

    pub async fn ask(&self, request: &Request) -> io::Result<Response> {
        self.send(request, vec![]).await?.await
    }

    async fn read_all(&self, mut frames: Frames) -> io::Result<std::convert::Infallible> {
        loop {
            let (number, response, _) = message::decode(frames.next().await?)?;
            let reply =
                self.pending.lock().as_mut().and_then(|pending| pending.replies.remove(&number));
            reply.ok_or(io::ErrorKind::InvalidData)?.0.send(response).ok();
        }
    }
}

/// Fails all that a connection has in flight, however its driver ends.
struct CloseGuard(Arc<PeerConnection>);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        self.0.room.close();
        self.0.pending.lock().take();
    }
}

pub async fn write_all(
    mut writer: Box<dyn Writer>,
    mut queued: mpsc::UnboundedReceiver<Vec<Chunk>>,
) -> io::Result<std::convert::Infallible> {
    let mut messages = Vec::new();
    while queued.recv_many(&mut messages, WRITE_MESSAGES_MAX).await > 0 {
        writer.send(&messages.drain(..).flatten().collect::<Vec<_>>()).await?;
    }
    Err(broken(()))
}
