//! A program on a host. Each of its threads is a Tokio runtime that runs only when it is told to.
//!
//! Not running the runtimes simulates a pause, and dropping them simulates a crash.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Notify;
use tokio::task::yield_now;

use crate::rng;
use crate::timeline::{self, Host};

/// How often one of several threads gets no CPU for a moment, while the others go on.
const DESCHEDULED_PERCENT: u64 = 3;
const DESCHEDULED_MS_MAX: u64 = 8;

pub struct Process {
    host: Host,
    threads: Vec<Thread>,
    /// When it last ran, and so what its own clock says.
    pub ran_at: u64,
}

struct Thread {
    runtime: Runtime,
    idle: Arc<Notify>,
    descheduled_until: u64,
}

impl Thread {
    /// A short turn ends after `turn_tasks` tasks.
    fn new(turn_tasks: u32) -> Thread {
        let idle = Arc::new(Notify::new());
        let parked = idle.clone();
        let runtime = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .event_interval(turn_tasks)
            .on_thread_park(move || parked.notify_one())
            .on_thread_start(|| {
                panic!("a second thread would spoil replays: use esker_host::spawn_blocking")
            })
            .build();
        let runtime = runtime.expect("it needs nothing of the system");
        Thread { runtime, idle, descheduled_until: 0 }
    }

    /// Fires the timers that are due, and runs a few tasks.
    fn run_short_turn(&self) {
        self.runtime.block_on(yield_now());
    }

    fn run_until_idle(&self) {
        self.runtime.block_on(async {
            yield_now().await;
            self.idle.notified().await;
        });
    }

    /// Whether another thread has woken one of its tasks.
    fn is_woken(&self) -> bool {
        self.runtime.metrics().global_queue_depth() > 0
    }
}

impl Process {
    pub fn new(host: Host, threads: usize) -> Process {
        IS_SYSTEM_CLOCK_STOPPED.set(true);
        let turn_tasks = if threads > 1 { rng::pick(&[2, 8, 61]) } else { 61 };
        let threads = (0..threads).map(|_| Thread::new(turn_tasks)).collect();
        Process { host, threads, ran_at: timeline::now() }
    }

    /// The first thread.
    pub fn handle(&self) -> &Handle {
        self.threads[0].runtime.handle()
    }

    pub fn handles(&self) -> Vec<Handle> {
        self.threads.iter().map(|thread| thread.runtime.handle().clone()).collect()
    }

    /// Brings its clock up to now, calls `first`, and runs its tasks until all of them wait. The
    /// threads take turns in a random order.
    ///
    /// Tokio doesn't say when its next timer is due. So a timer fires at the first run after its
    /// time, which is as late as a busy machine may make it.
    pub fn run(&mut self, first: impl FnOnce()) {
        let now = timeline::now();
        let behind = Duration::from_millis(now - std::mem::replace(&mut self.ran_at, now));
        for thread in &self.threads {
            let _entered = thread.runtime.enter();
            // One poll of `advance` moves the clock and runs no task, so all clocks move together.
            tokio::time::advance(behind).now_or_never();
        }
        if self.threads.len() > 1 && rng::chance(DESCHEDULED_PERCENT) {
            self.deschedule_a_thread();
        }
        let running = self.threads.iter().filter(|thread| thread.descheduled_until <= now);
        let running = rng::shuffled(running.collect());
        timeline::run_as(self.host, || {
            let entered = self.handle().enter();
            first();
            drop(entered);
            for thread in running.iter().filter(|it| running.len() > 1 && it.is_woken()) {
                thread.run_short_turn();
            }
            running.iter().for_each(|thread| thread.run_until_idle());
            while let Some(thread) = running.iter().find(|thread| thread.is_woken()) {
                thread.run_until_idle();
            }
        });
    }

    fn deschedule_a_thread(&mut self) {
        let (host, until) = (self.host, timeline::now() + 1 + rng::spread(DESCHEDULED_MS_MAX));
        let number = rng::in_range(0..=self.threads.len() as u64 - 1) as usize;
        self.threads[number].descheduled_until = until;
        timeline::at(until, move || timeline::wake(host));
    }
}

thread_local!(static IS_SYSTEM_CLOCK_STOPPED: Cell<bool> = const { Cell::new(false) });

/// Takes the place of the C library's. A runtime's paused clock starts at the system's monotonic
/// time, and the threads of a process compare their instants. So that time stands still in a
/// simulation.
///
/// # Safety
///
/// `time` points to room for a `timespec`.
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    // SAFETY: the caller has promised the room.
    unsafe {
        if clock == libc::CLOCK_MONOTONIC && IS_SYSTEM_CLOCK_STOPPED.get() {
            time.write(libc::timespec { tv_sec: 1_000_000, tv_nsec: 0 });
            return 0;
        }
        libc::syscall(libc::SYS_clock_gettime, clock, time) as i32
    }
}
