//! TCP, as programs see it. Bytes arrive in order or not at all: loss is a delay, and a cut link
//! holds what is sent until it heals. A killed process closes its connections. A host without power
//! says nothing, and resets them once it is back.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::Bytes;
use esker_host::network::{Chunk, Connection, Listener, Network, Reader, Writer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::timeline::{self, Host, now};
use crate::{rng, trace};

pub const KAFKA_PORT: u16 = 9092;
pub const PEER_PORT: u16 = 9093;
const RETRANSMIT_MS: u64 = 200;

#[derive(Default)]
pub struct Fabric {
    pub latency_ms_max: u64,
    /// Until then, packets are lost and delayed.
    pub lossy_until: u64,
    /// Until when nothing gets from one host to another.
    pub cuts: BTreeMap<(Host, Host), u64>,
    /// The hosts that have no power.
    pub dark: BTreeSet<Host>,
    listeners: BTreeMap<SocketAddr, UnboundedSender<Connection>>,
    wires: Vec<Weak<Wire>>,
}

thread_local!(static FABRIC: RefCell<Fabric> = RefCell::default());

pub fn fabric<T>(work: impl FnOnce(&mut Fabric) -> T) -> T {
    FABRIC.with_borrow_mut(work)
}

pub fn address(host: Host, port: u16) -> SocketAddr {
    ([10, 0, 0, host], port).into()
}

impl Fabric {
    fn carries(&self, from: Host, to: Host) -> bool {
        !self.dark.contains(&to) && self.cuts.get(&(from, to)).is_none_or(|until| *until <= now())
    }

    fn delay_ms(&self) -> u64 {
        let is_lost = now() < self.lossy_until && rng::chance(15);
        1 + rng::spread(self.latency_ms_max)
            + if is_lost { rng::spread(10 * RETRANSMIT_MS) } else { 0 }
    }

    /// Breaks about half of the connections that `host` has.
    pub fn reset(&mut self, host: Host) {
        self.wires.retain(|wire| wire.strong_count() > 0);
        let wires = self.wires.iter().filter_map(Weak::upgrade);
        wires.filter(|wire| wire.ends.contains(&host) && rng::chance(50)).for_each(|it| it.reset());
    }
}

/// One connection. Lane `n` carries what end `n` sends.
struct Wire {
    ends: [Host; 2],
    lanes: Mutex<Option<[Lane; 2]>>,
}

struct Lane {
    /// Each with its time of arrival. An empty one says that the sender has closed.
    packets: VecDeque<(u64, Bytes)>,
    inbox: UnboundedSender<Bytes>,
}

impl Wire {
    fn open(ends: [Host; 2]) -> [Connection; 2] {
        let ((first, from_first), (second, from_second)) =
            (unbounded_channel(), unbounded_channel());
        let lanes = [first, second].map(|inbox| Lane { packets: VecDeque::new(), inbox });
        let wire = Arc::new(Wire { ends, lanes: Mutex::new(Some(lanes)) });
        fabric(|fabric| fabric.wires.push(Arc::downgrade(&wire)));
        [(0, from_second), (1, from_first)].map(|(end, inbox)| Connection {
            subject: None,
            reader: Box::new(Inbound { inbox, unread: Bytes::new() }),
            writer: Box::new(Outbound { wire: wire.clone(), end }),
            remote: address(ends[1 - end], 50_000),
        })
    }

    fn post(self: &Arc<Self>, end: usize, packet: Bytes) -> io::Result<()> {
        let mut lanes = self.lanes.lock();
        let packets = &mut lanes.as_mut().ok_or(io::ErrorKind::BrokenPipe)?[end].packets;
        let arrival = now() + fabric(|fabric| fabric.delay_ms());
        trace::absorb(&packet);
        packets.push_back((arrival, packet));
        if packets.len() == 1 {
            self.deliver_at(arrival, end);
        }
        Ok(())
    }

    fn deliver_at(self: &Arc<Self>, time: u64, end: usize) {
        let wire = self.clone();
        timeline::at(time, move || wire.deliver(end));
    }

    fn deliver(self: &Arc<Self>, end: usize) {
        let (from, to) = (self.ends[end], self.ends[1 - end]);
        let mut lanes = self.lanes.lock();
        let Some(Lane { packets, inbox }) = lanes.as_mut().map(|it| &mut it[end]) else { return };
        if !fabric(|fabric| fabric.carries(from, to)) {
            return self.deliver_at(now() + RETRANSMIT_MS, end);
        }
        if inbox.is_closed() {
            drop(lanes);
            return self.reset();
        }
        while let Some((_, packet)) = packets.pop_front_if(|(arrival, _)| *arrival <= now()) {
            inbox.send(packet).ok();
        }
        packets.front().inspect(|(arrival, _)| self.deliver_at(*arrival, end));
        timeline::wake(to);
    }

    fn reset(&self) {
        self.lanes.lock().take();
        self.ends.into_iter().for_each(timeline::wake);
    }
}

struct Inbound {
    inbox: UnboundedReceiver<Bytes>,
    unread: Bytes,
}

impl AsyncRead for Inbound {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            self.unread =
                ready!(self.inbox.poll_recv(context)).ok_or(io::ErrorKind::ConnectionReset)?;
        }
        let size_bytes = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(size_bytes));
        Poll::Ready(Ok(()))
    }
}

struct Outbound {
    wire: Arc<Wire>,
    end: usize,
}

#[async_trait]
impl Writer for Outbound {
    async fn send(&mut self, chunks: &[Chunk]) -> io::Result<()> {
        let mut bytes = Vec::new();
        for chunk in chunks {
            bytes.extend_from_slice(&chunk.bytes()?);
        }
        let mut bytes = Bytes::from(bytes);
        if bytes.len() > 1 && rng::chance(5) {
            self.wire.post(
                self.end,
                bytes.split_to(rng::in_range(1..=bytes.len() as u64 - 1) as usize),
            )?;
        }
        if bytes.is_empty() { Ok(()) } else { self.wire.post(self.end, bytes) }
    }

    fn relocate(self: Box<Self>, reader: Reader) -> io::Result<(Reader, Box<dyn Writer>)> {
        Ok((reader, self))
    }
}

impl Drop for Outbound {
    fn drop(&mut self) {
        if !fabric(|fabric| fabric.dark.contains(&self.wire.ends[self.end])) {
            self.wire.post(self.end, Bytes::new()).ok();
        }
    }
}

/// A host's network interface.
pub struct Interface(pub Host);

#[async_trait]
impl Network for Interface {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        let (address, (door, backlog)) =
            (address.parse().map_err(io::Error::other)?, unbounded_channel());
        fabric(|fabric| fabric.listeners.insert(address, door));
        Ok(Box::new(Port { address, backlog: backlog.into() }))
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        let address: std::net::SocketAddrV4 = address.parse().map_err(io::Error::other)?;
        let (from, to) = (self.0, address.ip().octets()[3]);
        timeline::sleep(fabric(|fabric| 2 * fabric.delay_ms())).await;
        while !fabric(|fabric| fabric.carries(from, to) && fabric.carries(to, from)) {
            timeline::sleep(5 * RETRANSMIT_MS).await;
        }
        let door = fabric(|fabric| fabric.listeners.get(&address.into()).cloned());
        let door = door.filter(|door| !door.is_closed()).ok_or(io::ErrorKind::ConnectionRefused)?;
        let [ours, theirs] = Wire::open([from, to]);
        door.send(theirs).ok();
        timeline::wake(to);
        Ok(ours)
    }
}

struct Port {
    address: SocketAddr,
    backlog: tokio::sync::Mutex<UnboundedReceiver<Connection>>,
}

#[async_trait]
impl Listener for Port {
    async fn accept(&self) -> io::Result<Connection> {
        Ok(self.backlog.lock().await.recv().await.ok_or(io::ErrorKind::NotConnected)?)
    }

    fn address(&self) -> io::Result<SocketAddr> {
        Ok(self.address)
    }
}
