//! A proxy in front of each node's peer port, so that a test can partition the network.
//!
//! A cut stalls bytes and closes nothing, as a real partition does. What was held back arrives,
//! late, once the cut heals.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};

use esker_replication::Hello;
use esker_types::envelope::unpack;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{oneshot, watch};

use crate::Port;

const CHUNK_BYTES: usize = 64 << 10;
/// A frame's length, its number and the length of its head.
const FRAME_FRONT_BYTES: usize = 12;
const HELLO_BYTES_MAX: usize = 4 << 10;

#[derive(Debug)]
pub struct PeerProxy {
    links: Arc<Links>,
    ports: Vec<Port>,
    /// The proxies have a thread of their own, or a busy test would partition its cluster.
    runtime: Handle,
    _stop: oneshot::Sender<()>,
}

#[derive(Debug, Default)]
struct Links {
    faults: watch::Sender<Faults>,
    delivered_bytes: Mutex<BTreeMap<i32, u64>>,
}

#[derive(Debug, Default)]
struct Faults {
    /// The links that are cut, each as a sender and a receiver.
    cuts: BTreeSet<(i32, i32)>,
    hidden_exits: BTreeSet<i32>,
}

impl PeerProxy {
    pub fn start() -> PeerProxy {
        let runtime = Builder::new_current_thread().enable_io().build().unwrap();
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        std::thread::spawn(move || runtime.block_on(stopped));
        PeerProxy { links: Arc::default(), ports: Vec::new(), runtime: handle, _stop: stop }
    }

    /// Opens a proxy to `node`, which listens at `address`. Returns what the node should advertise.
    pub fn add_node(&mut self, node: i32, address: String) -> String {
        let port = Port::reserve();
        let listener = std::net::TcpListener::bind(port.address()).unwrap();
        listener.set_nonblocking(true).unwrap();
        let links = self.links.clone();
        self.runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            loop {
                let (inbound, _) = listener.accept().await.unwrap();
                // A node that is down shows as a connection that closes.
                tokio::spawn(links.clone().proxy_connection(inbound, node, address.clone()));
            }
        });
        let advertised = port.to_string();
        self.ports.push(port);
        advertised
    }

    /// Stalls what `from` sends to `to`, whichever of them opened the connection.
    pub fn cut(&self, from: i32, to: i32) {
        self.links.faults.send_modify(|faults| faults.cuts.extend([(from, to)]));
    }

    pub fn cut_both_ways(&self, one: i32, other: i32) {
        self.cut(one, other);
        self.cut(other, one);
    }

    /// Hides from the other nodes that `node` has closed its connections. They can then learn of
    /// its exit only from its messages or from a timeout.
    pub fn hide_exit(&self, node: i32) {
        self.links.faults.send_modify(|faults| faults.hidden_exits.extend([node]));
    }

    pub fn heal(&self) {
        self.links.faults.send_replace(Faults::default());
    }

    /// The bytes delivered to `node` so far, except the hellos of the peers that connected to it.
    pub fn delivered_bytes(&self, node: i32) -> u64 {
        self.links.delivered_bytes.lock().unwrap().get(&node).copied().unwrap_or(0)
    }
}

impl Links {
    async fn proxy_connection(
        self: Arc<Self>,
        mut inbound: TcpStream,
        to: i32,
        address: String,
    ) -> io::Result<()> {
        let (from, hello) = read_hello(&mut inbound).await?;
        self.wait_for(|faults| !faults.cuts.contains(&(from, to))).await;
        let mut outbound = TcpStream::connect(address).await?;
        inbound.set_nodelay(true)?;
        outbound.set_nodelay(true)?;
        outbound.write_all(&hello).await?;
        let ((from_inbound, to_inbound), (from_outbound, to_outbound)) =
            (inbound.split(), outbound.split());
        let (there, back) = tokio::join!(
            self.forward((from, from_inbound), (to, to_outbound)),
            self.forward((to, from_outbound), (from, to_inbound)),
        );
        there.and(back)
    }

    async fn forward(
        &self,
        (from, mut reader): (i32, ReadHalf<'_>),
        (to, mut writer): (i32, WriteHalf<'_>),
    ) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            // A reset, like a clean close, has to cross the network, so a cut delays it too.
            let size_bytes = reader.read(&mut chunk).await.unwrap_or(0);
            self.wait_for(|faults| {
                let is_hidden_exit = size_bytes == 0 && faults.hidden_exits.contains(&from);
                !(is_hidden_exit || faults.cuts.contains(&(from, to)))
            })
            .await;
            if size_bytes == 0 {
                return writer.shutdown().await;
            }
            writer.write_all(&chunk[..size_bytes]).await?;
            *self.delivered_bytes.lock().unwrap().entry(to).or_default() += size_bytes as u64;
        }
    }

    async fn wait_for(&self, holds: impl Fn(&Faults) -> bool) {
        self.faults.subscribe().wait_for(holds).await.expect("`self` holds the sender");
    }
}

/// Returns the id of the connecting node, and its hello frame.
async fn read_hello(inbound: &mut TcpStream) -> io::Result<(i32, Vec<u8>)> {
    let size_bytes = inbound.read_u32().await?;
    assert!(size_bytes as usize <= HELLO_BYTES_MAX, "{size_bytes} bytes are too many for a hello");
    let mut frame = size_bytes.to_be_bytes().to_vec();
    frame.resize(4 + size_bytes as usize, 0);
    inbound.read_exact(&mut frame[4..]).await?;
    // MessagePack has an enum as a map from the variant's name.
    let request: BTreeMap<String, Hello> =
        unpack(&frame[FRAME_FRONT_BYTES..]).expect("a peer opens with a hello");
    let hello = request.into_values().next().expect("the request names its variant");
    Ok((hello.id.node.0, frame))
}
