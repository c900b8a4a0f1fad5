//! Serves a request of any API whose [`Cost`] is large.
//!
//! The request waits for its share of the node's memory before it is decoded, and holds the share
//! until its response is encoded. All its work, from decoding to freeing, runs as
//! [`esker_host::LongWork`]. So no handler has to yield, and no other client waits for one.
//!
//! A connection serves nothing else meanwhile. So it needs only one share, and the reply is polled
//! whenever it is woken.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_host::network::BufferUsage;
use esker_kafka_control::responses::Reply;
use esker_kafka_control::{ConnectionError, Cost, MemoryShare};
use tokio::time::timeout;

use crate::dispatch::{self, Client};
use crate::server::KafkaServer;
use crate::starvation::{GRACE_PERIOD, wait_unless_starving_others};

/// How long a request may keep a share that others wait for. Most clients give up after this long.
const HOLD_TIME: Duration = Duration::from_secs(30);
/// A client that has left is not noticed while its request waits for a share.
const WAIT_TIME_MAX: Duration = Duration::from_secs(60);

/// Like [`dispatch::begin`], but may also time out. `usage` is that of the connection's frames.
pub async fn begin(
    server: &Arc<KafkaServer>,
    client: &mut Client,
    frame: Bytes,
    cost: Cost,
    usage: &BufferUsage,
) -> io::Result<Result<Reply, ConnectionError>> {
    let share = client.share.clone();
    let acquiring = share.acquire(&server.memory.decoded, cost.memory_bytes);
    let waiting =
        wait_unless_starving_others(GRACE_PERIOD, acquiring, || usage.holds_exhausted_budget());
    if !matches!(timeout(WAIT_TIME_MAX, waiting).await, Ok(Some(()))) {
        tracing::info!("closing a connection: its large request has waited too long for memory");
        return Err(io::ErrorKind::TimedOut.into());
    }
    let begun = run(server, &share, Box::pin(dispatch::begin(server, client, frame))).await;
    let reply = match begun {
        Some(Ok(reply)) => reply,
        Some(Err(error)) => return Ok(Err(error)),
        None => return Err(io::ErrorKind::TimedOut.into()),
    };
    let server = server.clone();
    let reply: Reply = Box::pin(async move {
        let chunks = run(&server, &share, reply).await;
        share.release();
        chunks.flatten()
    });
    Ok(Ok(reply))
}

/// Returns `None` if the work has kept other large requests waiting for too long.
async fn run<T>(
    server: &KafkaServer,
    share: &MemoryShare,
    work: impl Future<Output = T>,
) -> Option<T> {
    let working = server.long_work.run(work);
    let done = wait_unless_starving_others(HOLD_TIME, working, || share.is_wanted()).await;
    if done.is_none() {
        tracing::info!("closing a connection: its large request holds memory that others need");
    }
    done
}
