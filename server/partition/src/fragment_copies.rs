//! Keeps a copy of a compacted topic's fragments on every replica's disk, so that they can be read
//! while the store is down.
//!
//! A leader copies each fragment before it commits it. Other replicas take it from the bucket or
//! from a peer, in a round of housekeeping.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use bytes::Bytes;
use esker_cluster::PeerCall;
use esker_manifest::{Entry, ObjectName, Root};
use esker_metadata::settings::TopicSettings;
use esker_tiering::{Error, LocalCopies, Reader};
use esker_types::{NodeId, Offset, PartitionId, RaftGroup};
use futures::{FutureExt, StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::partition::Partition;
use crate::partitions::Partitions;
use crate::space::Pressure;

/// Calls share a connection with the votes, which must not wait behind them.
const PEER_PART_BYTES: u64 = 1 << 20;
const BUCKET_PART_BYTES: u64 = 8 << 20;
/// A source that takes longer for one part is given up for the next source.
const PART_TIME_MAX: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(2);

/// Asks a replica for a part of its copy of a fragment, from a position on.
#[derive(Serialize, Deserialize)]
struct ReadCopy(PartitionId, Entry, u64);

impl PeerCall for ReadCopy {
    const NAME: &str = "read-copy";
    type Response = Option<Bytes>;
}

pub fn register_calls(partitions: &Arc<Partitions>) {
    let peers = &partitions.cluster().peers;
    peers.register(partitions, |partitions, ReadCopy(id, entry, position)| async move {
        let copies = partitions.resources.copies().filter(|copies| copies.has(id, &entry))?;
        copies.read(id, entry.name, part_at(&entry, position, PEER_PART_BYTES)).await.ok()
    });
}

fn part_at(entry: &Entry, position: u64, part_bytes: u64) -> Range<u64> {
    let file_bytes = LocalCopies::file_bytes(entry);
    position.min(file_bytes)..position.saturating_add(part_bytes).min(file_bytes)
}

#[derive(Clone, Copy)]
enum Source {
    Bucket,
    Peer(NodeId),
}

/// What there is to do.
struct Work {
    surplus: Vec<ObjectName>,
    /// The newest fragment that should have a copy, and has none.
    missing: Option<Entry>,
}

/// The newest of `entries` that local retention keeps, oldest first.
fn retained(entries: &[Entry], settings: &TopicSettings, now_ms: i64) -> Vec<Entry> {
    let mut newer_bytes = 0;
    let is_retained = |entry: &&Entry| {
        let age_ms = now_ms.saturating_sub(entry.retention_timestamp_ms).max(0) as u64;
        let is_over = settings.local_retention_bytes.is_some_and(|limit| newer_bytes >= limit);
        let is_old = settings.local_retention_ms.is_some_and(|ms| ms <= 1 || age_ms > ms);
        newer_bytes += entry.size_bytes;
        settings.compacts && !entry.is_index_node() && !is_over && !is_old
    };
    let count = entries.iter().rev().take_while(is_retained).count();
    entries[entries.len() - count..].to_vec()
}

impl Partition {
    /// Moves `start` back over the fragments that have copies.
    pub(crate) fn start_of_copies(&self, root: &Root, start: Offset) -> Offset {
        let Some(copies) = self.resources.copies() else { return start };
        let earlier = root.entries().iter().rev().skip_while(|it| it.base_offset() >= start);
        let first = earlier.take_while(|entry| copies.has(self.id, entry)).last();
        first.map_or(start, Entry::base_offset)
    }

    /// The leader's copy of a fragment that it has just stored.
    pub(crate) async fn keep_copy(&self, entry: Entry, parts: &[Bytes]) {
        let resources = &self.resources;
        let Some(archive) = resources.archive.as_ref().filter(|_| resources.copies().is_some())
        else {
            return;
        };
        let now_ms = resources.cluster.host.clock.expiry_ms();
        if !retained(&[entry], &self.settings(), now_ms).is_empty()
            && resources.space.take_spare(entry.size_bytes)
        {
            let parts = stream::iter(parts.to_vec()).map(Ok);
            if let Err(error) = archive.reader.store_copy(self.id, entry, parts).await {
                tracing::debug!(log = %self.id, "can't copy a fragment: {error}");
            }
        }
    }

    /// Starts to add and remove copies, if any need it.
    pub(crate) fn maintain_copies(self: &Arc<Self>, settings: &TopicSettings) {
        let Some(copies) = self.resources.copies() else { return };
        if !(settings.compacts || copies.has_any(self.id)) || self.is_copying.load(SeqCst) {
            return;
        }
        if !self.has_current_root() && self.resources.space.pressure() < Pressure::Full {
            return;
        }
        let work = self.plan_copies(copies);
        if work.surplus.is_empty() && work.missing.is_none() {
            return;
        }
        self.is_copying.store(true, SeqCst);
        let this = self.clone();
        let task = self.closed.clone().run_until_cancelled_owned(async move {
            if this.update_copies(work).await.is_none() {
                sleep(RETRY).await;
            }
            this.state.note_activity();
            this.is_copying.store(false, SeqCst);
        });
        self.resources.cluster.tasks.spawn_in_background(task.map(drop));
    }

    /// Whether [`Partition::maintain_copies`] may have work within `time`.
    pub(crate) fn are_copies_due_within(&self, time: Duration) -> bool {
        let Some(copies) = self.resources.copies() else { return false };
        let now_ms = self.resources.cluster.host.clock.expiry_ms();
        let (root, then_ms) =
            (self.state.bounds().root, now_ms.saturating_add(time.as_millis() as i64));
        let wanted = retained(root.entries(), &self.settings(), then_ms);
        wanted.iter().any(|entry| !copies.has(self.id, entry))
            || !copies.surplus(self.id, root.entries(), &wanted, false).is_empty()
    }

    /// After a restart, the root is that of the last checkpoint until a leader has been heard from.
    /// The copies that it does not name may be the only ones of later fragments.
    fn has_current_root(&self) -> bool {
        let applied_epoch = self.state.epochs(|epochs| epochs.at(Offset(i64::MAX)));
        let leader = self.resources.cluster.leader(self.id);
        leader.is_some_and(|leader| Some(leader.term.0 as i32) == applied_epoch)
    }

    fn plan_copies(&self, copies: &LocalCopies) -> Work {
        let (resources, root) = (&self.resources, self.state.bounds().root);
        let now_ms = resources.cluster.host.clock.expiry_ms();
        let mut wanted = retained(root.entries(), &self.settings(), now_ms);
        let has_copy = |entry: &Entry| copies.has(self.id, entry);
        let pressure = resources.space.pressure();
        match pressure {
            Pressure::None => {}
            // A tight disk takes one copy from each partition, and is measured again.
            Pressure::Tight => wanted = wanted.into_iter().filter(has_copy).skip(1).collect(),
            Pressure::Full => wanted.clear(),
        }
        let missing = wanted.iter().rev().find(|entry| !has_copy(entry));
        Work {
            surplus: copies.surplus(self.id, root.entries(), &wanted, pressure == Pressure::Full),
            missing: missing.copied().filter(|entry| resources.space.has_spare(entry.size_bytes)),
        }
    }

    /// Returns `None` after a failure.
    async fn update_copies(&self, mut work: Work) -> Option<()> {
        let (reader, copies) = (&self.resources.archive.as_ref()?.reader, self.resources.copies()?);
        loop {
            // With `write.caching`, the edit that made them surplus may not be durable yet.
            if let Some(replica) = self.replica().filter(|_| !work.surplus.is_empty()) {
                replica.sync().await.ok()?;
            }
            for name in work.surplus {
                copies.remove(self.id, name).await.ok()?;
            }
            let Some(entry) = work.missing else { return Some(()) };
            self.download(reader, entry).await?;
            work = self.plan_copies(copies);
        }
    }

    async fn download(&self, reader: &Reader, entry: Entry) -> Option<()> {
        let _permit = self.resources.downloads.acquire().await;
        self.resources.space.take_spare(entry.size_bytes).then_some(())?;
        for source in self.sources(&entry) {
            let part_bytes = match source {
                Source::Bucket => BUCKET_PART_BYTES,
                Source::Peer(_) => PEER_PART_BYTES,
            };
            let positions = (0..LocalCopies::file_bytes(&entry)).step_by(part_bytes as usize);
            let parts = stream::iter(positions)
                .then(|position| self.read_part(reader, source, entry, position));
            match reader.store_copy(self.id, entry, parts).await {
                Ok(()) => return Some(()),
                Err(error) => tracing::debug!(log = %self.id, "can't copy a fragment: {error}"),
            }
        }
        None
    }

    /// A large fragment comes from the bucket if it can, to keep it off the links between nodes.
    fn sources(&self, entry: &Entry) -> Vec<Source> {
        let cluster = &self.resources.cluster;
        let catalog = cluster.catalog();
        let holders = catalog.placement(RaftGroup::Partition(self.id)).into_iter();
        let peers = holders.flat_map(|it| it.holders()).filter(|id| *id != cluster.id());
        let mut sources = Vec::from_iter(peers.map(Source::Peer));
        let is_large = entry.size_bytes > PEER_PART_BYTES;
        sources.insert(if is_large { 0 } else { sources.len() }, Source::Bucket);
        sources
    }

    async fn read_part(
        &self,
        reader: &Reader,
        source: Source,
        entry: Entry,
        position: u64,
    ) -> Result<Bytes, Error> {
        let unavailable = || Error::Unavailable("its source gives no copy".to_owned());
        let reading = async {
            match source {
                Source::Bucket => {
                    let range = part_at(&entry, position, BUCKET_PART_BYTES);
                    reader.read_object(self.id, &entry, range).await
                }
                Source::Peer(node) => {
                    let peers = &self.resources.cluster.peers;
                    let part = peers.call(node, ReadCopy(self.id, entry, position)).await;
                    part.ok().flatten().ok_or_else(unavailable)
                }
            }
        };
        timeout(PART_TIME_MAX, reading).await.unwrap_or_else(|_| Err(unavailable()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_retention_keeps_the_newest_fragments() {
        let entries = [100, 200, 300].map(|retention_timestamp_ms| Entry {
            size_bytes: 10,
            retention_timestamp_ms,
            ..Entry::default()
        });
        let count = |compacts, local_retention_ms, local_retention_bytes| {
            let settings = TopicSettings {
                compacts,
                local_retention_ms,
                local_retention_bytes,
                ..TopicSettings::default()
            };
            let kept = retained(&entries, &settings, 300);
            assert!(entries.ends_with(&kept));
            kept.len()
        };
        assert_eq!([count(true, None, None), count(false, None, None)], [3, 0]);
        assert_eq!([150, 1].map(|ms| count(true, Some(ms), None)), [2, 0]);
        assert_eq!([11, 10, 0].map(|bytes| count(true, None, Some(bytes))), [2, 1, 0]);
    }
}
