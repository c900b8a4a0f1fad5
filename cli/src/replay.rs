//! `esker replay`: reads a topic from the object store alone, with GET and LIST.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use esker_client::Fetched;
use esker_manifest::Root;
use esker_metadata::catalog::{Catalog, Topic};
use esker_segment::batch::Batches;
use esker_server::read_public_catalog;
use esker_tiering::{Bucket, ContinuedRoot, Error, Reader, Store};
use esker_types::{Offset, PartitionId};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};

use crate::output::{count, remark};
use crate::position::Position;
use crate::progress::Progress;
use crate::selection::{Selection, remark_skip};
use crate::undo::is_deleted;

const CACHE_BYTES: u64 = 128 << 20;
const READ_BYTES_MAX: usize = 1 << 20;
const PARTITIONS_AT_ONCE_MAX: usize = 8;
/// Each look costs a LIST and a GET for each partition, and a LIST of the tail objects.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);
/// How long to ride out a store that has stopped answering.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const TOPICS_NAMED_MAX: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's store: s3://bucket/prefix or file:///path
    #[arg(long, value_name = "URL", env = "ESKER_OBJECT_STORE")]
    object_store: String,
    #[command(flatten)]
    selection: Selection,
}

pub async fn run(Args { object_store, selection }: Args) -> Result<()> {
    let store = Store::open_existing(&object_store).await?;
    let owner = store.owner().await?.with_context(|| {
        format!("no cluster has used {store}: give its --object-store exactly, with the prefix")
    })?;
    let reader = &Reader::new(Bucket::new(store, owner), CACHE_BYTES, Handle::current());
    let topic = find_topic(reader.bucket(), &selection.topic).await?;
    reader.list_tails_only_of(topic.id);
    let indexes = 0..topic.partitions.len() as i32;
    if let Some(index) = selection.partition.iter().find(|index| !indexes.contains(index)) {
        let partitions = count(indexes.len(), "partition");
        bail!("{} has no partition {index}: it has {partitions}, counted from 0", topic.name);
    }
    let chosen =
        |index: &i32| selection.partition.is_empty() || selection.partition.contains(index);
    let cursor = |index| Cursor {
        reader,
        selection: &selection,
        partition: PartitionId { topic: topic.id, index },
        root: Arc::default(),
        stable_end: Offset(0),
        next: None,
        end: None,
    };
    let mut cursors: Vec<_> = indexes.filter(chosen).map(cursor).collect();
    loop {
        each(&mut cursors, async |cursor| cursor.advance(Step::Locate).await).await?;
        let progress = selection.progress(cursors.iter().map(Cursor::offsets_left).sum(), &None);
        let print = Step::Print(progress.as_ref());
        each(&mut cursors, async |cursor| cursor.advance(print).await).await?;
        cursors.retain(|cursor| !cursor.is_done());
        if cursors.is_empty() {
            return Ok(());
        }
        sleep(FOLLOW_INTERVAL).await;
    }
}

async fn each<'a>(
    cursors: &mut [Cursor<'a>],
    work: impl AsyncFn(&mut Cursor<'a>) -> Result<()>,
) -> Result<()> {
    let working = stream::iter(cursors).map(|cursor| work(cursor));
    working.buffer_unordered(PARTITIONS_AT_ONCE_MAX).try_collect().await
}

async fn find_topic(bucket: &Bucket, name: &str) -> Result<Arc<Topic>> {
    let store = &bucket.store;
    // A catalog is published before the first upload, so this has to be asked first.
    let has_uploads = store.has_topics(bucket.owner.cluster).await?;
    let published = read_public_catalog(bucket).await?.with_context(|| match has_uploads {
        true => {
            format!("the catalog is missing from {store}: put a copy back, or start the cluster")
        }
        false => format!("{store} lists no topics yet: run `esker tier flush` against the cluster"),
    })?;
    let Catalog { topics, recoverable, .. } = published.catalog;
    let Some(topic) = topics.by_name(name) else {
        ensure!(!recoverable.iter().any(|it| it.topic.name == name), is_deleted(name));
        let mut names: Vec<_> = topics.listed().map(|topic| &*topic.name).collect();
        names.sort_by_cached_key(|other| strsim::levenshtein(name, other));
        names.truncate(TOPICS_NAMED_MAX);
        let others = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        bail!(
            "{store} has no topic {name:?} (it has {others}): a new one needs `esker tier flush`"
        );
    };
    ensure!(
        topic.tiered_ever,
        "{name} was never tiered: set remote.storage.enable=true on it, or use `esker consume`"
    );
    Ok(topic.clone())
}

#[derive(Clone, Copy)]
enum Step<'a> {
    /// Read the root, and find the positions in it.
    Locate,
    Print(Option<&'a Progress>),
}

/// How far one partition has been printed. An offset is `None` until the bucket reaches it.
struct Cursor<'a> {
    reader: &'a Reader,
    selection: &'a Selection,
    partition: PartitionId,
    root: Arc<Root>,
    /// The root's end, or where the oldest transaction that is open there begins.
    stable_end: Offset,
    next: Option<Offset>,
    end: Option<Offset>,
}

impl Cursor<'_> {
    fn is_done(&self) -> bool {
        self.end.is_some_and(|end| self.next.unwrap_or(self.stable_end) >= end)
    }

    /// Where to stop with the present root.
    fn limit(&self) -> Offset {
        self.end.unwrap_or(Offset(i64::MAX)).min(self.stable_end)
    }

    fn offsets_left(&self) -> u64 {
        self.next.map_or(0, |next| (self.limit() - next).max(0) as u64)
    }

    /// Takes a step, through an outage and past objects that a live cluster merges or expires.
    async fn advance(&mut self, step: Step<'_>) -> Result<()> {
        let (mut missed_key, mut outage) = (None, None);
        loop {
            let attempt = async {
                if missed_key.is_some() {
                    self.locate(Duration::ZERO).await?;
                } else if matches!(step, Step::Locate) {
                    self.locate(FOLLOW_INTERVAL / 2).await?;
                }
                let Step::Print(progress) = step else { return Ok(()) };
                self.print(progress).await
            };
            let Err(error) = attempt.await else { return Ok(()) };
            match error.downcast_ref() {
                // An object goes only once a root without it is published. So one that is still
                // named by a root that was read after the miss is lost.
                Some(Error::Missing { key }) if missed_key.as_ref() != Some(key) => {
                    missed_key = Some(key.clone());
                }
                Some(Error::Unavailable(cause)) => {
                    outage.take_if(|(next, _)| *next != self.next);
                    let (_, since) = outage.get_or_insert_with(|| {
                        remark(format_args!("Partition {} waits: {cause}.", self.partition.index));
                        (self.next, Instant::now())
                    });
                    ensure!(since.elapsed() < RETRY_TIMEOUT, self.stopped(error));
                    sleep(RETRY_INTERVAL).await;
                }
                Some(_) => return Err(self.stopped(error)),
                None => return Err(error),
            }
        }
    }

    fn stopped(&self, error: anyhow::Error) -> anyhow::Error {
        let place = self.next.map_or_else(String::new, |next| format!(" from offset {next}"));
        error.context(format!("partition {} cannot be read{place}", self.partition.index))
    }

    async fn locate(&mut self, listing_age_max: Duration) -> Result<()> {
        let Selection { ref topic, from, until, follow, .. } = *self.selection;
        let from = from.or(self.selection.filter.start());
        let bucket = self.reader.bucket();
        let (tails, damage) = self.reader.list_tails(listing_age_max).await?;
        for error in damage {
            remark(format_args!("The newest records may be left out: {error}."));
        }
        let root = match self.root.version() {
            0 => bucket.require_root(self.partition).await?,
            _ => bucket.read_root(self.partition).await?,
        };
        match tails.continue_root(self.partition, root) {
            Some(ContinuedRoot { published, .. }) => {
                (self.root, self.stable_end) = (published.root, published.last_stable_offset)
            }
            None => {
                let was_empty = self.root.version() == 0 && self.root.is_empty();
                ensure!(was_empty, "{topic} was deleted while it was being read")
            }
        }
        let (start, end) = (self.root.start_offset(), self.stable_end);
        let at_most_end = |found: Option<Offset>| match follow {
            true => found,
            false => Some(found.map_or(end, |offset| offset.min(end))),
        };
        if self.end.is_none() {
            self.end = at_most_end(self.find(until).await?);
        }
        match self.next {
            None => self.next = at_most_end(self.find(from.or(Some(Position::Earliest))).await?),
            Some(next) if next < start => {
                if !self.is_done() {
                    remark_skip(self.partition.index, next.0, start.0);
                }
                self.next = Some(start);
            }
            Some(_) => {}
        }
        Ok(())
    }

    async fn find(&self, position: Option<Position>) -> Result<Option<Offset>> {
        let start = self.root.start_offset();
        Ok(match position {
            None => None,
            Some(Position::Earliest) => Some(start),
            Some(Position::Latest) => Some(self.stable_end),
            Some(Position::Offset(offset)) => Some(start.max(Offset(offset))),
            Some(Position::Time(time)) => {
                let (root, timestamp_ms) = (self.root.clone(), time.as_millisecond());
                let found =
                    self.reader.find_time(self.partition, root, timestamp_ms, start).await?;
                found.map(|(offset, ..)| offset)
            }
        })
    }

    async fn print(&mut self, progress: Option<&Progress>) -> Result<()> {
        let (partition, limit) = (self.partition.index, self.limit());
        while let Some(mut from) = self.next.filter(|next| *next < limit) {
            let root = self.root.clone();
            let runs = self.reader.read(self.partition, root, from, READ_BYTES_MAX, true).await?;
            // The last offsets may hold no batch.
            if runs.is_empty() {
                self.next = Some(limit);
            }
            for bytes in runs {
                let last = Batches(&bytes).flatten().last();
                let next = last.map_or(from, |(header, _)| header.next_offset()).0;
                let offsets = from..limit.min(Offset(next));
                let aborted = self.reader.aborted(self.partition, self.root.clone(), offsets).await;
                let aborted =
                    aborted?.iter().map(|it| (it.first_offset.0, it.producer_id)).collect();
                let fetched = Fetched { partition, from: from.0, next, bytes, aborted };
                let next = Offset(self.selection.print(&fetched, Some(limit.0), &mut None)?);
                progress.inspect(|progress| progress.advance((next - from) as u64));
                (from, self.next) = (next, Some(next));
            }
        }
        Ok(())
    }
}
