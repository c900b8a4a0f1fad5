//! How a node uses its machine: threads, their priorities, descriptors, the heap and panics.

use std::io;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getpriority_process, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};

pub const THREADS_MAX: u16 = 256;
/// On busy cores, a producer's acknowledgement goes before a replay or an upload.
const STORE_NICENESS: i32 = 5;
/// From Linux 6.12 on, a thread that wakes takes the core from one with a longer slice at once.
const STORE_SLICE: Duration = Duration::from_millis(20);
/// Rust's usual status for a panic.
const PANIC_STATUS: i32 = 101;
/// A panic ends the process after this long, even if stderr is blocked and can't take the report.
const PANIC_REPORT_TIME_MAX: Duration = Duration::from_secs(1);

pub struct Runtimes {
    /// One for each thread that serves requests.
    pub foreground: Vec<Runtime>,
    pub background: Runtime,
    pub heartbeats: Runtime,
}

/// Starts `threads` threads for requests, or one for each core, and half as many for the store.
pub fn prepare(threads: Option<u16>) -> io::Result<Runtimes> {
    exit_on_panic();

    // This comes before any file is opened, because the files get a share of the limit.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();

    let cores =
        || std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX.into());
    let threads = threads.map_or_else(cores, usize::from);
    let niceness = getpriority_process(None)?;
    let runtime = |name: &str, workers, niceness, slice| {
        Builder::new_multi_thread()
            .worker_threads(workers)
            .thread_name(name)
            // Each thread has its own, and inherits them from the one that starts it.
            .on_thread_start(move || schedule(niceness, slice))
            .enable_all()
            .build()
    };
    let background =
        runtime("esker-store", threads.div_ceil(2), niceness + STORE_NICENESS, STORE_SLICE)?;
    #[cfg(target_env = "gnu")]
    background.spawn(give_memory_back());
    let foreground = (0..threads).map(|_| runtime("esker", 1, niceness, Duration::ZERO));
    Ok(Runtimes {
        foreground: foreground.collect::<io::Result<_>>()?,
        heartbeats: runtime("esker-heartbeat", 1, niceness, Duration::ZERO)?,
        background,
    })
}

/// Tokio would end only the task that panics, and the node would go on leading groups that it no
/// longer serves. The process ends before the stack unwinds, so no other thread finds a lock
/// released on half-changed state. To the node's files and its peers, this is a `kill -9`.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let watchdog = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(PANIC_REPORT_TIME_MAX);
            std::process::exit(PANIC_STATUS);
        });
        drop(watchdog);
        report(panic);
        std::process::exit(PANIC_STATUS);
    }));
}

/// For the calling thread, as far as it is allowed. A slice of zero is the system's.
#[expect(unsafe_code, reason = "rustix lacks this call")]
fn schedule(niceness: i32, slice: Duration) {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: niceness,
        sched_priority: 0,
        sched_runtime: slice.as_nanos() as u64,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the structure, and no further than its stated size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

/// glibc keeps freed memory that lies below any that is in use. So a node would stay as large as
/// its fullest read cache, or its largest burst of requests, ever made it.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "only the C library has this call")]
async fn give_memory_back() {
    loop {
        tokio::time::sleep(Duration::from_secs(10)).await;
        // SAFETY: it takes the allocator's locks, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
    }
}
