//! Kafka clients that tell the checker of every request and answer.
//!
//! They are less careful than a real one: they ask any node who leads, and sometimes stay with one
//! that has turned them away. An attempt that fails gives `None`.

mod consumer;
mod fetch_session;
mod group;
mod members;
mod offsets;
mod offsets_topic;
mod operator;
mod producer;
mod retries;
mod rivals;
mod settings;
mod table;
mod transactional_producer;
mod undo;
mod workers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use esker_client::text;
use esker_host::network::{Buffers, Chunk, Frames, Network, Writer};
use esker_protocol::{decode_response, encode_request};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{ApiKey, MetadataRequest, MetadataResponse};
use kafka_protocol::protocol::Request;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::timeout;

use crate::checker::{History, Log};
use crate::plan::Plan;
use crate::rng;
use crate::timeline::{CLIENTS, Host, sleep};
use crate::trace::note;
use crate::world::network::{Interface, KAFKA_PORT, address};
use fetch_session::FetchSession;

/// Repeats an attempt until it succeeds.
macro_rules! retry {
    ($client:ident.$($attempt:tt)*) => {
        loop {
            match $client.$($attempt)*.await {
                Some(outcome) => break outcome,
                None => $client.back_off().await,
            }
        }
    };
}
pub use members::Topics;
pub(crate) use retry;
pub use transactional_producer::WRITERS;

/// What the clients of one cluster share.
pub struct Cluster {
    pub plan: Arc<Plan>,
    pub bootstrap: Vec<Host>,
    pub history: Mutex<History>,
    /// Clients finish what they have begun, and end.
    pub is_closing: AtomicBool,
}

pub struct Client {
    cluster: Arc<Cluster>,
    /// Which of the history's logs it works on.
    log: usize,
    link: Option<Link>,
}

struct Link {
    host: Host,
    frames: Frames,
    writer: Box<dyn Writer>,
    /// Half of the connections read the client's log in a session.
    fetch_session: Option<FetchSession>,
}

impl Cluster {
    pub fn client(self: &Arc<Self>, log: usize) -> Client {
        Client { cluster: self.clone(), log, link: None }
    }
}

impl Client {
    pub fn log(&self) -> MappedMutexGuard<'_, Log> {
        MutexGuard::map(self.cluster.history.lock(), |history| &mut history.logs[self.log])
    }

    fn partition(&self) -> (String, i32) {
        let log = self.log();
        (log.topic.name.clone(), log.partition)
    }

    /// Waits about `turns` times as long as the plan's pace, and says whether to go on.
    async fn rest(&mut self, turns: u64) -> bool {
        sleep(rng::in_range(0..=2 * turns * self.cluster.plan.pace_ms)).await;
        !self.cluster.is_closing.load(Relaxed)
    }

    pub async fn back_off(&mut self) {
        self.link.take_if(|_| rng::chance(80));
        sleep(rng::in_range(20..=400)).await;
    }

    async fn in_time<T>(
        limit_ms: u64,
        work: impl Future<Output = std::io::Result<T>>,
    ) -> Option<T> {
        timeout(Duration::from_millis(limit_ms), work).await.ok()?.ok()
    }

    pub async fn dial(&mut self, host: Host) -> Option<()> {
        if self.link.take_if(|link| link.host != host).is_some() || self.link.is_none() {
            let address = address(host, KAFKA_PORT).to_string();
            let connection = Client::in_time(1000, Interface(CLIENTS).connect(&address)).await?;
            let frames = Frames::new(connection.reader, Buffers::new(64 << 20, 0));
            let fetch_session = rng::chance(50).then(FetchSession::default);
            self.link = Some(Link { host, frames, writer: connection.writer, fetch_session });
        }
        Some(())
    }

    pub async fn dial_any(&mut self) -> Option<()> {
        self.dial(rng::pick(&self.cluster.bootstrap)).await
    }

    /// Keeps the connection that it has, if any.
    async fn dial_leader(&mut self) -> Option<()> {
        if self.link.is_some() {
            return Some(());
        }
        let (topic, partition) = self.partition();
        self.dial_leader_of(&topic, partition).await
    }

    async fn dial_leader_of(&mut self, topic: &str, partition: i32) -> Option<()> {
        self.dial_any().await?;
        let metadata = self.metadata(Some(topic)).await?;
        let found = metadata.topics[0].partitions.iter().find(|it| it.partition_index == partition);
        self.dial(found?.leader_id.0.try_into().ok()?).await
    }

    pub async fn metadata(&mut self, topic: Option<&str>) -> Option<MetadataResponse> {
        let topics =
            topic.map(|name| vec![MetadataRequestTopic::default().with_name(Some(text(name)))]);
        self.call(
            MetadataRequest::default().with_topics(topics).with_allow_auto_topic_creation(false),
        )
        .await
    }

    async fn call<T: Request>(&mut self, request: T) -> Option<T::Response> {
        self.send(request).await?;
        self.receive::<T>().await
    }

    async fn call_at<T: Request>(&mut self, version: i16, request: T) -> Option<T::Response> {
        self.write(encode_request(&request, version, 0, "sim").expect("it fits its version"))
            .await?;
        self.receive_at::<T>(version).await
    }

    async fn send<T: Request>(&mut self, request: T) -> Option<()> {
        self.write(encode_request(&request, version::<T>(), 0, "sim").expect("it fits its version"))
            .await
    }

    async fn receive<T: Request>(&mut self) -> Option<T::Response> {
        self.receive_at::<T>(version::<T>()).await
    }

    async fn receive_at<T: Request>(&mut self, version: i16) -> Option<T::Response> {
        let frame = self.read(self.cluster.plan.timeout_ms).await?;
        Some(decode_response::<T>(frame, version).expect("an answer is malformed").1)
    }

    async fn write(&mut self, frame: Bytes) -> Option<()> {
        let sent = self.link.as_mut()?.writer.send(&[Chunk::Memory(frame)]).await;
        sent.inspect_err(|_| self.link = None).ok()
    }

    async fn read(&mut self, limit_ms: u64) -> Option<Bytes> {
        let frame = Client::in_time(limit_ms, self.link.as_mut()?.frames.next()).await;
        self.link.take_if(|_| frame.is_none());
        frame
    }

    /// The host that it is connected to, for the trace.
    fn peer(&self) -> Host {
        self.link.as_ref().map_or(CLIENTS, |link| link.host)
    }

    /// These clients send only valid requests, so a non-retriable error fails the run.
    fn check(&self, what: &str, code: i16) -> Option<()> {
        let Some(error) = ResponseError::try_from_code(code) else { return Some(()) };
        note!("node {} answers {what} with {error:?}", self.peer());
        assert!(error.is_retriable(), "node {} has answered {what} with {error:?}", self.peer());
        None
    }
}

fn version<T: Request>() -> i16 {
    match ApiKey::try_from(T::KEY) {
        Ok(ApiKey::Fetch) => 11,
        Ok(ApiKey::Metadata) => 10,
        Ok(ApiKey::Produce | ApiKey::OffsetCommit) => 7,
        Ok(ApiKey::OffsetFetch | ApiKey::CreateTopics) => 5,
        Ok(ApiKey::OffsetForLeaderEpoch) => 3,
        Ok(ApiKey::AlterPartitionReassignments) => 0,
        _ => 1,
    }
}
