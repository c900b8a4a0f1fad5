//! Finding things in a segment. Every query is a seek on one of a cursor's rising fields.

use std::io;

use super::frame::{Cursor, Entry, Frame};
use super::{Extent, Segment};
use crate::Offset;

impl Segment {
    /// The last cursor that is not `past` the goal, or the start. Once true, `past` must stay true.
    pub fn seek(&self, past: impl Fn(&Cursor) -> bool) -> io::Result<Cursor> {
        if !past(&self.end) {
            return Ok(self.end);
        }
        let span = self.index.spans_from(|start| !past(start)).next();
        let mut cursor = span.map_or(self.start, |span| span.start);
        let (first_byte, bytes) = (cursor.byte, self.shared.file.map(cursor.byte..self.end.byte)?);
        while cursor.byte < self.end.byte {
            let frame = Frame::parse(&bytes[(cursor.byte - first_byte) as usize..], cursor.at)
                .map_err(|reason| self.shared.damage(cursor, reason))?;
            let next = cursor.after(&frame);
            if past(&next) {
                break;
            }
            cursor = next;
        }
        Ok(cursor)
    }

    /// Just before the batch that holds `offset`.
    pub fn seek_offset(&self, offset: Offset) -> io::Result<Cursor> {
        self.seek(|cursor| cursor.at.offset > offset.max(self.start.at.offset))
    }

    /// The entry at `cursor`, checked, and the cursor after it.
    pub fn entry(&self, cursor: Cursor) -> io::Result<(Entry, Cursor)> {
        let bytes = self.shared.file.map(cursor.byte..self.end.byte)?;
        let frame = Frame::parse(&bytes, cursor.at)
            .and_then(|frame| frame.verify(&bytes).map(|()| frame))
            .map_err(|reason| self.shared.damage(cursor, reason))?;
        Ok((frame.entry(bytes.slice(..frame.size_bytes()), cursor.at), cursor.after(&frame)))
    }

    /// Adds the batches between two cursors to `extents`, without the markers among them.
    pub fn extents(&self, from: Cursor, until: Cursor, extents: &mut Vec<Extent>) {
        let mut open: Option<Cursor> = None;
        let mut close = |start: Option<Cursor>, end_byte: u64| {
            let start = start.filter(|start| start.byte < end_byte);
            extents.extend(start.map(|start| Extent {
                shared: self.shared.clone(),
                start,
                end_byte,
            }));
        };
        let spans = self.index.spans_from(|start| start.byte <= from.byte);
        for span in spans.take_while(|span| span.start.byte < until.byte) {
            if !span.has_batches {
                close(open.take(), span.start.byte);
            } else if open.is_none() {
                open = Some(if span.start.byte < from.byte { from } else { span.start });
            }
        }
        close(open, until.byte);
    }
}
