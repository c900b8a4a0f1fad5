//! How a Raft entry lies in a segment.
//!
//! A batch lies there as Kafka's own bytes, so a run of them goes to a socket or a bucket as it is.
//! Any other entry is a marker, with a batch's outer framing and another magic byte:
//!
//! | Byte | Field |
//! |---|---|
//! | 0 | Raft index |
//! | 8 | length of the rest |
//! | 12 | CRC-32 of all the other bytes |
//! | 16 | magic, `0xE5` |
//! | 17 | term |
//! | 25 | payload |
//!
//! Kafka's CRC leaves out a batch's offset and epoch. Both follow from what is checksummed: the
//! offset from the segment's header and the batches before it, and the epoch from the last marker,
//! since every term opens with one. A batch that says otherwise is damaged.

use std::io::{self, IoSlice};

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Deserializer, Serialize};

use crate::batch::{self, Header};
use esker_types::{Offset, Term};

const MARKER_MAGIC: u8 = 0xE5;
const MARKER_FRONT_BYTES: usize = 25;

/// One Raft entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub term: Term,
    pub payload: Payload,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Payload {
    /// One whole Kafka batch.
    Batch(Bytes),
    /// Anything else. It takes no offset, and consumers never see it.
    Marker(Bytes),
}

impl Payload {
    pub fn bytes(&self) -> &Bytes {
        let (Payload::Batch(bytes) | Payload::Marker(bytes)) = self;
        bytes
    }
}

/// A place between two entries of a log. It is the same on every replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The Raft index of the next entry.
    #[serde(deserialize_with = "plausible_index")]
    pub index: u64,
    /// The term of the previous entry.
    pub term: Term,
    /// The offset of the next record.
    pub offset: Offset,
}

impl Position {
    /// No log gets this far, so counting on from an index that is below it can't overflow.
    pub const INDEX_MAX: u64 = 1 << 62;
}

fn plausible_index<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let index = Some(u64::deserialize(deserializer)?).filter(|index| *index < Position::INDEX_MAX);
    index.ok_or_else(|| serde::de::Error::custom("no log has so many entries"))
}

/// A place between two frames of one segment. No field ever falls from one frame to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub at: Position,
    pub byte: u64,
    /// The size of the segment's batches so far.
    pub batch_bytes: u64,
    /// The largest timestamp of the segment's batches so far.
    pub max_timestamp_ms: i64,
}

impl Cursor {
    pub(super) fn first(at: Position, byte: u64) -> Cursor {
        Cursor { at, byte, batch_bytes: 0, max_timestamp_ms: i64::MIN }
    }

    pub(super) fn after(mut self, frame: &Frame) -> Cursor {
        self.at.index += 1;
        self.byte += frame.size_bytes() as u64;
        match frame {
            Frame::Marker { term, .. } => self.at.term = *term,
            Frame::Batch(header) => {
                self.at.offset = header.next_offset();
                self.batch_bytes += header.size_bytes as u64;
                self.max_timestamp_ms = self.max_timestamp_ms.max(header.max_timestamp_ms);
            }
        }
        self
    }
}

pub(super) enum Frame {
    Batch(Header),
    Marker { term: Term, size_bytes: usize },
}

/// A frame that is ready to write: a few new bytes, then the entry's own.
pub(super) struct Framing<'a> {
    pub frame: Frame,
    front: [u8; MARKER_FRONT_BYTES],
    front_bytes: usize,
    rest: &'a [u8],
}

impl Framing<'_> {
    pub fn slices(&self) -> [IoSlice<'_>; 2] {
        [IoSlice::new(&self.front[..self.front_bytes]), IoSlice::new(self.rest)]
    }
}

impl Frame {
    /// The frames of `entries` from `cursor` on, and the cursor after them.
    pub fn encode_all(
        entries: &[Entry],
        mut cursor: Cursor,
    ) -> io::Result<(Vec<Framing<'_>>, Cursor)> {
        let mut framed = Vec::with_capacity(entries.len());
        for entry in entries {
            let framing = Frame::encode(entry, cursor.at)?;
            cursor = cursor.after(&framing.frame);
            framed.push(framing);
        }
        Ok((framed, cursor))
    }

    fn encode(entry: &Entry, at: Position) -> io::Result<Framing<'_>> {
        let refuse = |reason: &str| io::Error::new(io::ErrorKind::InvalidInput, reason);
        let leader_epoch = i32::try_from(entry.term.0)
            .map_err(|_| refuse("the term is too large for an epoch"))?;
        let mut front = [0; MARKER_FRONT_BYTES];
        match &entry.payload {
            Payload::Batch(bytes) => {
                let header = Header::parse(bytes).map_err(io::Error::other)?;
                if header.size_bytes != bytes.len() || header.last_offset_delta < 0 {
                    return Err(refuse("an entry is not one batch"));
                }
                if entry.term != at.term {
                    return Err(refuse("a term must open with a marker"));
                }
                front[..16].copy_from_slice(&batch::stamp(at.offset, bytes.len(), leader_epoch));
                let frame = Frame::Batch(Header { base_offset: at.offset, leader_epoch, ..header });
                Ok(Framing { frame, front, front_bytes: 16, rest: &bytes[16..] })
            }
            Payload::Marker(rest) => {
                let size_bytes = MARKER_FRONT_BYTES + rest.len();
                let mut fields = &mut front[..];
                fields.put_u64(at.index);
                fields.put_u32(size_bytes as u32 - 12);
                fields.put_u32(0);
                fields.put_u8(MARKER_MAGIC);
                fields.put_u64(entry.term.0);
                let checksum = marker_checksum(&front, rest);
                front[12..16].copy_from_slice(&checksum.to_be_bytes());
                let frame = Frame::Marker { term: entry.term, size_bytes };
                Ok(Framing { frame, front, front_bytes: MARKER_FRONT_BYTES, rest })
            }
        }
    }

    /// Reads the frame at the front of `bytes`, and checks all but a batch's CRC.
    pub fn parse(bytes: &[u8], at: Position) -> Result<Frame, &'static str> {
        let front = bytes.get(..MARKER_FRONT_BYTES).ok_or("a frame is cut short")?;
        if front[16] != MARKER_MAGIC {
            let header = Header::parse(bytes).map_err(|_| "a batch's header is malformed")?;
            let placed = header.base_offset == at.offset
                && u64::try_from(header.leader_epoch) == Ok(at.term.0)
                && header.last_offset_delta >= 0;
            return match (placed, header.size_bytes <= bytes.len()) {
                (false, _) => Err("a batch has the wrong offset or epoch"),
                (_, false) => Err("a batch is cut short"),
                _ => Ok(Frame::Batch(header)),
            };
        }
        let mut fields = front;
        let (index, size_bytes) = (fields.get_u64(), fields.get_u32() as usize + 12);
        let (checksum, _, term) = (fields.get_u32(), fields.get_u8(), Term(fields.get_u64()));
        let payload = bytes.get(MARKER_FRONT_BYTES..size_bytes).ok_or("a marker is cut short")?;
        if checksum != marker_checksum(front, payload) || index != at.index {
            return Err("a marker's checksum or index is wrong");
        }
        Ok(Frame::Marker { term, size_bytes })
    }

    /// Checks what [`Frame::parse`] left out.
    pub fn verify(&self, bytes: &[u8]) -> Result<(), &'static str> {
        match self {
            Frame::Batch(_) => batch::verify(bytes).map(drop).map_err(|_| "a batch's CRC is wrong"),
            Frame::Marker { .. } => Ok(()),
        }
    }

    pub fn size_bytes(&self) -> usize {
        match self {
            Frame::Batch(Header { size_bytes, .. }) | Frame::Marker { size_bytes, .. } => {
                *size_bytes
            }
        }
    }

    /// The entry that `bytes`, this frame's own, hold.
    pub fn entry(&self, bytes: Bytes, at: Position) -> Entry {
        match *self {
            Frame::Batch(_) => Entry { term: at.term, payload: Payload::Batch(bytes) },
            Frame::Marker { term, .. } => {
                Entry { term, payload: Payload::Marker(bytes.slice(MARKER_FRONT_BYTES..)) }
            }
        }
    }
}

fn marker_checksum(front: &[u8], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    [&front[..12], &front[16..], payload].into_iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
