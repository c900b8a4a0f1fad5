//! Batches, names and settings that a broker must refuse, with Apache Kafka's answer to each.

use bytes::Bytes;
use esker_segment::batch::{Builder, Compression, HEADER_BYTES, reseal};
use kafka_protocol::ResponseError::{
    self, CorruptMessage, InvalidRecord, InvalidTimestamp, MessageTooLarge,
};

use crate::log::{Entry, LONG_AGO_MS, batch};

const LENGTH_AT: usize = 8;
const MAGIC_AT: usize = 16;
const ATTRIBUTES_AT: usize = 21;
const LAST_OFFSET_DELTA_AT: usize = 23;
const RECORD_COUNT_AT: usize = 57;

fn three_record_batch(builder: Builder, timestamp_ms: i64, size_bytes: usize) -> Bytes {
    batch(builder, &vec![Entry { timestamp_ms, value: vec![b'x'; size_bytes] }; 3])
}

pub fn valid_batch(codec: Compression) -> Bytes {
    three_record_batch(Builder::new().compression(codec), LONG_AGO_MS, 10)
}

/// A batch with some bytes overwritten, and its CRC recomputed to match.
pub fn patched(codec: Compression, patches: &[(usize, &[u8])]) -> Bytes {
    let mut batch = valid_batch(codec).to_vec();
    for (at, bytes) in patches {
        batch[*at..][..bytes.len()].copy_from_slice(bytes);
    }
    reseal(&mut batch);
    batch.into()
}

pub fn batches() -> Vec<(&'static str, Bytes, ResponseError)> {
    let valid = valid_batch(Compression::None);
    let patched_uncompressed = |at, bytes: &[u8]| patched(Compression::None, &[(at, bytes)]);
    let with_record_count = |codec, count: i32| {
        let (last, count) = ((count - 1).to_be_bytes(), count.to_be_bytes());
        patched(codec, &[(LAST_OFFSET_DELTA_AT, &last), (RECORD_COUNT_AT, &count)])
    };
    let mut flipped = valid.to_vec();
    flipped[HEADER_BYTES + 8] ^= 1;
    let unsequenced = three_record_batch(Builder::new().producer(7, 0, -1), LONG_AGO_MS, 10);
    vec![
        ("a wrong CRC", flipped.into(), CorruptMessage),
        ("no batch", Bytes::new(), InvalidRecord),
        ("half a batch", valid.slice(..valid.len() - 20), InvalidRecord),
        ("two batches", [&valid[..], &valid].concat().into(), InvalidRecord),
        (
            "a negative length",
            patched_uncompressed(LENGTH_AT, &(-1i32).to_be_bytes()),
            CorruptMessage,
        ),
        ("an old magic", patched_uncompressed(MAGIC_AT, &[1]), InvalidRecord),
        ("an unknown magic", patched_uncompressed(MAGIC_AT, &[9]), CorruptMessage),
        ("a control batch", patched_uncompressed(ATTRIBUTES_AT, &[0, 0x20]), InvalidRecord),
        (
            "a false last offset",
            patched_uncompressed(LAST_OFFSET_DELTA_AT, &9i32.to_be_bytes()),
            InvalidRecord,
        ),
        ("no records", with_record_count(Compression::None, 0), InvalidRecord),
        (
            "fewer records than declared",
            with_record_count(Compression::None, i32::MAX),
            InvalidRecord,
        ),
        ("more records than declared", with_record_count(Compression::None, 2), InvalidRecord),
        ("more gzip records than declared", with_record_count(Compression::Gzip, 2), InvalidRecord),
        ("a false record length", patched_uncompressed(HEADER_BYTES, &[0x7e]), InvalidRecord),
        ("a producer without a sequence", unsequenced, InvalidRecord),
        (
            "a time far ahead",
            three_record_batch(Builder::new(), 4 * LONG_AGO_MS, 10),
            InvalidTimestamp,
        ),
        (
            "an oversized batch",
            three_record_batch(Builder::new(), LONG_AGO_MS, 360_000),
            MessageTooLarge,
        ),
    ]
}

pub fn topic_names() -> Vec<String> {
    let names = ["", ".", "..", "../escape", "a/b", "two words", "nul\0", "räksmörgås", "<b>"];
    names.into_iter().map(str::to_owned).chain(["x".repeat(250)]).collect()
}

pub const SETTINGS: [(&str, &str); 10] = [
    ("retention.mss", "1000"),
    ("retention.ms", "soon"),
    ("retention.ms", "-2"),
    ("retention.bytes", "99999999999999999999"),
    ("segment.bytes", "1000"),
    ("max.message.bytes", "-1"),
    ("cleanup.policy", "shred"),
    ("min.cleanable.dirty.ratio", "1.5"),
    ("message.timestamp.type", "Whenever"),
    ("remote.storage.enable", "maybe"),
];
