//! An object store that refuses requests, hangs, loses replies, and carries out writes long after
//! their callers have given up.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use esker_tiering::{Store, StoreClock};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::checker::{Audit, PartAudit};
use crate::clock::WallClock;
use crate::rare::Rare;
use crate::rng;
use crate::timeline::{self, Host, now};
use crate::trace::{note, reach};

pub const LOCATION: &str = "sim://bucket";
const LATE_MS_MAX: u64 = 8000;

/// How the store treats one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreBehaviour {
    Served,
    Slow,
    Refused,
    ReplyLost,
    LandsLate,
    Hangs,
}

#[derive(Default)]
pub struct Service {
    pub objects: Arc<InMemory>,
    pub audit: Mutex<Audit>,
    pub part_audit: Mutex<PartAudit>,
    pub latency_ms_max: u64,
    /// Whether its answers carry the time, as those of S3 do. Those of a directory do not.
    pub tells_time: bool,
    /// Until the given time, each of a host's requests draws one of these behaviours.
    pub active_faults: Mutex<BTreeMap<Host, (u64, &'static [StoreBehaviour])>>,
    /// By then, all that was sent so far has landed.
    pub quiet_at: Mutex<u64>,
    /// When each key was last written. The store's clock is always right.
    pub written_ms: Mutex<BTreeMap<Path, i64>>,
}

impl Service {
    pub fn connect(self: &Arc<Self>, host: Host) -> Store {
        let clock = StoreClock::default();
        Store::wrap(Arc::new(Endpoint(self.clone(), host, clock.clone())), LOCATION)
            .with_clock(clock)
    }

    /// Replaces the real time that [`InMemory`] has given an object with the simulated time.
    fn dated(&self, mut meta: ObjectMeta) -> ObjectMeta {
        let written = Duration::from_millis(self.written_ms.lock()[&meta.location] as u64);
        meta.last_modified = (UNIX_EPOCH + written).into();
        meta
    }

    /// Empties one folder that has a key which `may_go`, as a careless expiry rule would. Returns
    /// whether there was one.
    pub fn lose_objects(&self, may_go: impl Fn(&str) -> bool) -> bool {
        let mut audit = self.audit.lock();
        let keys = audit.lasting_keys(&self.objects).into_iter().filter(|key| may_go(key));
        let keys = rng::shuffled(keys.collect());
        let Some((folder, _)) = keys.first().and_then(|key| key.rsplit_once('/')) else {
            return false;
        };
        note!("FAULT the bucket loses {folder}");
        audit.losing(&self.objects, folder);
        self.part_audit.lock().lose(&self.objects, folder);
        for key in keys.iter().filter(|key| key.starts_with(&format!("{folder}/"))) {
            let deleted = self.objects.delete(&key.as_str().into()).now_or_never();
            deleted.and_then(Result::ok).expect("it is memory");
        }
        true
    }
}

/// The service, as one host reaches it.
#[derive(Clone)]
struct Endpoint(Arc<Service>, Host, StoreClock);

impl Endpoint {
    /// `effect` happens on the timeline, whatever has become of the caller by then.
    async fn request<T: Send + 'static>(
        self,
        verb: &'static str,
        key: Path,
        effect: impl AsyncFnOnce(&InMemory, &Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Endpoint(service, host, clock) = self;
        let tells_time = service.tells_time;
        let fault = service.active_faults.lock().get(&host).copied().filter(|it| now() < it.0);
        let behaviour =
            fault.map_or(StoreBehaviour::Served, |(_, behaviours)| rng::pick(behaviours));
        let trip_ms = || 1 + rng::spread(service.latency_ms_max);
        let (landing_ms, reply_ms) = match behaviour {
            StoreBehaviour::Served | StoreBehaviour::ReplyLost => (Some(trip_ms()), trip_ms()),
            StoreBehaviour::Slow => (Some(rng::spread(2000)), rng::spread(2000)),
            StoreBehaviour::LandsLate => (Some(rng::spread(LATE_MS_MAX)), trip_ms()),
            StoreBehaviour::Refused | StoreBehaviour::Hangs => (None, trip_ms()),
        };
        let (reply, replied) = oneshot::channel();
        if let Some(landing) = landing_ms.map(|ms| now() + ms) {
            let quiet_at = landing.max(*service.quiet_at.lock());
            *service.quiet_at.lock() = quiet_at;
            timeline::at(landing, move || {
                let outcome = effect(&service.objects, &key).now_or_never().expect("it is memory");
                note!("store: {verb} {key} for node {host}: {behaviour:?}, {}", outcome.is_ok());
                if verb == "PUT" && outcome.is_ok() {
                    service.written_ms.lock().insert(key.clone(), WallClock::true_ms());
                }
                match verb {
                    "GET" if key.extension() == Some("fragment") => reach(Rare::BucketRead),
                    "PUT" | "DELETE" => {
                        service.audit.lock().changed(&service.objects, &key);
                        service.part_audit.lock().changed(&service.objects, key.as_ref());
                    }
                    _ => {}
                }
                if reply.send(outcome).is_err() && verb == "PUT" {
                    reach(Rare::LateWrite);
                }
            });
        }
        match behaviour {
            StoreBehaviour::Served | StoreBehaviour::Slow => {
                let answered_ms = WallClock::true_ms() + landing_ms.unwrap_or(0) as i64;
                timeline::sleep(landing_ms.unwrap_or(0) + reply_ms).await;
                if tells_time {
                    clock.record(answered_ms / 1000 * 1000);
                }
                replied.await.expect("it has landed")
            }
            StoreBehaviour::Hangs => std::future::pending().await,
            _ => {
                timeline::sleep(reply_ms).await;
                Err(object_store::Error::Generic { store: "sim", source: "503 Slow Down".into() })
            }
        }
    }
}

fn unused<T>() -> Result<T> {
    Err(object_store::Error::NotSupported { source: "Esker makes no such request".into() })
}

#[async_trait]
impl ObjectStore for Endpoint {
    async fn put_opts(&self, key: &Path, bytes: PutPayload, opts: PutOptions) -> Result<PutResult> {
        self.clone()
            .request("PUT", key.clone(), async |it, key| it.put_opts(key, bytes, opts).await)
            .await
    }

    async fn get_opts(&self, key: &Path, options: GetOptions) -> Result<GetResult> {
        let service = self.0.clone();
        let get = async move |objects: &InMemory, key: &Path| {
            let found = objects.get_opts(key, options).await?;
            Ok(GetResult { meta: service.dated(found.meta), ..found })
        };
        self.clone().request("GET", key.clone(), get).await
    }

    fn delete_stream(
        &self,
        keys: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = move |key| {
            this.clone()
                .request("DELETE", key, async |it, key| it.delete(key).await.map(|()| key.clone()))
        };
        keys.map_ok(delete).try_buffered(1000).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned().unwrap_or_default();
        let listed = self.clone().request("LIST", prefix, async |it, key| Ok(it.list(Some(key))));
        let service = self.0.clone();
        stream::once(listed).try_flatten().map_ok(move |meta| service.dated(meta)).boxed()
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        unused()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let prefix = prefix.cloned().unwrap_or_default();
        let list =
            async |objects: &InMemory, key: &Path| objects.list_with_delimiter(Some(key)).await;
        self.clone().request("LIST", prefix, list).await
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unused()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(LOCATION)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(LOCATION)
    }
}
