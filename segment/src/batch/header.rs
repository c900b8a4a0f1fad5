//! The fixed front of a batch.
//!
//! | Byte | Field | | Byte | Field |
//! |---|---|---|---|---|
//! | 0 | base offset | | 27 | base timestamp |
//! | 8 | length of the rest | | 35 | largest timestamp |
//! | 12 | leader epoch | | 43 | producer id |
//! | 16 | magic, 2 | | 51 | producer epoch |
//! | 17 | CRC-32C of byte 21 to the end | | 53 | base sequence |
//! | 21 | attributes | | 57 | record count |
//! | 23 | last offset delta | | 61 | records |

use bytes::{Buf, BufMut};

use super::{BatchError, Compression, InvalidBatch};
use esker_types::Offset;

pub const HEADER_BYTES: usize = 61;
pub(super) const MAGIC: u8 = 2;
const CRC_AT: usize = 17;
const SUMMED_FROM: usize = 21;

const COMPRESSION: i16 = 0b111;
pub(super) const LOG_APPEND_TIME: i16 = 1 << 3;
pub(super) const TRANSACTIONAL: i16 = 1 << 4;
pub(super) const CONTROL: i16 = 1 << 5;

/// A batch's header, decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub base_offset: Offset,
    /// The size of the whole batch, including this header.
    pub size_bytes: usize,
    pub leader_epoch: i32,
    pub crc: u32,
    pub attributes: i16,
    pub last_offset_delta: i32,
    pub base_timestamp_ms: i64,
    pub max_timestamp_ms: i64,
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl Header {
    /// Decodes the header at the front of `bytes`. The records need not be there.
    pub fn parse(bytes: &[u8]) -> Result<Header, BatchError> {
        if let Some(&magic) = bytes.get(16).filter(|&&magic| magic != MAGIC) {
            return Err(BatchError::Magic(magic));
        }
        let mut fields = bytes.get(..HEADER_BYTES).ok_or(BatchError::Short)?;
        let base_offset = Offset(fields.get_i64());
        let size_bytes = usize::try_from(fields.get_i32()).map_or(0, |length| length + 12);
        if size_bytes < HEADER_BYTES {
            return Err(BatchError::Short);
        }
        let leader_epoch = fields.get_i32();
        fields.advance(1);
        Ok(Header {
            base_offset,
            size_bytes,
            leader_epoch,
            crc: fields.get_u32(),
            attributes: fields.get_i16(),
            last_offset_delta: fields.get_i32(),
            base_timestamp_ms: fields.get_i64(),
            max_timestamp_ms: fields.get_i64(),
            producer_id: fields.get_i64(),
            producer_epoch: fields.get_i16(),
            base_sequence: fields.get_i32(),
            record_count: fields.get_i32(),
        })
    }

    /// The offset after this batch's last.
    pub fn next_offset(&self) -> Offset {
        self.base_offset + (i64::from(self.last_offset_delta) + 1)
    }

    pub fn compression(&self) -> Result<Compression, InvalidBatch> {
        Compression::from_id(self.attributes & COMPRESSION)
    }

    pub(super) fn compressed_with(self, compression: Compression) -> Header {
        Header { attributes: self.attributes & !COMPRESSION | compression as i16, ..self }
    }

    /// Whether the broker's time, held as the largest timestamp, stands for every record's own.
    pub fn is_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    pub fn has_producer(&self) -> bool {
        self.producer_id >= 0
    }

    /// The last record's sequence number, or -1 if the batch has none. Sequences wrap at 2^31.
    pub fn last_sequence(&self) -> i32 {
        if self.base_sequence < 0 {
            return -1;
        }
        self.base_sequence.wrapping_add(self.last_offset_delta) & i32::MAX
    }

    /// Writes this header over the front of a whole batch, and gives both the right CRC.
    pub(super) fn seal(&mut self, batch: &mut [u8]) {
        let mut fields = &mut batch[..HEADER_BYTES];
        fields.put_slice(&stamp(self.base_offset, self.size_bytes, self.leader_epoch));
        fields.put_u8(MAGIC);
        fields.put_u32(0);
        fields.put_i16(self.attributes);
        fields.put_i32(self.last_offset_delta);
        fields.put_i64(self.base_timestamp_ms);
        fields.put_i64(self.max_timestamp_ms);
        fields.put_i64(self.producer_id);
        fields.put_i16(self.producer_epoch);
        fields.put_i32(self.base_sequence);
        fields.put_i32(self.record_count);
        reseal(batch);
        self.crc = (&batch[CRC_AT..]).get_u32();
    }
}

/// Recomputes the CRC of exactly one batch after a patch. Leaves alone bytes too few to hold a CRC.
pub fn reseal(batch: &mut [u8]) {
    if let Some((front, summed)) = batch.split_at_mut_checked(SUMMED_FROM) {
        front[CRC_AT..].copy_from_slice(&crc_fast::crc32_iscsi(summed).to_be_bytes());
    }
}

/// Checks that `bytes` start with a whole batch whose CRC is right.
pub fn verify(bytes: &[u8]) -> Result<Header, BatchError> {
    let header = Header::parse(bytes)?;
    let summed = bytes.get(SUMMED_FROM..header.size_bytes).ok_or(BatchError::Short)?;
    if crc_fast::crc32_iscsi(summed) != header.crc {
        return Err(BatchError::Checksum);
    }
    Ok(header)
}

/// The first 16 bytes of a batch that is given its place in a log. The CRC covers none of them.
pub fn stamp(base_offset: Offset, size_bytes: usize, leader_epoch: i32) -> [u8; 16] {
    let mut front = [0; 16];
    front[..8].copy_from_slice(&base_offset.0.to_be_bytes());
    front[8..12].copy_from_slice(&(size_bytes as u32 - 12).to_be_bytes());
    front[12..].copy_from_slice(&leader_epoch.to_be_bytes());
    front
}

/// Walks batches that lie end to end, without checking their CRCs. Ends after the first error.
pub struct Batches<'a>(pub &'a [u8]);

impl<'a> Iterator for Batches<'a> {
    type Item = Result<(Header, &'a [u8]), BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let bytes = std::mem::take(&mut self.0);
        (!bytes.is_empty()).then(|| {
            let header = Header::parse(bytes)?;
            let (batch, rest) =
                bytes.split_at_checked(header.size_bytes).ok_or(BatchError::Short)?;
            self.0 = rest;
            Ok((header, batch))
        })
    }
}
