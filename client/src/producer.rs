//! An idempotent producer for one topic.
//!
//! Each partition has a sender task, which keeps batches until they are acknowledged and resends
//! them in order after a failure. The broker recognises duplicates by their sequence numbers.

use std::collections::VecDeque;

use bytes::Bytes;
use esker_api_types::partition_of;
use esker_protocol::message;
use esker_segment::batch::{Builder, Compression};
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::{DescribeProducersRequest, InitProducerIdRequest};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep_until;

use crate::batches::ACKS_ALL;
use crate::error::only;
use crate::{Client, Connection, Error, Record, Reply, Result, Topic, check, text};

const BATCH_BYTES_MAX: usize = 256 << 10;
/// A broker remembers no more than this many of a producer's batches.
const BATCHES_IN_FLIGHT_MAX: usize = 5;
const BATCHES_QUEUED_MAX: usize = 1;

/// Dropping it abandons whatever has not been flushed. An error is final.
pub struct Producer {
    topic: Topic,
    id: i64,
    epoch: i16,
    compression: Compression,
    senders: Vec<SenderHandle>,
    /// The partition that takes records without a key, until its batch is sent.
    sticky: usize,
    _tasks: JoinSet<()>,
}

struct SenderHandle {
    open: Builder,
    dispatched: u64,
    batches: mpsc::Sender<Batch>,
    progress: watch::Receiver<Progress>,
}

struct Batch {
    bytes: Bytes,
    records: u64,
}

#[derive(Default)]
struct Progress {
    acknowledged: u64,
    failure: Option<Error>,
}

impl Producer {
    /// Lets the broker make the topic, if it is missing.
    pub async fn new(client: &Client, topic: &str) -> Result<Producer> {
        let client = client.with_own_connections();
        let topic = client.topic_or_create(topic).await?;
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let granted = client.retry(|| async {
            let granted = client.any_broker().await?.call(&request).await?;
            check(granted.error_code, None).map(|()| granted)
        });
        let (granted, counts) = (granted.await?, vec![0; topic.partitions.len()]);
        Ok(Producer::start(client, topic, (granted.producer_id.0, granted.producer_epoch), counts))
    }

    /// Continues as the producer `id`, from the last sequence number that each partition has for
    /// it.
    pub async fn resume(client: &Client, topic: Topic, id: i64) -> Result<Producer> {
        let mut counts = Vec::new();
        for index in topic.indexes() {
            let request = message!(DescribeProducersRequest {
                topics: [TopicRequest {
                    name: (text(&topic.name)),
                    partition_indexes: (vec![index])
                }]
            });
            let known = client.retry(|| async {
                let answer = only(
                    only(client.leader(&topic.name, index).await?.call(&request).await?.topics)?
                        .partitions,
                )?;
                check(answer.error_code, None).map(|()| answer.active_producers)
            });
            let last = known.await?.into_iter().find(|it| it.producer_id.0 == id);
            counts.push(last.map_or(0, |it| (i64::from(it.last_sequence) + 1).max(0) as u64));
        }
        Ok(Producer::start(client.with_own_connections(), topic, (id, 0), counts))
    }

    fn start(client: Client, topic: Topic, (id, epoch): (i64, i16), counts: Vec<u64>) -> Producer {
        let mut tasks = JoinSet::new();
        let senders = topic.indexes().into_iter().zip(counts).map(|(partition, acknowledged)| {
            let (batches, queue) = mpsc::channel(BATCHES_QUEUED_MAX);
            let (report, progress) = watch::channel(Progress { acknowledged, failure: None });
            let sender = PartitionSender {
                client: client.clone(),
                topic: topic.name.clone(),
                partition,
                queue,
                report,
                leader: None,
                unacknowledged: VecDeque::new(),
                replies: FuturesOrdered::new(),
            };
            tasks.spawn(sender.run());
            SenderHandle { open: Builder::new(), dispatched: acknowledged, batches, progress }
        });
        Producer {
            senders: senders.collect(),
            sticky: id as usize % topic.partitions.len(),
            id,
            epoch,
            compression: Compression::None,
            topic,
            _tasks: tasks,
        }
    }

    pub fn with_compression(self, compression: Compression) -> Producer {
        Producer { compression, ..self }
    }

    pub fn topic(&self) -> &Topic {
        &self.topic
    }

    /// Adds a record to a batch, and waits only if the broker is behind. Without a `partition`,
    /// the key chooses one.
    pub async fn send(&mut self, partition: Option<i32>, record: &Record) -> Result<()> {
        let key = record.key.as_deref();
        let index = match (partition, key) {
            (Some(partition), _) => self.topic.partition(partition).map(|_| partition as usize)?,
            (None, Some(key)) => partition_of(key, self.senders.len()),
            (None, None) => self.sticky,
        };
        // A large record gets its own batch, so that it can't push other records over the topic's
        // size limit.
        if self.senders[index].open.size_bytes() + record.size_bytes() > BATCH_BYTES_MAX {
            self.dispatch_partition(index).await?;
        }
        // Dispatching moves the sticky partition on.
        let index = if partition.is_none() && key.is_none() { self.sticky } else { index };
        record.add_to(&mut self.senders[index].open);
        Ok(())
    }

    /// Sends the batches that are not yet full, without waiting for them to be acknowledged.
    pub async fn dispatch(&mut self) -> Result<()> {
        for index in 0..self.senders.len() {
            self.dispatch_partition(index).await?;
        }
        Ok(())
    }

    /// Returns once every record is acknowledged.
    pub async fn flush(&mut self) -> Result<()> {
        self.dispatch().await?;
        for sender in &mut self.senders {
            sender.wait_for_acks().await?;
        }
        Ok(())
    }

    /// How many records the broker has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged_by_partition().iter().sum()
    }

    pub fn acknowledged_by_partition(&self) -> Vec<u64> {
        self.senders.iter().map(|sender| sender.progress.borrow().acknowledged).collect()
    }

    async fn dispatch_partition(&mut self, index: usize) -> Result<()> {
        let count = self.senders.len();
        let sender = &mut self.senders[index];
        if sender.open.is_empty() {
            return sender.failure();
        }
        let Ok(place) = sender.batches.reserve().await else { return sender.failure() };
        let sequence = (sender.dispatched % (1 << 31)) as i32;
        let open = std::mem::take(&mut sender.open);
        let records = open.len() as u64;
        let open = open.compression(self.compression).producer(self.id, self.epoch, sequence);
        place.send(Batch { bytes: open.finish(), records });
        sender.dispatched += records;
        if index == self.sticky {
            self.sticky = (index + 1) % count;
        }
        Ok(())
    }
}

impl SenderHandle {
    async fn wait_for_acks(&mut self) -> Result<()> {
        // A sender ends only after it has reported a failure.
        let _ = self.progress.wait_for(|progress| progress.acknowledged == self.dispatched).await;
        self.failure()
    }

    fn failure(&self) -> Result<()> {
        self.progress.borrow().failure.clone().map_or(Ok(()), Err)
    }
}

struct PartitionSender {
    client: Client,
    topic: String,
    partition: i32,
    queue: mpsc::Receiver<Batch>,
    report: watch::Sender<Progress>,
    /// The connection is kept until it fails, because batches arrive in order only within one
    /// connection.
    leader: Option<Connection>,
    unacknowledged: VecDeque<Batch>,
    /// The pending replies for the first batches of `unacknowledged`. The other batches are yet to
    /// be sent.
    replies: FuturesOrdered<Reply<i64>>,
}

impl PartitionSender {
    async fn run(mut self) {
        let mut retries = self.client.retries();
        let failure = loop {
            match self.advance().await {
                Ok(records) => {
                    retries.succeeded();
                    self.report.send_modify(|progress| progress.acknowledged += records);
                }
                Err(error) => match self.client.failed(&mut retries, error) {
                    Ok(again) => {
                        self.leader = None;
                        self.replies = FuturesOrdered::new();
                        sleep_until(again).await;
                    }
                    Err(error) => break error,
                },
            }
        };
        self.report.send_modify(|progress| progress.failure = Some(failure));
    }

    /// Keeps the window full until a batch is acknowledged, and gives its number of records.
    async fn advance(&mut self) -> Result<u64> {
        // A broker lets a producer that it does not know start at any sequence number. So a second
        // batch must not be able to arrive before the first is stored.
        let window = if self.report.borrow().acknowledged == 0 { 1 } else { BATCHES_IN_FLIGHT_MAX };
        loop {
            while let Some(batch) = self.unacknowledged.get(self.replies.len()) {
                let leader = match &mut self.leader {
                    Some(leader) => leader,
                    none => none.insert(self.client.leader(&self.topic, self.partition).await?),
                };
                let bytes = batch.bytes.clone();
                let reply = leader.produce(&self.topic, self.partition, ACKS_ALL, bytes).await?;
                self.replies.push_back(reply);
            }
            tokio::select! {
                Some(reply) = self.replies.next() => {
                    reply?;
                    return Ok(self.unacknowledged.pop_front().map_or(0, |batch| batch.records));
                }
                Some(batch) = self.queue.recv(), if self.unacknowledged.len() < window => {
                    self.unacknowledged.push_back(batch);
                }
                else => return Err(Error::malformed("the producer was dropped")),
            }
        }
    }
}
