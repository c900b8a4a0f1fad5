//! One partition on this node: a log whose older part may be only in the bucket.
//!
//! ```text
//! log start <= high watermark        local start <= max(log start, end of the manifest)
//! ```
//!
//! So every offset from the log start to the high watermark is on the disk, in the bucket, or both.

mod damage;
mod excerpt;
mod gates;
mod housekeeping;
mod ledger;
mod mirror;
mod offsets;
mod read;
mod retention;
mod tier;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Duration;

use esker_coordinator::settings::TopicSettings;
use esker_replication::{Fault, FlushLimits, Founding, Goal, GroupId, Policy, Replica};
use esker_segment::envelope::pack;
use esker_segment::{Offset, PartitionId, Term};
use futures::FutureExt;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

pub use excerpt::{Excerpt, Reading};
pub use ledger::{Bounds, Ledger, State, placed};
pub use offsets::Query;
pub use read::{Batches, Read, Records};
pub use retention::{Removal, retention_of};

use crate::archive::Archive;
use crate::node::Node;
use crate::rollback::BucketCheck;
use gates::Gates;
use ledger::Command;
use mirror::Mirror;
use retention::NextSearch;

/// How long a request waits for an election here that is all but won.
pub const LEADER_WAIT: Duration = Duration::from_millis(500);

pub struct Partition {
    pub id: PartitionId,
    pub ledger: Arc<Ledger>,
    pub check: BucketCheck,
    source: Source,
    archive: Option<Arc<Archive>>,
    /// The topic's settings, and whether the bucket may hold some of it.
    settings: Mutex<(TopicSettings, bool)>,
    reconfigured: Notify,
    gates: Mutex<Gates>,
    /// The rounds of housekeeping since anything happened.
    calm_rounds: AtomicU32,
    /// [`Partition::local_bytes`], as of the last round that was due.
    weighed_bytes: AtomicU64,
    /// A round of housekeeping is under way.
    is_busy: AtomicBool,
    next_search: Mutex<NextSearch>,
    /// The failed reads that were logged lately.
    complaints: Mutex<Vec<(Instant, String)>>,
    needs_repair: AtomicBool,
    is_bucket_overdue: AtomicBool,
    is_halted: AtomicBool,
    closed: CancellationToken,
}

enum Source {
    Log(Arc<Replica>),
    /// On a read-only node, what another cluster has published is all there is.
    Bucket(Mirror),
}

fn policy(settings: &TopicSettings) -> Policy {
    let delay = Duration::from_millis(settings.flush_ms);
    Policy {
        segment_bytes: settings.segment_bytes,
        write_caching: settings.write_caching,
        flush_limits: FlushLimits { records: settings.flush_records, delay },
    }
}

/// An unknown outcome is a timeout, never a definite failure.
pub fn error_of(fault: Fault) -> ResponseError {
    match fault {
        Fault::NotLeader => ResponseError::NotLeaderOrFollower,
        Fault::Unknown => ResponseError::RequestTimedOut,
    }
}

impl Partition {
    pub async fn open(
        node: &Arc<Node>,
        id: PartitionId,
        settings: (TopicSettings, bool),
        goal: Goal,
        founding: Founding,
    ) -> io::Result<Arc<Partition>> {
        let ledger =
            Arc::new(Ledger::new(node.host.clock.clone(), node.config.limits.producers_max));
        let source = if node.config.read_only {
            Source::Bucket(Mirror::default())
        } else {
            let (group, policy) = (GroupId::Partition(id), policy(&settings.0));
            let replica = Replica::open(
                &node.mesh,
                &node.journal,
                group,
                ledger.clone(),
                policy,
                goal,
                founding,
            );
            Source::Log(replica.await?)
        };
        let check = match &source {
            Source::Log(replica) => BucketCheck::of(node, Some(replica)),
            Source::Bucket(_) => BucketCheck::of(node, None),
        };
        let partition = Arc::new(Partition {
            id,
            check,
            ledger,
            source,
            archive: node.archive.clone(),
            settings: Mutex::new(settings),
            reconfigured: Notify::new(),
            gates: Mutex::default(),
            calm_rounds: AtomicU32::new(0),
            weighed_bytes: AtomicU64::new(0),
            is_busy: AtomicBool::new(false),
            next_search: Mutex::default(),
            complaints: Mutex::default(),
            needs_repair: AtomicBool::new(false),
            is_bucket_overdue: AtomicBool::new(false),
            is_halted: AtomicBool::new(false),
            closed: node.stopping.child_token(),
        });
        let (this, home) = (partition.clone(), node.clone());
        let tending = partition.closed.clone().run_until_cancelled_owned(async move {
            match this.source {
                Source::Log(_) => tier::run(home, this).await,
                Source::Bucket(_) => mirror::run(this).await,
            }
        });
        node.spawn_in_background(tending.map(drop));
        Ok(partition)
    }

    pub fn close(&self) {
        self.closed.cancel();
        self.ledger.wake();
    }

    pub fn replica(&self) -> Option<&Arc<Replica>> {
        match &self.source {
            Source::Log(replica) => Some(replica),
            Source::Bucket(_) => None,
        }
    }

    pub fn settings(&self) -> TopicSettings {
        self.settings.lock().0
    }

    pub fn configure(&self, settings: (TopicSettings, bool)) {
        if std::mem::replace(&mut *self.settings.lock(), settings) == settings {
            return;
        }
        self.replica().inspect(|replica| replica.set_policy(policy(&settings.0)));
        self.ledger.uploader().inspect(|uploader| uploader.changed());
        self.ledger.stir();
        self.reconfigured.notify_one();
    }

    /// The term in which this node leads, unless it may be behind the bucket.
    pub fn leading(&self) -> Option<Term> {
        self.replica()?.leading().filter(|_| self.check.allows_serving())
    }

    /// Like [`Partition::leading`], but waits for an election or a hand-over to end.
    pub async fn await_leading(&self, node: &Node, deadline: Instant) -> Option<Term> {
        let replica = self.replica()?;
        if let Some(term) = self.leading() {
            return Some(term);
        }
        let mut leading = replica.watch_leading();
        let other =
            node.mesh.wait_for_leader(GroupId::Partition(self.id), |it| it.node != node.id());
        let decided = async {
            tokio::select! {
                () = async {
                    leading.wait_for(Option::is_some).await.ok();
                    self.check.await_serving().await;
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
            Source::Log(_) => {
                check_epoch(self.leading().ok_or(ResponseError::NotLeaderOrFollower)?, epoch)
            }
            Source::Bucket(mirror) => mirror.touch(),
        }
    }

    /// Returns once the ledger shows all that was committed before the call.
    pub async fn confirm(&self) -> Result<(), ResponseError> {
        match &self.source {
            Source::Log(replica) => replica.confirm().await.map_err(error_of),
            Source::Bucket(mirror) => mirror.refresh().await,
        }
    }

    /// Raises the log start, for good.
    pub async fn trim(&self, term: Term, start: Offset) -> Result<(), Fault> {
        self.command(term, &Command::Trim(start)).await
    }

    pub async fn forget_producers(&self, term: Term) -> Result<(), Fault> {
        self.command(term, &Command::ForgetProducers).await
    }

    /// What a command changes is soon acted on outside the log. So it is synced here even with
    /// `write.caching`, and a power cut can't take back what the bucket shows.
    async fn command(&self, term: Term, command: &Command) -> Result<(), Fault> {
        let replica = self.replica().filter(|_| self.check.allows_serving());
        let replica = replica.ok_or(Fault::NotLeader)?;
        replica.propose_command(term, pack(command).into()).await?;
        replica.sync().await.map_err(|_| Fault::Unknown)
    }

    /// The first offset that is served from this node's disk.
    pub fn local_start(&self) -> Offset {
        let on_disk = self.replica().map(|replica| replica.log().start().offset);
        let bounds = self.ledger.bounds();
        on_disk.unwrap_or(bounds.high_watermark).max(bounds.log_start).max(bounds.compacted_end)
    }

    pub fn local_bytes(&self) -> u64 {
        self.replica().map_or(0, |replica| replica.log().summaries().map(|it| it.batch_bytes).sum())
    }
}

pub fn check_epoch(term: Term, client_epoch: i32) -> Result<(), ResponseError> {
    match u64::try_from(client_epoch).map(|epoch| epoch.cmp(&term.0)) {
        Ok(std::cmp::Ordering::Less) => Err(ResponseError::FencedLeaderEpoch),
        Ok(std::cmp::Ordering::Greater) => Err(ResponseError::UnknownLeaderEpoch),
        _ => Ok(()),
    }
}
