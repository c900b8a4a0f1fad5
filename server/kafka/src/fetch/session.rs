//! Fetch sessions (KIP-227). The client names only the partitions whose offsets have moved, and the
//! response has only those that have news.
//!
//! A session belongs to its connection, so no other client can use or evict it. Clients start a new
//! one when they reconnect. If the node's memory for sessions is used up, a client gets none.
//!
//! A fetch reads only the partitions that are due: those that the client has named, that had records
//! or an error last time, or whose answer may have changed since. No timer makes a partition due, so
//! whatever an answer depends on has to be reported in one of these ways:
//!
//! | Change | Reported by |
//! |---|---|
//! | Records, the log start, the replica's settings or its closing | The partition, to the session's watcher |
//! | Topics, rights, racks and the cluster's settings | The catalog's changed topics |
//! | The leader, its majority or its in-sync replicas | The transport's changed claims |

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use esker_cluster::TopicRef;
use esker_kafka_control::offsets_topic;
use esker_kafka_control::responses::text;
use esker_metadata::catalog::Catalog;
use esker_metadata::topic_name;
use esker_partition::{Records, Watcher};
use esker_protocol::fetch::Topic;
use esker_types::{PartitionId, RaftGroup, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{FetchRequest, TopicName};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use uuid::Uuid;

use super::waiting::SessionWatch;
use crate::server::KafkaServer;

/// The epochs of a full fetch that asks for a new session, and of one that asks for none.
const INITIAL_EPOCH: i32 = 0;
const FINAL_EPOCH: i32 = -1;
/// The first version that names topics by their ids.
const TOPIC_ID_VERSION: i16 = 13;
/// What a partition is charged, besides its topic's name.
const PARTITION_BYTES: usize = 512;
/// Reading more partitions than this would hold up a request thread.
const SMALL_PARTITIONS_MAX: usize = 8192;

/// A connection's fetch session, between two of its fetches. Clones share it.
#[derive(Clone, Default)]
pub struct ConnectionSession(Arc<Mutex<Option<FetchSession>>>);

pub struct FetchSession {
    pub id: i32,
    /// The epoch that the next request must have.
    epoch: i32,
    uses_topic_ids: bool,
    partitions: BTreeMap<Key, Cached>,
    due: BTreeSet<Key>,
    last_turn: u64,
    /// The partitions have been made due for this many changes of claims.
    seen_claim_count: u64,
    /// The partitions that changes to the catalog concern have been made due up to this version.
    catalog_version: u64,
    watcher: Arc<Watcher>,
    /// How many partitions have been removed that the watcher may still know.
    forgotten_count: usize,
    memory: OwnedSemaphorePermit,
}

/// A request has either a topic's name or its id, and the other is empty.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    name: TopicName,
    id: Uuid,
    index: i32,
}

impl Key {
    fn charged_bytes(&self) -> usize {
        PARTITION_BYTES + self.name.len()
    }
}

struct Cached {
    asked: FetchPartition,
    /// The log start, the last stable offset and the high watermark that the client knows.
    sent: Option<[i64; 3]>,
    /// Partitions are read in this order. One that returns records goes to the back, so that all
    /// get their share of a response's room.
    turn: u64,
}

impl ConnectionSession {
    /// Takes out the session that `request` starts or continues, updated by the request. Returns
    /// `None` if the request is to be served by itself.
    pub fn take(
        &self,
        server: &KafkaServer,
        version: i16,
        request: &FetchRequest,
    ) -> Result<Option<FetchSession>, ResponseError> {
        let (kept, uses_topic_ids) = (&mut *self.0.lock(), version >= TOPIC_ID_VERSION);
        let named = kept.as_ref().filter(|it| it.id == request.session_id);
        let session = match (request.session_epoch, named) {
            (FINAL_EPOCH, _) => {
                kept.take_if(|it| it.id == request.session_id);
                None
            }
            (INITIAL_EPOCH, _) => {
                *kept = None;
                FetchSession::new(server, uses_topic_ids).and_then(|it| it.update(server, request))
            }
            (_, None) => return Err(ResponseError::FetchSessionIdNotFound),
            (epoch, Some(session)) if epoch != session.epoch => {
                return Err(ResponseError::InvalidFetchSessionEpoch);
            }
            (_, Some(session)) if session.uses_topic_ids != uses_topic_ids => {
                return Err(ResponseError::FetchSessionTopicIdError);
            }
            // If the session has outgrown the memory, this error makes the client fetch in full.
            _ => match kept.take().and_then(|it| it.update(server, request)) {
                None => return Err(ResponseError::FetchSessionIdNotFound),
                updated => updated,
            },
        };
        Ok(session)
    }

    pub fn is_large(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|it| it.partitions.len() > SMALL_PARTITIONS_MAX)
    }

    pub fn put_back(&self, session: FetchSession) {
        *self.0.lock() = Some(session);
    }
}

impl FetchSession {
    fn new(server: &KafkaServer, uses_topic_ids: bool) -> Option<FetchSession> {
        Some(FetchSession {
            id: (server.cluster.host.random.u128() as i32 & i32::MAX).max(1),
            epoch: INITIAL_EPOCH,
            uses_topic_ids,
            partitions: BTreeMap::new(),
            due: BTreeSet::new(),
            last_turn: 0,
            seen_claim_count: 0,
            catalog_version: 0,
            watcher: Arc::default(),
            forgotten_count: 0,
            memory: server.fetch_session_memory.clone().try_acquire_many_owned(0).ok()?,
        })
    }

    /// Returns `None` if there is no memory for the request's new partitions, or if it has a name
    /// that is too long for any topic. Each partition's key holds the name, and is compared by it.
    fn update(mut self, server: &KafkaServer, request: &FetchRequest) -> Option<FetchSession> {
        let forgotten_names = request.forgotten_topics_data.iter().map(|it| &it.topic);
        let mut names = request.topics.iter().map(|it| &it.topic).chain(forgotten_names);
        if names.any(|name| name.len() > topic_name::LENGTH_MAX) {
            return None;
        }
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        for topic in &request.topics {
            // The session keeps copies, which do not hold on to the request's buffer.
            let name: TopicName = text(&topic.topic);
            for asked in &topic.partitions {
                let key = Key { name: name.clone(), id: topic.topic_id, index: asked.partition };
                let asked = FetchPartition::default()
                    .with_partition(asked.partition)
                    .with_current_leader_epoch(asked.current_leader_epoch)
                    .with_fetch_offset(asked.fetch_offset)
                    .with_partition_max_bytes(asked.partition_max_bytes);
                if let Some(cached) = self.partitions.get_mut(&key) {
                    cached.asked = asked;
                } else {
                    let budget = server.fetch_session_memory.clone();
                    self.memory
                        .merge(budget.try_acquire_many_owned(key.charged_bytes() as u32).ok()?);
                    self.last_turn += 1;
                    self.partitions
                        .insert(key.clone(), Cached { asked, sent: None, turn: self.last_turn });
                }
                self.due.insert(key);
            }
        }
        // As in Kafka, a full fetch forgets nothing.
        let is_incremental = request.session_epoch != INITIAL_EPOCH;
        for topic in request.forgotten_topics_data.iter().filter(|_| is_incremental) {
            for &index in &topic.partitions {
                self.forget(&Key { name: topic.topic.clone(), id: topic.topic_id, index });
            }
        }
        Some(self)
    }

    fn forget(&mut self, key: &Key) {
        if self.partitions.remove(key).is_none() {
            return;
        }
        self.due.remove(key);
        drop(self.memory.split(key.charged_bytes()));
        self.forgotten_count += 1;
        // A watcher can't be taken off a partition, so it is replaced before it outgrows the charge.
        if self.forgotten_count > self.partitions.len() {
            (self.watcher, self.forgotten_count) = (Arc::default(), 0);
            self.make_all_due();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    pub fn partition_count(&self) -> usize {
        self.partitions.len()
    }

    pub fn due_count(&self) -> usize {
        self.due.len()
    }

    pub fn make_all_due(&mut self) {
        self.due = self.partitions.keys().cloned().collect();
    }

    pub fn make_due(&mut self, catalog: &Catalog, changed: BTreeSet<PartitionId>) {
        for PartitionId { topic, index } in changed {
            let key = match self.uses_topic_ids {
                true => Some(Key { name: TopicName::default(), id: topic.0, index }),
                false => (catalog.topics.by_id(topic)).map(|it| Key {
                    name: text(&it.name),
                    id: Uuid::nil(),
                    index,
                }),
            };
            self.due.extend(key.filter(|key| self.partitions.contains_key(key)));
        }
    }

    fn make_topic_due(&mut self, id: TopicId, name: &str) {
        let key = |index| match self.uses_topic_ids {
            true => Key { name: TopicName::default(), id: id.0, index },
            false => Key { name: text(name), id: Uuid::nil(), index },
        };
        let keys = key(i32::MIN)..=key(i32::MAX);
        self.due.extend(self.partitions.range(keys).map(|(key, _)| key.clone()));
    }

    fn make_changed_due(&mut self, server: &KafkaServer) {
        let (catalog, mut partitions) = (server.cluster.catalog(), self.watcher.take_changes());
        let topics = server.changed_topics.since(self.catalog_version, &catalog);
        self.catalog_version = catalog.version;
        // Reading every partition costs less than going through more changes than that.
        let (transport, count_max) = (&server.cluster.transport, self.partitions.len());
        let groups = transport.changed_claims(&mut self.seen_claim_count, count_max);
        let (Some(topics), Some(groups)) = (topics, groups) else { return self.make_all_due() };
        for (id, name) in topics {
            self.make_topic_due(id, &name);
        }
        for group in groups {
            if let RaftGroup::Partition(id) = group {
                partitions.insert(id);
            }
        }
        self.make_due(&catalog, partitions);
    }

    /// The partitions that are due, in their turns, as a full fetch would name them.
    pub fn due_topics(&mut self, server: &KafkaServer) -> Vec<FetchTopic> {
        self.make_changed_due(server);
        let mut due = Vec::from_iter(self.due.iter().map(|key| (key, &self.partitions[key])));
        due.sort_unstable_by_key(|(_, cached)| cached.turn);
        let runs = due.chunk_by(|(a, _), (b, _)| a.id == b.id && a.name == b.name);
        let topics = runs.map(|run| {
            FetchTopic::default()
                .with_topic(run[0].0.name.clone())
                .with_topic_id(run[0].0.id)
                .with_partitions(run.iter().map(|(_, cached)| cached.asked.clone()).collect())
        });
        topics.collect()
    }

    pub fn watch(&self) -> SessionWatch<'_> {
        SessionWatch { watcher: &self.watcher, has_others: self.due.len() < self.partitions.len() }
    }

    /// Removes from a response the partitions that tell the client nothing new.
    pub fn keep_news(&mut self, catalog: &Catalog, topics: &mut Vec<Topic<Records>>) {
        for Topic { name, id, partitions } in topics.iter_mut() {
            // The shards report no changes to a session's watcher.
            let is_watched =
                !offsets_topic::is_named(catalog, TopicRef::either(self.uses_topic_ids, *id, name));
            partitions.retain(|answer| {
                let key = Key { name: name.clone(), id: *id, index: answer.index };
                let Some(cached) = self.partitions.get_mut(&key) else { return true };
                let is_served = answer.error_code == 0 && answer.preferred_read_replica < 0;
                let bounds =
                    [answer.log_start_offset, answer.last_stable_offset, answer.high_watermark];
                let known = std::mem::replace(&mut cached.sent, is_served.then_some(bounds));
                if !answer.records.is_empty() {
                    self.last_turn += 1;
                    cached.turn = self.last_turn;
                }
                if is_served && is_watched && cached.asked.fetch_offset >= answer.high_watermark {
                    self.due.remove(&key);
                }
                !is_served || !answer.records.is_empty() || known != Some(bounds)
            });
        }
        topics.retain(|topic| !topic.partitions.is_empty());
    }
}
