//! A document that is published as a chain: a full copy, and deltas that each name their base.
//!
//! All of a chain's objects lie in the document's folder, each under the version that it leads to. So
//! the highest key is the document's version, whichever kind of object it is. A full copy is stored
//! like any other document, in parts if it does not fit one object. A delta is an `ESKC` envelope
//! around a [`Delta`].
//!
//! The invariants:
//!
//! - Every object that the highest one needs is there.
//! - A delta never overwrites anything. Only a full copy of the same version replaces an object.

mod reader;
mod writer;

use bytes::Bytes;
use esker_types::envelope::Format;
use serde::{Deserialize, Serialize};

pub use reader::StoredChain;
pub use writer::{ChainWriter, ChainedState};

use crate::store::DOCUMENT_BYTES_MAX;

const DELTA: Format = Format { magic: *b"ESKC", version: 1 };
/// A delta has no parts. More changes than this lead to a full copy.
const CHANGES_BYTES_MAX: u64 = DOCUMENT_BYTES_MAX / 2;

#[derive(Serialize, Deserialize)]
struct Delta {
    /// The version that it applies to, in the same generation.
    base: u64,
    changes: Bytes,
}
