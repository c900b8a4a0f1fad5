//! Stores the end of a surviving disk's log as fragments, for a restore.
//!
//! A restored cluster that uploaded those records itself would do so partition by partition. If it were
//! lost midway, the bucket would have only a part of their transactions.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_cluster::Host;
use esker_coordinator::transactions::Producer;
use esker_log::{Log, Transactions};
use esker_manifest::Change;
use esker_replication::StoppedLog;
use esker_segment::batch::{Batches, Header, abort_in_place_of, commit_id, commit_marker, stamp};
use esker_segment::{OpenTransactions, Position};
use esker_tiering::{Bucket, Error};
use esker_types::{ClusterId, CommitId, Offset, PartitionId};

use crate::snapshot::PartitionSnapshot;
use crate::unreleased_commits::UnreleasedCommits;

const FRAGMENT_BYTES: usize = 64 << 20;
const READ_BYTES: usize = 4 << 20;

type IsLost<'a> = &'a (dyn Fn(CommitId) -> bool + Sync);

impl PartitionSnapshot {
    /// Whether the log has a commit marker that no fragment has.
    pub fn has_commits_to_upload(&self) -> bool {
        self.last_commit_marker >= Some(self.root.end_offset())
    }

    /// Commits the transaction that `producer` has open, if any, with a marker at `at`, where this state
    /// ends. Returns the marker, which the caller must store after the log's last batch.
    pub fn append_commit_marker(
        &mut self,
        at: Position,
        producer: Producer,
        (cluster, commit): (ClusterId, CommitId),
        time_ms: i64,
    ) -> Option<Bytes> {
        if !self.transactions.open().0.contains_key(&producer.id) {
            return None;
        }
        let marker = commit_marker(producer.id, producer.epoch, cluster, commit, time_ms);
        let front = stamp(at.offset, marker.len(), at.term.0 as i32);
        let marker = Bytes::from([&front[..], &marker[front.len()..]].concat());
        let header = Header::parse(&marker).expect("the marker has just been built");
        self.apply_batch(&header, &marker, time_ms, usize::MAX);
        Some(marker)
    }

    /// Publishes the empty root that must precede a partition's first fragment. It is stored under the
    /// first generation, so that it does not look as if a restored cluster had run.
    pub async fn publish_empty_root(bucket: &Bucket, id: PartitionId) -> Result<(), Error> {
        bucket.publish_first_root(id, 1, PartitionSnapshot::default().published(Offset(0))).await
    }

    /// Stores all that `log` has beyond the root, with aborts for the commits that are lost, and then
    /// `new_markers`. The state must be the one after those. Afterwards it names the new fragments, and
    /// needs no log.
    pub async fn upload_log(
        &mut self,
        bucket: &Bucket,
        host: &Host,
        id: PartitionId,
        log: StoppedLog,
        new_markers: Vec<Bytes>,
        is_lost: IsLost<'_>,
    ) -> Result<(), Error> {
        let damaged = |error: io::Error| Error::Damaged {
            key: format!("for the surviving log of {id}"),
            reason: error.to_string(),
        };
        let (start, end) = (self.recoverable_start(), log.end().offset);
        if start > self.root.end_offset() {
            // A transaction that is open at the new start is made known again by its next batch.
            self.move_root_end(Change::Trim(start), OpenTransactions::default())
                .map_err(damaged)?;
        }
        while self.root.end_offset() < end {
            let cut = self.cut_fragment(log.log(), bucket.owner.cluster, is_lost);
            let (batches, open_at_end) = cut.map_err(damaged)?;
            let name = (self.root.end_offset(), host.random.u64());
            let (open, now_ms) = (self.open_in_bucket.clone(), host.clock.now_ms());
            let entry = bucket.put_recovered_fragment(id, name, batches, open, now_ms).await?;
            self.move_root_end(Change::Append(entry), open_at_end).map_err(damaged)?;
        }
        let open_at_end = self.transactions.open().clone();
        if !new_markers.is_empty() {
            let name = (end, host.random.u64());
            let (open, now_ms) = (self.open_in_bucket.clone(), host.clock.now_ms());
            let entry = bucket.put_recovered_fragment(id, name, new_markers, open, now_ms).await?;
            self.move_root_end(Change::Append(entry), open_at_end.clone()).map_err(damaged)?;
        }
        self.transactions = Transactions::resumed(open_at_end, self.root.end_offset());
        self.last_commit_marker = None;
        self.unreleased_commits = UnreleasedCommits::default();
        // It names entries of the old log.
        if let Some(compacted) = self.compacted_log.take() {
            self.once_compacted_end = self.once_compacted_end.max(Some(compacted.end));
        }
        Ok(())
    }

    fn move_root_end(&mut self, change: Change, open: OpenTransactions) -> io::Result<()> {
        let edit = self.root.edit(change);
        let applied = Arc::make_mut(&mut self.root).apply(&edit);
        applied.map_err(|error| io::Error::other(error.to_string()))?;
        self.open_in_bucket = open;
        Ok(())
    }

    /// The batches of the fragment that follows the root, and the transactions that are open after it.
    fn cut_fragment(
        &self,
        log: &Log,
        cluster: ClusterId,
        is_lost: IsLost<'_>,
    ) -> io::Result<(Vec<Bytes>, OpenTransactions)> {
        let (mut batches, mut open) = (Vec::new(), self.open_in_bucket.clone());
        let (mut next, mut size_bytes) = (self.root.end_offset(), 0);
        while next < log.end().offset && size_bytes < FRAGMENT_BYTES {
            let from = next;
            for run in self.read_log(log, from)? {
                for batch in Batches(&run) {
                    let (header, batch) = batch.map_err(|it| io::Error::other(it.to_string()))?;
                    batches.push(match commit_id(&header, batch, cluster) {
                        Some(commit) if is_lost(commit) => abort_in_place_of(&header),
                        _ => run.slice_ref(batch),
                    });
                    open.pass(&header);
                    next = header.next_offset();
                }
                size_bytes += run.len();
            }
            if next <= from {
                return Err(io::Error::other(format!("there is no batch at offset {from}")));
            }
        }
        Ok((batches, open))
    }

    /// Runs of checked batches, from the one that holds `from`.
    fn read_log(&self, log: &Log, from: Offset) -> io::Result<Vec<Bytes>> {
        let blocks = self.compacted_log.as_ref().map_or(&[][..], |it| &it.blocks);
        if let Some(block) = blocks.iter().find(|block| block.next_offset > from) {
            return Ok(vec![block.read(log, from, READ_BYTES, true)?]);
        }
        if from < log.start().offset {
            return Err(io::Error::other(format!("offset {from} is not on the disk")));
        }
        let extents = log.read(from..log.end().offset, READ_BYTES as u64, true)?;
        let verified = extents.into_iter().map(|extent| extent.verified());
        verified.map(|part| part.and_then(|part| part.file.map(part.range))).collect()
    }
}
