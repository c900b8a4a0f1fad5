//! The runtime that heartbeats run on, and its check that the rest of the node is not stalled.

use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use esker_host::network::Buffers;
use esker_host::{Clock, Threads};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

/// A ping is held this long when there is no news, which paces the peer's pings.
pub const PING_HOLD: Duration = Duration::from_millis(100);
const PONG_BYTES_MAX: usize = 4 << 20;
/// A node with a thread or a write that is held up for longer falls silent, so that its Raft groups
/// move.
const STALL_MAX: Duration = Duration::from_secs(10);

pub struct HeartbeatRuntime {
    pub runtime: Handle,
    pub buffers: Arc<Buffers>,
    /// When the threads that serve requests last ran, with no write stalled.
    awake_at: Mutex<Instant>,
    pub clock: OnceLock<Arc<dyn Clock>>,
}

impl HeartbeatRuntime {
    pub fn new(runtime: Handle) -> HeartbeatRuntime {
        let buffers = Buffers::new(PONG_BYTES_MAX, PONG_BYTES_MAX);
        HeartbeatRuntime {
            runtime,
            buffers,
            awake_at: Mutex::new(Instant::now()),
            clock: OnceLock::new(),
        }
    }

    /// Records that every thread that serves requests is making progress.
    pub async fn record_liveness(&self, threads: &Threads) -> Infallible {
        loop {
            for thread in threads.all() {
                thread.spawn(async {}).await.ok();
            }
            *self.awake_at.lock() = Instant::now() - esker_host::longest_disk_stall();
            sleep(STALL_MAX / 10).await;
        }
    }

    pub async fn wait_until_unstalled(&self) {
        while self.awake_at.lock().elapsed() > STALL_MAX {
            sleep(PING_HOLD).await;
        }
    }
}
