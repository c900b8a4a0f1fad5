//! A document that is published as a chain: a full copy, and deltas that each name their base.
//!
//! All of a chain's objects lie in the document's folder, each under the version that it leads to. So
//! the highest key is the document's version, whichever kind of object it is. A full copy is an
//! `ESKD` envelope, like any other document. A delta is an `ESKC` envelope around a [`Delta`].
//!
//! The invariants:
//!
//! - Every object that the highest one needs is there.
//! - A delta never overwrites anything. Only a full copy of the same version replaces an object.

mod reader;
mod writer;

use bytes::Bytes;
use esker_types::envelope::Format;
use object_store::path::Path;
use serde::{Deserialize, Serialize};

pub use reader::StoredChain;
pub use writer::{ChainWriter, ChainedState};

use crate::{Bucket, Document, keys};

const FULL_COPY: Format = Format { magic: *b"ESKD", version: 1 };
const DELTA: Format = Format { magic: *b"ESKC", version: 1 };

#[derive(Serialize, Deserialize)]
struct Delta {
    /// The version that it applies to, in the same generation.
    base: u64,
    changes: Bytes,
}

fn folder_of(bucket: &Bucket, document: Document<'_>) -> Path {
    match document {
        Document::Public(name) => keys::state(bucket.owner.cluster, name),
        Document::Secret(name) => keys::secret(bucket.owner.cluster, name),
    }
}
