//! Decides whether a producer's bytes may enter a log.
//!
//! The checks run in Kafka's order, so that a batch with two faults gets the same error. There is
//! one difference. Records whose offset deltas do not count up from 0 are refused, where Kafka
//! stores them as they are or, if they are compressed, rewrites them.

use bytes::{Bytes, BytesMut};

use super::InvalidBatch::InvalidRecord;
use super::header::{LOG_APPEND_TIME, MAGIC};
use super::{
    BatchError, Compression, Header, InvalidBatch, InvalidRecords, Recompression, RecordFault,
    Records, verify,
};
use esker_types::Offset;

const NO_TIMESTAMP: i64 = -1;
/// The length of the shortest message of any magic.
const LENGTH_MIN: i32 = 14;

/// What a topic's configuration asks of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// `max.message.bytes`, which limits the batch both as it was sent and as it is stored.
    pub size_bytes_max: usize,
    pub inflated_bytes_max: usize,
    /// `max.decompressed.message.bytes`, which limits each record of a compressed batch.
    pub inflated_record_bytes_max: usize,
    /// `None` keeps the producer's codec.
    pub recompression: Option<Recompression>,
    /// Whether `message.timestamp.type` is `LogAppendTime`.
    pub log_append_time: bool,
    /// Whether the topic is compacted.
    pub needs_keys: bool,
    pub now_ms: i64,
    pub timestamp_before_ms_max: i64,
    pub timestamp_after_ms_max: i64,
}

impl Rules {
    /// How a batch with this header has to be recompressed, if at all.
    pub fn recompression_of(&self, sent: &Header) -> Option<Recompression> {
        self.recompression.filter(|wanted| sent.compression() != Ok(wanted.codec))
    }
}

/// Checks one partition's `records` from a Produce request, and returns the batch to store.
///
/// Its largest timestamp, its timestamp type and its CRC are right; its offset and leader epoch are
/// yet to be stamped. It is copied only if it is recompressed, or if it needs a patch and `records`
/// shares its buffer.
pub fn admit(mut records: Bytes, rules: &Rules) -> Result<(Header, Bytes), InvalidBatch> {
    records.truncate(only_batch(&records)?.len());
    if !records.starts_with(&[0; 8]) {
        return Err(InvalidRecord("a produced batch must have base offset 0"));
    }
    if records.len() > rules.size_bytes_max {
        let size_bytes_max = rules.size_bytes_max;
        return Err(InvalidBatch::TooLarge { size_bytes_max, inflated: false });
    }
    let sent = verify(&records)?;
    check_header(&sent, rules)?;
    let mut inflated = Records::open(&records, rules.inflated_bytes_max)?;
    let created_ms = check_records(&mut inflated, rules)?;

    let (attributes, max_timestamp_ms) = if rules.log_append_time {
        (sent.attributes | LOG_APPEND_TIME, rules.now_ms)
    } else {
        (sent.attributes & !LOG_APPEND_TIME, created_ms)
    };
    let mut header = Header { attributes, max_timestamp_ms, ..sent };
    if let Some(recompression) = rules.recompression_of(&sent) {
        // Readers refuse to decompress more than this, even if it arrived uncompressed.
        if inflated.bytes().len() > rules.inflated_bytes_max {
            let size_bytes_max = rules.inflated_bytes_max;
            return Err(InvalidBatch::TooLarge { size_bytes_max, inflated: true });
        }
        return recompression.apply(header, inflated.bytes(), rules.size_bytes_max);
    }
    drop(inflated);
    if header != sent {
        // This takes the buffer over where nothing else refers to it.
        let mut patched = BytesMut::from(records);
        header.seal(&mut patched);
        records = patched.freeze();
    }
    Ok((header, records))
}

/// Like Kafka, ignores trailing bytes that are too few to be a second batch.
fn only_batch(records: &[u8]) -> Result<&[u8], InvalidBatch> {
    let batch = whole_batch(records)?.ok_or(InvalidRecord("the records hold no whole batch"))?;
    if batch[16] != MAGIC {
        return Err(InvalidRecord("only batches with magic 2 may be produced"));
    }
    if whole_batch(&records[batch.len()..])?.is_some() {
        return Err(InvalidRecord("a request may hold only one batch for each partition"));
    }
    Ok(batch)
}

/// The batch of any magic at the front of `bytes`, if all of it is there.
fn whole_batch(bytes: &[u8]) -> Result<Option<&[u8]>, BatchError> {
    let Some(length) = bytes.get(8..).and_then(<[u8]>::first_chunk) else { return Ok(None) };
    match (i32::from_be_bytes(*length), bytes.get(16)) {
        (..LENGTH_MIN, _) => Err(BatchError::Short),
        (_, Some(&magic)) if magic > MAGIC => Err(BatchError::Magic(magic)),
        (length, _) => Ok(bytes.get(..12 + length as usize)),
    }
}

fn check_header(header: &Header, rules: &Rules) -> Result<(), InvalidBatch> {
    let reason = if header.record_count <= 0 {
        "the batch has no records"
    } else if header.last_offset_delta != header.record_count - 1 {
        "the batch's last offset delta does not agree with its number of records"
    } else if header.is_control() {
        "clients may not write control batches"
    } else if header.has_producer() && header.base_sequence < 0 {
        "the batch has a producer id and a negative sequence number"
    } else if header.is_log_append_time() && rules.log_append_time {
        return Err(InvalidBatch::StampedByProducer);
    } else {
        return Ok(());
    };
    Err(InvalidRecord(reason))
}

/// Returns the largest timestamp that the producer gave to a record.
fn check_records(records: &mut Records, rules: &Rules) -> Result<i64, InvalidBatch> {
    if records.bytes().len() > rules.inflated_record_bytes_max
        && records.header.compression() != Ok(Compression::None)
        && records.largest_record_bytes() > rules.inflated_record_bytes_max
    {
        return Err(InvalidRecord("a record is larger than max.decompressed.message.bytes"));
    }
    // The records' own timestamps are the ones that consumers will see, whatever the flag says.
    records.header.attributes &= !LOG_APPEND_TIME;
    let earliest_ms = rules.now_ms.saturating_sub(rules.timestamp_before_ms_max);
    let latest_ms = rules.now_ms.saturating_add(rules.timestamp_after_ms_max);

    let (mut largest_ms, mut invalid) = (NO_TIMESTAMP, InvalidRecords::default());
    for (record, index) in records.iter().zip(0_i32..) {
        let record = record?;
        if record.offset != Offset(index.into()) {
            return Err(InvalidRecord("the records' offset deltas do not count up from 0"));
        }
        let timestamp_ms = record.timestamp_ms;
        largest_ms = largest_ms.max(timestamp_ms);
        if rules.needs_keys && record.key.is_none() {
            invalid.push(index, RecordFault::NoKey);
        } else if !(earliest_ms..=latest_ms).contains(&timestamp_ms)
            && timestamp_ms != NO_TIMESTAMP
            && !rules.log_append_time
        {
            invalid.push(index, RecordFault::Timestamp { timestamp_ms, earliest_ms, latest_ms });
        }
    }
    if invalid.count == 0 { Ok(largest_ms) } else { Err(InvalidBatch::Records(invalid)) }
}
