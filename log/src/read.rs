//! The log's queries: entries by Raft index, and batches by offset or time.

use std::io;
use std::ops::Range;

use esker_host::disk::FileRange;
use esker_segment::{Cursor, Entry, FileExtent, Payload, Position, Segment, batch};
use esker_types::Offset;

use crate::Log;

/// A record that a time query found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub offset: Offset,
    pub timestamp_ms: i64,
    pub leader_epoch: i32,
}

/// What retention needs to know of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub start: Position,
    pub end: Position,
    pub batch_bytes: u64,
    /// The size of the segment's file, with its markers.
    pub file_bytes: u64,
    /// Negative if its records have none.
    pub largest_timestamp_ms: i64,
    pub created_ms: i64,
}

fn header(batch: &[u8]) -> io::Result<batch::Header> {
    batch::Header::parse(batch).map_err(io::Error::other)
}

impl Log {
    /// The position before entry `index`.
    pub fn position_at(&self, index: u64) -> io::Result<Position> {
        let at = self.last_position(|at| at.index <= index)?;
        if at.index != index {
            return Err(self.missing_entry_error(index));
        }
        Ok(at)
    }

    /// The last position for which `holds` is true, or the start if there is none. `holds` must be
    /// true for a prefix of the positions.
    pub fn last_position(&self, holds: impl Fn(&Position) -> bool) -> io::Result<Position> {
        let segment = self.segments_from(&holds).next().unwrap_or(self.active());
        Ok(segment.seek(|cursor| !holds(&cursor.at))?.at)
    }

    /// See [`Segment::range_around`]. It covers only the segment in which the read starts.
    pub fn range_around(
        &self,
        holds: impl Fn(&Position) -> bool,
        size_bytes: u64,
        at_least_one: bool,
    ) -> Option<FileRange> {
        let segment = self.segments_from(&holds).next()?;
        let is_inside = holds(&segment.start()) && !holds(&segment.end().at);
        is_inside.then(|| segment.range_around(holds, size_bytes, at_least_one).ok())?
    }

    /// Those of `indexes` that are markers, in order.
    pub fn marker_indexes(&self, indexes: Range<u64>) -> io::Result<impl Iterator<Item = u64>> {
        let mut runs = Vec::new();
        let segments = self.segments_from(|at| at.index <= indexes.start);
        for segment in segments.take_while(|segment| segment.start().index < indexes.end) {
            runs.extend(segment.marker_indexes(&indexes)?);
        }
        Ok(runs.into_iter().flatten())
    }

    /// The entries in `indexes`, with their checksums verified. It stops once they exceed
    /// `size_bytes_max`, or before a damaged entry. They are for sending to a peer: see
    /// [`Segment::mapped_entry`].
    pub fn entries(&self, indexes: Range<u64>, size_bytes_max: usize) -> io::Result<Vec<Entry>> {
        self.read_entries(indexes, size_bytes_max, Segment::mapped_entry)
    }

    /// A copy of one entry, with its checksum verified.
    pub fn entry(&self, index: u64) -> io::Result<Entry> {
        let mut entries = self.read_entries(index..index + 1, 1, Segment::entry)?;
        entries.pop().ok_or_else(|| self.missing_entry_error(index))
    }

    fn missing_entry_error(&self, index: u64) -> io::Error {
        let message = format!("entry {index} is not in {}", self.directory.display());
        io::Error::new(io::ErrorKind::NotFound, message)
    }

    fn read_entries(
        &self,
        indexes: Range<u64>,
        size_bytes_max: usize,
        read_entry: impl Fn(&Segment, Cursor) -> io::Result<(Entry, Cursor)>,
    ) -> io::Result<Vec<Entry>> {
        let (mut entries, mut size_bytes) = (Vec::new(), 0);
        self.position_at(indexes.start)?;
        for segment in self.segments_from(|at| at.index <= indexes.start) {
            let mut cursor = segment.seek(|cursor| cursor.at.index > indexes.start)?;
            while cursor != segment.end() {
                if cursor.at.index >= indexes.end || size_bytes >= size_bytes_max {
                    return Ok(entries);
                }
                let (entry, next) = match read_entry(segment, cursor) {
                    Err(_) if !entries.is_empty() => return Ok(entries),
                    read => read?,
                };
                cursor = next;
                size_bytes += entry.payload.bytes().len();
                entries.push(entry);
            }
        }
        Ok(entries)
    }

    /// Like [`Log::entries`], but gives copies, of entries that are applied once and in order. A
    /// large batch that was checked when the log was opened is not read again, and comes cut to its
    /// header.
    pub fn replay(&mut self, indexes: Range<u64>, size_bytes_max: usize) -> io::Result<Vec<Entry>> {
        self.checked = self.checked.split_off(&indexes.start);
        match self.checked.keys().next().map_or(indexes.end, |&first| first.min(indexes.end)) {
            first if first > indexes.start => {
                self.read_entries(indexes.start..first, size_bytes_max, Segment::entry)
            }
            _ => Ok(indexes.map_while(|index| self.checked.remove(&index)).collect()),
        }
    }

    /// Whole batches, from the one that holds `offsets.start`, that end by `offsets.end` and fit
    /// in `size_bytes_max`. With `at_least_one`, the first need not fit.
    pub fn read(
        &self,
        offsets: Range<Offset>,
        size_bytes_max: u64,
        at_least_one: bool,
    ) -> io::Result<Vec<FileExtent>> {
        let (mut extents, mut room_bytes) = (Vec::new(), size_bytes_max);
        for segment in self.segments_from(|at| at.offset <= offsets.start) {
            let from = segment.seek_offset(offsets.start)?;
            let forced = (at_least_one && extents.is_empty()).then_some(from.at.index + 1);
            let until = segment.seek(|cursor| {
                let too_large = cursor.batch_bytes.saturating_sub(from.batch_bytes) > room_bytes;
                cursor.at.offset > offsets.end || (too_large && Some(cursor.at.index) > forced)
            })?;
            extents.extend(segment.extents(from, until)?);
            room_bytes =
                room_bytes.saturating_sub(until.batch_bytes.saturating_sub(from.batch_bytes));
            if until != segment.end() {
                break;
            }
        }
        Ok(extents)
    }

    /// The size of the batches that hold `offsets`.
    pub fn size_bytes(&self, offsets: Range<Offset>) -> io::Result<u64> {
        let sizes = self.segments_holding(&offsets).map(|segment| {
            let from = match offsets.start > segment.start().offset {
                true => segment.seek_offset(offsets.start)?.batch_bytes,
                false => 0,
            };
            Ok(segment.seek_offset(offsets.end)?.batch_bytes.saturating_sub(from))
        });
        sizes.sum()
    }

    /// The first record in `offsets` that is stamped `timestamp_ms` or later.
    pub fn find_time(
        &self,
        timestamp_ms: i64,
        offsets: Range<Offset>,
    ) -> io::Result<Option<Found>> {
        for segment in self.segments_holding(&offsets) {
            let mut cursor = segment.seek(|cursor| {
                cursor.max_timestamp_ms >= timestamp_ms && cursor.at.offset > offsets.start
            })?;
            while cursor != segment.end() && cursor.at.offset < offsets.end {
                let (entry, next) = segment.entry(cursor)?;
                if let Payload::Batch(bytes) = &entry.payload
                    && header(bytes)?.max_timestamp_ms >= timestamp_ms
                    && let Some((offset, timestamp_ms)) =
                        batch::first_at_or_after(bytes, timestamp_ms, offsets.start)
                            .map_err(io::Error::other)?
                {
                    return Ok(Some(Found {
                        offset,
                        timestamp_ms,
                        leader_epoch: entry.term.0 as i32,
                    }));
                }
                cursor = next;
            }
        }
        Ok(None)
    }

    /// The first record in `offsets` that has their largest timestamp.
    pub fn largest_timestamp(&self, offsets: Range<Offset>) -> io::Result<Option<Found>> {
        let mut largest_ms = i64::MIN;
        for segment in self.segments_holding(&offsets) {
            let until = segment.seek_offset(offsets.end)?;
            if segment.start().offset >= offsets.start {
                largest_ms = largest_ms.max(until.max_timestamp_ms);
                continue;
            }
            // The running maximum may come from a record before the range.
            let mut cursor = segment.seek_offset(offsets.start)?;
            while cursor.byte < until.byte {
                let (entry, next) = segment.entry(cursor)?;
                if let Payload::Batch(bytes) = &entry.payload {
                    let mut found_ms = header(bytes)?.max_timestamp_ms;
                    if cursor.at.offset < offsets.start {
                        let found = batch::largest_timestamp(bytes, offsets.start);
                        found_ms = found.map_err(io::Error::other)?.map_or(i64::MIN, |it| it.1);
                    }
                    largest_ms = largest_ms.max(found_ms);
                }
                cursor = next;
            }
        }
        self.find_time(largest_ms, offsets)
    }

    /// Every segment, oldest first.
    pub fn summaries(&self) -> impl DoubleEndedIterator<Item = Summary> {
        self.segments.iter().map(|stored| {
            let (start, end) = (stored.segment.start(), stored.segment.end());
            Summary {
                start,
                end: end.at,
                batch_bytes: end.batch_bytes,
                file_bytes: end.byte,
                largest_timestamp_ms: end.max_timestamp_ms,
                created_ms: stored.segment.created_ms(),
            }
        })
    }

    fn segments_holding(&self, offsets: &Range<Offset>) -> impl Iterator<Item = &Segment> {
        self.segments_from(|at| at.offset <= offsets.start)
            .take_while(|segment| !offsets.is_empty() && segment.start().offset < offsets.end)
    }

    /// The segments from the last one whose start satisfies `holds`, which must be true for a
    /// prefix of them.
    fn segments_from(&self, holds: impl Fn(&Position) -> bool) -> impl Iterator<Item = &Segment> {
        let count = self.segments.partition_point(|stored| holds(&stored.segment.start()));
        self.segments.range(count.saturating_sub(1)..).map(|stored| &stored.segment)
    }
}
