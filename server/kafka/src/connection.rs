//! Serves clients' connections. Produce requests overlap unless they are large, every other request
//! runs alone, and responses are sent in the order of their requests.
//!
//! A client decides how long some things take: a fetch waits as long as the client says, and a
//! response leaves as fast as the client reads. A client that holds scarce memory meanwhile loses
//! its connection.

use std::sync::Arc;
use std::time::Duration;
use std::{io, slice};

use esker_host::network::{BufferUsage, Chunk, Connection, Frames, Listener, Writer};
use esker_kafka_control::responses::Reply;
use esker_kafka_control::{Budget, ConnectionError, Cost, Endpoint, Session};
use esker_types::NodeOption::MaxConnections;
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::messages::ApiKey;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::dispatch::{self, Client};
use crate::large_request;
use crate::server::KafkaServer;
use crate::starvation::{GRACE_PERIOD, wait_unless_starving_others};

/// The limit on one connection's unanswered requests. A larger request runs alone.
const PENDING_BYTES_MAX: usize = 16 << 20;
/// Every request counts as at least this much, which bounds their number.
const PENDING_BYTES_MIN: usize = 16 << 10;
/// Responses that are ready go out in one write, up to this size. A larger write counts against the
/// node's budget for unread responses, `Memory::answers`.
const WRITE_BYTES_MAX: usize = 64 << 10;
/// A response holds files and cache blocks, so a client has only this long to read it.
const SEND_TIME_MAX: Duration = Duration::from_secs(120);
/// Each time a client reads this much of a response, its grace period starts again.
const STRIDE_BYTES: usize = 2 << 20;
/// During the grace period, unread responses may exceed their budget by this factor.
const OVERDRAFT: usize = 4;
/// What a client asked before it left is still carried out, within this time.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(2);

struct Pending {
    reply: Reply,
    /// A produce request waits for the disk, so its wait is never the client's fault.
    is_produce: bool,
    /// The request's part of `PENDING_BYTES_MAX`, which is freed when this is dropped.
    _permit: OwnedSemaphorePermit,
}

impl KafkaServer {
    /// Serves the clients of `listener` from when `may_accept` resolves.
    pub fn listen(
        self: &Arc<Self>,
        endpoint: Endpoint,
        listener: Box<dyn Listener>,
        may_accept: BoxFuture<'static, ()>,
    ) {
        let server = self.clone();
        self.cluster.tasks.spawn(async move {
            may_accept.await;
            accept(server, endpoint, listener).await;
        });
    }
}

/// Gives the connections to the threads in turn.
async fn accept(server: Arc<KafkaServer>, endpoint: Endpoint, listener: Box<dyn Listener>) {
    let limits = server.config;
    let mut was_refusing = false;
    for number in 0.. {
        let refusal = match listener.accept().await {
            Ok(_) if server.metrics.connections.get() as usize >= limits.connections_max => {
                Some(format!("there are {}: raise {MaxConnections}", limits.connections_max))
            }
            Ok(mut connection) => {
                server.metrics.connections.inc();
                let session =
                    Session::new(&server, &endpoint, connection.remote, connection.subject.take());
                let (cluster, server) = (&server.cluster, server.clone());
                cluster.tasks.spawn_on(cluster.host.threads.get(number), async move {
                    converse(&server, connection, Client::new(session)).await;
                    server.metrics.connections.dec();
                });
                None
            }
            Err(error) => {
                sleep(Duration::from_millis(10)).await;
                Some(error.to_string())
            }
        };
        // Only the first of a run of refusals is logged.
        if !was_refusing && let Some(refusal) = &refusal {
            tracing::warn!("can't accept a connection: {refusal}");
        }
        was_refusing = refusal.is_some();
    }
}

async fn converse(server: &Arc<KafkaServer>, connection: Connection, client: Client) {
    let Connection { reader, writer, remote, .. } = connection;
    let Ok((reader, writer)) = writer.relocate(reader) else { return };
    let (frames, writer) =
        (Frames::new(reader, server.memory.requests.clone()), Mutex::new(writer));
    let response_writer =
        ResponseWriter { writer: &writer, usage: frames.usage(), answers: &server.memory.answers };
    let (queue, queued) = mpsc::unbounded_channel();
    let reading = async {
        let Err(error) = read(server, frames, client, &writer, queue).await;
        if error.kind() == io::ErrorKind::InvalidData {
            server.metrics.malformed_requests.inc();
        }
        if [io::ErrorKind::InvalidData, io::ErrorKind::PermissionDenied].contains(&error.kind()) {
            tracing::info!(%remote, "closing a connection: {error}");
        }
        sleep(DRAIN_TIME_MAX).await;
    };
    tokio::select! {
        biased;
        () = reading => {}
        _ = response_writer.write(queued) => {}
    }
}

async fn read(
    server: &Arc<KafkaServer>,
    mut frames: Frames,
    mut client: Client,
    writer: &Mutex<Box<dyn Writer>>,
    queue: mpsc::UnboundedSender<Pending>,
) -> io::Result<std::convert::Infallible> {
    let (room, usage) = (Arc::new(Semaphore::new(PENDING_BYTES_MAX)), frames.usage());
    loop {
        let login_deadline = client.session.login_deadline();
        // A client that is over a quota is throttled by a pause. A produce request's pause is known
        // as soon as the request has begun, so it is waited out here.
        client.session.pause.wait().await;
        let admission = async {
            // No more requests are read from a client that is not reading its responses.
            drop(writer.lock().await);
            let frame = match login_deadline {
                Some(_) => frames.next_small().await?,
                None => frames.next().await?,
            };
            // A client that has not logged in may take nothing that others share.
            let cost = match login_deadline {
                Some(_) => Cost::default(),
                None => Cost::of(server, &frame).await,
            };
            let is_produce = dispatch::has_key(&frame, ApiKey::Produce);
            // Any other request takes all the room, which is what makes it run alone.
            let size_bytes = match is_produce && !cost.is_large() {
                true => frame.len().max(cost.memory_bytes),
                false => PENDING_BYTES_MAX,
            };
            let room_bytes = size_bytes.clamp(PENDING_BYTES_MIN, PENDING_BYTES_MAX) as u32;
            let permit =
                room.clone().acquire_many_owned(room_bytes).await.map_err(io::Error::other)?;
            io::Result::Ok((frame, cost, is_produce, permit))
        };
        let left = login_deadline.map(|deadline| deadline - Instant::now());
        let (frame, cost, is_produce, _permit) =
            timeout(left.unwrap_or(server.config.idle_time_max), admission).await??;
        // A fetch's pause is known only once the fetch is answered, which may have happened while
        // this request waited for room.
        if !is_produce {
            let is_starving_others = || usage.holds_exhausted_budget();
            wait_unless_starving_others(
                GRACE_PERIOD,
                client.session.pause.wait(),
                is_starving_others,
            )
            .await
            .ok_or(io::ErrorKind::TimedOut)?;
        }
        let reply = match login_deadline {
            Some(deadline) if deadline <= Instant::now() => Err(io::ErrorKind::TimedOut)?,
            Some(deadline) => {
                timeout_at(deadline, Box::pin(dispatch::begin(server, &mut client, frame))).await?
            }
            None if cost.is_large() => {
                Box::pin(large_request::begin(server, &mut client, frame, cost, &usage)).await?
            }
            None => {
                if cost.must_yield() {
                    tokio::task::yield_now().await;
                }
                dispatch::begin(server, &mut client, frame).await
            }
        };
        let reply = reply.map_err(|error| match error {
            ConnectionError::Protocol(_) => io::Error::new(io::ErrorKind::InvalidData, error),
            ConnectionError::NotAuthenticated(_) => {
                io::Error::new(io::ErrorKind::PermissionDenied, error)
            }
        })?;
        queue
            .send(Pending { reply, is_produce, _permit })
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        if client.session.is_over() {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "its login has failed"));
        }
    }
}

/// The half of a connection that writes responses.
struct ResponseWriter<'a> {
    writer: &'a Mutex<Box<dyn Writer>>,
    usage: Arc<BufferUsage>,
    answers: &'a Budget,
}

impl ResponseWriter<'_> {
    /// Ends when the connection has to close. A reply that resolves to `None` asks for that, and so
    /// does a wait that starves other clients.
    async fn write(&self, mut queued: mpsc::UnboundedReceiver<Pending>) -> Option<()> {
        let mut next = None;
        loop {
            let Pending { reply, is_produce, _permit } = match next.take() {
                Some(pending) => pending,
                None => queued.recv().await?,
            };
            let mut chunks = match is_produce {
                true => reply.await?,
                false => {
                    wait_unless_starving_others(GRACE_PERIOD, reply, || {
                        self.usage.holds_exhausted_budget()
                    })
                    .await??
                }
            };
            let (mut size_bytes, mut must_close) = (held_bytes(&chunks), false);
            while !must_close
                && size_bytes < WRITE_BYTES_MAX
                && let Ok(mut pending) = queued.try_recv()
            {
                match (&mut pending.reply).now_or_never() {
                    Some(Some(more)) => {
                        size_bytes += held_bytes(&more);
                        chunks.extend(more);
                    }
                    Some(None) => must_close = true,
                    None => {
                        next = Some(pending);
                        break;
                    }
                }
            }
            self.send(&chunks, if size_bytes > WRITE_BYTES_MAX { size_bytes } else { 0 }).await?;
            if must_close {
                return None;
            }
        }
    }

    async fn send(&self, chunks: &[Chunk], counted_bytes: usize) -> Option<()> {
        let (charge, mut writer) = (self.answers.charge(counted_bytes), self.writer.lock().await);
        let is_starving_others = || self.usage.holds_exhausted_budget() || charge.is_over_budget();
        let sending = async {
            for stride in strides(chunks) {
                wait_unless_starving_others(GRACE_PERIOD, writer.send(stride), is_starving_others)
                    .await?
                    .ok()?;
            }
            Some(())
        };
        // Beyond the overdraft, the connection closes unless the socket takes the response at once.
        // `timeout` polls the send before it looks at the clock, so a zero limit still allows a
        // try.
        let time_limit = if charge.is_beyond(OVERDRAFT) { Duration::ZERO } else { SEND_TIME_MAX };
        timeout(time_limit, sending).await.ok()?
    }
}

/// Splits `chunks` each time that the memory they hold passes a multiple of [`STRIDE_BYTES`].
fn strides(chunks: &[Chunk]) -> impl Iterator<Item = &[Chunk]> {
    let mut total_bytes = 0;
    chunks.split_inclusive(move |chunk| {
        let strides_before = total_bytes / STRIDE_BYTES;
        total_bytes += held_bytes(slice::from_ref(chunk));
        total_bytes / STRIDE_BYTES > strides_before
    })
}

/// A range of a file takes no memory.
fn held_bytes(chunks: &[Chunk]) -> usize {
    chunks.iter().filter(|chunk| matches!(chunk, Chunk::Memory(_))).map(Chunk::size_bytes).sum()
}
