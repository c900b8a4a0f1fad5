//! The clock, randomness, disk, network and threads that a node runs on. The simulator replaces all
//! of them.

use std::io;
use std::sync::Arc;

use esker_host::disk::{Disk, SystemDisk};
use esker_host::network::tls::Tls;
use esker_host::network::{Network, Tcp};
use esker_host::{Clock, Random, SystemClock, Threads};
use esker_log::Journal;
use tokio::runtime::Handle;

#[derive(Clone)]
pub struct Host {
    pub clock: Arc<dyn Clock>,
    pub random: Random,
    pub disk: Arc<dyn Disk>,
    pub network: Arc<dyn Network>,
    /// Serve clients and peers, and run the Raft groups.
    pub threads: Threads,
    /// Runs all work for the store, so that a producer never queues behind it.
    pub background: Handle,
    /// Runs only the heartbeats between nodes.
    pub heartbeats: Handle,
    /// Starts whatever serves the journal's syncs.
    pub run_journal: fn(&Arc<Journal>) -> io::Result<()>,
}

impl Host {
    pub fn network_under(&self, tls: &Option<Tls>) -> Arc<dyn Network> {
        tls.clone().map_or_else(|| self.network.clone(), |tls| Arc::new(tls))
    }

    /// Requests are served on the caller's runtime.
    pub fn system(background: Handle, heartbeats: Handle) -> Host {
        Host {
            clock: Arc::new(SystemClock),
            random: Random::system(),
            disk: Arc::new(SystemDisk),
            network: Arc::new(Tcp),
            threads: Threads::only_current(),
            background,
            heartbeats,
            run_journal: Journal::spawn_threads,
        }
    }
}
