//! A whole node in memory, on paused time, with the topic `t` and a batch in it.
//!
//! Starting one takes as long as many inputs do, so each serves several before it is replaced.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_access::sasl::Mechanism;
use esker_host::disk::{Disk, MemoryDisk};
use esker_host::{Clock, Random};
use esker_server::{Config, Endpoint, Host, Limits, NodeError, SecurityConfig};
use esker_tiering::Store;
use esker_types::NodeId;
use object_store::memory::InMemory;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::encode;
use crate::pipes::Pipes;

pub const KAFKA: &str = "127.0.0.1:9092";
pub const SASL: &str = "127.0.0.1:9094";
pub const PEERS: &str = "127.0.0.1:9093";
const INPUTS_PER_NODE: usize = 100;
const SYNC_TIME: Duration = Duration::from_millis(10);
const ANSWER_TIME_MAX: Duration = Duration::from_millis(300);

thread_local!(static CURRENT: RefCell<Option<(Runtime, Node)>> = const { RefCell::new(None) });

pub struct Node {
    network: Arc<Pipes>,
    main: JoinHandle<Result<(), NodeError>>,
    stop: oneshot::Sender<()>,
    inputs: usize,
}

struct Stopped;

impl Clock for Stopped {
    fn now_ms(&self) -> i64 {
        1000
    }
}

pub fn runtime() -> Runtime {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("it needs nothing of the system")
}

pub fn with<T>(work: impl AsyncFnOnce(&Node) -> T) -> T {
    let (runtime, mut node) = CURRENT.take().unwrap_or_else(|| {
        let runtime = runtime();
        let node = runtime.block_on(Node::start());
        (runtime, node)
    });
    let outcome = runtime.block_on(work(&node));
    node.inputs += 1;
    CURRENT.set(Some((runtime, node)));
    if CURRENT.with_borrow(|it| it.iter().any(|(_, node)| node.is_spent())) {
        retire();
    }
    outcome
}

/// Stops the node, so that the next input meets a new one.
pub fn retire() {
    if let Some((runtime, Node { main, stop, .. })) = CURRENT.take() {
        drop(stop);
        let stopped = runtime.block_on(async { timeout(Duration::from_secs(60), main).await });
        stopped.expect("the node stops").expect("it has not panicked").ok();
    }
}

pub fn host(network: Arc<Pipes>) -> Host {
    let disk = Arc::new(MemoryDisk::default());
    disk.create_directory("/data".as_ref()).expect("the disk is sound");
    Host {
        clock: Arc::new(Stopped),
        random: Random::seeded(1),
        disk,
        network,
        threads: esker_host::Threads::only_current(),
        background: Handle::current(),
        heartbeats: Handle::current(),
        run_journal: |journal| {
            let journal = journal.clone();
            tokio::spawn(async move {
                loop {
                    journal.run_pending();
                    sleep(SYNC_TIME).await;
                }
            });
            Ok(())
        },
    }
}

impl Node {
    async fn start() -> Node {
        let network = Arc::new(Pipes::default());
        let host = host(network.clone());
        let ((stop, stopped), (ready, is_ready)) = (oneshot::channel(), oneshot::channel());
        let (ready, stopped) = (|_| _ = ready.send(()), async { _ = stopped.await });
        let main =
            tokio::spawn(esker_server::serve(config(), host, Box::new(ready), Box::pin(stopped)));
        is_ready.await.expect("the node starts");
        let node = Node { network, main, stop, inputs: 0 };
        for request in encode::preparation() {
            node.exchange(KAFKA, &[request]).await;
            sleep(ANSWER_TIME_MAX).await;
        }
        node
    }

    fn is_spent(&self) -> bool {
        self.inputs == INPUTS_PER_NODE || self.main.is_finished()
    }

    /// Sends frames on a new connection, and returns the answers that come in time.
    pub async fn exchange(&self, address: &str, frames: &[Vec<u8>]) -> Vec<Bytes> {
        let (mut stream, mut answers) = (self.network.call(address), Vec::new());
        let talk = async {
            // A peer sends nothing more until its hello is answered.
            let hello_count = usize::from(address == PEERS).min(frames.len());
            for pipelined in <[_; 2]>::from(frames.split_at(hello_count)) {
                for frame in pipelined {
                    stream.write_u32(frame.len() as u32).await?;
                    stream.write_all(frame).await?;
                }
                for _ in pipelined {
                    let mut answer = vec![0; stream.read_u32().await? as usize];
                    stream.read_exact(&mut answer).await?;
                    answers.push(answer.into());
                }
            }
            std::io::Result::Ok(())
        };
        timeout(ANSWER_TIME_MAX, talk).await.ok();
        answers
    }
}

fn config() -> Config {
    let mut limits = Limits { inflated_bytes_max: 1 << 20, ..Limits::default() };
    limits.catalog.partitions_max = 8;
    Config {
        data_directory: "/data".into(),
        node_id: NodeId(1),
        rack: None,
        listen: KAFKA.to_owned(),
        advertise: None,
        http_listen: None,
        http_hosts: Vec::new(),
        tls: None,
        sasl: false,
        listeners: vec![Endpoint {
            name: "sasl".into(),
            listen: SASL.to_owned(),
            advertise: None,
            tls: None,
            sasl: true,
        }],
        security: SecurityConfig {
            mechanisms: Mechanism::ALL.into(),
            super_users: vec!["User:ANONYMOUS".to_owned()],
            first_admin: Some(("u".to_owned(), "password".into())),
            ..SecurityConfig::default()
        },
        push_allow: Vec::new(),
        peer_tls: None,
        peer_listen: Some(PEERS.to_owned()),
        peer_advertise: None,
        seeds: Vec::new(),
        store: Some(Store::wrap(Arc::new(InMemory::new()), "memory")),
        read_only: false,
        read_cache_bytes: 16 << 20,
        disk_limit_bytes: None,
        group_initial_rebalance_delay: Duration::ZERO,
        partition_metrics: false,
        canary: None,
        limits,
    }
}
