//! A segment's sparse index. It can always be rebuilt from the segment.
//!
//! The index cuts the file into spans, each all batches or all markers, so that a read skips
//! markers without looking at the file. An index file is an envelope of one row for each span's
//! start and one for the segment's end. It is searched where it is mapped, so sealed segments take
//! no heap. A row is seven big-endian 64-bit integers:
//!
//! | Raft index | term | offset | byte | batch bytes | largest timestamp | 1 if batches follow |
//! |---|---|---|---|---|---|---|

use bytes::{Buf, BufMut, Bytes};
use esker_host::disk::check_mapped;

use super::frame::{Cursor, Frame, Position};
use esker_types::envelope::Format;
use esker_types::{Offset, Term};

const FORMAT: Format = Format { magic: *b"EIDX", version: 1 };
const ROW_BYTES: usize = 56;
/// A seek walks the frames of one span.
pub(super) const SPAN_BYTES: u64 = 32 << 10;
/// Bounds the index of a segment whose batches and markers alternate.
const SPANS_MAX: usize = 64 << 10;

pub(super) struct Span {
    pub start: Cursor,
    pub has_batches: bool,
}

pub(super) enum Index {
    Growing(Vec<u8>),
    Sealed(Bytes),
}

impl Default for Index {
    fn default() -> Index {
        Index::Growing(Vec::new())
    }
}

impl Index {
    pub fn decode(bytes: Bytes) -> Option<(Index, Cursor)> {
        let (rows, end) = FORMAT.open(&bytes).ok()?.0.split_last_chunk()?;
        Some((Index::Sealed(bytes.slice_ref(rows)), Span::decode(end).start))
    }

    pub fn encode(&self, end: &Cursor) -> Vec<u8> {
        let (mut last, mut file) = (Vec::new(), Vec::new());
        Span { start: *end, has_batches: false }.encode(&mut last);
        FORMAT.wrap(&[self.rows().as_flattened(), &last], &mut file);
        file
    }

    /// Moves `end` past `frame`, and opens a span there if one is due.
    pub fn push(&mut self, end: &mut Cursor, frame: &Frame) {
        let has_batches = matches!(frame, Frame::Batch(_));
        let continues = self.rows().last().map(Span::decode).is_some_and(|span| {
            span.has_batches == has_batches && end.byte - span.start.byte < SPAN_BYTES
        });
        if let (Index::Growing(rows), false) = (self, continues) {
            Span { start: *end, has_batches }.encode(rows);
        }
        *end = end.after(frame);
    }

    /// A copy of the rows that start before `end_byte`.
    pub fn truncated(&self, end_byte: u64) -> Index {
        let kept = self.count_while(|start| start.byte < end_byte);
        Index::Sealed(Bytes::copy_from_slice(self.rows()[..kept].as_flattened()))
    }

    /// Whether the disk could read all the rows that were looked at so far.
    pub fn is_readable(&self) -> bool {
        check_mapped(self.rows().as_flattened()).is_ok()
    }

    pub fn has_room(&self) -> bool {
        matches!(self, Index::Growing(_)) && self.rows().len() < SPANS_MAX
    }

    /// The spans from the last one whose start satisfies `holds`, which must be true for a prefix
    /// of them.
    pub fn spans_from(&self, holds: impl Fn(&Cursor) -> bool) -> impl Iterator<Item = Span> {
        self.rows()[self.count_while(holds).saturating_sub(1)..].iter().map(Span::decode)
    }

    fn count_while(&self, holds: impl Fn(&Cursor) -> bool) -> usize {
        self.rows().partition_point(|row| holds(&Span::decode(row).start))
    }

    fn rows(&self) -> &[[u8; ROW_BYTES]] {
        match self {
            Index::Growing(rows) => rows.as_chunks().0,
            Index::Sealed(rows) => rows.as_chunks().0,
        }
    }
}

impl Span {
    fn encode(&self, out: &mut Vec<u8>) {
        let Cursor { at, byte, batch_bytes, max_timestamp_ms } = self.start;
        out.put_u64(at.index);
        out.put_u64(at.term.0);
        out.put_i64(at.offset.0);
        out.put_u64(byte);
        out.put_u64(batch_bytes);
        out.put_i64(max_timestamp_ms);
        out.put_u64(self.has_batches.into());
    }

    fn decode(row: &[u8; ROW_BYTES]) -> Span {
        let mut row = &row[..];
        let (index, term, offset) = (row.get_u64(), Term(row.get_u64()), Offset(row.get_i64()));
        let start = Cursor {
            at: Position { index, term, offset },
            byte: row.get_u64(),
            batch_bytes: row.get_u64(),
            max_timestamp_ms: row.get_i64(),
        };
        Span { start, has_batches: row.get_u64() == 1 }
    }
}
