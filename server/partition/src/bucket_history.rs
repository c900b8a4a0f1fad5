//! All that the bucket has of a partition, and how its tail becomes fragments when no replica is left
//! to upload it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use esker_cluster::Host;
use esker_log::Transactions;
use esker_manifest::Change;
use esker_segment::batch::{self, Batches, abort_in_place_of, commit_id};
use esker_tiering::{Bucket, Error, HighestRoot, StoredSection, TailListing};
use esker_types::{CommitId, Offset, PartitionId};
use futures::{StreamExt, TryStreamExt, stream};

use crate::snapshot::PartitionSnapshot;

const FRAGMENT_BYTES_MAX: u64 = 64 << 20;
/// About this much of all tails together is in memory at once.
const CHUNK_BYTES_MAX: u64 = 256 << 20;
const PUTS_IN_FLIGHT_MAX: usize = 256;

pub struct BucketHistory {
    pub id: PartitionId,
    /// As of the end of the fragments.
    pub state: PartitionSnapshot,
    /// The generation that published the root, if there is one.
    pub root_generation: Option<u32>,
    /// The sections that continue the fragments.
    tail: VecDeque<StoredSection>,
}

impl BucketHistory {
    pub fn empty(id: PartitionId) -> BucketHistory {
        let state = PartitionSnapshot::default();
        BucketHistory { id, state, root_generation: None, tail: VecDeque::new() }
    }

    /// `tails` must have been listed before the call.
    pub async fn read(
        bucket: &Bucket,
        id: PartitionId,
        tails: &TailListing,
    ) -> Result<BucketHistory, Error> {
        BucketHistory::new(id, bucket.read_root(id).await?, tails)
    }

    /// `tails` must have been listed before `root` was looked for.
    pub fn new(
        id: PartitionId,
        root: Option<HighestRoot>,
        tails: &TailListing,
    ) -> Result<BucketHistory, Error> {
        let (tail, root_generation) =
            (tails.chain(id, root.as_ref()).into(), root.as_ref().map(|it| it.generation));
        let state = root.map(|it| PartitionSnapshot::from_bucket(it.published)).transpose();
        let state = state.map_err(|error| damaged(id, "root", error))?.unwrap_or_default();
        Ok(BucketHistory { id, state, root_generation, tail })
    }

    pub fn end(&self) -> Offset {
        self.tail.back().map_or(self.state.root.end_offset(), |last| last.section.next_offset)
    }

    /// Whether a log with this state and end has all of this history, and more. A deposed leader's
    /// log may go on differently from the bucket.
    pub fn is_continued_by(&self, log: &PartitionSnapshot, log_end: Offset) -> bool {
        let last = self.end() + -1;
        let own_epoch = self.tail.back().map(|it| it.section.leader_epoch);
        let epochs = own_epoch.or(self.state.epochs.at(last)).zip(log.epochs.at(last));
        log_end > self.end() && epochs.is_none_or(|(own, theirs)| own == theirs)
    }

    /// The commits that have a marker in the tail.
    pub fn commits(&self) -> impl Iterator<Item = CommitId> {
        self.tail.iter().flat_map(|it| &it.section.commits).map(|(_, id)| *id)
    }

    /// Reads every tail, and ends each before its first section that is damaged or gone. Returns an
    /// error for each tail that was cut.
    pub async fn cut_unreadable_tails(
        bucket: &Bucket,
        histories: &mut [BucketHistory],
    ) -> Result<Vec<(PartitionId, Error)>, Error> {
        let mut unread = Vec::from_iter(histories.iter().map(|it| it.tail.clone()));
        let (mut sound_counts, mut losses) = (vec![0; histories.len()], Vec::new());
        loop {
            let chunk = read_chunk(bucket, unread.iter_mut()).await?;
            if chunk.is_empty() {
                return Ok(losses);
            }
            for (index, sections) in chunk {
                let first_loss = sections.iter().position(|(_, bytes)| bytes.is_err());
                sound_counts[index] += first_loss.unwrap_or(sections.len());
                if let Some(error) = sections.into_iter().find_map(|(_, bytes)| bytes.err()) {
                    unread[index].clear();
                    histories[index].tail.truncate(sound_counts[index]);
                    losses.push((histories[index].id, error));
                }
            }
        }
    }

    /// Stores the tails as fragments, which only the new `state` names. The markers of the commits
    /// that are lost become aborts.
    pub async fn seal_tails(
        bucket: &Bucket,
        host: &Host,
        histories: &mut [BucketHistory],
        is_lost: &(dyn Fn(CommitId) -> bool + Sync),
    ) -> Result<(), Error> {
        loop {
            let mut chunk = read_chunk(bucket, histories.iter_mut().map(|it| &mut it.tail)).await?;
            if chunk.is_empty() {
                return Ok(());
            }
            let sealing = histories.iter_mut().enumerate().filter_map(|(index, history)| {
                Some(history.seal(bucket, host, chunk.remove(&index)?, is_lost))
            });
            let sealing = stream::iter(Vec::from_iter(sealing));
            sealing.buffer_unordered(PUTS_IN_FLIGHT_MAX).try_collect::<()>().await?;
        }
    }

    async fn seal(
        &mut self,
        bucket: &Bucket,
        host: &Host,
        sections: Vec<ReadSection>,
        is_lost: &(dyn Fn(CommitId) -> bool + Sync),
    ) -> Result<(), Error> {
        if self.root_generation.is_none() {
            let generation = sections[0].0.object.generation;
            bucket.publish_first_root(self.id, generation, self.state.published(Offset(0))).await?;
            self.root_generation = Some(generation);
        }
        let (id, state) = (self.id, &mut self.state);
        let (base, open) = (state.root.end_offset(), state.open_in_bucket.clone());
        let (mut end, mut runs) = (base, Vec::new());
        for (StoredSection { written_ms, .. }, bytes) in sections {
            let bytes = bytes?;
            for batch in Batches(&bytes) {
                let verified = batch.and_then(|(_, it)| Ok((batch::verify(it)?, it)));
                let (header, batch) = verified.map_err(|error| damaged(id, "tail", error))?;
                if header.next_offset() <= end {
                    continue;
                }
                let batch = match commit_id(&header, batch, bucket.owner.cluster) {
                    Some(commit) if is_lost(commit) => abort_in_place_of(&header),
                    _ => bytes.slice_ref(batch),
                };
                state.apply_batch(&header, &batch, written_ms, usize::MAX);
                end = header.next_offset();
                runs.push(batch);
            }
            // The writer's clock was not checked if the time is the maximum.
            if written_ms < i64::MAX {
                let time_ms = written_ms.max(state.append_times.last_ms().unwrap_or(written_ms));
                state.append_times.mark(state.recoverable_start(), end, time_ms);
            }
        }
        let (name, now_ms) = ((base, host.random.u64()), host.clock.now_ms());
        let entry = bucket.put_recovered_fragment(id, name, runs, open, now_ms).await?;
        let edit = state.root.edit(Change::Append(entry));
        Arc::make_mut(&mut state.root).apply(&edit).map_err(|error| damaged(id, "tail", error))?;
        state.open_in_bucket = state.transactions.open().clone();
        state.transactions = Transactions::resumed(state.open_in_bucket.clone(), end);
        state.last_commit_marker = None;
        Ok(())
    }
}

type ReadSection = (StoredSection, Result<Bytes, Error>);

/// Takes up to a fragment's worth of sections from the front of some tails, and reads them. The keys
/// are those tails' places in `tails`.
async fn read_chunk<'a>(
    bucket: &Bucket,
    tails: impl Iterator<Item = &'a mut VecDeque<StoredSection>>,
) -> Result<BTreeMap<usize, Vec<ReadSection>>, Error> {
    let (mut taken, mut chunk_bytes) = (Vec::new(), 0);
    for (index, tail) in tails.enumerate() {
        let limit_bytes = CHUNK_BYTES_MAX.min(chunk_bytes + FRAGMENT_BYTES_MAX);
        while let Some(next) = tail.pop_front_if(|_| chunk_bytes < limit_bytes) {
            chunk_bytes += next.section.extent.size_bytes;
            taken.push((index, next));
        }
    }
    let places = Vec::from_iter(taken.iter().map(|(_, it)| it.place()));
    let mut chunk = BTreeMap::<_, Vec<_>>::new();
    for ((index, section), bytes) in taken.into_iter().zip(bucket.read_extents(&places).await?) {
        chunk.entry(index).or_default().push((section, bytes));
    }
    Ok(chunk)
}

fn damaged(id: PartitionId, part: &str, reason: impl ToString) -> Error {
    Error::Damaged { key: format!("of the {part} of {id}"), reason: reason.to_string() }
}
