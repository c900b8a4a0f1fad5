//! Requests to an object store: each has a deadline, is counted, and fails with an [`Error`].

mod clock;
mod counters;
mod create_only;
mod credentials;
mod directory;
mod explain;
mod limits;
mod location;
mod options;
mod s3;
mod s3_bucket;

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
use limits::{BYTES_PER_SECOND_MIN, REQUEST_TIME_MAX};
pub(crate) use limits::{DELETE_KEYS_MAX, DOCUMENT_BYTES_MAX, REPORTED_KEYS_MAX};
pub(crate) use options::ARCHIVE_CLASSES;
pub use options::StoreOptions;
pub(crate) use s3_bucket::S3Bucket;

use crate::Error;
use crate::error::Result;

/// A prefix in an object store. Cheap to clone.
#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    /// The store's URL, as the operator wrote it.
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

impl Store {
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

    /// Whether the store is a directory inside `directory`.
    pub fn is_inside(&self, directory: &std::path::Path) -> bool {
        self.directory.as_ref().is_some_and(|own| own.starts_with(directory))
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

    /// Writes the object unless the key exists, in which case it returns the existing content.
    /// After a lost reply, that content is this caller's own earlier write.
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
            // MinIO closes a connection after refusing a write, and the next write may already be
            // using that connection. The library never retries a create-only write. A retry is safe
            // here, because callers expect that they may find their own write.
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
        self.find_up_to(key, DOCUMENT_BYTES_MAX).await
    }

    /// Like [`Store::find`], with another limit beyond which the object counts as damaged.
    pub(crate) async fn find_up_to(&self, key: &Path, bytes_max: u64) -> Result<Option<Bytes>> {
        let request = async { explain::optional(self.objects.get(key).await) };
        let Some(object) = self.request(Operation::Get, key, 0, request).await? else {
            return Ok(None);
        };
        let size_bytes = object.meta.size;
        if size_bytes > bytes_max {
            return Err(Error::damaged(key, format!("it has {size_bytes} bytes, far too many")));
        }
        let bytes = self.within_deadline(Operation::Get, key, size_bytes, object.bytes()).await?;
        self.counters.get.moved(size_bytes);
        Ok(Some(bytes))
    }

    /// Asks for an object without reading it.
    pub(crate) async fn exists(&self, key: &Path) -> Result<bool> {
        Ok(self.size_of(key).await?.is_some())
    }

    /// The size of an object that need not exist.
    pub(crate) async fn size_of(&self, key: &Path) -> Result<Option<u64>> {
        let request = async { explain::optional(self.objects.head(key).await) };
        Ok(self.request(Operation::Get, key, 0, request).await?.map(|object| object.size))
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

    /// The folders directly under `folder`, or under the prefix.
    pub(crate) async fn folders(&self, folder: Option<&Path>) -> Result<Vec<Path>> {
        let (request, key) = (self.objects.list_with_delimiter(folder), folder.cloned());
        Ok(self
            .request(Operation::List, &key.unwrap_or_default(), 0, request)
            .await?
            .common_prefixes)
    }

    /// Every object under `folder`, in no particular order.
    pub(crate) fn list(&self, folder: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.listing(folder, self.objects.list(Some(folder)))
    }

    /// Like [`Store::list`], but where the store lists in order, the keys in `skipped` are neither
    /// requested nor returned.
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
