//! The envelope at the front of a segment file.

use esker_types::envelope::Format;
use serde::{Deserialize, Serialize};

use super::frame::Position;

pub(super) const HEADER: Format = Format { magic: *b"ESEG", version: 1 };

#[derive(Serialize, Deserialize)]
pub(super) struct FileHeader {
    pub start: Position,
    pub created_ms: i64,
}
