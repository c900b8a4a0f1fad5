//! Nodes for tests. Their disks and their network are in memory, so they run with a paused clock.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use esker_host::disk::MemoryDisk;
use esker_host::network::{Chunk, Connection, Listener, Network, Reader, Writer};
use esker_host::{Random, SystemClock, Threads};
use esker_log::Journal;
use esker_types::{ClusterId, NodeId, PartitionId, RaftGroup};
use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, DuplexStream, WriteHalf};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::sleep;

use crate::{
    FlushLimits, InitialState, Replica, ReplicaId, StateMachine, TargetMembership, Transport,
    WritePolicy,
};

struct Stateless;

impl StateMachine for Stateless {
    fn apply_command(&self, _: &[u8]) -> io::Result<Bytes> {
        Ok(Bytes::new())
    }

    fn encode(&self) -> Vec<u8> {
        Vec::new()
    }

    fn restore(&self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

pub fn id(node: i32) -> ReplicaId {
    ReplicaId { node: NodeId(node), incarnation: 1 }
}

/// Opens the node's replica of a new partition. The first of `voters` is the preferred leader.
pub async fn open_partition(transport: &Arc<Transport>, voters: &[ReplicaId]) -> Arc<Replica> {
    let (disk, root) = (Arc::new(MemoryDisk::default()), Path::new("/data"));
    let journal = Journal::open(disk, Arc::new(SystemClock), Random::seeded(1), root).unwrap();
    let syncing = journal.clone();
    tokio::spawn(async move {
        loop {
            syncing.run_pending();
            sleep(Duration::from_millis(5)).await;
        }
    });
    let group = RaftGroup::Partition(PartitionId { topic: Default::default(), index: 0 });
    let flush_limits = FlushLimits::NONE;
    let policy = WritePolicy { segment_bytes: 200, write_caching: false, flush_limits };
    let target = TargetMembership { voters: voters.to_vec(), ..TargetMembership::default() };
    let initial = InitialState { voters: voters.to_vec(), origin: None };
    let opening =
        Replica::open(transport, &journal, group, Arc::new(Stateless), policy, target, initial);
    opening.await.unwrap()
}

/// Starts node `node`, which connects to the nodes with lower numbers.
pub async fn start_node(network: &Arc<MemoryNetwork>, node: i32) -> Arc<Transport> {
    let (threads, address) = (Threads::only_current(), node.to_string());
    let listener = network.listen(&address).await.unwrap();
    let transport = Transport::new(network.clone(), threads, Handle::current(), id(node), address);
    transport.set_cluster(ClusterId::default());
    tokio::spawn(transport.clone().serve(listener));
    (1..node).for_each(|earlier| transport.add_peer(NodeId(earlier), &earlier.to_string()));
    transport
}

#[derive(Default)]
pub struct MemoryNetwork(Mutex<BTreeMap<String, mpsc::UnboundedSender<Connection>>>);

struct MemoryListener(tokio::sync::Mutex<mpsc::UnboundedReceiver<Connection>>);

struct MemoryWriter(WriteHalf<DuplexStream>);

fn connection(stream: DuplexStream) -> Connection {
    let (reader, writer) = tokio::io::split(stream);
    Connection {
        reader: Box::new(reader),
        writer: Box::new(MemoryWriter(writer)),
        remote: SocketAddr::from(([0_u8; 4], 0)),
        subject: None,
    }
}

#[async_trait]
impl Network for MemoryNetwork {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.lock().insert(address.to_owned(), sender);
        let listener: Box<dyn Listener> =
            Box::new(MemoryListener(tokio::sync::Mutex::new(receiver)));
        Ok(listener)
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        let (near, far) = tokio::io::duplex(64 << 10);
        let listener = self.0.lock().get(address).cloned();
        match listener.is_some_and(|it| it.send(connection(far)).is_ok()) {
            true => Ok(connection(near)),
            false => Err(io::Error::from(io::ErrorKind::ConnectionRefused)),
        }
    }
}

#[async_trait]
impl Listener for MemoryListener {
    async fn accept(&self) -> io::Result<Connection> {
        let accepted = self.0.lock().await.recv().await;
        accepted.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected))
    }

    fn address(&self) -> io::Result<SocketAddr> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[async_trait]
impl Writer for MemoryWriter {
    async fn send(&mut self, chunks: &[Chunk]) -> io::Result<()> {
        for chunk in chunks {
            let bytes = chunk.bytes()?;
            self.0.write_all(&bytes).await?;
        }
        Ok(())
    }

    fn relocate(self: Box<Self>, reader: Reader) -> io::Result<(Reader, Box<dyn Writer>)> {
        let writer: Box<dyn Writer> = self;
        Ok((reader, writer))
    }
}
