//! Finding things in a segment. Every query is a seek on one of a cursor's rising fields.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use esker_host::disk::FileRange;

use super::frame::{Cursor, Entry, Frame, Position};
use super::index::SPAN_BYTES;
use super::{FileExtent, Segment};
use esker_types::Offset;

/// It covers a batch's header, and any but a large marker.
const FRAME_FRONT_BYTES: u64 = 4096;
const DISAGREES: &str = "it disagrees with its index";

impl Segment {
    /// The last cursor that is not `past` the goal, or the start. Once true, `past` must stay true.
    pub fn seek(&self, past: impl Fn(&Cursor) -> bool) -> io::Result<Cursor> {
        if !past(&self.end) {
            return Ok(self.end);
        }
        if past(&self.start) {
            return Ok(self.start);
        }
        let FileExtent { start, end, .. } = self.span(|start| !past(start))?;
        if start.byte < self.skipped_bytes {
            self.load_frame_fronts(start, end);
        }
        self.shared.read(start, end, |bytes| {
            let mut cursor = start;
            // No CRC is checked here, so a frame that fails to parse may be caused by damage to any
            // earlier frame.
            while cursor.byte < end.byte {
                let frame = Frame::parse(&bytes[(cursor.byte - start.byte) as usize..], cursor.at)
                    .map_err(|reason| self.shared.damage(start, end, reason))?;
                let next = cursor.after(&frame);
                if past(&next) {
                    return Ok(cursor);
                }
                cursor = next;
            }
            // Where only timestamps differ, the caller checks each batch that it goes on to read.
            match (cursor.at, cursor.batch_bytes) == (end.at, end.batch_bytes) {
                true => Ok(start),
                false => Err(self.shared.damage(start, end, DISAGREES)),
            }
        })
    }

    /// Brings into the page cache what a seek touches of a span. A start seeks a few times in every
    /// log, and page faults would read megabytes each time.
    fn load_frame_fronts(&self, start: Cursor, end: Cursor) {
        let has_one_frame = end.at.index.abs_diff(start.at.index) == 1;
        let size_bytes = FRAME_FRONT_BYTES + if has_one_frame { 0 } else { SPAN_BYTES };
        let range = start.byte..end.byte.min(start.byte + size_bytes);
        FileRange { file: self.shared.file.clone(), range }.load_now_if_cold();
    }

    /// Just before the batch that holds `offset`.
    pub fn seek_offset(&self, offset: Offset) -> io::Result<Cursor> {
        self.seek(|cursor| cursor.at.offset > offset.max(self.start.at.offset))
    }

    /// About the bytes that a read of `size_bytes` touches, if it starts at the last position that
    /// satisfies `holds`. With `at_least_one`, its first entry may be larger. Only the index is read.
    pub fn range_around(
        &self,
        holds: impl Fn(&Position) -> bool,
        size_bytes: u64,
        at_least_one: bool,
    ) -> io::Result<FileRange> {
        let FileExtent { start, end, .. } = self.span(|start| holds(&start.at))?;
        // Every batch of a span begins in its first `SPAN_BYTES`, and a read seeks at both its ends.
        let reach = start.byte + size_bytes + 2 * SPAN_BYTES;
        let last_byte = match end.byte > reach {
            false => reach,
            true if at_least_one => end.byte,
            true => start.byte + SPAN_BYTES,
        };
        let range = start.byte..last_byte.min(self.end.byte);
        Ok(FileRange { file: self.shared.file.clone(), range })
    }

    /// A copy of the entry at `cursor`, checked, and the cursor after it.
    pub fn entry(&self, cursor: Cursor) -> io::Result<(Entry, Cursor)> {
        self.read_entry(cursor, false)
    }

    /// Like [`Segment::entry`], but a batch stays mapped. If its sector becomes unreadable later,
    /// it shows zeros. So it is only for sending to a peer, which checks the batch's CRC again.
    pub fn mapped_entry(&self, cursor: Cursor) -> io::Result<(Entry, Cursor)> {
        self.read_entry(cursor, true)
    }

    fn read_entry(&self, cursor: Cursor, maps_batch: bool) -> io::Result<(Entry, Cursor)> {
        let end = self.span(|start| start.byte <= cursor.byte)?.end;
        self.shared.read(cursor, end, |bytes| {
            let frame = Frame::parse(bytes, cursor.at)
                .and_then(|frame| frame.verify(bytes).map(|()| frame))
                .map_err(|reason| self.shared.damage(cursor, end, reason))?;
            let own = match frame {
                Frame::Batch(_) if maps_batch => bytes.slice(..frame.size_bytes()),
                _ => Bytes::copy_from_slice(&bytes[..frame.size_bytes()]),
            };
            Ok((frame.entry(own, cursor.at), cursor.after(&frame)))
        })
    }

    /// The last span of the index whose start satisfies `holds`, which must be true for a prefix of
    /// the spans.
    pub fn span(&self, holds: impl Fn(&Cursor) -> bool) -> io::Result<FileExtent> {
        self.with_index(|index| {
            let mut starts = index.spans_from(holds).map(|span| span.start);
            // A mapped index can change on the disk.
            let start = starts.next().filter(|it| it.byte <= self.end.byte).unwrap_or(self.start);
            let end = starts.next().filter(|it| (start.byte..=self.end.byte).contains(&it.byte));
            FileExtent { shared: self.shared.clone(), start, end: end.unwrap_or(self.end) }
        })
    }

    /// The entries from the span that holds entry `index`, or from the start, to the end.
    pub fn extent_from(&self, index: u64) -> io::Result<FileExtent> {
        let mut extent = self.span(|start| start.at.index <= index)?;
        extent.end = self.end;
        Ok(extent)
    }

    /// The runs of markers among `indexes`. Only the segment's index is read.
    pub fn marker_indexes(&self, indexes: &Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.with_index(|index| {
            let mut spans = index.spans_from(|start| start.at.index <= indexes.start).peekable();
            let mut runs = Vec::new();
            while let Some(span) = spans.next_if(|span| span.start.at.index < indexes.end) {
                let end = spans.peek().map_or(self.end, |next| next.start);
                if !span.has_batches {
                    let first = span.start.at.index.max(indexes.start);
                    runs.push(first..end.at.index.min(indexes.end));
                }
            }
            runs
        })
    }

    /// The batches between two cursors, without the markers among them.
    pub fn extents(&self, from: Cursor, until: Cursor) -> io::Result<Vec<FileExtent>> {
        let (mut extents, mut open) = (Vec::new(), None);
        let mut close = |start: Option<Cursor>, end: Cursor| {
            let start = start.filter(|start| start.byte < end.byte);
            extents.extend(start.map(|start| FileExtent {
                shared: self.shared.clone(),
                start,
                end,
            }));
        };
        self.with_index(|index| {
            let spans = index.spans_from(|start| start.byte <= from.byte);
            for span in spans.take_while(|span| span.start.byte < until.byte) {
                if !span.has_batches {
                    close(open.take(), span.start);
                } else if open.is_none() {
                    open = Some(if span.start.byte < from.byte { from } else { span.start });
                }
            }
        })?;
        close(open, until);
        let size_bytes: u64 = extents.iter().map(FileExtent::size_bytes).sum();
        if size_bytes != until.batch_bytes.saturating_sub(from.batch_bytes) {
            return Err(self.shared.damage(from, until, DISAGREES).into());
        }
        Ok(extents)
    }
}
