//! The control batch that ends a transaction in a partition.
//!
//! It has one record. The key is a version and a type, commit or abort, of 16 bits each. The value
//! is a version and the coordinator's epoch, which Esker leaves at 0 because it detects a late
//! marker in another way.

use bytes::Bytes;

use super::{Builder, HEADER_BYTES, Header, Records};

const ABORT: [u8; 4] = [0, 0, 0, 0];
const COMMIT: [u8; 4] = [0, 0, 0, 1];

pub fn end_marker(producer_id: i64, producer_epoch: i16, commits: bool, now_ms: i64) -> Bytes {
    let mut builder = Builder::new().producer(producer_id, producer_epoch, -1).control();
    builder.push(now_ms, Some(if commits { &COMMIT } else { &ABORT }), Some(&[0; 6]), &[]);
    builder.finish()
}

/// A copy of all that applying a batch needs: its header, or the whole of a control batch.
pub fn part_to_apply(batch: &[u8]) -> Bytes {
    let control = Header::parse(batch).ok().filter(Header::is_control);
    let size_bytes = control.map_or(HEADER_BYTES, |header| header.size_bytes);
    Bytes::copy_from_slice(&batch[..size_bytes.min(batch.len())])
}

/// Whether a control batch aborts its transaction.
pub fn is_abort(batch: &[u8]) -> bool {
    Records::open(batch, 0).is_ok_and(|records| {
        records.iter().flatten().any(|it| it.key.is_some_and(|key| key.ends_with(&ABORT[2..])))
    })
}
