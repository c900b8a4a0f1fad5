//! Reading a chain, while its writer may be replacing parts of it.

use bytes::Bytes;
use object_store::path::Path;

use super::{CHANGES_BYTES_MAX, DELTA, Delta};
use crate::documents::OBJECT_BYTES_MAX;
use crate::documents::parts::Body;
use crate::error::Result;
use crate::keys::Revision;
use crate::{Bucket, Document, Error};

/// How often to start again, if an object is deleted before it can be read.
const READS_MAX: usize = 16;
/// A writer's chain stays below both limits, since each object has at most half the bytes of its base.
const OBJECTS_MAX: usize = 64;
const DELTAS_BYTES_MAX: u64 = 4 * CHANGES_BYTES_MAX;

/// What a reader lacks of a document's highest version.
#[derive(Debug, PartialEq, Eq)]
pub struct StoredChain {
    pub generation: u32,
    /// The version from which the reader goes on, if it knew one that the chain passes through.
    pub known_base: Option<u64>,
    /// The version and content of each further object, oldest first. Without a known base the first
    /// is a full copy. All others are deltas.
    pub objects: Vec<(u64, Bytes)>,
}

impl Bucket {
    /// Reads a document's highest version. `known` has the generation and number of each version that
    /// the caller has already, and that is therefore not read again.
    pub async fn read_document_chain(
        &self,
        document: Document<'_>,
        known: &[(u32, u64)],
    ) -> Result<Option<StoredChain>> {
        let folder = self.folder(document);
        let mut last_miss = None;
        for _ in 0..READS_MAX {
            let mut highest = self.highest_revision(&folder).await?;
            // A listing is not atomic: it can miss both a new delta and the one it replaces, and then
            // shows an older version as the highest.
            if !highest.is_some_and(|it| known.contains(&(it.generation, it.version))) {
                highest = highest.max(self.highest_revision(&folder).await?);
            }
            let Some(highest) = highest else { return Ok(None) };
            match read_from(self, &folder, highest, known).await {
                // It is lost only if the same version still needs it after another look.
                Err(Error::Missing { key }) => {
                    let miss = Some((highest, key.clone()));
                    if miss == last_miss {
                        return Err(Error::Missing { key });
                    }
                    last_miss = miss;
                }
                outcome => return outcome.map(Some),
            }
        }
        Err(Error::Unavailable(format!("{folder} changes faster than it can be read: try again")))
    }
}

/// Reads the newest object first, because the newer an object is, the sooner it is replaced.
pub(super) async fn read_from(
    bucket: &Bucket,
    folder: &Path,
    highest: Revision,
    known: &[(u32, u64)],
) -> Result<StoredChain> {
    let Revision { generation, mut version } = highest;
    let (mut objects, mut deltas_bytes) = (Vec::new(), 0);
    let known_base = loop {
        if known.contains(&(generation, version)) {
            break Some(version);
        }
        let key = Revision { generation, version }.key(folder);
        let object = bucket.store.find_up_to(&key, OBJECT_BYTES_MAX).await?;
        let object = object.ok_or_else(|| Error::Missing { key: key.to_string() })?;
        if !object.starts_with(&DELTA.magic) {
            let body = Body::decode(&key, &object)?;
            let (content, _) = bucket.read_body(folder, generation, body).await?;
            objects.push((version, content));
            break None;
        }
        deltas_bytes += object.len() as u64;
        if objects.len() == OBJECTS_MAX || deltas_bytes > DELTAS_BYTES_MAX {
            return Err(Error::damaged(&key, "it is part of a chain that is far too long"));
        }
        let unreadable = |error| Error::unreadable(&key, error);
        let (Delta { base, changes }, _) = DELTA.decode::<Delta>(&object).map_err(unreadable)?;
        if base >= version {
            return Err(Error::damaged(&key, "its base is not an earlier version"));
        }
        objects.push((version, changes));
        version = base;
    };
    objects.reverse();
    Ok(StoredChain { generation, known_base, objects })
}
