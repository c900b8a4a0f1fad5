//! A leader's uploader, and the partition as that uploader sees it.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use esker_coordinator::settings::TopicSettings;
use esker_host::rig::planted;
use esker_log::Log;
use esker_manifest::Edit;
use esker_replication::Replica;
use esker_segment::batch::{Batches, verify};
use esker_segment::{AbortedTransaction, Offset, OpenTransactions, Term};
use esker_tiering::{Compacted, Compaction, PartitionError, Settings, View};

use super::ledger::Command;
use super::{Bounds, Partition, retention_of};
use crate::cluster::Call;
use crate::node::Node;

/// Runs an uploader whenever this replica leads a topic that is or was tiered.
pub async fn run(node: Arc<Node>, partition: Arc<Partition>) {
    let Some(replica) = partition.replica() else { return };
    Box::pin(crate::rollback::check_partition(&node, &partition)).await;
    let (mut leading, mut last_term) = (replica.watch_leading(), None);
    loop {
        let term = *leading.borrow_and_update();
        let upload = async {
            if let Some(term) = term {
                let is_first = last_term.replace(term) != Some(term);
                Box::pin(upload(&node, &partition, replica, term, is_first)).await;
            }
            std::future::pending::<()>().await
        };
        tokio::select! {
            biased;
            _ = leading.changed(), if term.is_none() || !planted("no-term-fence") => {}
            () = upload => {}
        }
        partition.ledger.set_uploader(None);
        // Fetches that wait here have to learn who leads now.
        partition.ledger.wake();
    }
}

async fn upload(
    node: &Arc<Node>,
    partition: &Arc<Partition>,
    replica: &Arc<Replica>,
    term: Term,
    is_first: bool,
) {
    let Some(archive) = &partition.archive else { return };
    // Compaction must not run on old settings, nor an upload go to the wrong bucket.
    node.replicas.reach(0).await;
    archive.verified().await;
    while !partition.settings.lock().1 {
        partition.reconfigured.notified().await;
    }
    if partition.ledger.bounds().root.version() == 0 {
        // An heir would never remove the objects of a topic that it has not heard of.
        crate::archive::await_catalog(node, archive).await;
    }
    // An edit that the last uploader left in doubt must be settled before this one sweeps.
    while !is_first && partition.command(term, &Command::Barrier).await.is_err() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let tier =
        Tier { node: node.clone(), partition: partition.clone(), replica: replica.clone(), term };
    let (uploader, uploading) = archive.uploaders.start(partition.id, term, Arc::new(tier));
    partition.ledger.set_uploader(Some(uploader.clone()));
    tokio::select! {
        biased;
        error = uploader.rolled_back() => node.fail(error.into()),
        () = uploading => {}
    }
}

fn compaction(settings: &TopicSettings) -> Option<Compaction> {
    // A cut-over expects to find every record that the source has.
    (settings.compacts && !settings.is_mirrored).then_some(Compaction {
        dirty_ppm_min: settings.dirty_ppm_min,
        lag_ms_min: settings.compaction_lag_ms_min,
        lag_ms_max: settings.compaction_lag_ms_max,
        tombstone_ms: settings.tombstone_ms,
    })
}

/// Only what is uploaded can be compacted, so the settings that hurry that in Kafka hurry uploads.
fn fragment_ms(settings: &TopicSettings) -> u64 {
    let hurried_ms = settings.segment_ms.min(settings.compaction_lag_ms_max as u64).max(100);
    settings.fragment_ms.min(if settings.compacts { hurried_ms } else { u64::MAX })
}

/// Of the committed batches that are not in the bucket. An unreadable log counts as all of it.
pub fn backlog_bytes(log: &Log, bounds: &Bounds) -> u64 {
    let backlog = log.size_bytes(bounds.root.end_offset()..bounds.high_watermark);
    backlog.unwrap_or_else(|_| log.summaries().map(|segment| segment.batch_bytes).sum())
}

impl Partition {
    /// Runs of committed batches on this disk, checked and mapped, from the one that holds `from`.
    pub fn map(&self, from: Offset, size_bytes_max: usize) -> io::Result<Vec<Bytes>> {
        let log =
            self.replica().map(|replica| replica.log()).filter(|log| from >= log.start().offset);
        let log = log
            .ok_or_else(|| io::Error::other(format!("offset {from} is no longer on this disk")))?;
        let extents =
            log.read(from..self.ledger.bounds().high_watermark, size_bytes_max as u64, true)?;
        drop(log);
        let verified = extents.into_iter().map(|extent| extent.verified());
        verified.map(|part| part.and_then(|part| part.file.map(part.range))).collect()
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.replica().map_or(0, |replica| backlog_bytes(&replica.log(), &self.ledger.bounds()))
    }
}

struct Tier {
    node: Arc<Node>,
    partition: Arc<Partition>,
    replica: Arc<Replica>,
    term: Term,
}

#[async_trait]
impl esker_tiering::Partition for Tier {
    fn view(&self) -> View {
        let (log, ledger) = (self.replica.log(), &self.partition.ledger);
        let (bounds, settings) = (ledger.bounds(), self.partition.settings());
        let backlog_bytes = backlog_bytes(&log, &bounds);
        ledger.measured(&bounds, backlog_bytes);
        View {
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
        let (ledger, earlier) = (&self.partition.ledger, self.term.0 as i32 - 1);
        let end = ledger.bounds().high_watermark;
        ledger.epochs(|epochs| epochs.end_of(earlier, end)).map_or(end, |(_, start)| start)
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
        // Committed batches are the same on every replica.
        let (node, id) = (&self.node, self.partition.id);
        let others = node.leader(id).map(|leader| leader.in_sync).unwrap_or_default();
        for other in others.into_iter().filter(|other| *other != node.id()) {
            let runs: Vec<Bytes> = node.ask(other, Call::Read(id, from)).await.unwrap_or_default();
            let is_sound =
                |run: &Bytes| Batches(run).all(|batch| batch.and_then(|it| verify(it.1)).is_ok());
            if !runs.is_empty() && runs.iter().all(is_sound) {
                return Ok(runs);
            }
        }
        Err(unreadable.into())
    }

    async fn commit(&self, edit: Edit) -> Result<(), PartitionError> {
        self.commit_amid(edit, OpenTransactions::default()).await
    }

    async fn commit_amid(&self, edit: Edit, open: OpenTransactions) -> Result<(), PartitionError> {
        let command =
            if open.is_empty() { Command::Edit(edit) } else { Command::EditAmid(edit, open) };
        self.partition.command(self.term, &command).await?;
        // From now on, a replica that lacks these records is not sent them.
        Ok(self.replica.release(self.partition.ledger.bounds().root.end_offset()).await?)
    }

    async fn confirm(&self) -> Result<(), PartitionError> {
        Ok(self.partition.command(self.term, &Command::Barrier).await?)
    }

    fn state(&self, end: Offset) -> Bytes {
        self.partition.ledger.published(end)
    }

    fn aborted(&self, offsets: Range<Offset>) -> Vec<AbortedTransaction> {
        let mut aborted = self.partition.ledger.transactions(|all| all.aborted(&offsets));
        aborted.retain(|it| it.marker_offset < offsets.end && !planted("aborts-not-uploaded"));
        aborted
    }

    fn open_transactions(&self) -> OpenTransactions {
        self.partition.ledger.open_in_bucket()
    }

    fn compacted(&self) -> Compacted {
        self.partition.ledger.compacted()
    }

    async fn commit_compacted(&self, compacted: Compacted) -> Result<(), PartitionError> {
        Ok(self.partition.command(self.term, &Command::Compacted(compacted)).await?)
    }
}
