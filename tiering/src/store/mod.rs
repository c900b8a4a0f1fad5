//! Requests to an object store: each has a deadline, is counted, and fails with an [`Error`].

mod clock;
mod counters;
mod create_only;
mod credentials;
mod directory;
mod explain;
mod options;
mod s3;

use std::fmt;
use std::future::ready;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::path::Path;
use object_store::{
    Attribute, GetOptions, GetResultPayload, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode,
    PutOptions, PutPayload,
};

pub use clock::StoreClock;
use counters::Operation;
pub use counters::{Counters, OperationCounters};
pub(crate) use explain::REFUSED_ACCESS;
pub(crate) use options::ARCHIVE_CLASSES;
pub use options::StoreOptions;
pub(crate) use s3::S3Bucket;

use crate::Error;
use crate::error::Result;

/// As many as one S3 request takes.
pub(crate) const DELETE_KEYS_MAX: usize = 1000;
/// The most keys that a sweep or a listing reports.
pub(crate) const REPORTED_KEYS_MAX: usize = 100_000;
/// The largest root, owner object or cluster-state document that is read.
const DOCUMENT_BYTES_MAX: u64 = 256 << 20;
/// A request gets this long, and the time that its bytes take at the slowest rate.
const REQUEST_TIME_MAX: Duration = Duration::from_secs(15);
const BYTES_PER_SECOND_MIN: u64 = 256 << 10;

/// A prefix in an object store. Cheap to clone.
#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// As the operator wrote it.
    location: Arc<str>,
    directory: Option<Arc<PathBuf>>,
    pub(crate) s3: Option<Arc<S3Bucket>>,
    storage_class: Option<Arc<str>>,
    counters: Arc<Counters>,
    clock: StoreClock,
}

impl fmt::Display for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.location)
    }
}

enum Location {
    S3 { bucket: String, prefix: Path },
    Directory(PathBuf),
}

impl Location {
    fn parse(location: &str) -> Result<Location> {
        let is_plain = |url: &url::Url| {
            url.query().is_none() && url.fragment().is_none() && url.port().is_none()
        };
        let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let url = url::Url::parse(location).ok().filter(is_plain);
        let parsed = url.and_then(|url| match (url.scheme(), url.host_str()) {
            ("s3", Some(bucket)) if !bucket.is_empty() && bucket.chars().all(is_in_name) => {
                let prefix = Path::from_url_path(url.path()).ok()?;
                Some(Location::S3 { bucket: bucket.into(), prefix })
            }
            ("file", None) => url.to_file_path().ok().map(Location::Directory),
            _ => None,
        });
        parsed.ok_or_else(|| {
            Error::Misconfigured(format!(
                "{location:?} is not an object store: write s3://bucket/prefix or file:///path"
            ))
        })
    }
}

impl Store {
    /// Opens `s3://bucket/prefix` or `file:///path`. It sends the store no request: the first one,
    /// such as [`Store::owner`], shows whether it works.
    pub async fn open(location: &str, options: &StoreOptions) -> Result<Store> {
        match Location::parse(location)? {
            Location::S3 { bucket, prefix } => s3::open(location, &bucket, prefix, options).await,
            Location::Directory(directory) => {
                options.check_for_directory()?;
                Store::directory(directory)
            }
        }
    }

    /// The same for a store that should hold data already, so it makes no directory.
    pub async fn open_existing(location: &str) -> Result<Store> {
        if matches!(Location::parse(location)?, Location::Directory(path) if !path.is_dir()) {
            return Err(Error::Misconfigured(format!(
                "{location} is not a directory: give the cluster's --object-store"
            )));
        }
        Store::open(location, &StoreOptions::default()).await
    }

    /// Uses any store. `location` names it in errors.
    pub fn wrap(objects: Arc<dyn ObjectStore>, location: &str) -> Store {
        Store {
            objects,
            location: location.into(),
            directory: None,
            s3: None,
            storage_class: None,
            counters: Arc::default(),
            clock: StoreClock::default(),
        }
    }

    /// For a wrapped store that records the time of its answers in `clock`.
    pub fn with_clock(self, clock: StoreClock) -> Store {
        Store { clock, ..self }
    }

    /// A time that the store's clock has reached. It is `None` during an outage, and for a
    /// directory, whose files are stamped by this machine.
    pub fn time_ms(&self) -> Option<i64> {
        self.clock.time_ms()
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(crate) async fn put(&self, key: &Path, payload: PutPayload) -> Result<()> {
        self.write(key, payload, PutOptions::default()).await.map(drop)
    }

    /// A put in the chosen storage class.
    pub(crate) async fn put_fragment(&self, key: &Path, payload: PutPayload) -> Result<()> {
        let class = self.storage_class.iter();
        let attributes = class.map(|class| (Attribute::StorageClass, class.to_string())).collect();
        self.write(key, payload, PutOptions { attributes, ..PutOptions::default() }).await.map(drop)
    }

    /// Writes unless the key is taken, and then returns what it holds. After a lost reply, that is
    /// our own write.
    pub(crate) async fn create(&self, key: &Path, bytes: Bytes) -> Result<Option<Bytes>> {
        if self.write(key, bytes.into(), PutMode::Create.into()).await? {
            return Ok(None);
        }
        // S3 gives the same refusal for a rival write that is under way, and may yet fail.
        let raced =
            || Error::Unavailable(format!("another write to {key} is under way: try again"));
        self.find(key).await?.ok_or_else(raced).map(Some)
    }

    async fn write(&self, key: &Path, payload: PutPayload, options: PutOptions) -> Result<bool> {
        let size_bytes = payload.content_length() as u64;
        let create = options.mode == PutMode::Create;
        let request = async {
            let repeat = create.then(|| (payload.clone(), options.clone()));
            let mut put = self.objects.put_opts(key, payload, options).await;
            // MinIO closes a connection on which it has refused a write, perhaps under the next one.
            // The library repeats no create-only write, but our callers allow for finding their own.
            if let Some((payload, options)) = repeat
                && put.as_ref().is_err_and(was_interrupted)
            {
                put = self.objects.put_opts(key, payload, options).await;
            }
            match put {
                Err(object_store::Error::AlreadyExists { .. }) if create => Ok(false),
                other => other.map(|_| true),
            }
        };
        let written = self.request(Operation::Put, key, size_bytes, request).await?;
        self.counters.put.moved(size_bytes);
        Ok(written)
    }

    pub(crate) async fn get(&self, key: &Path) -> Result<Bytes> {
        self.find(key).await?.ok_or_else(|| Error::Missing { key: key.to_string() })
    }

    /// Reads a whole object that need not exist.
    pub(crate) async fn find(&self, key: &Path) -> Result<Option<Bytes>> {
        let request = async { explain::optional(self.objects.get(key).await) };
        let Some(object) = self.request(Operation::Get, key, 0, request).await? else {
            return Ok(None);
        };
        let size_bytes = object.meta.size;
        if size_bytes > DOCUMENT_BYTES_MAX {
            return Err(Error::damaged(key, format!("it has {size_bytes} bytes, far too many")));
        }
        let bytes = self.within_deadline(Operation::Get, key, size_bytes, object.bytes()).await?;
        self.counters.get.moved(size_bytes);
        Ok(Some(bytes))
    }

    /// Asks for an object without reading it.
    pub(crate) async fn exists(&self, key: &Path) -> Result<bool> {
        let request = async { explain::optional(self.objects.head(key).await) };
        Ok(self.request(Operation::Get, key, 0, request).await?.is_some())
    }

    /// Reads exactly `range`.
    pub(crate) async fn get_range(&self, key: &Path, range: Range<u64>) -> Result<Bytes> {
        Ok(self.get_ranges(key, &[range]).await?.remove(0))
    }

    /// Reads ranges that lie end to end with one request. Each gets memory of its own, so that
    /// keeping one does not keep the others.
    pub(crate) async fn get_ranges(&self, key: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let Some((first, last)) = ranges.first().zip(ranges.last()) else { return Ok(Vec::new()) };
        let request = async {
            let options = GetOptions::new().with_range(Some(first.start..last.end));
            let found = self.objects.get_opts(key, options).await?;
            if found.range != (first.start..last.end) {
                return Ok(None);
            }
            // A file would be streamed in pieces of a few kilobytes, each read on another thread.
            let mut body = match found.payload {
                GetResultPayload::Stream(body) => body,
                GetResultPayload::File(..) => stream::once(found.bytes()).boxed(),
            };
            let (mut chunk, mut parts) = (Bytes::new(), Vec::new());
            for range in ranges {
                let size_bytes = (range.end - range.start) as usize;
                let mut part = Vec::with_capacity(size_bytes);
                while part.len() < size_bytes {
                    if chunk.is_empty() {
                        let Some(next) = body.try_next().await? else { return Ok(None) };
                        chunk = next;
                    }
                    part.extend_from_slice(
                        &chunk.split_to(chunk.len().min(size_bytes - part.len())),
                    );
                }
                parts.push(Bytes::from(part));
            }
            // A connection is used again only once its body has ended.
            body.try_next().await?;
            Ok(Some(parts))
        };
        let parts = self.request(Operation::Get, key, last.end - first.start, request).await?;
        let parts = parts.ok_or_else(|| Error::damaged(key, "it is cut short"))?;
        self.counters.get.moved(last.end - first.start);
        Ok(parts)
    }

    /// The folders directly under the prefix.
    pub(crate) async fn top_folders(&self) -> Result<Vec<Path>> {
        let request = self.objects.list_with_delimiter(None);
        Ok(self.request(Operation::List, &Path::default(), 0, request).await?.common_prefixes)
    }

    /// Every object under `folder`, in no particular order.
    pub(crate) fn list(&self, folder: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.listing(folder, self.objects.list(Some(folder)))
    }

    /// The same, but it may leave out the keys in `skipped`, and then asks for none of them.
    pub(crate) fn list_around(
        &self,
        folder: &Path,
        skipped: Range<Path>,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        // A directory lists in no order.
        if self.directory.is_some() || skipped.is_empty() {
            return self.list(folder);
        }
        let after = self.listing(folder, self.objects.list_with_offset(Some(folder), &skipped.end));
        let is_before = move |object: &ObjectMeta| ready(Ok(object.location < skipped.start));
        self.list(folder).try_take_while(is_before).chain(after).boxed()
    }

    fn listing(
        &self,
        folder: &Path,
        listing: BoxStream<'static, object_store::Result<ObjectMeta>>,
    ) -> BoxStream<'static, Result<ObjectMeta>> {
        self.counters.list.began();
        let state = (self.clone(), folder.clone(), listing);
        stream::try_unfold(state, async |(store, folder, mut listing)| {
            let next = store.within_deadline(Operation::List, &folder, 0, listing.try_next());
            Ok(next.await?.map(|object| (object, (store, folder, listing))))
        })
        .boxed()
    }

    /// Deletes those of `keys` that exist.
    pub(crate) async fn delete(&self, mut keys: Vec<Path>) -> Result<()> {
        // MinIO's answer to a request that repeats a key can't be parsed.
        keys.sort();
        keys.dedup();
        for chunk in keys.chunks(DELETE_KEYS_MAX) {
            let request = async {
                let keys: Vec<_> = chunk.iter().cloned().map(Ok).collect();
                let mut outcomes = self.objects.delete_stream(stream::iter(keys).boxed());
                while let Some(outcome) = outcomes.next().await {
                    explain::optional(outcome)?;
                }
                Ok(())
            };
            self.request(Operation::Delete, &chunk[0], 0, request).await?;
        }
        Ok(())
    }

    async fn request<T>(
        &self,
        operation: Operation,
        key: &Path,
        size_bytes: u64,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        self.counters.of(operation).began();
        self.within_deadline(operation, key, size_bytes, request).await
    }

    async fn within_deadline<T>(
        &self,
        operation: Operation,
        key: &Path,
        size_bytes: u64,
        work: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let limit = REQUEST_TIME_MAX + Duration::from_secs(size_bytes / BYTES_PER_SECOND_MIN);
        let error = match tokio::time::timeout(limit, work).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => explain::explain(&self.location, operation, key, &error),
            Err(_) => Error::Unavailable(format!(
                "{self} did not answer within {limit:?}: check the store and the network to it"
            )),
        };
        self.counters.of(operation).failed();
        Err(error)
    }
}

/// Whether the connection broke during the request.
fn was_interrupted(error: &object_store::Error) -> bool {
    let causes = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    let mut http_errors = causes.filter_map(|cause| cause.downcast_ref::<HttpError>());
    http_errors.any(|error| error.kind() == HttpErrorKind::Interrupted)
}
