//! Running blocking work without stalling an async thread.

use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::JoinHandle;

/// A lock that is held for longer than this is probably held by a thread that waits for the disk.
const SHORT_LOCK_WAIT_MAX: Duration = Duration::from_micros(500);

/// The calls of [`short_call`] that are under way, oldest first.
static SHORT_CALLS: Mutex<Vec<(ThreadId, Instant)>> = Mutex::new(Vec::new());

/// Runs `work` on a thread for blocking work. A runtime of one thread, as the simulator's are, runs
/// it as a task instead, so that nothing happens beside that thread.
pub fn spawn_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::CurrentThread => tokio::spawn(async { work() }),
        _ => tokio::task::spawn_blocking(work),
    }
}

/// Runs `work` here, while another thread takes over this thread's other tasks. Waking that thread
/// takes about as much CPU as a small request does.
pub(crate) fn block_in_place<T>(work: impl FnOnce() -> T) -> T {
    if can_hand_over() { tokio::task::block_in_place(work) } else { work() }
}

/// Runs `work` here. If it is long, another thread takes over this thread's other tasks meanwhile.
/// The caller bounds how many such calls are under way.
pub fn hand_over_if<T>(is_long: bool, work: impl FnOnce() -> T) -> T {
    if is_long { block_in_place(work) } else { work() }
}

pub(crate) fn can_hand_over() -> bool {
    Handle::try_current()
        .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Like [`block_in_place`], for a call that is quick on a healthy disk. See [`longest_disk_stall`].
pub(crate) fn short_call<T>(call: impl FnOnce() -> T) -> T {
    if !can_hand_over() {
        return call();
    }
    let id = thread::current().id();
    SHORT_CALLS.lock().push((id, Instant::now()));
    let result = block_in_place(call);
    SHORT_CALLS.lock().retain(|(caller, _)| *caller != id);
    result
}

/// How long the oldest unfinished write, file creation or wait for an [`IoMutex`] has lasted. The
/// caller's other tasks go on meanwhile, so nothing else shows that the disk hangs.
pub fn longest_disk_stall() -> Duration {
    SHORT_CALLS.lock().first().map_or(Duration::ZERO, |(_, began)| began.elapsed())
}

/// A mutex that may be held during file I/O. A task that has to wait long for it does not hold up
/// the other tasks of its thread.
pub struct IoMutex<T>(Mutex<T>);

impl<T> IoMutex<T> {
    pub fn new(value: T) -> IoMutex<T> {
        IoMutex(Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let guard = self.0.try_lock_for(SHORT_LOCK_WAIT_MAX);
        guard.unwrap_or_else(|| short_call(|| self.0.lock()))
    }
}
