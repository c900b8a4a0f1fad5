//! The records inside a batch.
//!
//! | Field | Encoding |
//! |---|---|
//! | length of the rest | varint |
//! | attributes, unused | 1 byte |
//! | timestamp, less the batch's base | varint |
//! | offset, less the batch's base | varint |
//! | key, then value | each a varint length (-1 for null) and its bytes |
//! | headers | a varint count, then keys and values as above |

use super::inflate::Inflated;
use super::varint::{take_int, take_long, take_nullable};
use super::{BatchError, HEADER_BYTES, Header, InvalidBatch};
use esker_types::Offset;

/// How far a stored batch may inflate. Admit none that inflates further, or searches fail on it.
pub const INFLATED_BYTES_MAX: usize = 256 << 20;

pub(super) const MALFORMED: InvalidBatch = InvalidBatch::InvalidRecord("a record is malformed");
const MISCOUNTED: InvalidBatch =
    InvalidBatch::InvalidRecord("the batch does not hold the number of records that it declares");

#[derive(Clone, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp_ms: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: RecordHeaders<'a>,
}

/// A record's header keys and values, in order, with repeated keys kept.
#[derive(Clone, Copy, Debug)]
pub struct RecordHeaders<'a>(&'a [u8]);

impl<'a> Iterator for RecordHeaders<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((take_nullable(&mut self.0)??, take_nullable(&mut self.0)?))
    }
}

/// One batch's records, inflated if they were compressed.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    pub(super) header: Header,
    stored: &'a [u8],
    inflated: Option<Inflated>,
}

impl<'a> Records<'a> {
    /// Opens the batch at the front of `batch`, without checking its CRC.
    pub fn open(batch: &'a [u8], inflated_bytes_max: usize) -> Result<Self, InvalidBatch> {
        let header = Header::parse(batch)?;
        let stored = batch.get(HEADER_BYTES..header.size_bytes).ok_or(BatchError::Short)?;
        let inflated = Inflated::new(header.compression()?, stored, inflated_bytes_max)?;
        Ok(Records { header, stored, inflated })
    }

    /// The records, end to end and not compressed.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        self.inflated.as_ref().map_or(self.stored, Inflated::bytes)
    }

    /// The size of the largest record, without its length field.
    pub(super) fn largest_record_bytes(&self) -> usize {
        let mut rest = self.bytes();
        std::iter::from_fn(|| take_nullable(&mut rest)?).map(<[u8]>::len).max().unwrap_or(0)
    }

    /// Ends after the first error.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Result<Record<'_>, InvalidBatch>> {
        let (mut rest, mut remaining) = (self.bytes(), self.header.record_count);
        std::iter::from_fn(move || {
            let error = match (remaining, rest.is_empty()) {
                (0, true) => return None,
                (1.., false) => match take_record(&mut rest, &self.header) {
                    Some(record) => {
                        remaining -= 1;
                        return Some(Ok(record));
                    }
                    None => MALFORMED,
                },
                _ => MISCOUNTED,
            };
            rest = &[];
            remaining = 0;
            Some(Err(error))
        })
    }
}

#[inline(always)]
pub(super) fn take_record<'a>(bytes: &mut &'a [u8], batch: &Header) -> Option<Record<'a>> {
    let fields = &mut take_nullable(bytes)??.get(1..)?;
    let created_ms = batch.base_timestamp_ms.wrapping_add(take_long(fields)?);
    let timestamp_ms = if batch.is_log_append_time() { batch.max_timestamp_ms } else { created_ms };
    let offset = batch.base_offset + i64::from(take_int(fields)?);
    let (key, value) = (take_nullable(fields)?, take_nullable(fields)?);
    let header_count = u32::try_from(take_int(fields)?).ok()?;
    let headers = RecordHeaders(fields);
    // Checked here, so that whoever reads the headers has no error to handle.
    let mut unchecked = headers;
    for _ in 0..header_count {
        unchecked.next()?;
    }
    unchecked.0.is_empty().then_some(Record { offset, timestamp_ms, key, value, headers })
}

/// The offset and timestamp of the first record from `from` on that is at least as late as asked.
pub fn first_at_or_after(
    batch: &[u8],
    timestamp_ms: i64,
    from: Offset,
) -> Result<Option<(Offset, i64)>, InvalidBatch> {
    for record in Records::open(batch, INFLATED_BYTES_MAX)?.iter() {
        let record = record?;
        if record.offset >= from && record.timestamp_ms >= timestamp_ms {
            return Ok(Some((record.offset, record.timestamp_ms)));
        }
    }
    Ok(None)
}

/// The offset and timestamp of the first record, from `from` on, that has the largest timestamp.
pub fn largest_timestamp(
    batch: &[u8],
    from: Offset,
) -> Result<Option<(Offset, i64)>, InvalidBatch> {
    let mut largest = None;
    for record in Records::open(batch, INFLATED_BYTES_MAX)?.iter() {
        let Record { offset, timestamp_ms, .. } = record?;
        if offset >= from && largest.is_none_or(|(_, largest_ms)| timestamp_ms > largest_ms) {
            largest = Some((offset, timestamp_ms));
        }
    }
    Ok(largest)
}
