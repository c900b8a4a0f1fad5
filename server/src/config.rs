//! What a node is told, and what it runs on.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use esker_host::disk::{Disk, SystemDisk};
use esker_host::network::{Network, Tcp};
use esker_host::{Clock, Random, SystemClock};
use esker_log::Journal;
use esker_segment::NodeId;
use esker_tiering::Store;
use tokio::runtime::Handle;

/// A node's settings. An address is `host:port`.
#[derive(Clone)]
pub struct Config {
    pub data_directory: PathBuf,
    pub node_id: NodeId,
    pub rack: Option<String>,
    pub listen: String,
    /// Where clients reach the node, if not at `listen`.
    pub advertise: Option<(String, u16)>,
    pub http_listen: Option<String>,
    /// Names that HTTP requests may be addressed to, besides the node's own.
    pub http_hosts: Vec<String>,
    pub peer_listen: Option<String>,
    pub peer_advertise: Option<String>,
    pub seeds: Vec<String>,
    pub store: Option<Store>,
    /// Serve the topics of the cluster that owns the store, and write nothing there.
    pub read_only: bool,
    pub read_cache_bytes: u64,
    pub disk_limit_bytes: Option<u64>,
    pub group_initial_rebalance_delay: Duration,
    pub partition_metrics: bool,
}

/// The seams through which the world enters.
#[derive(Clone)]
pub struct Host {
    pub clock: Arc<dyn Clock>,
    pub random: Random,
    pub disk: Arc<dyn Disk>,
    pub network: Arc<dyn Network>,
    /// Runs all work for the store, so that a producer never queues behind it.
    pub background: Handle,
    /// Sees to it that the journal's syncs are served.
    pub run_journal: fn(&Arc<Journal>) -> io::Result<()>,
}

impl Host {
    pub fn system(background: Handle) -> Host {
        Host {
            clock: Arc::new(SystemClock),
            random: Random::system(),
            disk: Arc::new(SystemDisk),
            network: Arc::new(Tcp),
            background,
            run_journal: Journal::spawn_threads,
        }
    }
}
