//! Reads and writes of a partition from any node, by way of its leader.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_api_types::queue::Position;
use esker_cluster::{ApiError, LeaderCall, LeaderCallError, PeerCall};
use esker_coordinator::queues::Extent;
use esker_metadata::settings::TopicSettings;
use esker_types::{Offset, PartitionId, RaftGroup};
use kafka_protocol::ResponseError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::extents::extent;
use crate::offsets::OffsetQuery;
use crate::partitions::Partitions;
use crate::records::{ReadRequest, ReadResult};
use crate::retention::{PreviewedSettings, RetentionCut};

/// How long a leader is looked for, and how long it may take. This is enough for a failover.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(10);

/// A request that a partition's leader serves.
trait LeaderRequest: Clone + Serialize + DeserializeOwned + Send + 'static {
    const NAME: &str;
    const IS_IDEMPOTENT: bool = true;
    type Response: Serialize + DeserializeOwned + Send + 'static;

    fn serve(
        self,
        partitions: &Partitions,
        id: PartitionId,
    ) -> impl Future<Output = Result<Self::Response, ApiError>> + Send;
}

#[derive(Clone, Serialize, Deserialize)]
struct Forwarded<R>(PartitionId, R);

impl<R: LeaderRequest> PeerCall for Forwarded<R> {
    const NAME: &str = R::NAME;
    type Response = Result<R::Response, ApiError>;
}

impl<R: LeaderRequest> LeaderCall for Forwarded<R> {
    fn group(&self) -> RaftGroup {
        RaftGroup::Partition(self.0)
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        response.as_ref().is_err_and(|it| it.error == ResponseError::NotLeaderOrFollower)
    }

    fn is_idempotent(&self) -> bool {
        R::IS_IDEMPOTENT
    }
}

pub fn register_calls(partitions: &Arc<Partitions>) {
    let peers = &partitions.cluster().peers;
    peers.register(partitions, serve_forwarded::<ReadRequest>);
    peers.register(partitions, serve_forwarded::<FindOffset>);
    peers.register(partitions, serve_forwarded::<FindEndOfOld>);
    peers.register(partitions, serve_forwarded::<PreviewRetention>);
    peers.register(partitions, serve_forwarded::<AppendBatches>);
}

async fn serve_forwarded<R: LeaderRequest>(
    partitions: Arc<Partitions>,
    Forwarded(id, request): Forwarded<R>,
) -> Result<R::Response, ApiError> {
    let served = timeout(FORWARD_TIMEOUT, request.serve(&partitions, id)).await;
    served.unwrap_or(Err(ResponseError::RequestTimedOut.into()))
}

impl LeaderRequest for ReadRequest {
    const NAME: &str = "read-records";
    type Response = ReadResult;

    async fn serve(self, partitions: &Partitions, id: PartitionId) -> Result<ReadResult, ApiError> {
        Ok(partitions.led(id)?.read_records(self).await?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct FindOffset(Position);

impl LeaderRequest for FindOffset {
    const NAME: &str = "find-offset";
    type Response = i64;

    async fn serve(self, partitions: &Partitions, id: PartitionId) -> Result<i64, ApiError> {
        let partition = partitions.led(id)?;
        partition.confirm().await?;
        let Extent { start, stable, end } = extent(&partition);
        Ok(match self.0 {
            Position::Earliest => start,
            Position::Latest => stable,
            Position::Offset(offset) => offset.min(end).max(start),
            Position::Time(ms) => {
                partition.find(OffsetQuery::Time(ms), true).await?.map_or(stable, |it| it.offset.0)
            }
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct FindEndOfOld {
    from: Offset,
    cutoff_ms: i64,
}

impl LeaderRequest for FindEndOfOld {
    const NAME: &str = "find-end-of-old";
    type Response = i64;

    async fn serve(self, partitions: &Partitions, id: PartitionId) -> Result<i64, ApiError> {
        let first_young = FindOffset(Position::Time(self.cutoff_ms)).serve(partitions, id).await?;
        // A search by time passes over records that have no timestamp, and those have no age.
        let stamped_end = partitions.led(id)?.state.append_times(|it| it.stamped_end(self.from));
        Ok(stamped_end.map_or(first_young, |end| first_young.min(end.0)))
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct PreviewRetention(PreviewedSettings);

impl LeaderRequest for PreviewRetention {
    const NAME: &str = "preview-retention";
    type Response = RetentionCut;

    async fn serve(
        self,
        partitions: &Partitions,
        id: PartitionId,
    ) -> Result<RetentionCut, ApiError> {
        let partition = partitions.led(id)?;
        partition.confirm().await?;
        Ok(partition.preview(self.0, partitions.cluster().host.clock.expiry_ms()).await?)
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct AppendBatches {
    batches: Vec<Bytes>,
    is_dead_letter: bool,
}

impl LeaderRequest for AppendBatches {
    const NAME: &str = "append-batches";
    const IS_IDEMPOTENT: bool = false;
    type Response = Vec<i64>;

    async fn serve(self, partitions: &Partitions, id: PartitionId) -> Result<Vec<i64>, ApiError> {
        partitions.append_here(id, self.batches, self.is_dead_letter).await
    }
}

impl Partitions {
    pub async fn read(
        &self,
        id: PartitionId,
        request: ReadRequest,
    ) -> Result<ReadResult, ApiError> {
        self.forward(id, request).await
    }

    /// The timestamp of the first record from `offset` on, if there is one.
    pub async fn first_timestamp_ms(
        &self,
        id: PartitionId,
        offset: i64,
    ) -> Result<Option<i64>, ApiError> {
        let request =
            ReadRequest { count_max: 1, ..ReadRequest::new(Some(offset.max(0)..i64::MAX), 0) };
        Ok(self.read(id, request).await?.records()?.first().map(|(_, record)| record.timestamp_ms))
    }

    /// An offset from the log's start to its end.
    pub async fn find(&self, id: PartitionId, position: Position) -> Result<i64, ApiError> {
        self.forward(id, FindOffset(position)).await
    }

    /// What the topic's retention would remove under `settings`.
    pub async fn preview_retention(
        &self,
        id: PartitionId,
        settings: &TopicSettings,
    ) -> Result<RetentionCut, ApiError> {
        self.forward(id, PreviewRetention(settings.into())).await
    }

    /// Every record from `from` up to the returned offset is known to be stamped before `cutoff_ms`.
    pub async fn end_of_old(
        &self,
        id: PartitionId,
        from: i64,
        cutoff_ms: i64,
    ) -> Result<i64, ApiError> {
        self.forward(id, FindEndOfOld { from: Offset(from), cutoff_ms }).await
    }

    /// Returns each batch's offset. After an error, any of the batches may be stored.
    ///
    /// A dead letter may be larger than its topic allows, because another topic has accepted its
    /// record.
    pub async fn append(
        &self,
        id: PartitionId,
        batches: Vec<Bytes>,
        is_dead_letter: bool,
    ) -> Result<Vec<i64>, ApiError> {
        self.forward(id, AppendBatches { batches, is_dead_letter }).await
    }

    async fn forward<R: LeaderRequest>(
        &self,
        id: PartitionId,
        request: R,
    ) -> Result<R::Response, ApiError> {
        match self.cluster().call_leader(Forwarded(id, request), FORWARD_TIMEOUT).await {
            Ok(response) => response,
            Err(LeaderCallError::NoLeader) => Err(ResponseError::NotLeaderOrFollower.into()),
            Err(LeaderCallError::Unknown) => Err(ResponseError::RequestTimedOut.into()),
        }
    }
}
