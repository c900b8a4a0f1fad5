//! Rebuilding a lost cluster from its bucket.
//!
//! [`restore`] first reads all that was published, and watches for signs of life. If either check
//! fails, it has written nothing. Then it claims the prefix, which fences the old cluster, and
//! reads everything again: until the claim, the old cluster could still delete objects that the
//! first reading named.
//!
//! The second reading goes into the file `inheritance`, an `ESIN` envelope around an
//! [`Inheritance`]. The node's next start founds its logs from the file, and removes it.

mod published;

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog::{self, Catalog, Identity, Unit};
use esker_coordinator::groups::Ledger;
use esker_host::rig::planted;
use esker_segment::envelope::{Format, pack};
use esker_segment::{NodeId, Offset, PartitionId, Term};
use esker_tiering::{Bucket, Owner, Store};
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::archive::unused;
use crate::identity::{IdentityFile, Membership};
use crate::node::Node;
use crate::replicas::{self, Origins};
use crate::{Config, Error, Host, partition, shard};
use published::ReadError;

const FORMAT: Format = Format { magic: *b"ESIN", version: 1 };
const NAME: &str = "inheritance";
/// Once the old cluster is fenced, a restore waits this long for a store that stops answering.
const OUTAGE_MAX: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// An heir's leader epochs start this far up, above any that the old cluster reached unpublished.
pub const EPOCH_LEAP: u64 = 100_000;

/// What the operator has asked of a restore.
#[derive(Clone, Copy, Debug, Default)]
pub struct RestoreOptions {
    /// Leave out what is damaged or missing, where the rest can do without it.
    pub skip_damaged: bool,
    /// Fence the old cluster without watching whether it still runs.
    pub take_over: bool,
    /// Only report what would come back.
    pub dry_run: bool,
}

/// What a restore has found.
#[derive(Clone, Debug)]
pub struct Restored {
    pub partitions: Vec<Recovered>,
    /// The groups that had read past the recovered end of a partition, and were moved back to it.
    pub rewound_groups: Vec<String>,
    /// What was left out, and why.
    pub skipped: Vec<String>,
    /// The topic and index of each partition that has fragments but no root, and so is empty.
    pub rootless: Vec<(String, i32)>,
    /// How a dry run saw that the old cluster still runs. A real restore fails instead.
    pub sign_of_life: Option<String>,
}

/// The offsets that one partition has after a restore.
#[derive(Clone, Debug, Serialize)]
pub struct Recovered {
    pub topic: String,
    pub partition: i32,
    pub start: Offset,
    pub end: Offset,
}

#[derive(Serialize, Deserialize)]
pub struct Inheritance {
    pub owner: Owner,
    catalog: Catalog,
    ledgers: Vec<Ledger>,
    partitions: Vec<(PartitionId, partition::State)>,
}

/// Prepares `directory` for a node that goes on where the bucket ends. It reads no fragment.
pub fn restore<'a>(
    store: Store,
    directory: &'a Path,
    options: RestoreOptions,
    host: &'a Host,
) -> BoxFuture<'a, Result<Restored, Error>> {
    Box::pin(prepare(store, directory, options, host))
}

async fn prepare(
    store: Store,
    directory: &Path,
    options: RestoreOptions,
    host: &Host,
) -> Result<Restored, Error> {
    if !options.dry_run && IdentityFile::has_cluster(&*host.disk, directory) {
        let directory = directory.display();
        return Err(Error(format!(
            "{directory} holds a node already: restore into an empty --data-dir"
        )));
    }
    let old = store.owner().await?.ok_or_else(|| unused(&store))?;
    let preview = check(&Bucket::new(store.clone(), old), options).await?;
    if options.dry_run {
        return Ok(preview);
    }
    store.require_create_only().await?;

    let bucket = Bucket::new(store, old.heir(host.random.u64()));
    let (inheritance, restored) = take_over(&bucket, options).await?;
    let bytes = FORMAT.encode(&inheritance);
    let save = || {
        host.disk.remove(&directory.join(NAME)).ok();
        let file = host.disk.create(&directory.join(NAME))?;
        file.write_at(&mut [IoSlice::new(&bytes)], 0)?;
        file.sync()?;
        host.disk.sync_directory(directory)
    };
    save().map_err(|error| Error::disk(directory, error))?;
    Ok(restored)
}

/// Reads all that a restore needs while it watches for signs of life, and writes nothing.
async fn check(bucket: &Bucket, options: RestoreOptions) -> Result<Restored, Error> {
    let read = async { published::read(bucket, options.skip_damaged).await.map_err(Error::from) };
    let watch = async {
        if options.take_over || planted("restore-ignores-life") {
            return Ok(None);
        }
        match bucket.watch_for_life().await? {
            Some(sign) if !options.dry_run => Err(Error(format!(
                "the cluster in {} shows signs of life ({sign}), so nothing was changed: stop its \
                 nodes first, or give --take-over to stop it for good and lose what it has not \
                 published",
                bucket.store
            ))),
            sign => Ok(sign),
        }
    };
    let ((_, restored), sign_of_life) = futures::future::try_join(read, watch).await?;
    // A partition that has no root only at the second reading has just begun its first upload.
    if let Some((topic, index)) = restored.rootless.first().filter(|_| !options.skip_damaged) {
        return Err(Error(format!(
            "partition {index} of {topic:?} has fragments but no root: put a copy of the root back \
             and restore again, or give --skip-damaged, which restores the partition empty and \
             deletes its fragments"
        )));
    }
    Ok(Restored { sign_of_life, ..restored })
}

/// Claims the prefix, and reads what was published up to then.
async fn take_over(
    bucket: &Bucket,
    options: RestoreOptions,
) -> Result<(Inheritance, Restored), Error> {
    let deadline = Instant::now() + OUTAGE_MAX;
    loop {
        let attempt = async {
            bucket.store.claim(bucket.owner).await?;
            published::read(bucket, options.skip_damaged).await
        };
        match attempt.await {
            Ok(read) => return Ok(read),
            Err(ReadError::Store(esker_tiering::Error::Unavailable(_)))
                if Instant::now() < deadline =>
            {
                sleep(RETRY_INTERVAL).await;
            }
            Err(ReadError::Store(esker_tiering::Error::Fenced(_))) => {
                return Err(Error(format!(
                    "another restore has just taken {} over: join its cluster with an empty \
                     --data-dir",
                    bucket.store
                )));
            }
            Err(error) => {
                let error = Error::from(error);
                return Err(Error(format!("the old cluster may be fenced already, but {error}")));
            }
        }
    }
}

pub async fn read_state(
    bucket: &Bucket,
    id: PartitionId,
) -> Result<partition::State, esker_tiering::Error> {
    let state = bucket.read_root(id).await?.map(partition::State::from_bucket).transpose();
    let damaged =
        |reason| esker_tiering::Error::Damaged { key: format!("of the root of {id}"), reason };
    Ok(state.map_err(|error| damaged(error.to_string()))?.unwrap_or_default())
}

/// The term and offset at which `owner` has a partition go on from its published state.
pub fn origin(state: &partition::State, owner: Owner) -> (Term, Offset, Bytes) {
    let end = state.root.end_offset();
    let last_epoch = state.epochs.at(end).map_or(0, |epoch| epoch.max(0) as u64);
    let floor = u64::from(owner.generation.saturating_sub(2)) * EPOCH_LEAP;
    let leap = if planted("heir-reuses-epochs") { 0 } else { EPOCH_LEAP };
    (Term(last_epoch.max(floor) + leap), end, pack(state).into())
}

impl Inheritance {
    /// Reads what a restore has left, if anything.
    pub async fn load(
        config: &Config,
        host: &Host,
        membership: Option<Membership>,
    ) -> Result<Option<Inheritance>, Error> {
        let path = config.data_directory.join(NAME);
        let bytes = match host.disk.open(&path).and_then(|file| file.map(0..file.size_bytes())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(|error| Error::disk(&config.data_directory, error))?,
        };
        let (inheritance, _) = FORMAT.decode::<Inheritance>(&bytes).map_err(|error| {
            Error(format!("{} is unreadable ({error}): run `esker restore` again", path.display()))
        })?;
        let store = config.store.as_ref().filter(|_| !config.read_only);
        let store = store
            .ok_or_else(|| Error("a restored node must write to its --object-store".into()))?;
        if membership.is_some() {
            return Ok(Some(inheritance));
        }
        match store.owner().await? {
            Some(owner) if owner == inheritance.owner => Ok(Some(inheritance)),
            // Where the restore was run for each node, the last one founds and the others join.
            Some(owner)
                if owner.cluster == inheritance.owner.cluster && !config.seeds.is_empty() =>
            {
                host.disk
                    .remove(&path)
                    .map(|()| None)
                    .map_err(|error| Error::disk(&config.data_directory, error))
            }
            _ => Err(Error(format!(
                "{store} is not held by this restore: name the store that it was made from with \
                 --object-store, or run `esker restore` again"
            ))),
        }
    }

    pub fn catalog(&self, id: NodeId, node: &catalog::Node) -> Catalog {
        let Owner { cluster, generation, .. } = self.owner;
        self.catalog.inherited(Identity { cluster, generation, has_store: true }, id, node.clone())
    }

    /// Founds every log. It is safe to repeat, until the file has gone.
    pub async fn settle(self, node: &Arc<Node>) -> Result<(), Error> {
        let mut origins = Origins::new();
        for (index, ledger) in (0..).zip(self.ledgers) {
            let state = shard::State { version: 1, ledger };
            origins.insert(Unit::Shard(index), (Term(1), Offset(0), pack(&state).into()));
        }
        for (id, state) in self.partitions {
            origins.insert(Unit::Partition(id), origin(&state, self.owner));
        }
        let (directory, disk) = (&node.config.data_directory, &node.host.disk);
        let failures =
            replicas::place_all(node, &node.catalog(), origins.keys().copied(), &origins).await;
        let settled = match failures.into_iter().next() {
            Some((_, error)) => Err(error),
            None => {
                disk.remove(&directory.join(NAME)).and_then(|()| disk.sync_directory(directory))
            }
        };
        settled.map_err(|error| Error::disk(directory, error))
    }
}
