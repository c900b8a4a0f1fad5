//! A document that is stored in parts, and reading it.
//!
//! The object of such a version is an `ESKD` envelope of format 2 around a [`PartList`]. Each part is
//! an `ESKP` envelope, and lies in the same folder.

use std::collections::BTreeSet;

use bytes::Bytes;
use esker_types::envelope::{Format, FormatError};
use futures::future::try_join_all;
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use super::FORMAT;
use crate::error::Result;
use crate::keys::Revision;
use crate::{Bucket, Error};

pub(super) const LIST: Format = Format { version: 2, ..FORMAT };
pub(super) const PART: Format = Format { magic: *b"ESKP", version: 1 };
const READS_IN_FLIGHT_MAX: usize = 8;

/// Names a part. Two writers that use the same name write the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Part {
    /// The version of the document that first needed the part.
    pub version: u64,
    pub number: u32,
    /// The CRC-32 of the envelope's body.
    pub crc: u32,
}

/// A document, as its content at some version and the changes since.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartList {
    pub content: Vec<Part>,
    pub content_bytes: u64,
    pub changes: Vec<Part>,
    /// The changes after those in parts. They are too few for a part of their own.
    pub last_changes: Bytes,
    /// The size of all the changes.
    pub changes_bytes: u64,
}

/// What the object of one version holds.
pub(super) enum Body {
    Whole(Bytes),
    InParts(PartList),
}

impl Part {
    pub(super) fn key(self, folder: &Path, generation: u32) -> Path {
        let Part { version, number, crc } = self;
        folder.clone().join(format!("{generation:010}-{version:020}-{number}-{crc:08x}.part"))
    }

    /// The revision that first needed the part with this key.
    pub(super) fn parse_revision(folder: &Path, key: &Path) -> Option<Revision> {
        let mut fields = key.filename()?.strip_suffix(".part")?.split('-');
        let generation: u32 = fields.next()?.parse().ok()?;
        let part = Part {
            version: fields.next()?.parse().ok()?,
            number: fields.next()?.parse().ok()?,
            crc: u32::from_str_radix(fields.next()?, 16).ok()?,
        };
        let revision = Revision { generation, version: part.version };
        (part.key(folder, generation) == *key).then_some(revision)
    }
}

impl PartList {
    pub(super) fn keys(&self, folder: &Path, generation: u32) -> BTreeSet<Path> {
        self.content.iter().chain(&self.changes).map(|part| part.key(folder, generation)).collect()
    }
}

impl Body {
    pub(super) fn decode(key: &Path, object: &Bytes) -> Result<Body> {
        let unreadable = |error: FormatError| Error::unreadable(key, error);
        let list: PartList = match FORMAT.open(object) {
            Ok((content, _)) => return Ok(Body::Whole(object.slice_ref(content))),
            Err(FormatError::Newer { .. }) => LIST.decode(object).map_err(unreadable)?.0,
            Err(error) => return Err(unreadable(error)),
        };
        // A list that repeated a part could make a reader hold far more than the bucket does.
        if !list.content.iter().chain(&list.changes).is_sorted_by(|left, right| left < right) {
            return Err(Error::damaged(key, "its parts are out of order"));
        }
        Ok(Body::InParts(list))
    }

    pub(super) fn into_list(self) -> Option<PartList> {
        match self {
            Body::Whole(_) => None,
            Body::InParts(list) => Some(list),
        }
    }
}

impl Bucket {
    /// Returns the document's content, and its changes.
    pub(super) async fn read_body(
        &self,
        folder: &Path,
        generation: u32,
        body: Body,
    ) -> Result<(Bytes, Bytes)> {
        let list = match body {
            Body::Whole(content) => return Ok((content, Bytes::new())),
            Body::InParts(list) => list,
        };
        let content = self.read_parts(folder, generation, &list.content).await?;
        let mut changes = self.read_parts(folder, generation, &list.changes).await?;
        changes.extend_from_slice(&list.last_changes);
        Ok((content.into(), changes.into()))
    }

    async fn read_parts(&self, folder: &Path, generation: u32, parts: &[Part]) -> Result<Vec<u8>> {
        let mut joined = Vec::new();
        for batch in parts.chunks(READS_IN_FLIGHT_MAX) {
            let mut reads = Vec::new();
            for part in batch {
                reads.push(self.read_part(part.key(folder, generation), part.crc));
            }
            for bytes in try_join_all(reads).await? {
                joined.extend_from_slice(&bytes);
            }
        }
        Ok(joined)
    }

    async fn read_part(&self, key: Path, crc: u32) -> Result<Bytes> {
        let object = self.store.get(&key).await?;
        let (body, _) = PART.open(&object).map_err(|error| Error::unreadable(&key, error))?;
        if crc32fast::hash(body) != crc {
            return Err(Error::damaged(&key, "it is not the part that its key names"));
        }
        Ok(object.slice_ref(body))
    }
}
