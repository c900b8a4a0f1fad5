//! Clients' connections. A connection's requests overlap, and are answered in their order.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_host::network::{Buffers, Connection, Frames, Listener, Writer};
use futures::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use crate::api::{self, Reply, Session};
use crate::node::Node;

/// Kafka's `socket.request.max.bytes`.
const REQUEST_BYTES_MAX: usize = 100 << 20;
/// For the requests of all connections.
const BUFFERED_BYTES_MAX: usize = 128 << 20;
const CONNECTIONS_MAX: usize = 20_000;
/// What one connection may have asked and not been answered. A larger request goes alone.
const PENDING_BYTES_MAX: usize = 16 << 20;
/// Every request counts as at least this much, which bounds their number.
const PENDING_BYTES_MIN: usize = 16 << 10;
/// Answers that are ready go out together, up to this size.
const WRITE_BYTES_MAX: usize = 64 << 10;
/// An answer holds files and cache blocks, so a client can't take for ever to read it.
const SEND_TIME_MAX: Duration = Duration::from_secs(120);
/// What a client asked before it left is still carried out, within this time.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(2);

type Pending = (Reply, OwnedSemaphorePermit);

pub async fn accept(node: Arc<Node>, listener: Box<dyn Listener>) {
    let buffers = Buffers::new(REQUEST_BYTES_MAX, BUFFERED_BYTES_MAX);
    let mut was_well = true;
    loop {
        let accepted = listener.accept().await.and_then(|connection| {
            match node.metrics.connections.get() < CONNECTIONS_MAX as i64 {
                true => Ok(connection),
                false => Err(io::Error::other(format!("there are {CONNECTIONS_MAX} already"))),
            }
        });
        match (std::mem::replace(&mut was_well, accepted.is_ok()), accepted) {
            (_, Ok(connection)) => node.spawn(converse(node.clone(), connection, buffers.clone())),
            (true, Err(error)) => tracing::warn!(%error, "can't accept a connection"),
            (false, Err(_)) => sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn converse(node: Arc<Node>, connection: Connection, buffers: Arc<Buffers>) {
    let Connection { reader, writer, remote } = connection;
    let (queue, queued) = mpsc::unbounded_channel();
    let reading = async {
        let Err(error) =
            read(&node, Frames::new(reader, buffers), Session::new(remote.ip()), queue).await;
        if error.kind() == io::ErrorKind::InvalidData {
            node.metrics.malformed_requests.inc();
            tracing::info!(%remote, "closing a connection: {error}");
        }
        sleep(DRAIN_TIME_MAX).await;
    };
    node.metrics.connections.inc();
    tokio::select! {
        biased;
        () = reading => {}
        _ = write(writer, queued) => {}
    }
    node.metrics.connections.dec();
}

async fn read(
    node: &Arc<Node>,
    mut frames: Frames,
    mut session: Session,
    queue: mpsc::UnboundedSender<Pending>,
) -> io::Result<std::convert::Infallible> {
    let room = Arc::new(Semaphore::new(PENDING_BYTES_MAX));
    loop {
        let frame = frames.next().await?;
        let share = frame.len().clamp(PENDING_BYTES_MIN, PENDING_BYTES_MAX) as u32;
        let share = room.clone().acquire_many_owned(share).await.map_err(io::Error::other)?;
        let reply = api::begin(node, &mut session, frame).await;
        let reply = reply.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        queue.send((reply, share)).map_err(|_| io::ErrorKind::BrokenPipe)?;
    }
}

/// Ends when the connection has to close.
async fn write(
    mut writer: Box<dyn Writer>,
    mut queued: mpsc::UnboundedReceiver<Pending>,
) -> Option<()> {
    let mut next = None;
    loop {
        let (reply, _share) = match next.take() {
            Some(pending) => pending,
            None => queued.recv().await?,
        };
        let (mut chunks, mut goes_on) = (reply.await?, true);
        let mut size_bytes: usize = chunks.iter().map(|chunk| chunk.size_bytes()).sum();
        while goes_on
            && size_bytes < WRITE_BYTES_MAX
            && let Ok((mut reply, share)) = queued.try_recv()
        {
            match (&mut reply).now_or_never() {
                Some(Some(more)) => {
                    size_bytes += more.iter().map(|chunk| chunk.size_bytes()).sum::<usize>();
                    chunks.extend(more);
                }
                Some(None) => goes_on = false,
                None => {
                    next = Some((reply, share));
                    break;
                }
            }
        }
        timeout(SEND_TIME_MAX, writer.send(&chunks)).await.ok()?.ok()?;
        goes_on.then_some(())?;
    }
}
