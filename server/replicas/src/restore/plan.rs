//! Chooses what a restore takes from the bucket and what from a disk, and carries that out.

mod commits;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use bytes::Bytes;
use esker_cluster::{Host, NodeError};
use esker_coordinator::CoordinatorState;
use esker_host::rig::planted;
use esker_log::Journal;
use esker_metadata::catalog::{Catalog, SHARDS};
use esker_metadata::topic_name::CANARY;
use esker_partition::{BucketHistory, PartitionSnapshot};
use esker_tiering::{Bucket, Error, Owner};
use esker_types::NodeOption::FromDisk;
use esker_types::{CommitId, Offset, PartitionId, RaftGroup};
use futures::{StreamExt, TryStreamExt, stream};

use crate::restore::disks::{SurvivingDisks, SurvivingLog};
use crate::restore::lost_commits::{LostCommits, StatesFromDisks};
use crate::restore::published::Published;
use crate::restore::report::{Recovered, Restored};
use crate::restore::state::RestoreState;

/// Each has up to one fragment's records mapped.
const LOG_UPLOADS_IN_FLIGHT_MAX: usize = 16;

#[derive(Default)]
pub struct Plan<'a> {
    catalog: Catalog,
    has_catalog_from_disk: bool,
    from_bucket: Vec<BucketHistory>,
    /// The partitions that a disk has more of, each with the state to go on from.
    from_disk: Vec<(PartitionId, &'a SurvivingLog, PartitionSnapshot)>,
    /// Those of them that have no root in the bucket.
    lacking_roots: BTreeSet<PartitionId>,
    /// The partitions that have left `from_disk`, because their records are in fragments now.
    uploaded: Vec<(PartitionId, PartitionSnapshot)>,
    /// The commit markers that the restore adds to logs in `from_disk`. Their states have them already.
    new_markers: BTreeMap<PartitionId, Vec<Bytes>>,
    /// The partitions and shards that are known to come back with every acknowledged write.
    complete: BTreeSet<RaftGroup>,
    shards: Vec<CoordinatorState>,
    shards_from_disk: Vec<u16>,
    lost_commits: LostCommits,
    /// Each surviving log that can't be used although it has more records, and why.
    pub unusable_logs: Vec<(String, String)>,
    pub report: Restored,
}

impl<'a> Plan<'a> {
    /// `generation` is that of the cluster that the restore founds.
    pub fn new(
        published: Published,
        disks: &'a SurvivingDisks,
        generation: u32,
    ) -> Result<Self, NodeError> {
        let Published {
            catalog,
            mut partitions,
            mut shards,
            mut shard_generations,
            mut lost_commits,
            ..
        } = published;
        if disks.membership.is_some_and(|it| it.owner.generation < published.generation) {
            return Err(NodeError(format!(
                "a restored cluster has written to the store since those directories were in use, so \
                 their records no longer fit it: leave out {FromDisk}"
            )));
        }
        // The disks may be those of a restored cluster that has published nothing.
        let last_generation =
            disks.membership.map_or(published.generation, |it| it.owner.generation);
        lost_commits.apply_states_from_disks(
            last_generation,
            &mut partitions,
            &mut shards,
            &mut shard_generations,
        );
        let (mut shards_from_disk, mut complete) = (Vec::new(), BTreeSet::new());
        for (&index, surviving) in &disks.shards {
            // Each generation counts a shard's versions from the start.
            let is_older = shard_generations.get(&index).is_some_and(|it| *it < last_generation);
            let version = shards.get(&index).map(|it| if is_older { 0 } else { it.version });
            if version.is_none_or(|it| it < surviving.version) {
                shards.insert(index, surviving.clone());
                shards_from_disk.push(index);
            }
            // If the bucket is ahead, the directories are older copies.
            let group = RaftGroup::Shard(index);
            if version <= Some(surviving.version) && disks.has_all_writes(group) {
                complete.insert(group);
            }
        }
        let skipped = [disks.skipped.clone(), published.skipped].concat();
        let report = Restored { skipped, rootless: published.rootless, ..Restored::default() };
        let mut plan =
            Plan { catalog, complete, shards_from_disk, lost_commits, report, ..Plan::default() };
        plan.has_catalog_from_disk =
            disks.catalog.as_ref().is_some_and(|it| it.version == plan.catalog.version);
        let mut states =
            BTreeMap::from_iter(shards.into_iter().map(|(index, it)| (index, it.coordinator)));
        let transactions = states.values().flat_map(|state| state.transactions.values());
        let markers = transactions.filter_map(|it| it.marker()).filter(|it| it.commit.is_some());
        let committing = BTreeSet::from_iter(markers.map(|it| it.producer.id));
        let mut ends = BTreeMap::from_iter(
            partitions.into_iter().map(|it| (it.id, plan.add_partition(it, disks, &committing))),
        );
        let ending = plan.find_lost_commits(&states, disks, (last_generation, generation));
        plan.finish_commits(&ending, &mut states, &mut ends);
        plan.add_shards(states, &ends);
        plan.report_gaps(disks);
        plan.report.deleted_topics =
            plan.catalog.recoverable.iter().map(|it| it.topic.name.clone()).collect();
        Ok(plan)
    }

    /// Returns where the partition's records end. `committing` are the ids of the producers whose
    /// commits are ending.
    fn add_partition(
        &mut self,
        history: BucketHistory,
        disks: &'a SurvivingDisks,
        committing: &BTreeSet<i64>,
    ) -> Offset {
        let id = history.id;
        let surviving = disks.partitions.get(&id);
        let as_long =
            surviving.filter(|log| history.is_continued_by(&log.state, log.end.offset + 1));
        if as_long.is_some_and(|log| self.has_all_writes(id, log, disks)) {
            self.complete.insert(RaftGroup::Partition(id));
        }
        // A log that is to get a marker will be longer than the bucket's copy.
        let longer = as_long.filter(|log| {
            let open = log.state.transactions.open();
            log.end.offset > history.end() || open.0.keys().any(|it| committing.contains(it))
        });
        let topic = self.catalog.topics.by_id(id.topic).filter(|it| it.name != CANARY);
        let (start, end) = match longer {
            Some(log) => {
                let mut state = log.state.clone();
                state.adopt_root(&history.state);
                let (start, end) = (state.log_start, log.end.offset);
                if let Some(topic) = topic {
                    self.report.records_from_disks += end.0 - history.end().max(start).0;
                    self.report.rootless.retain(|it| *it != (topic.name.clone(), id.index));
                }
                if history.root_generation.is_none() {
                    self.lacking_roots.insert(id);
                }
                self.from_disk.push((id, log, state));
                (start, end)
            }
            None => {
                let bounds = (history.state.log_start, history.end());
                self.from_bucket.push(history);
                bounds
            }
        };
        let recovered =
            topic.map(|it| Recovered { topic: it.name.clone(), partition: id.index, start, end });
        self.report.partitions.extend(recovered);
        self.report_unusable_logs(id, end, disks);
        end
    }

    fn report_unusable_logs(&mut self, id: PartitionId, end: Offset, disks: &SurvivingDisks) {
        let topic = self.catalog.placed_topic(id.topic).filter(|it| it.name != CANARY);
        let Some(topic) = topic else { return };
        for log in disks.unusable_logs(id, end) {
            let (index, place) = (id.index, log.directory.display());
            let what = format!("the log of partition {index} of {:?} in {place}", topic.name);
            let reason = format!(
                "it has records up to offset {}, but its replica had taken its leader's state and \
                 had not caught up, as on a full disk",
                log.end.offset.0 - 1
            );
            self.report.skipped.push(format!("{what}: {reason}"));
            self.unusable_logs.push((what, reason));
        }
    }

    fn has_all_writes(&self, id: PartitionId, log: &SurvivingLog, disks: &SurvivingDisks) -> bool {
        let (catalog, group) = (&self.catalog, RaftGroup::Partition(id));
        let topic = catalog.placed_topic(id.topic);
        let is_synced = topic.is_some_and(|it| !catalog.settings(it).write_caching);
        // The voters from before a restart know nothing of the writes after it.
        let restart = catalog.placement(group).and_then(|it| it.restart.as_ref());
        is_synced && restart.is_none_or(|it| it.term <= log.end.term) && disks.has_all_writes(group)
    }

    fn add_shards(
        &mut self,
        mut states: BTreeMap<u16, CoordinatorState>,
        ends: &BTreeMap<PartitionId, Offset>,
    ) {
        for index in 0..SHARDS {
            let mut state = states.remove(&index).unwrap_or_default();
            let is_lost =
                |it| self.lost_commits.contains(it) && !planted("lost-commit-keeps-offsets");
            state.revert_lost_commits(is_lost);
            state.commits.last_number = self.lost_commits.last_decided(index);
            self.report.rewound_groups.extend(state.rewind(|id| ends.get(&id).copied()));
            self.shards.push(state);
        }
    }

    /// Whatever the store never had, and was only on the other nodes, is gone.
    fn report_gaps(&mut self, disks: &SurvivingDisks) {
        let lacks_store = disks.membership.is_some_and(|it| !it.has_store);
        for (group, _) in self.catalog.placements() {
            match group {
                RaftGroup::Shard(index) if lacks_store && !disks.shards.contains_key(&index) => {
                    self.report.skipped.push(format!(
                        "the offsets and transactions in {group}: none of the directories has a \
                         replica"
                    ));
                }
                RaftGroup::Partition(id) if !disks.partitions.contains_key(&id) => {
                    let topic = self.catalog.topics.by_id(id.topic).filter(|it| it.name != CANARY);
                    if let Some(topic) = topic.filter(|it| lacks_store || !it.tiered_ever) {
                        let indexes = self.report.empty_partitions.entry(topic.name.clone());
                        indexes.or_default().push(id.index);
                    }
                }
                _ => {}
            }
        }
    }

    /// Stores as fragments the logs of tiered partitions that have commits beyond their roots. No
    /// published root names those fragments.
    async fn upload_logs(&mut self, bucket: &Bucket, host: &Host) -> Result<(), Error> {
        let (catalog, lost_commits) = (&self.catalog, &self.lost_commits);
        let is_lost = |commit: CommitId| lost_commits.contains(commit);
        let mut uploads = Vec::new();
        for (id, log, state) in std::mem::take(&mut self.from_disk) {
            let topic = catalog.placed_topic(id.topic);
            let is_tiered = topic.is_some_and(|it| catalog.settings(it).remote_storage);
            if is_tiered && state.has_commits_to_upload() {
                let lacks_root = self.lacking_roots.contains(&id);
                let markers = self.new_markers.remove(&id).unwrap_or_default();
                uploads.push(log.upload(bucket, host, id, (state, markers), lacks_root, &is_lost));
            } else {
                self.from_disk.push((id, log, state));
            }
        }
        let uploads = stream::iter(uploads).buffer_unordered(LOG_UPLOADS_IN_FLIGHT_MAX);
        self.uploaded = uploads.try_collect().await?;
        Ok(())
    }

    /// Stores what the disks have of the commits, then the decisions, and then the tails as fragments.
    /// The bucket must be fenced.
    pub async fn write_to_bucket(&mut self, bucket: &Bucket, host: &Host) -> Result<(), Error> {
        self.upload_logs(bucket, host).await?;
        let mut states =
            StatesFromDisks { partitions: self.uploaded.clone(), shards: BTreeMap::new() };
        for &index in &self.shards_from_disk {
            states.shards.insert(index, self.shards[usize::from(index)].clone());
        }
        self.lost_commits.add_states_from_disks(states);
        self.lost_commits.store(bucket).await?;
        let is_lost = |commit| self.lost_commits.contains(commit);
        BucketHistory::seal_tails(bucket, host, &mut self.from_bucket, &is_lost).await
    }

    /// Copies the surviving logs into `directory`, and returns what its node starts from.
    pub fn finish(
        self,
        (owner, lacks_store): (Owner, bool),
        host: &Host,
        directory: &Path,
    ) -> io::Result<(RestoreState, Restored)> {
        let publishes_catalog_first = self.has_catalog_from_disk && !lacks_store;
        let Plan {
            catalog,
            from_bucket,
            from_disk,
            uploaded,
            mut new_markers,
            shards,
            lost_commits,
            report,
            ..
        } = self;
        let mut partitions = Vec::from_iter(from_bucket.into_iter().map(|it| (it.id, it.state)));
        partitions.extend(uploaded);
        let copied_logs = Vec::from_iter(from_disk.iter().map(|(id, ..)| *id));
        if !from_disk.is_empty() {
            let Host { disk, clock, random, .. } = host.clone();
            let journal = Journal::open(disk, clock, random, directory)?;
            for (id, log, mut state) in from_disk {
                let topic = catalog.placed_topic(id.topic).ok_or(io::ErrorKind::NotFound)?;
                let segment_bytes = catalog.settings(topic).segment_bytes;
                let markers = new_markers.remove(&id).unwrap_or_default();
                log.copy_to(&journal, id, &mut state, markers, segment_bytes, |it| {
                    lost_commits.contains(it)
                })?;
                partitions.push((id, state));
            }
        }
        for (id, state) in &mut partitions {
            // A partition that was restarted has had epochs that it may not have published.
            let placement = catalog.placement(RaftGroup::Partition(*id));
            let restart = placement.and_then(|it| it.restart.as_ref());
            if let Some(restart) = restart.filter(|_| !copied_logs.contains(id)) {
                state.epochs.observe(restart.term.0 as i32, state.root.end_offset());
            }
        }
        let state = RestoreState {
            owner,
            catalog,
            shards,
            partitions,
            copied_logs,
            lacks_store,
            publishes_catalog_first,
        };
        Ok((state, report))
    }
}
