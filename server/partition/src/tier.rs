//! A leader's uploader, and the partition as that uploader sees it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use esker_cluster::PeerCall;
use esker_host::rig::planted;
use esker_manifest::{Edit, Entry};
use esker_metadata::settings::TopicSettings;
use esker_replication::Replica;
use esker_segment::batch::{Batches, verify};
use esker_segment::{AbortedTransaction, OpenTransactions};
use esker_tiering::{Compacted, Compaction, KeyIndex, PartitionError, Settings, View, Workspace};
use esker_types::{Offset, PartitionId, Term};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use crate::command::PartitionCommand;
use crate::partition::Partition;
use crate::retention::retention_of;
use crate::{backlog, rollback};

/// Asks a replica for the committed batches on its disk, from an offset on.
#[derive(Serialize, Deserialize)]
pub struct ReadBatches(pub PartitionId, pub Offset);

impl PeerCall for ReadBatches {
    const NAME: &str = "read-batches";
    type Response = Vec<Bytes>;
}

/// Runs an uploader whenever this replica leads a topic that is or was tiered.
pub async fn run(partition: Arc<Partition>) {
    let Some(replica) = partition.replica() else { return };
    Box::pin(rollback::check_partition(&partition, replica)).await;
    let (mut leading, mut last_term) = (replica.watch_leading(), None);
    loop {
        let term = *leading.borrow_and_update();
        let upload = async {
            if let Some(term) = term {
                let is_first = last_term.replace(term) != Some(term);
                Box::pin(upload(&partition, replica, term, is_first)).await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            biased;
            _ = leading.changed(), if term.is_none() || !planted("no-term-fence") => {}
            () = upload => {}
        }
        partition.state.set_uploader(None);
        // Fetches that wait here have to learn who leads now.
        partition.state.wake();
    }
}

async fn upload(partition: &Arc<Partition>, replica: &Arc<Replica>, term: Term, is_first: bool) {
    let resources = &partition.resources;
    let Some(archive) = &resources.archive else { return };
    // Compaction must not run on old settings, nor an upload go to the wrong bucket.
    resources.cluster.await_current_placement().await;
    archive.verified().await;
    // A catalog that was rolled back may have a shorter retention than the published one.
    archive.catalog_check.await_passed().await;
    while !partition.settings.lock().tiered_ever {
        partition.reconfigured.notified().await;
    }
    if partition.state.bounds().root.version() == 0 {
        // A restored cluster would never remove the objects of a topic that it has not heard of.
        archive.await_catalog().await;
    }
    // An edit that the last uploader left in doubt must be settled before this one sweeps.
    while !is_first && partition.command(term, &PartitionCommand::Barrier).await.is_err() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let tier = Tier { partition: partition.clone(), replica: replica.clone(), term };
    let (uploader, uploading) = archive.uploaders.start(partition.id, term, Arc::new(tier));
    partition.state.set_uploader(Some(uploader.clone()));
    tokio::select! {
        biased;
        error = uploader.rolled_back() => resources.cluster.tasks.fail(error.into()),
        () = uploading => {}
    }
}

pub fn compaction(settings: &TopicSettings) -> Option<Compaction> {
    // A cut-over expects to find every record that the source has.
    (settings.compacts && !settings.is_mirrored).then_some(Compaction {
        dirty_ppm_min: settings.dirty_ppm_min,
        lag_ms_min: settings.compaction_lag_ms_min,
        lag_ms_max: settings.compaction_lag_ms_max,
        tombstone_ms: settings.tombstone_ms,
    })
}

/// How long a record waits before it is uploaded, or can be compacted. The settings that hurry
/// compaction in Kafka shorten that wait.
pub fn fragment_ms(settings: &TopicSettings) -> u64 {
    let hurried_ms = settings.segment_ms.min(settings.compaction_lag_ms_max as u64).max(100);
    settings.fragment_ms.min(if settings.compacts { hurried_ms } else { u64::MAX })
}

struct Tier {
    partition: Arc<Partition>,
    replica: Arc<Replica>,
    term: Term,
}

#[async_trait]
impl esker_tiering::UploadSource for Tier {
    fn view(&self) -> View {
        let (log, state) = (self.replica.log(), &self.partition.state);
        let (bounds, settings) = (state.bounds(), self.partition.settings());
        let backlog_bytes = backlog::backlog_bytes(&log, &bounds);
        let held_from = self.partition.held_from(self.term, &bounds);
        let held_bytes = held_from.and_then(|offset| bounds.bytes_from(&log, offset).ok());
        let backlog_bytes = backlog_bytes.saturating_sub(held_bytes.unwrap_or(0));
        state.set_backlog(&bounds, backlog_bytes);
        View {
            held_from,
            undo: self.partition.undo(&bounds),
            rewritten_end: bounds.blocks_end(),
            root: bounds.root,
            log_start: bounds.log_start,
            committed_end: bounds.high_watermark,
            backlog_bytes,
            settings: Settings {
                uploads_enabled: settings.remote_storage,
                fragment_size_bytes: settings.fragment_bytes,
                fragment_age: Duration::from_millis(fragment_ms(&settings)),
                compaction: compaction(&settings),
                retention: retention_of(&settings),
            },
        }
    }

    fn inherited_end(&self) -> Offset {
        let (state, earlier) = (&self.partition.state, self.term.0 as i32 - 1);
        let end = state.bounds().high_watermark;
        state.epochs(|epochs| epochs.end_of(earlier, end)).map_or(end, |(_, start)| start)
    }

    async fn read(
        &self,
        from: Offset,
        size_bytes_max: usize,
    ) -> Result<Vec<Bytes>, PartitionError> {
        let partition = self.partition.clone();
        let unreadable =
            match esker_host::spawn_blocking(move || partition.map(from, size_bytes_max)).await? {
                Ok(runs) => return Ok(runs),
                Err(error) => error,
            };
        // Committed batches are the same on every replica, but a follower may not have applied the
        // last compaction pass.
        if from < self.partition.state.bounds().blocks_end() {
            return Err(unreadable.into());
        }
        let (resources, id) = (&self.partition.resources, self.partition.id);
        let others = resources.cluster.leader(id).map(|leader| leader.in_sync).unwrap_or_default();
        for other in others.into_iter().filter(|other| *other != resources.cluster.id()) {
            let runs: Vec<Bytes> = resources
                .cluster
                .peers
                .call(other, ReadBatches(id, from))
                .await
                .unwrap_or_default();
            let is_sound =
                |run: &Bytes| Batches(run).all(|batch| batch.and_then(|it| verify(it.1)).is_ok());
            if !runs.is_empty() && runs.iter().all(is_sound) {
                return Ok(runs);
            }
        }
        Err(unreadable.into())
    }

    async fn lock_backlog(&self) -> Option<OwnedMutexGuard<()>> {
        Some(self.partition.backlog_lock.clone().lock_owned().await)
    }

    async fn on_stored(&self, entry: Entry, parts: &[Bytes]) {
        self.partition.keep_copy(entry, parts).await;
    }

    async fn commit(&self, edit: Edit, open: OpenTransactions) -> Result<(), PartitionError> {
        self.partition.command(self.term, &PartitionCommand::Edit(edit, open)).await?;
        // From now on, a replica that lacks these records is not sent them.
        let bounds = self.partition.state.bounds();
        Ok(self.replica.release(bounds.root.end_offset(), bounds.needed_index()).await?)
    }

    async fn confirm(&self) -> Result<(), PartitionError> {
        Ok(self.partition.command(self.term, &PartitionCommand::Barrier).await?)
    }

    fn state(&self, end: Offset) -> Bytes {
        self.partition.state.published(end)
    }

    fn aborted(&self, offsets: Range<Offset>) -> Vec<AbortedTransaction> {
        let mut aborted = self.partition.state.transactions(|all| all.aborted(&offsets));
        aborted.retain(|it| it.marker_offset < offsets.end && !planted("aborts-not-uploaded"));
        aborted
    }

    fn open_transactions(&self) -> OpenTransactions {
        self.partition.state.open_in_bucket()
    }

    fn workspace(&self) -> Option<Arc<Workspace>> {
        Some(self.partition.resources.compaction.clone())
    }

    fn take_key_index(&self) -> Option<KeyIndex> {
        self.partition.take_key_index(self.term)
    }

    fn keep_key_index(&self, index: Option<KeyIndex>) {
        self.partition.keep_key_index(self.term, index);
    }

    fn start_after_purge(&self) -> Offset {
        self.partition.compaction_schedule.lock().start_after_purge
    }

    fn compacted(&self) -> Compacted {
        self.partition.state.compacted()
    }

    async fn commit_compacted(&self, compacted: Compacted) -> Result<(), PartitionError> {
        Ok(self.partition.command(self.term, &PartitionCommand::Compacted(compacted)).await?)
    }
}
