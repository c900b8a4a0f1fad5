//! Reads and writes of a partition from any node, by way of its leader.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog::Catalog;
use esker_coordinator::groups::queues::ask::{Extent, Extents};
use esker_manifest::Retention;
use esker_schema::operator::TierRow;
use esker_schema::queue::Position;
use esker_segment::{NodeId, PartitionId};
use futures::future::join_all;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api::{self, Problem};
use crate::cluster::{Call, call};
use crate::node::Node;
use crate::partition::{Excerpt, Partition, Query, Reading, Removal};

/// Long enough for a failover.
const PATIENCE: Duration = Duration::from_secs(10);
const LOOK_TIME_MAX: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Chore {
    Read(Reading),
    Find(Position),
    /// Asks what these limits would remove.
    PreviewRetention(Retention),
    /// A dead letter may pass the topic's limit on size, which its record has passed in another.
    Append {
        batches: Vec<Bytes>,
        is_dead_letter: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Done {
    Read(Excerpt),
    Offsets(Vec<i64>),
    Removal(Removal),
}

/// A [`Problem`] on its way between nodes.
type Failure = (i16, Option<String>);

fn extent(partition: &Partition) -> Extent {
    let bounds = partition.ledger.bounds();
    Extent { start: bounds.log_start.0, stable: bounds.last_stable.0, end: bounds.high_watermark.0 }
}

pub fn partitions_of<'a>(
    catalog: &'a Catalog,
    topics: impl IntoIterator<Item = &'a String> + 'a,
) -> impl Iterator<Item = PartitionId> + 'a {
    let topics = topics.into_iter().filter_map(|name| catalog.topics.by_name(name));
    topics.flat_map(|it| it.partition_ids())
}

impl Node {
    fn led(&self, id: PartitionId) -> Result<Arc<Partition>, ResponseError> {
        let partition = self.replicas.partition(id).ok_or(ResponseError::NotLeaderOrFollower)?;
        partition.check_leader(-1).map(|()| partition)
    }

    fn server_of(&self, id: PartitionId) -> Option<NodeId> {
        if self.config.read_only { Some(self.id()) } else { Some(self.leader(id)?.node) }
    }

    pub fn extent_here(&self, id: PartitionId) -> Result<Extent, ResponseError> {
        self.led(id).map(|partition| extent(&partition))
    }

    pub fn by_leader(
        &self,
        ids: impl IntoIterator<Item = PartitionId>,
    ) -> BTreeMap<NodeId, Vec<PartitionId>> {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for (leader, id) in ids.into_iter().filter_map(|id| Some((self.server_of(id)?, id))) {
            by_leader.entry(leader).or_default().push(id);
        }
        by_leader
    }

    /// Of those whose leaders answer.
    pub async fn extents(&self, ids: impl IntoIterator<Item = PartitionId>) -> Extents {
        let looks = self.by_leader(ids).into_iter().map(|(leader, ids)| {
            self.watch_at(leader, ids.into_iter().map(|id| (id, None)).collect(), Duration::ZERO)
        });
        join_all(looks).await.into_iter().flatten().flatten().collect()
    }

    /// Those that `leader` leads and that are not as `known` has them, once there are any.
    pub async fn watch_at(
        &self,
        leader: NodeId,
        known: Vec<(PartitionId, Option<Extent>)>,
        wait: Duration,
    ) -> Option<Extents> {
        if leader == self.id() {
            return Some(self.watch_here(known, wait).await);
        }
        timeout(wait + LOOK_TIME_MAX, call(&self.mesh, leader, &Call::Watch(known, wait)))
            .await
            .ok()?
            .ok()
    }

    pub async fn watch_here(
        &self,
        known: Vec<(PartitionId, Option<Extent>)>,
        wait: Duration,
    ) -> Extents {
        let led = known.into_iter().filter_map(|(id, known)| Some((self.led(id).ok()?, known)));
        let (led, deadline): (Vec<_>, _) = (led.collect(), Instant::now() + wait.min(3 * PATIENCE));
        let mut watcher = None::<Arc<Notify>>;
        loop {
            let now = led.iter().map(|(partition, known)| (partition.id, extent(partition), known));
            let news: Extents = now
                .filter(|(_, now, known)| **known != Some(*now))
                .map(|it| (it.0, it.1))
                .collect();
            match &watcher {
                _ if !news.is_empty() || Instant::now() >= deadline => return news,
                Some(watcher) => _ = timeout_at(deadline, watcher.notified()).await,
                None => {
                    let watcher = watcher.insert(Arc::default());
                    led.iter().for_each(|(partition, _)| partition.ledger.watch(watcher));
                }
            }
        }
    }

    /// Of those whose leaders answer.
    pub async fn rows(&self, ids: Vec<PartitionId>) -> BTreeMap<PartitionId, TierRow> {
        let looks =
            self.by_leader(ids).into_iter().map(async |(leader, ids)| match leader == self.id() {
                true => Some(self.rows_here(ids)),
                false => timeout(LOOK_TIME_MAX, call(&self.mesh, leader, &Call::Rows(ids)))
                    .await
                    .ok()?
                    .ok(),
            });
        join_all(looks).await.into_iter().flatten().flatten().collect()
    }

    pub fn rows_here(&self, ids: Vec<PartitionId>) -> BTreeMap<PartitionId, TierRow> {
        let catalog = self.catalog();
        let row = |id: PartitionId| {
            Some((id, api::tier_row(&catalog.topics.by_id(id.topic)?.name, &*self.led(id).ok()?)))
        };
        ids.into_iter().filter_map(row).collect()
    }

    /// The timestamp of the first record from `offset` on, if there is one.
    pub async fn first_stamp_ms(
        &self,
        id: PartitionId,
        offset: i64,
    ) -> Result<Option<i64>, Problem> {
        let reading = Reading { count_max: 1, ..Reading::new(Some(offset.max(0)..i64::MAX), 0) };
        Ok(self.read(id, reading).await?.records()?.first().map(|(_, record)| record.timestamp_ms))
    }

    pub async fn read(&self, id: PartitionId, reading: Reading) -> Result<Excerpt, Problem> {
        match self.at_leader(id, Chore::Read(reading)).await? {
            Done::Read(excerpt) => Ok(excerpt),
            _ => Err(ResponseError::UnknownServerError.into()),
        }
    }

    /// An offset from the log's start to its end.
    pub async fn find(&self, id: PartitionId, position: Position) -> Result<i64, Problem> {
        let found = self.offsets(id, Chore::Find(position)).await?;
        Ok(*found.first().ok_or(ResponseError::UnknownServerError)?)
    }

    /// What `limits` would remove now.
    pub async fn removal(&self, id: PartitionId, limits: Retention) -> Result<Removal, Problem> {
        match self.at_leader(id, Chore::PreviewRetention(limits)).await? {
            Done::Removal(removal) => Ok(removal),
            _ => Err(ResponseError::UnknownServerError.into()),
        }
    }

    /// Each batch's offset. After an error, any of them may be stored.
    pub async fn append(
        &self,
        id: PartitionId,
        batches: Vec<Bytes>,
        is_dead_letter: bool,
    ) -> Result<Vec<i64>, Problem> {
        self.offsets(id, Chore::Append { batches, is_dead_letter }).await
    }

    async fn offsets(&self, id: PartitionId, chore: Chore) -> Result<Vec<i64>, Problem> {
        match self.at_leader(id, chore).await? {
            Done::Offsets(offsets) => Ok(offsets),
            _ => Err(ResponseError::UnknownServerError.into()),
        }
    }

    /// Looks for a leader until one takes the chore on.
    async fn at_leader(&self, id: PartitionId, chore: Chore) -> Result<Done, Problem> {
        let (moved, unknown) = (ResponseError::NotLeaderOrFollower, ResponseError::RequestTimedOut);
        let deadline = Instant::now() + PATIENCE;
        loop {
            let done = match self.server_of(id) {
                None => Err((moved.code(), None)),
                Some(leader) if leader == self.id() => self.do_chore(id, chore.clone()).await,
                Some(leader) => {
                    let request = Call::Chore(id, chore.clone());
                    let lost = if let Chore::Append { .. } = chore { unknown } else { moved };
                    call(&self.mesh, leader, &request).await.unwrap_or(Err((lost.code(), None)))
                }
            };
            let exists = || self.catalog().topics.by_id(id.topic).is_some();
            match done {
                Ok(done) => return Ok(done),
                Err((code, _)) if code == moved.code() && Instant::now() < deadline && exists() => {
                    sleep(RETRY).await
                }
                Err((code, message)) => {
                    return Err(Problem {
                        error: ResponseError::try_from_code(code).unwrap_or(unknown),
                        message,
                    });
                }
            }
        }
    }

    pub async fn do_chore(&self, id: PartitionId, chore: Chore) -> Result<Done, Failure> {
        let work = async {
            Ok(match chore {
                Chore::Read(reading) => {
                    Done::Read(self.led(id)?.excerpt(reading, &self.inflating).await?)
                }
                Chore::Find(position) => {
                    Done::Offsets(vec![find(&*self.led(id)?, position).await?])
                }
                Chore::PreviewRetention(limits) => {
                    let partition = self.led(id)?;
                    partition.confirm().await?;
                    Done::Removal(partition.removal(limits, self.host.clock.expiry_ms()).await?)
                }
                Chore::Append { batches, is_dead_letter } => {
                    Done::Offsets(api::append(self, id, batches, is_dead_letter).await?)
                }
            })
        };
        let done =
            timeout(PATIENCE, work).await.unwrap_or(Err(ResponseError::RequestTimedOut.into()));
        done.map_err(|Problem { error, message }| (error.code(), message))
    }
}

async fn find(partition: &Partition, position: Position) -> Result<i64, ResponseError> {
    partition.confirm().await?;
    let Extent { start, stable, .. } = extent(partition);
    Ok(match position {
        Position::Earliest => start,
        Position::Latest => stable,
        Position::Offset(offset) => offset.min(extent(partition).end).max(start),
        Position::Time(ms) => {
            partition.find(Query::Time(ms), true).await?.map_or(stable, |it| it.offset.0)
        }
    })
}
