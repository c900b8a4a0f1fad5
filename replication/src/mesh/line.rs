//! One outgoing connection, with many requests in flight.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::network::{Buffers, Chunk, Frames, Writer};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use super::Mesh;
use super::message::{self, Hello, Request, Response};

/// What a line may have sent and not had answered. A larger request goes alone.
const IN_FLIGHT_BYTES_MAX: usize = 32 << 20;
/// Every request counts as at least this much, which bounds their number.
const REQUEST_BYTES_MIN: usize = 1 << 10;
/// Queued messages go out together, up to this many.
const WRITE_MESSAGES_MAX: usize = 256;

pub struct Line {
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

impl Line {
    /// Connects and exchanges hellos. The line works for as long as the returned future is polled.
    pub async fn open(
        mesh: &Mesh,
        address: &str,
    ) -> io::Result<(Arc<Line>, Hello, impl Future<Output = io::Error> + use<>)> {
        Line::open_as(mesh, address, Request::Hello, mesh.buffers.clone()).await
    }

    pub async fn open_as(
        mesh: &Mesh,
        address: &str,
        greeting: fn(Hello) -> Request,
        buffers: Arc<Buffers>,
    ) -> io::Result<(Arc<Line>, Hello, impl Future<Output = io::Error> + use<>)> {
        let mut connection = mesh.network.connect(address).await?;
        let mut frames = Frames::new(connection.reader, buffers);
        connection.writer.send(&message::encode(0, &greeting(mesh.hello()), vec![])).await?;
        let (_, Response::Hello(hello), _) = message::decode(frames.next().await?)? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        mesh.versions.check(&hello)?;
        mesh.check_for_rollback(&hello);
        let (outbox, queued) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(IN_FLIGHT_BYTES_MAX));
        let line = Arc::new(Line { outbox, room, pending: Mutex::new(Some(Pending::default())) });
        let closer = Closer(line.clone());
        let driver = async move {
            let Err(error) =
                tokio::try_join!(write_all(connection.writer, queued), closer.0.read_all(frames));
            error
        };
        Ok((line, hello, driver))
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

/// Fails all that a line has in flight, however its driver ends.
struct Closer(Arc<Line>);

impl Drop for Closer {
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
