//! Whether a store honours create-only writes. On one that does not, two clusters can both claim
//! a prefix, and a late write can replace a published root.

use bytes::Bytes;
use object_store::PutMode;

use crate::error::Result;
use crate::{Error, Store, keys};

const CONTENT: &[u8] = b"Esker writes this to check that the store refuses to write it twice";
/// The first write may create the object. So may the second, if a bucket rule has just deleted it.
const WRITES_MAX: usize = 3;

impl Store {
    /// Writes one fixed key until the store refuses, which usually takes one request.
    pub async fn honours_create_only(&self) -> Result<bool> {
        // A directory creates with a hard link, which never replaces a file. It must stay usable
        // when its disk is too full for a probe.
        if self.directory.is_some() {
            return Ok(true);
        }
        for _ in 0..WRITES_MAX {
            let content = Bytes::from_static(CONTENT).into();
            if !self.write(&keys::create_only_check(), content, PutMode::Create.into()).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Fails unless [`Store::honours_create_only`].
    pub async fn require_create_only(&self) -> Result<()> {
        if self.honours_create_only().await? { Ok(()) } else { Err(self.ignores_create_only()) }
    }

    /// The error for a store that does not honour create-only writes.
    pub fn ignores_create_only(&self) -> Error {
        Error::Misconfigured(format!(
            "{self} ignores If-None-Match, so two writers could overwrite each other's history: \
             upgrade the store, or use one that honours create-only writes"
        ))
    }
}
