//! Index nodes, the inner nodes of a manifest. Each is stored as an envelope with magic `ESKG`
//! around entries of one level, end to end.

use std::sync::Arc;

use esker_types::envelope::{Format, FormatError, OVERHEAD_BYTES};

use crate::entry::{self, ENTRY_BYTES};
use crate::{Entry, ObjectName};

const FORMAT: Format = Format { magic: *b"ESKG", version: 1 };

/// The entry for an index node of `children`, or `None` if they do not make one. The level and base
/// offset in `name` are replaced by the right ones.
pub fn summarize(name: ObjectName, children: &[Entry]) -> Option<Entry> {
    let (base_offset, next_offset) = entry::tiled(children)?;
    let last = children.last()?;
    if children.iter().any(|child| child.name.level != last.name.level) {
        return None;
    }
    Some(Entry {
        name: ObjectName { level: last.name.level.checked_add(1)?, base_offset, ..name },
        next_offset,
        size_bytes: entry::size_bytes(children),
        index_bytes: (OVERHEAD_BYTES + children.len() * ENTRY_BYTES).try_into().ok()?,
        largest_timestamp_ms: children.iter().map(|child| child.largest_timestamp_ms).max()?,
        retention_timestamp_ms: children.iter().map(|child| child.retention_timestamp_ms).max()?,
        oldest_open_transaction: last.oldest_open_transaction,
    })
}

pub fn encode(children: &[Entry]) -> Vec<u8> {
    let body: Vec<_> = children.iter().map(Entry::encode).collect();
    let mut out = Vec::new();
    FORMAT.wrap(&[body.as_flattened()], &mut out);
    out
}

/// Decodes the index node that `index_entry` names, and checks that its children match that entry.
pub fn decode(index_entry: &Entry, bytes: &[u8]) -> Result<Arc<[Entry]>, FormatError> {
    let children = children(bytes)?;
    if summarize(index_entry.name, &children) != Some(*index_entry) {
        return Err(FormatError::Content("it is not the index node that its parent lists".into()));
    }
    Ok(children)
}

/// Decodes an index node without checking it against its parent's entry.
pub fn children(bytes: &[u8]) -> Result<Arc<[Entry]>, FormatError> {
    Ok(FORMAT.open(bytes)?.0.as_chunks().0.iter().map(Entry::decode).collect())
}
