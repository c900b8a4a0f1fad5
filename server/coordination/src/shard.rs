//! One replica of a shard, which holds some of the consumer groups, transactions and queues.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_archive::BucketCheck;
use esker_coordinator::queues::{self, QueueOperation, QueueRequest, QueueResponse, Settled};
use esker_coordinator::transactions::{TransactionMarker, TransactionRequest, TransactionResult};
use esker_coordinator::{Change, CoordinatorState, Request, Response};
use esker_metadata::catalog::shard_of;
use esker_replication::{Encoder, Installer, LargeState, Replica, StateMachine};
use esker_security::Principal;
use esker_types::envelope::{FormatError, pack, unpack};
use esker_types::{Offset, PartitionId};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::maintenance_trigger::MaintenanceTrigger;
use crate::offsets_topic::WaitingFetches;
use crate::shard_document::{DocumentPublisher, UnpublishedCommands};
use crate::shard_tail::ShardTail;

/// Applying a longer command would hold up the other tasks of its thread.
const SMALL_COMMAND_BYTES_MAX: usize = 256 << 10;

/// Returns the shard that holds a group, a queue or a transactional id.
pub fn shard_for(name: &str) -> u16 {
    shard_of(name) as u16
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ShardSnapshot {
    /// How many commands have changed the coordinator state. This number names the copy in the
    /// bucket.
    pub version: u64,
    #[serde(rename = "ledger")]
    pub coordinator: CoordinatorState,
}

impl ShardSnapshot {
    pub fn apply(&mut self, command: &[u8]) -> Result<(), FormatError> {
        let changes: Vec<Change> = unpack(command)?;
        self.version += u64::from(!changes.is_empty());
        changes.into_iter().for_each(|change| self.coordinator.apply(change));
        Ok(())
    }
}

/// A shard's state machine. Its first lock is taken before the others.
#[derive(Default)]
pub struct Replicated(
    pub Mutex<ShardSnapshot>,
    pub(crate) Mutex<ShardTail>,
    pub(crate) Mutex<UnpublishedCommands>,
);

impl StateMachine for Replicated {
    fn apply_command(&self, command: &[u8]) -> io::Result<Bytes> {
        let mut state = self.0.lock();
        let version_before = state.version;
        let is_large = command.len() > SMALL_COMMAND_BYTES_MAX;
        esker_host::hand_over_if(is_large, || state.apply(command)).map_err(io::Error::other)?;
        if state.version != version_before {
            self.1.lock().record(version_before, command);
            self.2.lock().record(command);
        }
        Ok(Bytes::new())
    }

    fn encode(&self) -> Vec<u8> {
        pack(&*self.0.lock())
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        self.replace(unpack(state).map_err(io::Error::other)?);
        Ok(())
    }

    fn large_state(self: Arc<Self>) -> Option<Arc<dyn LargeState>> {
        Some(self)
    }
}

impl LargeState for Replicated {
    fn encoder(&self) -> Encoder {
        let copy = ShardSnapshot::clone(&self.0.lock());
        Box::new(move || pack(&copy))
    }

    fn decode(self: Arc<Self>, state: &[u8]) -> io::Result<Installer> {
        let snapshot: ShardSnapshot = unpack(state).map_err(io::Error::other)?;
        Ok(Box::new(move || {
            let old = self.replace(snapshot);
            esker_host::spawn_blocking(|| drop(old));
        }))
    }
}

impl Replicated {
    /// Returns the old state, which can take long to free.
    fn replace(&self, snapshot: ShardSnapshot) -> ShardSnapshot {
        let mut state = self.0.lock();
        self.2.lock().stop();
        std::mem::replace(&mut *state, snapshot)
    }
}

pub struct Shard {
    pub index: u16,
    pub replica: Arc<Replica>,
    pub check: BucketCheck,
    pub(crate) watch: MaintenanceTrigger,
    pub(crate) waiting_fetches: WaitingFetches,
    pub(crate) state: Arc<Replicated>,
    pub(crate) publisher: tokio::sync::Mutex<DocumentPublisher>,
    pub(crate) queue: mpsc::Sender<QueuedRequest>,
    pub(crate) closed: CancellationToken,
}

/// Who sent a request to a shard.
#[derive(Clone)]
pub struct Requester {
    /// The version of the Kafka API that the request came in.
    pub version: i16,
    pub client_id: StrBytes,
    pub principal: Arc<Principal>,
}

impl Requester {
    /// The requester for requests that nodes send to a shard on their own behalf.
    fn node() -> Requester {
        Requester {
            version: 0,
            client_id: StrBytes::default(),
            principal: Arc::new(Principal::node()),
        }
    }
}

pub struct QueuedRequest {
    pub(crate) requester: Requester,
    pub(crate) request: Arc<Request>,
    pub(crate) reply: oneshot::Sender<Response>,
}

impl Shard {
    pub fn version(&self) -> u64 {
        self.state.0.lock().version
    }

    pub async fn handle(&self, requester: Requester, request: Request) -> Response {
        let (request, version) = (Arc::new(request), requester.version);
        let (reply, response) = oneshot::channel();
        // Callers act on the responses to these requests, which may store nothing, so a deposed
        // leader must not answer them.
        let is_trusted = match &*request {
            Request::OffsetFetch(_) => true,
            Request::Transaction(request) => request.only_reads(),
            Request::Queue(
                QueueRequest::Of(_, QueueOperation::Describe(_)) | QueueRequest::Recall(_),
            ) => true,
            _ => false,
        };
        let serves = self.replica.leading().is_some() && self.check.allows_serving();
        if serves && (!is_trusted || self.replica.confirm().await.is_ok()) {
            let asked = QueuedRequest { requester, request: request.clone(), reply };
            self.queue.send(asked).await.ok();
        } else {
            drop(reply);
        }
        response
            .await
            .unwrap_or_else(|_| request.error_response(version, ResponseError::NotCoordinator))
    }

    pub async fn transact(&self, request: TransactionRequest) -> TransactionResult {
        self.instruct(Request::Transaction(request)).await
    }

    pub async fn ask_queues(&self, request: QueueRequest) -> queues::QueueResult {
        if let QueueRequest::Of(queue, QueueOperation::Take(_)) = &request {
            self.watch.follow(queue);
        }
        match self.handle(Requester::node(), Request::Queue(request)).await {
            // A later leader may have granted the leases that this leader does not know.
            Response::Queue(Ok(QueueResponse::Settled(all)))
                if all.iter().any(|it| *it != Settled::Done) =>
            {
                self.replica.confirm().await.or(Err(ResponseError::NotCoordinator))?;
                Ok(QueueResponse::Settled(all))
            }
            Response::Queue(outcome) => self.vouch(outcome).await,
            _ => Err(ResponseError::NotCoordinator),
        }
    }

    /// Does not wait for the answer, which would wait for earlier changes to commit.
    pub async fn tell_queues(&self, request: QueueRequest) {
        let (request, reply) = (Arc::new(Request::Queue(request)), oneshot::channel().0);
        self.queue.send(QueuedRequest { requester: Requester::node(), request, reply }).await.ok();
    }

    pub fn with_state<T>(&self, read: impl FnOnce(&CoordinatorState) -> T) -> T {
        read(&self.state.0.lock().coordinator)
    }

    pub fn has_queues(&self) -> bool {
        !self.state.0.lock().coordinator.queues().is_empty()
    }

    /// Returns once the group has committed or dropped the offsets of the marker's transaction.
    pub async fn mark(&self, group: &str, marker: TransactionMarker) -> Result<(), ResponseError> {
        self.instruct(Request::Mark(group.to_owned(), marker)).await.map(drop)
    }

    /// Returns once no group or queue of this shard is beyond `end` in the partition.
    pub async fn rewind(&self, partition: PartitionId, end: Offset) -> Result<(), ResponseError> {
        self.instruct(Request::Rewind(partition, end)).await.map(drop)
    }

    /// An error stores nothing, but makes its client give up. So a deposed leader must not return
    /// one.
    async fn vouch<T>(&self, outcome: Result<T, ResponseError>) -> Result<T, ResponseError> {
        let is_final = |error: &ResponseError| {
            !error.is_retriable() && *error != ResponseError::ConcurrentTransactions
        };
        if outcome.as_ref().is_err_and(is_final) {
            self.replica.confirm().await.or(Err(ResponseError::NotCoordinator))?;
        }
        outcome
    }

    async fn instruct(&self, request: Request) -> TransactionResult {
        match self.handle(Requester::node(), request).await {
            Response::Transaction(outcome) => self.vouch(outcome).await,
            _ => Err(ResponseError::NotCoordinator),
        }
    }

    /// The group, producer id and serial of each set of offsets that waits for a marker.
    pub fn staged(&self) -> Vec<(String, i64, u64)> {
        let state = self.state.0.lock();
        state
            .coordinator
            .staged()
            .map(|(group, id, it)| (group.to_owned(), id, it.serial))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spelled out from `docs/formats.md`. The coordinator's own tests pin every kind of change.
    #[test]
    fn golden_bytes() {
        let partition = [&b"\x82\xa5topic\xc4\x10"[..], &[7; 16], b"\xa5index\x02"].concat();
        let committed = b"\x84\xa6offset\x2a\xacleader_epoch\x03\xa8metadata\xa1m\xa7wall_ms\x63";
        let commit =
            b"\x91\x81\xa6Commit\x83\xa5group\xa1g\xafcatalog_version\x05\xa7offsets\x91\x92";
        let shard = Replicated::default();
        shard.apply_command(&[&commit[..], &partition, committed].concat()).unwrap();
        // An empty list of changes makes no new version.
        shard.apply_command(b"\x90").unwrap();

        let golden = [
            &b"\x82\xa7version\x01\xa6ledger\x83\xa6groups\x81\xa1g\x82"[..],
            b"\xaageneration\x86\xa2id\0\xadprotocol_type\xa0\xa8protocol\xa0\xa6leader\xa0",
            b"\xa7members\x80\xafsettled_wall_ms\0\xa7offsets\x81",
            &partition,
            committed,
            b"\xacoffset_count\x01\xafcatalog_version\x05",
        ]
        .concat();
        assert_eq!(shard.encode(), golden);
        let restored = Replicated::default();
        restored.restore(&golden).unwrap();
        assert_eq!(restored.encode(), golden);
    }
}
