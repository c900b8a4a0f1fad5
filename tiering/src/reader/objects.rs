//! One partition's objects, read through the cache and verified.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::lacks_descriptors;
use esker_manifest::{Entry, Walk, index_node};
use futures::FutureExt;
use futures::future::try_join_all;
use object_store::path::Path;
use tokio::sync::oneshot;

use super::cache::{Key, Load, Need, Piece};
use super::copies::LocalCopies;
use super::shared::Shared;
use super::tails::is_section;
use crate::Error;
use crate::error::Result;
use crate::fragment::{self, BLOCK_BYTES, Block, Footer, HEADER_BYTES, InspectedFragment};
use crate::keys::PartitionKeys;

/// No index node, footer or batch is this large, whatever an entry claims.
const REQUEST_BYTES_MAX: u64 = 1 << 31;

type Reply = oneshot::Sender<Result<Piece>>;

#[derive(Clone)]
pub struct Objects {
    pub(super) shared: Arc<Shared>,
    pub keys: PartitionKeys,
    /// Every fetch reads the local copy, and not the store.
    pub(super) reads_copy: bool,
}

/// A fragment whose footer has been read.
pub struct OpenFragment {
    pub entry: Entry,
    pub footer: Arc<Footer>,
    whole: Option<Bytes>,
}

/// What to ask the store for.
#[derive(Clone, Copy)]
enum Part {
    /// A whole index node, a footer, or the whole of a small fragment.
    Index,
    Block(Block),
}

impl Part {
    fn range(self, entry: &Entry) -> Range<u64> {
        match self {
            Part::Block(block) => block.range(),
            Part::Index if entry.is_index_node() => 0..entry.index_bytes.into(),
            Part::Index if entry.size_bytes <= BLOCK_BYTES || is_section(entry) => {
                0..Footer::range(entry).end
            }
            Part::Index => Footer::range(entry),
        }
    }
}

impl Objects {
    pub fn key(&self, entry: &Entry) -> Path {
        self.keys.object(entry.name)
    }

    pub(super) fn reading_copy(&self) -> Objects {
        Objects { reads_copy: true, ..self.clone() }
    }

    fn copies_with(&self, entry: &Entry) -> Option<&LocalCopies> {
        self.shared.copies.as_ref().filter(|copies| copies.has(self.keys.partition, entry))
    }

    /// The whole object as the local copy has it, if there is an intact one.
    pub async fn read_copy(&self, entry: Entry) -> Option<Bytes> {
        self.copies_with(&entry)?;
        let object = self
            .reading_copy()
            .fetch_range(&entry, 0..LocalCopies::file_bytes(&entry))
            .await
            .ok()?;
        InspectedFragment::of(&object).is_ok_and(|it| it.faults.is_empty()).then_some(object)
    }

    pub async fn children(&self, index_entry: &Entry) -> Result<Arc<[Entry]>> {
        match self.get(index_entry, Part::Index).await? {
            Piece::IndexNode(children) => Ok(children),
            _ => Err(self.mismatch_error(index_entry)),
        }
    }

    /// The walk's next fragment, through whatever index nodes lie above it.
    pub async fn next_fragment(&self, walk: &mut Walk) -> Result<Option<Entry>> {
        loop {
            match walk.next() {
                Some(index_entry) if index_entry.is_index_node() => {
                    walk.descend(self.children(&index_entry).await?)
                }
                other => return Ok(other),
            }
        }
    }

    pub async fn open(&self, entry: Entry) -> Result<OpenFragment> {
        self.opened(entry, self.get(&entry, Part::Index).await?)
    }

    pub async fn block(&self, fragment: &OpenFragment, block: &Block) -> Result<Bytes> {
        if let Some(bytes) = fragment.held(block) {
            return Ok(bytes);
        }
        match self.get(&fragment.entry, Part::Block(*block)).await? {
            Piece::Block(bytes) => Ok(bytes),
            _ => Err(self.mismatch_error(&fragment.entry)),
        }
    }

    /// The block, if it is in memory. Sends no request.
    pub fn peek_block(&self, fragment: &OpenFragment, block: &Block) -> Option<Bytes> {
        fragment.held(block).or_else(|| match self.peek(&fragment.entry, Part::Block(*block))? {
            Piece::Block(bytes) => Some(bytes),
            _ => None,
        })
    }

    /// The walk's next fragment, if all that leads to it is in memory. Sends no request.
    pub fn peek_fragment(&self, walk: &mut Walk) -> Option<OpenFragment> {
        loop {
            let entry = walk.next()?;
            match self.peek(&entry, Part::Index)? {
                Piece::IndexNode(children) => walk.descend(children),
                piece => return self.opened(entry, piece).ok(),
            }
        }
    }

    /// Starts to load a fragment's footer, unless the cache has no room.
    pub fn prefetch_footer(
        &self,
        entry: Entry,
    ) -> Option<impl Future<Output = Option<OpenFragment>> + use<'_>> {
        let (key, size_bytes) = self.slot(&entry, Part::Index);
        let load = || self.load(entry, Part::Index);
        let promise = self.shared.cache.start(key, size_bytes, Need::Soon, load)?;
        Some(async move { self.opened(entry, promise.wait().await.clone().ok()?).ok() })
    }

    /// Starts to load the blocks that the cache lacks, with one request for each run of adjacent
    /// blocks. Returns whether the cache had room for all of them.
    pub fn prefetch_blocks(&self, fragment: &OpenFragment, blocks: &[Block]) -> bool {
        let (shared, mut uncached) = (&self.shared, Vec::new());
        let has_room = fragment.whole.is_some()
            || self.copies_with(&fragment.entry).is_some()
            || blocks.iter().all(|&block| {
                let (key, size_bytes) = self.slot(&fragment.entry, Part::Block(block));
                let load = || {
                    let (reply, loaded) = oneshot::channel();
                    uncached.push((block, reply));
                    let stopped = |_| Err(Error::Unavailable("the node is stopping".into()));
                    loaded.map(move |piece| piece.unwrap_or_else(stopped)).boxed()
                };
                shared.cache.start(key, size_bytes, Need::Soon, load).is_some()
            });
        while !uncached.is_empty() {
            let gap = uncached.windows(2).rposition(|it| it[0].0.range().end != it[1].0.position);
            let run = uncached.split_off(gap.map_or(0, |gap| gap + 1));
            shared.runtime.spawn(self.clone().load_blocks(fragment.entry, run));
        }
        has_room
    }

    async fn load_blocks(self, entry: Entry, run: Vec<(Block, Reply)>) {
        let ranges: Vec<_> = run.iter().map(|(block, _)| block.range()).collect();
        let parts = self.fetch_ranges(&entry, &ranges).await;
        for (index, (block, reply)) in run.into_iter().enumerate() {
            let bytes = parts.as_ref().map(|parts| parts[index].clone()).map_err(Error::clone);
            reply
                .send(bytes.and_then(|it| self.checked(&entry, &block, it)).map(Piece::Block))
                .ok();
        }
    }

    /// Reads an index node from the store, bypassing the cache.
    pub async fn fetch_children(&self, index_entry: &Entry) -> Result<Arc<[Entry]>> {
        let bytes = self.fetch_range(index_entry, Part::Index.range(index_entry)).await?;
        index_node::decode(index_entry, &bytes)
            .map_err(|error| Error::unreadable(&self.key(index_entry), error))
    }

    /// Reads a footer from the store, bypassing the cache.
    pub async fn fetch_footer(&self, entry: Entry) -> Result<OpenFragment> {
        self.opened(entry, self.fetch(entry, Part::Index).await?)
    }

    /// Reads a block from the store, bypassing the cache.
    pub async fn fetch_block(&self, entry: &Entry, block: &Block) -> Result<Bytes> {
        self.checked(entry, block, self.fetch_range(entry, block.range()).await?)
    }

    /// Like [`Objects::fetch_block`], but sends no request if the block came with the footer.
    pub async fn uncached_block(&self, fragment: &OpenFragment, block: &Block) -> Result<Bytes> {
        match fragment.held(block) {
            Some(bytes) => Ok(bytes),
            None => self.fetch_block(&fragment.entry, block).await,
        }
    }

    fn checked(&self, entry: &Entry, block: &Block, bytes: Bytes) -> Result<Bytes> {
        block.check(&bytes).map_err(|reason| Error::damaged(&self.key(entry), reason))?;
        Ok(bytes)
    }

    pub async fn fetch_range(&self, entry: &Entry, range: Range<u64>) -> Result<Bytes> {
        Ok(self.fetch_ranges(entry, &[range]).await?.remove(0))
    }

    async fn fetch_ranges(&self, entry: &Entry, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if !ranges.iter().all(|range| (1..=REQUEST_BYTES_MAX).contains(&(range.end - range.start)))
        {
            return Err(Error::damaged(&self.key(entry), "it is listed with an impossible size"));
        }
        let shared = &self.shared;
        let Some(copies) = shared.copies.as_ref().filter(|_| self.reads_copy) else {
            return shared.hedger.get(&shared.bucket.store, &self.key(entry), ranges).await;
        };
        let reads =
            ranges.iter().map(|it| copies.read(self.keys.partition, entry.name, it.clone()));
        try_join_all(reads).await.map_err(|error| match lacks_descriptors(&error) {
            true => Error::Unavailable(format!("a local copy can't be opened: {error}")),
            false => Error::damaged(&self.key(entry), error),
        })
    }

    pub fn check_header(&self, entry: &Entry, object: &[u8]) -> Result<()> {
        fragment::check_header(self.keys, entry.base_offset(), object)
            .map_err(|error| Error::unreadable(&self.key(entry), error))
    }

    async fn fetch(&self, entry: Entry, part: Part) -> Result<Piece> {
        if let Part::Block(block) = part {
            return self.fetch_block(&entry, &block).await.map(Piece::Block);
        }
        if entry.is_index_node() {
            return self.fetch_children(&entry).await.map(Piece::IndexNode);
        }
        if is_section(&entry) {
            let (footer, whole) = self.fetch_section(entry).await?;
            return Ok(Piece::Footer(footer.into(), Some(whole)));
        }
        let range = part.range(&entry);
        let bytes = self.fetch_range(&entry, range.clone()).await?;
        let damaged = |reason: String| Error::damaged(&self.key(&entry), reason);
        let footer = &bytes[(Footer::range(&entry).start - range.start) as usize..];
        let footer = Footer::decode(self.keys, &entry, footer)
            .map_err(|error| Error::unreadable(&self.key(&entry), error))?;
        if range.start >= HEADER_BYTES {
            return Ok(Piece::Footer(footer.into(), None));
        }
        self.check_header(&entry, &bytes)?;
        for block in &footer.blocks {
            block.check(&slice(&bytes, block)).map_err(damaged)?;
        }
        Ok(Piece::Footer(footer.into(), Some(bytes)))
    }

    fn slot(&self, entry: &Entry, part: Part) -> (Key, u64) {
        let range = part.range(entry);
        let key = Key { partition: self.keys.partition, name: entry.name, position: range.start };
        (key, (range.end - range.start).min(REQUEST_BYTES_MAX))
    }

    fn load(&self, entry: Entry, part: Part) -> Load {
        let objects = self.clone();
        async move { objects.fetch_from_copy_or_store(entry, part).await }.boxed()
    }

    async fn fetch_from_copy_or_store(&self, entry: Entry, part: Part) -> Result<Piece> {
        if let Some(copies) = self.copies_with(&entry) {
            match self.reading_copy().fetch(entry, part).await {
                Ok(piece) => return Ok(piece),
                Err(Error::Unavailable(_)) => {}
                Err(error) => {
                    tracing::debug!("a local copy can't be read: {error}");
                    copies.mark_damaged(self.keys.partition, entry.name);
                }
            }
        }
        self.fetch(entry, part).await
    }

    async fn get(&self, entry: &Entry, part: Part) -> Result<Piece> {
        let (key, size_bytes) = self.slot(entry, part);
        self.shared.cache.get(key, size_bytes, || self.load(*entry, part)).await
    }

    fn peek(&self, entry: &Entry, part: Part) -> Option<Piece> {
        self.shared.cache.peek(self.slot(entry, part).0)
    }

    fn opened(&self, entry: Entry, piece: Piece) -> Result<OpenFragment> {
        match piece {
            Piece::Footer(footer, whole) => Ok(OpenFragment { entry, footer, whole }),
            _ => Err(self.mismatch_error(&entry)),
        }
    }

    fn mismatch_error(&self, entry: &Entry) -> Error {
        Error::damaged(&self.key(entry), "two manifests describe it differently")
    }
}

impl OpenFragment {
    /// The block, if the whole fragment came with its footer.
    pub fn held(&self, block: &Block) -> Option<Bytes> {
        self.whole.as_ref().map(|whole| slice(whole, block))
    }
}

/// A decoded footer's blocks all lie within the object.
fn slice(object: &Bytes, block: &Block) -> Bytes {
    object.slice(block.range().start as usize..block.range().end as usize)
}
