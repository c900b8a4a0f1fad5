//! Reads a partition's tail as if its sections were further fragments, for a reader that has no log.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_manifest::{Entry, ObjectName};
use esker_segment::batch::Batches;
use esker_types::{Offset, PartitionId, Term, TopicId};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Objects, Reader};
use crate::error::Result;
use crate::fragment::{Builder, Footer, Transactions};
use crate::{Error, HighestRoot, PublishedRoot, StoredSection, TailListing, keys};

/// The term in the name of an entry that stands for a section.
const SECTION_TERM: Term = Term(u64::MAX);

/// The listing that all of a reader's partitions share.
#[derive(Default)]
pub struct SharedListing {
    listing: Mutex<Arc<TailListing>>,
    /// When the last refresh that succeeded began. It is locked during a refresh.
    listed_at: tokio::sync::Mutex<Option<Instant>>,
}

/// All that the bucket has of a partition.
pub struct ContinuedRoot {
    /// Its root has an entry for each section of the tail, and its last stable offset counts them.
    /// Its `state` is still as of the end of the fragments.
    pub published: PublishedRoot,
    /// The leader epoch and the first offset of each of those entries.
    pub epochs: Vec<(i32, Offset)>,
}

impl Reader {
    /// From now on, the listing leaves out the sections of all other topics.
    pub fn list_tails_only_of(&self, topic: TopicId) {
        *self.0.tails.listing.lock() = Arc::new(TailListing::of_topic(topic));
    }

    /// A listing of the tail objects that is at most `age_max` old, and an error for each object that
    /// it has newly found damaged.
    pub async fn list_tails(&self, age_max: Duration) -> Result<(Arc<TailListing>, Vec<Error>)> {
        let (SharedListing { listing, listed_at }, asked_at) = (&self.0.tails, Instant::now());
        let mut listed_at = listed_at.lock().await;
        let mut damage = Vec::new();
        if listed_at.is_none_or(|then| then + age_max < asked_at) {
            let (mut next, began) = (TailListing::clone(&listing.lock()), Instant::now());
            damage = next.refresh(self.bucket()).await?;
            *listing.lock() = Arc::new(next);
            *listed_at = Some(began);
        }
        Ok((listing.lock().clone(), damage))
    }

    /// Frees a listing that is older than `age_max`.
    pub fn forget_tails(&self, age_max: Duration) {
        let Ok(mut listed_at) = self.0.tails.listed_at.try_lock() else { return };
        if listed_at.take_if(|then| then.elapsed() > age_max).is_some() {
            *self.0.tails.listing.lock() = Arc::default();
        }
    }
}

impl TailListing {
    /// The root with its [`TailListing::chain`], for the reader that this listing came from. `None`
    /// if the bucket has nothing of the partition.
    pub fn continue_root(
        &self,
        partition: PartitionId,
        root: Option<HighestRoot>,
    ) -> Option<ContinuedRoot> {
        let chain = self.chain(partition, root.as_ref());
        if root.is_none() && chain.is_empty() {
            return None;
        }
        let mut published = root.map(|it| it.published).unwrap_or_default();
        let (mut end, mut entries) = (published.root.end_offset(), Vec::new());
        for stored in &chain {
            entries.push(entry_of(stored, end));
            end = stored.section.next_offset;
        }
        if let Some(last) = entries.last() {
            let stable = last.oldest_open_transaction.unwrap_or(end);
            published.last_stable_offset = stable.max(published.root.start_offset()).min(end);
            let continued = published.root.continued_by(&entries);
            published.root = Arc::new(continued.expect("a chain continues its root"));
        }
        let epochs = chain.iter().zip(&entries);
        let epochs = epochs.map(|(it, entry)| (it.section.leader_epoch, entry.base_offset()));
        Some(ContinuedRoot { published, epochs: epochs.collect() })
    }
}

/// The entry for the part of a section from `base_offset` on.
fn entry_of(stored: &StoredSection, base_offset: Offset) -> Entry {
    let StoredSection { object, written_ms, section } = stored;
    let (generation, id) = (object.generation, object.id.wrapping_add(section.extent.position));
    Entry {
        name: ObjectName { level: 0, base_offset, generation, term: SECTION_TERM, id },
        next_offset: section.next_offset,
        size_bytes: section.extent.size_bytes,
        index_bytes: 0,
        largest_timestamp_ms: section.largest_timestamp_ms,
        retention_timestamp_ms: *written_ms,
        oldest_open_transaction: section.oldest_open,
    }
}

pub(super) fn is_section(entry: &Entry) -> bool {
    entry.name.term == SECTION_TERM
}

impl Objects {
    /// Makes a whole fragment, in memory, of the section that `entry` stands for.
    pub(super) async fn fetch_section(&self, entry: Entry) -> Result<(Footer, Bytes)> {
        let (listing, base) = (self.shared.tails.listing.lock().clone(), entry.base_offset());
        let mut sections = listing.sections_of(self.keys.partition).iter();
        let Some(stored) = sections.find(|it| entry_of(it, base) == entry) else {
            let folder = keys::tails(self.keys.cluster);
            return Err(Error::Missing { key: format!("{folder}/… with offset {base}") });
        };
        let run = self.shared.bucket.read_extents(&[stored.place()]).await?.remove(0)?;
        let key = stored.object.key(self.keys.cluster);
        let earlier = Batches(&run).flatten().take_while(|(it, _)| it.next_offset() <= base);
        let earlier_bytes: usize = earlier.map(|(header, _)| header.size_bytes).sum();
        let mut builder = Builder::new(self.keys, base);
        let pushed = builder.push(run.slice(earlier_bytes..), entry.next_offset);
        pushed.map_err(|error| Error::damaged(&key, error))?;
        let mut aborted = stored.section.aborted.clone();
        aborted.retain(|it| it.marker_offset >= base);
        let transactions = Transactions { aborted, oldest_open: None };
        let fragment = Bytes::from(builder.finish(entry.name, transactions, 0).1);
        let (_, footer) = Footer::find(&fragment).expect("the footer was just encoded");
        Ok((footer, fragment))
    }
}
