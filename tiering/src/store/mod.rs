//! Requests to an object store: each has a deadline, is counted, and fails with an [`Error`].

mod counters;
mod directory;
mod explain;
mod s3;

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};

pub use counters::{Counters, OperationCounters};

use crate::Error;
use crate::error::Result;

/// As many as one S3 request takes.
pub(crate) const DELETE_KEYS_MAX: usize = 1000;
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
    counters: Arc<Counters>,
}

impl fmt::Display for Store {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.location)
    }
}

impl Store {
    /// Opens `s3://bucket/prefix` or `file:///path`. It sends the store no request: the first one,
    /// such as [`Store::owner`], shows whether it works.
    pub async fn open(location: &str) -> Result<Store> {
        let unknown = || {
            Error::Misconfigured(format!(
                "{location:?} is not an object store: write s3://bucket/prefix or file:///path"
            ))
        };
        let url = url::Url::parse(location).map_err(|_| unknown())?;
        if url.query().is_some() || url.fragment().is_some() || url.port().is_some() {
            return Err(unknown());
        }
        match (url.scheme(), url.host_str()) {
            ("s3", Some(bucket)) if !bucket.is_empty() => {
                let prefix = Path::from_url_path(url.path()).map_err(|_| unknown())?;
                Ok(Store::wrap(s3::open(bucket, prefix).await?, location))
            }
            ("file", None) => Store::directory(url.to_file_path().map_err(|()| unknown())?),
            _ => Err(unknown()),
        }
    }

    /// Uses any store. `location` names it in errors.
    pub fn wrap(objects: Arc<dyn ObjectStore>, location: &str) -> Store {
        Store { objects, location: location.into(), directory: None, counters: Arc::default() }
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(crate) async fn put(&self, key: &Path, payload: PutPayload) -> Result<()> {
        self.write(key, payload, PutMode::Overwrite).await.map(drop)
    }

    /// Writes unless the key is taken, and then returns what it holds. After a lost reply, that is
    /// our own write.
    pub(crate) async fn create(&self, key: &Path, bytes: Bytes) -> Result<Option<Bytes>> {
        if self.write(key, bytes.into(), PutMode::Create).await? {
            return Ok(None);
        }
        // S3 gives the same refusal for a rival write that is under way, and may yet fail.
        let raced =
            || Error::Unavailable(format!("another write to {key} is under way: try again"));
        self.find(key).await?.ok_or_else(raced).map(Some)
    }

    async fn write(&self, key: &Path, payload: PutPayload, mode: PutMode) -> Result<bool> {
        let size_bytes = payload.content_length() as u64;
        let create = mode == PutMode::Create;
        let request = async {
            match self.objects.put_opts(key, payload, mode.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) if create => Ok(false),
                other => other.map(|_| true),
            }
        };
        let written = self.request(&self.counters.put, key, size_bytes, request).await?;
        self.counters.put.moved(size_bytes);
        Ok(written)
    }

    pub(crate) async fn get(&self, key: &Path) -> Result<Bytes> {
        self.find(key).await?.ok_or_else(|| Error::Missing { key: key.to_string() })
    }

    /// Reads a whole object that need not exist.
    pub(crate) async fn find(&self, key: &Path) -> Result<Option<Bytes>> {
        let request = async { explain::optional(self.objects.get(key).await) };
        let counters = &self.counters.get;
        let Some(object) = self.request(counters, key, 0, request).await? else { return Ok(None) };
        let size_bytes = object.meta.size;
        if size_bytes > DOCUMENT_BYTES_MAX {
            return Err(Error::damaged(key, format!("it has {size_bytes} bytes, far too many")));
        }
        let bytes = self.within_deadline(counters, key, size_bytes, object.bytes()).await?;
        counters.moved(size_bytes);
        Ok(Some(bytes))
    }

    /// Reads exactly `range`.
    pub(crate) async fn get_range(&self, key: &Path, range: Range<u64>) -> Result<Bytes> {
        let size_bytes = range.end - range.start;
        let request = self.objects.get_range(key, range);
        let bytes = self.request(&self.counters.get, key, size_bytes, request).await?;
        self.counters.get.moved(bytes.len() as u64);
        if bytes.len() as u64 != size_bytes {
            return Err(Error::damaged(key, "it is cut short"));
        }
        Ok(bytes)
    }

    /// Every object under `folder`, in no particular order.
    pub(crate) fn list(&self, folder: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.counters.list.began();
        let state = (self.clone(), folder.clone(), self.objects.list(Some(folder)));
        stream::try_unfold(state, async |(store, folder, mut listing)| {
            let next = store.within_deadline(&store.counters.list, &folder, 0, listing.try_next());
            Ok(next.await?.map(|object| (object, (store, folder, listing))))
        })
        .boxed()
    }

    /// Deletes those of `keys` that exist.
    pub(crate) async fn delete(&self, keys: Vec<Path>) -> Result<()> {
        for chunk in keys.chunks(DELETE_KEYS_MAX) {
            let request = async {
                let keys: Vec<_> = chunk.iter().cloned().map(Ok).collect();
                let mut outcomes = self.objects.delete_stream(stream::iter(keys).boxed());
                while let Some(outcome) = outcomes.next().await {
                    explain::optional(outcome)?;
                }
                Ok(())
            };
            self.request(&self.counters.delete, &chunk[0], 0, request).await?;
        }
        Ok(())
    }

    async fn request<T>(
        &self,
        counters: &OperationCounters,
        key: &Path,
        size_bytes: u64,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        counters.began();
        self.within_deadline(counters, key, size_bytes, request).await
    }

    async fn within_deadline<T>(
        &self,
        counters: &OperationCounters,
        key: &Path,
        size_bytes: u64,
        work: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let limit = REQUEST_TIME_MAX + Duration::from_secs(size_bytes / BYTES_PER_SECOND_MIN);
        let error = match tokio::time::timeout(limit, work).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => explain::explain(&self.location, key, &error),
            Err(_) => Error::Unavailable(format!(
                "{self} did not answer within {limit:?}: check the store and the network to it"
            )),
        };
        counters.failed();
        Err(error)
    }
}
