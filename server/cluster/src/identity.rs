//! The data directory's identity: its node, and the cluster that it belongs to.
//!
//! The file `identity` is a run of `ESID` envelopes around an [`Identity`], and the last whole one
//! counts. It is synced before the node acts on it.

use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use esker_host::disk::{Disk, File};
use esker_replication::ReplicaId;
use esker_tiering::Owner;
use esker_types::NodeOption::{DataDirectory, ReadOnly};
use esker_types::envelope::{Format, FormatError};
use esker_types::{ClusterId, NodeId, NodeOption};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::config::ClusterConfig;
use crate::error::NodeError;
use crate::host::Host;

/// Version 2 has the same fields. It keeps out the first release, which knows no feature levels and
/// would drop whatever it does not understand from the other files.
const FORMAT: Format = Format { magic: *b"ESID", version: 2 };
const NAME: &str = "identity";
/// A restore leaves this file for the node's first start.
pub const RESTORE_FILE: &str = "inheritance";
/// A node writes a handful of records in its life.
const FILE_BYTES_MAX: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub node: NodeId,
    pub incarnation: u32,
    pub read_only: bool,
    /// None until the node has founded or joined a cluster.
    pub membership: Option<ClusterMembership>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterMembership {
    /// The cluster, and the claim that it has or would make on a store.
    pub owner: Owner,
    /// The catalog's log began here.
    pub is_founder: bool,
    /// The claim has been made.
    pub has_store: bool,
}

impl Identity {
    pub fn replica(&self) -> ReplicaId {
        ReplicaId { node: self.node, incarnation: self.incarnation }
    }
}

/// What peers know a cluster by. A restored cluster keeps the cluster id, and must not take the
/// old cluster's nodes for its own.
pub fn peer_cluster_id(owner: Owner) -> ClusterId {
    let claim = u128::from(owner.generation.saturating_sub(1)) << 64 | u128::from(owner.claim_id);
    ClusterId(Uuid::from_u128(owner.cluster.0.as_u128() ^ claim))
}

pub struct IdentityFile {
    pub identity: Identity,
    disk: Arc<dyn Disk>,
    directory: PathBuf,
    file: Arc<dyn File>,
    end: u64,
}

impl IdentityFile {
    pub fn has_cluster(disk: &dyn Disk, directory: &Path) -> bool {
        let has_membership = |identity: Identity| identity.membership.is_some();
        read(disk, directory).map_or(true, |found| found.stored.is_some_and(has_membership))
    }

    /// The identity in `directory`, if it has one. A missing file is made, so give an overlay of a disk
    /// that must not change.
    pub fn read(disk: &dyn Disk, directory: &Path) -> io::Result<Option<Identity>> {
        Ok(read(disk, directory)?.stored)
    }

    /// Reads the identity and checks it against the configuration, or creates a new one.
    pub fn open(config: &ClusterConfig, host: &Host) -> Result<IdentityFile, NodeError> {
        let directory = &config.data_directory;
        let Found { file, stored, records, is_outdated } =
            read(&*host.disk, directory).map_err(|error| NodeError::disk(directory, error))?;
        let wanted = Identity {
            node: config.node_id,
            incarnation: stored.map_or_else(|| host.random.u64() as u32, |old| old.incarnation),
            read_only: config.read_only,
            membership: stored.and_then(|old| old.membership),
        };
        let place = directory.display();
        match stored.filter(|old| old.membership.is_some()) {
            Some(old) if old.node != wanted.node => Err(NodeError(format!(
                "{place} belongs to node {0}: start it with {1} {0}, or name another {DataDirectory}",
                old.node,
                NodeOption::NodeId
            ))),
            Some(old) if old.read_only != wanted.read_only => Err(NodeError(format!(
                "{place} was made {} {ReadOnly}: start it the same way, or name another {DataDirectory}",
                if old.read_only { "with" } else { "without" }
            ))),
            None if has_unclaimed_logs(&*host.disk, directory) => Err(NodeError(format!(
                "{place} has logs, but its `{NAME}` file is lost or damaged: put a copy back, \
                     or empty the directory and rejoin the cluster"
            ))),
            _ => {
                let (disk, directory) = (host.disk.clone(), directory.clone());
                let end = records.len() as u64;
                let mut file = IdentityFile { identity: wanted, disk, directory, file, end };
                // The last process may have failed to sync these records. They can still be read
                // from the page cache, but no later sync stores them unless they are written again.
                if !records.is_empty() {
                    file.write_durably(&records, 0)?;
                }
                if is_outdated {
                    file.save(wanted.membership)?;
                }
                Ok(file)
            }
        }
    }

    pub fn save(&mut self, membership: Option<ClusterMembership>) -> Result<(), NodeError> {
        self.identity.membership = membership;
        let bytes = FORMAT.encode(&self.identity);
        let position = self.end;
        self.end += bytes.len() as u64;
        self.write_durably(&bytes, position)
    }

    fn write_durably(&self, bytes: &[u8], position: u64) -> Result<(), NodeError> {
        (self.file.write_at(&mut [IoSlice::new(bytes)], position))
            .and_then(|()| self.file.sync())
            .and_then(|()| self.disk.sync_directory(&self.directory))
            .map_err(|error| NodeError::disk(&self.directory, error))
    }
}

/// Whether a directory without a member's identity has logs that no restore has put there.
pub fn has_unclaimed_logs(disk: &dyn Disk, directory: &Path) -> bool {
    let has_logs = disk.list(&directory.join("logs")).is_ok_and(|it| !it.is_empty());
    has_logs && disk.open(&directory.join(RESTORE_FILE)).is_err()
}

struct Found {
    file: Arc<dyn File>,
    /// The last whole record.
    stored: Option<Identity>,
    /// The bytes of all whole records.
    records: Vec<u8>,
    /// The last record has an earlier version of the format.
    is_outdated: bool,
}

fn read(disk: &dyn Disk, directory: &Path) -> io::Result<Found> {
    let path = directory.join(NAME);
    let file = match disk.open(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => disk.create(&path)?,
        opened => opened?,
    };
    let mut bytes = vec![0; file.size_bytes().min(FILE_BYTES_MAX) as usize];
    file.read_at(&mut bytes, 0)?;
    let (mut stored, mut rest, mut is_outdated) = (None, &bytes[..], false);
    loop {
        match FORMAT.decode(rest) {
            Ok((record, next)) => {
                is_outdated = Format { version: FORMAT.version - 1, ..FORMAT }.open(rest).is_ok();
                stored = Some(record);
                rest = next;
            }
            Err(FormatError::Short | FormatError::Magic | FormatError::Checksum) => {
                let records = bytes[..bytes.len() - rest.len()].to_vec();
                return Ok(Found { file, stored, records, is_outdated });
            }
            Err(error) => return Err(error.at(&path)),
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_host::Random;
    use esker_host::disk::MemoryDisk;
    use esker_metadata::catalog::FeatureLevel;
    use tokio::runtime::Handle;

    use super::*;

    #[tokio::test]
    async fn a_membership_that_failed_to_sync_is_durable_once_the_node_has_read_it() {
        let config = ClusterConfig {
            data_directory: "/data".into(),
            node_id: NodeId(1),
            seeds: Vec::new(),
            takes_peers: false,
            store: None,
            read_only: false,
            catalog_limits: Default::default(),
            feature_level_max: FeatureLevel::LATEST,
        };
        let open = |disk: Arc<MemoryDisk>| {
            let host = Host { disk, ..Host::system(Handle::current(), Handle::current()) };
            IdentityFile::open(&config, &host).unwrap()
        };
        let owner = Owner::founder(ClusterId(Uuid::from_u128(9)));
        let membership = Some(ClusterMembership { owner, is_founder: true, has_store: false });

        let disk = Arc::new(MemoryDisk::default());
        disk.fail_syncs(1);
        assert!(open(disk.clone()).save(membership).is_err());
        let disk = Arc::new(disk.after_kill());
        assert_eq!(open(disk.clone()).identity.membership, membership);

        for seed in 0..20 {
            let disk = Arc::new(disk.after_power_cut(&Random::seeded(seed)));
            assert_eq!(open(disk).identity.membership, membership);
        }
    }

    #[test]
    fn golden_bytes() {
        let owner = Owner::founder(ClusterId(Uuid::from_u128(9)));
        let membership = Some(ClusterMembership { owner, is_founder: true, has_store: false });
        let identity = Identity { node: NodeId(2), incarnation: 7, read_only: false, membership };
        let body: &[u8] = b"\x84\xa4node\x02\xabincarnation\x07\xa9read_only\xc2\xaamembership\x83\
            \xa5owner\x83\xa7cluster\xc4\x10\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x09\xaageneration\x01\
            \xa8claim_id\0\xaais_founder\xc3\xa9has_store\xc2";
        let stored = FORMAT.encode(&identity);
        assert_eq!((&stored[..6], FORMAT.open(&stored).unwrap().0), (&b"ESID\0\x02"[..], body));
    }

    #[test]
    fn a_restored_cluster_is_another_cluster_to_its_peers() {
        let founder = Owner::founder(ClusterId(Uuid::from_u128(9)));
        assert_eq!(peer_cluster_id(founder), founder.cluster);
        assert_ne!(peer_cluster_id(founder.restored(0)), founder.cluster);
        assert_ne!(peer_cluster_id(founder.restored(1)), peer_cluster_id(founder.restored(2)));
    }
}
