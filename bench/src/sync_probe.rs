//! What the disk does to a bare program's syncs, while a server is being measured on it.

use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Sender, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(10);

/// Overwrites and syncs one page at a fixed rate.
pub struct SyncProbe {
    running: Sender<()>,
    latencies: JoinHandle<Vec<Duration>>,
}

impl SyncProbe {
    pub fn start() -> SyncProbe {
        let (file, (running, stopped)) = (tempfile::tempfile().unwrap(), mpsc::channel());
        let latencies = thread::spawn(move || {
            let (mut latencies, mut due) = (Vec::new(), Instant::now());
            while stopped.try_recv() == Err(TryRecvError::Empty) {
                file.write_all_at(&[1; 4096], 0).and_then(|()| file.sync_data()).unwrap();
                latencies.push(due.elapsed());
                due += INTERVAL;
                thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            latencies
        });
        SyncProbe { running, latencies }
    }

    /// Counted from when each sync was due, as a producer's latency is.
    pub fn p99_ms(self) -> f64 {
        drop(self.running);
        let mut latencies = self.latencies.join().unwrap();
        latencies.sort();
        latencies[latencies.len() * 99 / 100].as_secs_f64() * 1e3
    }
}
