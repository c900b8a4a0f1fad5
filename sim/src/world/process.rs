//! A program on a host: a Tokio runtime that runs only when it is told to.
//!
//! Not running the runtime simulates a pause, and dropping it simulates a crash.

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Notify;

use crate::timeline::{self, Host};

pub struct Process {
    host: Host,
    runtime: Runtime,
    idle: Arc<Notify>,
    /// When it last ran, and so what its own clock says.
    pub ran_at: u64,
}

impl Process {
    pub fn new(host: Host) -> Process {
        let idle = Arc::new(Notify::new());
        let parked = idle.clone();
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .on_thread_park(move || parked.notify_one())
            .on_thread_start(|| {
                panic!("a second thread would spoil replays: use esker_host::spawn_blocking")
            })
            .build();
        Process {
            host,
            runtime: runtime.expect("it needs nothing of the system"),
            idle,
            ran_at: timeline::now(),
        }
    }

    pub fn handle(&self) -> &Handle {
        self.runtime.handle()
    }

    /// Brings its clock up to now, calls `first`, and runs its tasks until all of them wait.
    ///
    /// Tokio doesn't say when its next timer is due. So a timer fires at the first run after its
    /// time, which is as late as a busy machine may make it.
    pub fn run(&mut self, first: impl FnOnce()) {
        let behind_ms = timeline::now() - std::mem::replace(&mut self.ran_at, timeline::now());
        timeline::run_as(self.host, || {
            self.runtime.block_on(async {
                first();
                tokio::time::advance(Duration::from_millis(behind_ms)).await;
                self.idle.notified().await;
            });
        });
    }
}
