//! Reads the data directories that have outlived their cluster, and never changes them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use esker_cluster::{ClusterMembership, Host, IdentityFile, NodeError, replay_catalog};
use esker_coordination::{Replicated, ShardSnapshot};
use esker_host::disk::OverlayDisk;
use esker_log::{CatchUpTarget, Journal};
use esker_metadata::catalog::{Catalog, SHARDS};
use esker_partition::{PartitionSnapshot, PartitionState, UnreleasedCommits};
use esker_replication::{ReplicaId, StoppedLog};
use esker_segment::batch::{abort_in_place_of, commit_id};
use esker_segment::{AbortedTransaction, Position};
use esker_tiering::{Bucket, Error};
use esker_types::NodeOption::{FromDisk, SkipDamaged};
use esker_types::{ClusterId, CommitId, Offset, PartitionId, RaftGroup};

use crate::restore::log_copies::LogCopies;

/// A released commit is in doubt only if its coordinator's latest state is lost. So only a log's last
/// markers of released commits are noted.
const RELEASED_MARKERS_MAX: usize = 1 << 17;

/// The latest of all that the directories have.
#[derive(Default)]
pub struct SurvivingDisks {
    /// Their cluster. `None` if there is no directory.
    pub membership: Option<ClusterMembership>,
    pub catalog: Option<Catalog>,
    pub shards: BTreeMap<u16, ShardSnapshot>,
    pub partitions: BTreeMap<PartitionId, SurvivingLog>,
    /// What was left out, and why.
    pub skipped: Vec<String>,
    copies: BTreeMap<RaftGroup, LogCopies>,
    /// The logs that have records, but can't be restored from.
    behind_state: BTreeMap<PartitionId, Vec<LogBehindState>>,
}

/// The log of a replica that has taken its leader's state, and has not caught up since. That state
/// has producers' sequences and the ends of transactions that the log lacks, and nothing gives the
/// state as of the log's end. With it, a retry of a lost batch would be taken for a duplicate.
pub(super) struct LogBehindState {
    pub directory: PathBuf,
    pub end: Position,
}

pub struct SurvivingLog {
    journal: Arc<Journal>,
    pub end: Position,
    /// As of `end`.
    pub state: PartitionSnapshot,
    markers: VecDeque<CommitMarker>,
}

struct CommitMarker {
    commit: CommitId,
    offset: Offset,
    /// What the marker would abort. A transaction may have no record in the partition.
    transaction: Option<AbortedTransaction>,
}

impl SurvivingDisks {
    pub fn read(
        host: &Host,
        directories: &[PathBuf],
        skip_damaged: bool,
    ) -> Result<Self, NodeError> {
        let mut disks = SurvivingDisks::default();
        for directory in directories {
            disks.add_directory(host, directory, skip_damaged)?;
        }
        Ok(disks)
    }

    /// See [`LogCopies::has_all_writes`].
    pub(super) fn has_all_writes(&self, group: RaftGroup) -> bool {
        self.copies.get(&group).is_some_and(LogCopies::has_all_writes)
    }

    /// The logs that can't be restored from, and have records from `restored_end` on.
    pub(super) fn unusable_logs(
        &self,
        id: PartitionId,
        restored_end: Offset,
    ) -> Vec<&LogBehindState> {
        // What a later log lacks was never committed.
        let usable_end = self.partitions.get(&id).map(|it| (it.end.term, it.end.index));
        let has_more = |it: &&LogBehindState| {
            it.end.offset > restored_end && Some((it.end.term, it.end.index)) > usable_end
        };
        self.behind_state.get(&id).into_iter().flatten().filter(has_more).collect()
    }

    fn add_directory(
        &mut self,
        host: &Host,
        directory: &Path,
        skip_damaged: bool,
    ) -> Result<(), NodeError> {
        let (disk, place) = (Arc::new(OverlayDisk::new(host.disk.clone())), directory.display());
        let unreadable = |error| NodeError(format!("can't read {place}: {error}"));
        let identity = IdentityFile::read(&*disk, directory).map_err(unreadable)?;
        let member =
            identity.filter(|it| !it.read_only).and_then(|it| Some((it.replica(), it.membership?)));
        let (replica, membership) = member.ok_or_else(|| {
            NodeError(format!("{place} is not a node's data directory: correct {FromDisk}"))
        })?;
        if self.membership.get_or_insert(membership).owner != membership.owner {
            return Err(NodeError(format!(
                "{place} belongs to another cluster than the directories before it: correct {FromDisk}"
            )));
        }
        let journal = Journal::open(disk, host.clock.clone(), host.random.clone(), directory);
        let journal = journal.map_err(unreadable)?;

        let names = host.disk.list(&directory.join("logs")).map_err(unreadable)?;
        let partitions =
            names.iter().filter_map(|name| PartitionId::parse(name)).map(RaftGroup::Partition);
        let shards = (0..SHARDS).map(RaftGroup::Shard).filter(|it| names.contains(&it.to_string()));
        for group in [RaftGroup::Catalog].into_iter().chain(shards).chain(partitions) {
            let cluster = membership.owner.cluster;
            let Err(error) = self.add_log(host, &journal, directory, group, replica, cluster)
            else {
                continue;
            };
            let what = format!("the log {group} in {place}");
            if !skip_damaged {
                return Err(NodeError(format!("{error}: leave out {what} with {SkipDamaged}")));
            }
            self.skipped.push(format!("{what}: {error}"));
        }
        Ok(())
    }

    /// Keeps what the log has, if no earlier directory had more.
    fn add_log(
        &mut self,
        host: &Host,
        journal: &Arc<Journal>,
        directory: &Path,
        group: RaftGroup,
        replica: ReplicaId,
        cluster: ClusterId,
    ) -> io::Result<()> {
        let log = StoppedLog::open(journal, group)?;
        let log_end = CatchUpTarget::from(log.end());
        let copies = self.copies.entry(group).or_default();
        match group {
            RaftGroup::Catalog => {
                // A snapshot is a whole catalog, or a whole shard, even ahead of the log's entries.
                let catalog = replay_catalog(&log)?;
                if catalog.version > self.catalog.as_ref().map_or(0, |known| known.version) {
                    self.catalog = Some(catalog);
                }
            }
            RaftGroup::Shard(index) => {
                let machine = Replicated::default();
                let is_whole = log.replay(&machine)?;
                let snapshot = machine.0.into_inner();
                let known_version = self.shards.get(&index).map(|it| it.version);
                let is_latest = match &copies.used {
                    // A deposed leader's log may have more commands, and still lack committed ones.
                    Some((known_end, _)) if is_whole => log_end > *known_end,
                    None if is_whole => Some(snapshot.version) >= known_version,
                    _ => snapshot.version > known_version.unwrap_or(0),
                };
                if is_latest {
                    copies.used = if is_whole { Some((log_end, log.voters()?)) } else { None };
                    self.shards.insert(index, snapshot);
                }
            }
            RaftGroup::Partition(id) => {
                let (end, machine) =
                    (log.end(), PartitionState::new(host.clock.clone(), usize::MAX));
                let is_later =
                    |it: &SurvivingLog| (end.term, end.index) > (it.end.term, it.end.index);
                let is_latest = self.partitions.get(&id).is_none_or(is_later);
                if is_latest && log.replay(&machine)? {
                    let state = machine.snapshot();
                    let markers = find_markers(&log, &state, cluster, &self.shards)?;
                    copies.used = Some((log_end, log.voters()?));
                    let journal = journal.clone();
                    self.partitions.insert(id, SurvivingLog { journal, end, state, markers });
                } else if is_latest
                    && log.log().start().index < end.index
                    && machine.snapshot().recoverable_start() < end.offset
                {
                    let unusable = LogBehindState { directory: directory.to_owned(), end };
                    self.behind_state.entry(id).or_default().push(unusable);
                }
            }
        }
        copies.add(replica, log_end, log.log().catch_up_target());
        Ok(())
    }
}

/// The markers of the commits that a restore could find incomplete, as far as `shards` tell.
fn find_markers(
    log: &StoppedLog,
    state: &PartitionSnapshot,
    cluster: ClusterId,
    shards: &BTreeMap<u16, ShardSnapshot>,
) -> io::Result<VecDeque<CommitMarker>> {
    let is_in_doubt = |commit: &CommitId| {
        let commits = shards.get(&commit.shard).map(|it| &it.coordinator.commits);
        commits.is_none_or(|it| it.is_pending_or_unknown(commit.number))
    };
    let (from, mut open) = (state.log_needed_from(), state.open_in_bucket.clone());
    let listed = BTreeSet::from_iter(state.unreleased_commits.of(cluster));
    let (mut unreleased, mut released) = (VecDeque::new(), VecDeque::new());
    log.scan(|header, batch| {
        // An earlier marker can't become an abort, but still shows that its commit has arrived.
        let ended = (header.next_offset() > from).then(|| open.pass(header)).flatten();
        let (producer_id, offset) = (header.producer_id, header.base_offset);
        let transaction = ended.map(|it| AbortedTransaction {
            producer_id,
            first_offset: it.first_offset,
            marker_offset: offset,
        });
        if let Some(commit) = commit_id(header, batch, cluster).filter(is_in_doubt) {
            let markers = if listed.contains(&commit) { &mut unreleased } else { &mut released };
            markers.push_back(CommitMarker { commit, offset, transaction });
            if released.len() > RELEASED_MARKERS_MAX {
                released.pop_front();
            }
        }
    })?;
    unreleased.append(&mut released);
    Ok(unreleased)
}

impl SurvivingLog {
    /// The commits in doubt that have a marker in the log.
    pub fn commits(&self) -> impl Iterator<Item = CommitId> {
        self.markers.iter().map(|marker| marker.commit)
    }

    /// Stores what the log has beyond the root of `state`, with aborts for the commits that are lost,
    /// and then `new_markers`. Returns the state that names those fragments.
    pub async fn upload(
        &self,
        bucket: &Bucket,
        host: &Host,
        id: PartitionId,
        (mut state, new_markers): (PartitionSnapshot, Vec<Bytes>),
        lacks_root: bool,
        is_lost: &(dyn Fn(CommitId) -> bool + Sync),
    ) -> Result<(PartitionId, PartitionSnapshot), Error> {
        // An empty root must not hide that the root of earlier fragments is lost.
        if lacks_root && !state.root.has_objects() {
            PartitionSnapshot::publish_empty_root(bucket, id).await?;
        }
        let log = StoppedLog::open(&self.journal, RaftGroup::Partition(id)).map_err(|error| {
            Error::Damaged {
                key: format!("for the surviving log of {id}"),
                reason: error.to_string(),
            }
        })?;
        state.upload_log(bucket, host, id, log, new_markers, is_lost).await?;
        Ok((id, state))
    }

    /// Copies the log under `journal`, with aborts for the commits that are lost, and with `new_markers`
    /// at its end. `state` is changed to match the copy.
    pub fn copy_to(
        &self,
        journal: &Arc<Journal>,
        id: PartitionId,
        state: &mut PartitionSnapshot,
        new_markers: Vec<Bytes>,
        segment_bytes: u64,
        is_lost: impl Fn(CommitId) -> bool,
    ) -> io::Result<()> {
        let from = state.log_needed_from();
        let lost = self.markers.iter().filter(|it| it.offset >= from && is_lost(it.commit));
        let lost = BTreeMap::from_iter(lost.map(|it| (it.offset, it.transaction)));
        lost.values().flatten().for_each(|aborted| state.transactions.add_abort(*aborted));
        // The restore has judged these commits, and no later one can judge them otherwise.
        state.unreleased_commits = UnreleasedCommits::default();
        let log = StoppedLog::open(&self.journal, RaftGroup::Partition(id))?;
        log.copy_to(journal, segment_bytes, new_markers, |header| {
            lost.contains_key(&header.base_offset).then(|| abort_in_place_of(header))
        })
    }
}
