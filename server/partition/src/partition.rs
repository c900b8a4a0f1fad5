//! One open partition.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64};
use std::time::Duration;

use esker_archive::BucketCheck;
use esker_log::Summary;
use esker_manifest::Retention;
use esker_metadata::catalog::{Catalog, Topic};
use esker_metadata::settings::TopicSettings;
use esker_metadata::topic_name::CANARY;
use esker_replication::{
    FlushLimits, InitialState, ProposalError, Replica, TargetMembership, WritePolicy,
};
use esker_types::envelope::pack;
use esker_types::{Offset, PartitionId, RaftGroup, Term};
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::activity::Loop;
use crate::bucket_follower::BucketFollower;
use crate::command::PartitionCommand;
use crate::compaction_schedule::Schedule;
use crate::resources::Resources;
use crate::state::PartitionState;
use crate::tail::TailCursor;
use crate::verifications::Verifications;

/// How long a request waits for this node to become the leader, in case an election or a leadership
/// transfer is about to end.
pub const LEADER_WAIT: Duration = Duration::from_millis(500);

pub struct Partition {
    pub id: PartitionId,
    pub state: Arc<PartitionState>,
    /// Keeps this replica from serving until it is known not to be behind the bucket, as it could
    /// be after a rollback of its disk.
    pub check: BucketCheck,
    pub(crate) source: Source,
    pub(crate) resources: Arc<Resources>,
    pub(crate) settings: Mutex<PartitionSettings>,
    pub(crate) reconfigured: Notify,
    /// The leader's checks that a producer's transaction includes this partition (KIP-890).
    pub(crate) verifications: Mutex<Verifications>,
    /// When housekeeping last forgot idle producers, or else when the partition was opened.
    pub(crate) producers_checked_ms: AtomicI64,
    /// A round of housekeeping is under way.
    pub(crate) is_busy: AtomicBool,
    pub(crate) next_search: Mutex<NextSearch>,
    /// Since when, and in which term, a full disk keeps producers out while trimmed records wait for
    /// their upload.
    pub(crate) blocked_since: Mutex<Option<(Term, Instant)>>,
    /// Held during an upload, and during a compaction pass inside the log, which rewrites what an
    /// upload would read.
    pub(crate) backlog_lock: Arc<tokio::sync::Mutex<()>>,
    /// How far this leader has put the tail in the bucket.
    pub(crate) tail: Mutex<Option<TailCursor>>,
    pub(crate) compaction_schedule: Mutex<Schedule>,
    /// A task is adding or removing copies of fragments.
    pub(crate) is_copying: AtomicBool,
    /// The failed reads that were logged lately.
    pub(crate) logged_errors: Mutex<Vec<(Instant, String)>>,
    /// A read has found an object in the bucket lost, so the leader should upload it again.
    pub(crate) needs_repair: AtomicBool,
    /// A fetch has given up on a read from the bucket, and no such read has succeeded since.
    pub(crate) is_bucket_read_overdue: AtomicBool,
    /// The log has damaged records with no good copy, so appends are refused.
    pub(crate) is_halted: AtomicBool,
    /// Cancelled when this node closes the partition, which ends its background work.
    pub(crate) closed: CancellationToken,
}

/// What the catalog says about a partition's topic.
#[derive(Clone, Copy, PartialEq)]
pub struct PartitionSettings {
    pub topic: TopicSettings,
    /// The topic is or was tiered, so the bucket may hold some of it.
    pub tiered_ever: bool,
    /// The topic is deleted, and the partition is kept only so that it can be recovered.
    pub is_deleted: bool,
    /// Its new records go into tail objects.
    pub uploads_tail: bool,
}

impl PartitionSettings {
    /// A deleted topic loses no more records. Its tail is uploaded at once, and leaves the disks.
    pub fn of(catalog: &Catalog, topic: &Topic) -> PartitionSettings {
        let is_deleted = catalog.recoverable.by_id(topic.id).is_some();
        let mut settings = catalog.settings(topic);
        if is_deleted {
            settings = TopicSettings {
                retention_ms: None,
                retention_bytes: None,
                compacts: false,
                fragment_ms: 0,
                local_retention_ms: Some(0),
                ..settings
            };
        }
        // The canary's records are worth nothing, and would keep an idle node uploading.
        let uploads_tail =
            settings.remote_storage && catalog.tail_interval().is_some() && topic.name != CANARY;
        PartitionSettings {
            topic: settings,
            tiered_ever: topic.tiered_ever,
            is_deleted,
            uploads_tail,
        }
    }
}

pub enum Source {
    Log(Arc<Replica>),
    /// On a read-only node, what another cluster has published is all there is.
    Bucket(BucketFollower),
}

/// When retention next looks inside a segment or a fragment.
#[derive(Default)]
pub struct NextSearch {
    pub(crate) is_running: bool,
    /// The limits of the last search. Under any others, a search is due at once.
    pub(crate) limits: Option<Retention>,
    /// `None` if that is too far away to be represented.
    pub(crate) due: Option<Instant>,
}

fn policy(settings: &TopicSettings) -> WritePolicy {
    let delay = Duration::from_millis(settings.flush_ms);
    WritePolicy {
        segment_bytes: settings.segment_bytes,
        write_caching: settings.write_caching,
        flush_limits: FlushLimits { records: settings.flush_records, delay },
    }
}

/// An unknown outcome is a timeout, never a definite failure.
pub fn replication_error(error: ProposalError) -> ResponseError {
    match error {
        ProposalError::NotLeader => ResponseError::NotLeaderOrFollower,
        ProposalError::Unknown => ResponseError::RequestTimedOut,
    }
}

impl Partition {
    pub(crate) async fn open(
        resources: &Arc<Resources>,
        id: PartitionId,
        settings: PartitionSettings,
        target: TargetMembership,
        initial_state: InitialState,
    ) -> io::Result<Arc<Partition>> {
        let state = Arc::new(PartitionState::new(
            resources.cluster.host.clock.clone(),
            resources.config.producers_max,
        ));
        let source = if resources.cluster.config.read_only {
            Source::Bucket(BucketFollower::default())
        } else {
            let (group, policy) = (RaftGroup::Partition(id), policy(&settings.topic));
            let replica = Replica::open(
                &resources.cluster.transport,
                &resources.cluster.journal,
                group,
                state.clone(),
                policy,
                target,
                initial_state,
            );
            Source::Log(replica.await?)
        };
        let check = match &source {
            Source::Log(replica) => BucketCheck::of(resources.archive.as_deref(), Some(replica)),
            Source::Bucket(_) => BucketCheck::of(resources.archive.as_deref(), None),
        };
        Ok(Arc::new(Partition {
            id,
            check,
            state,
            source,
            resources: resources.clone(),
            settings: Mutex::new(settings),
            reconfigured: Notify::new(),
            verifications: Mutex::default(),
            producers_checked_ms: AtomicI64::new(resources.cluster.host.clock.now_ms()),
            is_busy: AtomicBool::new(false),
            next_search: Mutex::default(),
            blocked_since: Mutex::default(),
            backlog_lock: Arc::default(),
            tail: Mutex::default(),
            compaction_schedule: Mutex::default(),
            is_copying: AtomicBool::new(false),
            logged_errors: Mutex::default(),
            needs_repair: AtomicBool::new(false),
            is_bucket_read_overdue: AtomicBool::new(false),
            is_halted: AtomicBool::new(false),
            closed: resources.cluster.tasks.child_token(),
        }))
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.state.wake();
    }

    /// Has the next round of `visitor` include this partition, even if it does not change.
    pub fn revisit(&self, visitor: Loop) {
        self.state.activity.note_for(visitor);
    }

    pub fn replica(&self) -> Option<&Arc<Replica>> {
        match &self.source {
            Source::Log(replica) => Some(replica),
            Source::Bucket(_) => None,
        }
    }

    pub fn settings(&self) -> TopicSettings {
        self.settings.lock().topic
    }

    pub fn configure(&self, settings: PartitionSettings) {
        if std::mem::replace(&mut *self.settings.lock(), settings) == settings {
            return;
        }
        if let Some(replica) = self.replica() {
            replica.set_policy(policy(&settings.topic));
        }
        if let Some(uploader) = self.state.uploader() {
            uploader.changed();
        }
        self.state.note_activity();
        self.reconfigured.notify_one();
        // A deleted topic is not served, and a compacted one is not served by followers.
        self.state.wake();
    }

    /// The term in which this node leads, unless it may be behind the bucket, or its settings may be
    /// from before the node stopped.
    pub fn leading(&self) -> Option<Term> {
        let may_serve =
            || self.check.allows_serving() && self.resources.cluster.placed_version().is_some();
        self.replica()?.leading().filter(|_| may_serve())
    }

    /// Like [`Partition::leading`], but waits for an election or a leadership transfer to end.
    pub async fn await_leading(&self, deadline: Instant) -> Option<Term> {
        let replica = self.replica()?;
        if let Some(term) = self.leading() {
            return Some(term);
        }
        let mut leading = replica.watch_leading();
        let cluster = &self.resources.cluster;
        let other = cluster
            .transport
            .wait_for_leader(RaftGroup::Partition(self.id), |it| it.node != cluster.id());
        let decided = async {
            tokio::select! {
                () = async {
                    leading.wait_for(Option::is_some).await.ok();
                    self.check.await_serving().await;
                    cluster.await_current_placement().await;
                } => {}
                _ = other => {}
            }
        };
        timeout_at(deadline, decided).await.ok();
        self.leading()
    }

    /// Checks that this node may answer as the leader, to a client that knows of `epoch`.
    pub fn check_leader(&self, epoch: i32) -> Result<(), ResponseError> {
        match &self.source {
            Source::Log(_) if self.settings.lock().is_deleted => {
                Err(ResponseError::NotLeaderOrFollower)
            }
            Source::Log(_) => {
                check_epoch(self.leading().ok_or(ResponseError::NotLeaderOrFollower)?, epoch)
            }
            // A read-only node answers for every partition. It only notes that the partition has a
            // reader, so that the published root is kept fresh.
            Source::Bucket(bucket) => {
                bucket.note_reader();
                Ok(())
            }
        }
    }

    /// Returns once the partition's state shows all that was committed before the call.
    pub async fn confirm(&self) -> Result<(), ResponseError> {
        match &self.source {
            Source::Log(replica) => replica.confirm().await.map_err(replication_error),
            Source::Bucket(follower) => follower.refresh().await,
        }
    }

    pub async fn forget_producers(&self, term: Term) -> Result<(), ProposalError> {
        self.command(term, &PartitionCommand::ForgetProducers).await
    }

    /// What a command changes is soon acted on outside the log. So it is synced here even with
    /// `write.caching`, and a power cut can't take back what the bucket shows.
    pub(crate) async fn command(
        &self,
        term: Term,
        command: &PartitionCommand,
    ) -> Result<(), ProposalError> {
        let replica = self.replica().filter(|_| self.check.allows_serving());
        let replica = replica.ok_or(ProposalError::NotLeader)?;
        replica.propose_command(term, pack(command).into()).await?;
        replica.sync().await.map_err(|_| ProposalError::Unknown)
    }

    /// The first offset that is served from this node's disk.
    pub fn local_start(&self) -> Offset {
        let on_disk = self.replica().map(|replica| replica.log().start().offset);
        let bounds = self.state.bounds();
        let start = match bounds.blocks() {
            [] => on_disk.unwrap_or(bounds.high_watermark).max(bounds.compacted_end),
            _ => bounds.backlog_start(),
        };
        self.start_of_copies(&bounds.root, start).max(bounds.log_start)
    }

    /// The size of the log's batches, of any compacted blocks, and of the copies of fragments.
    pub fn local_bytes(&self) -> u64 {
        let Some(replica) = self.replica() else { return 0 };
        let settings = self.settings();
        let may_have_blocks = settings.compacts && !settings.remote_storage
            || self.state.bounds().compacted_log.is_some();
        let size = |it: Summary| if may_have_blocks { it.file_bytes } else { it.batch_bytes };
        let log_bytes: u64 = replica.log().summaries().map(size).sum();
        log_bytes + self.resources.copies().map_or(0, |copies| copies.size_bytes(self.id))
    }
}

pub fn check_epoch(term: Term, client_epoch: i32) -> Result<(), ResponseError> {
    match u64::try_from(client_epoch).map(|epoch| epoch.cmp(&term.0)) {
        Ok(std::cmp::Ordering::Less) => Err(ResponseError::FencedLeaderEpoch),
        Ok(std::cmp::Ordering::Greater) => Err(ResponseError::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}
