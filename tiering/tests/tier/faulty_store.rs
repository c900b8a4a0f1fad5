//! A store in memory that fails as a script says.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use tokio::time::sleep;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Put,
    Get,
    List,
    Delete,
    Commit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    Refuse,
    LoseReply,
    Hang,
    /// It takes effect after this many milliseconds, even if the caller has gone.
    Delay(u64),
}

type Decide = Box<dyn FnMut(Operation) -> Fault + Send>;

/// Decides the fate of each operation, and runs a check after it.
#[derive(Default)]
pub struct Script {
    decide: Mutex<Option<Decide>>,
    pub check: Mutex<Option<Box<dyn Fn() + Send>>>,
    /// Above 0 for good once a check has panicked, which may be in a task that nobody awaits.
    pub checks_unfinished: AtomicUsize,
}

impl Script {
    pub fn set(&self, decide: impl FnMut(Operation) -> Fault + Send + 'static) {
        *self.decide.lock() = Some(Box::new(decide));
    }

    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        operation: Operation,
        effect: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let fault = self.decide.lock().as_mut().map_or(Fault::None, |decide| decide(operation));
        let script = self.clone();
        let effect = async move {
            let outcome = effect.await;
            if !matches!(operation, Operation::Get | Operation::List) {
                script.checks_unfinished.fetch_add(1, SeqCst);
                script.check.lock().iter().for_each(|check| check());
                script.checks_unfinished.fetch_sub(1, SeqCst);
            }
            outcome
        };
        let failure = object_store::Error::Generic { store: "test", source: "503".into() };
        match fault {
            Fault::None => effect.await,
            Fault::Refuse => Err(failure),
            Fault::LoseReply => effect.await.and(Err(failure)),
            Fault::Hang => std::future::pending().await,
            Fault::Delay(delay_ms) => {
                let delayed = async move {
                    sleep(Duration::from_millis(delay_ms)).await;
                    effect.await
                };
                tokio::spawn(delayed).await?
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct FaultyStore {
    pub memory: Arc<InMemory>,
    pub script: Arc<Script>,
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Faulty")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, key: &Path, bytes: PutPayload, opts: PutOptions) -> Result<PutResult> {
        let (memory, key) = (self.memory.clone(), key.clone());
        self.script
            .run(Operation::Put, async move { memory.put_opts(&key, bytes, opts).await })
            .await
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        let (memory, key) = (self.memory.clone(), key.clone());
        self.script.run(Operation::Get, async move { memory.get_opts(&key, options).await }).await
    }

    fn delete_stream(
        &self,
        keys: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let (this, mut named) = (self.clone(), std::collections::BTreeSet::new());
        keys.and_then(move |key| {
            assert!(named.insert(key.clone()), "MinIO fails a request that repeats {key}");
            let FaultyStore { memory, script } = this.clone();
            let delete = async move { memory.delete(&key).await.map(|()| key) };
            async move { script.run(Operation::Delete, delete).await }
        })
        .boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (FaultyStore { memory, script }, prefix) = (self.clone(), prefix.cloned());
        let list = async move { Ok(memory.list(prefix.as_ref())) };
        stream::once(async move { script.run(Operation::List, list).await }).try_flatten().boxed()
    }

    async fn put_multipart_opts(
        &self,
        key: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.memory.put_multipart_opts(key, options).await
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.memory.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.memory.copy_opts(from, to, options).await
    }
}
