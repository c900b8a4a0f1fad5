//! A record that owns its bytes, and the partition that its key belongs in.

use bytes::Bytes;
use esker_segment::batch::Builder;

/// A cluster hands out producer ids from 0 up. The ids from this one on are hashes of loaded files.
pub const LOAD_IDS_FROM: i64 = 1 << 61;
/// The producer ids from this one on are hashes of the ids of HTTP messages.
pub const MESSAGE_IDS_FROM: i64 = 1 << 62;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub timestamp_ms: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<(Bytes, Option<Bytes>)>,
}

impl Record {
    pub fn add_to(&self, batch: &mut Builder) {
        let headers: Vec<_> =
            self.headers.iter().map(|(key, value)| (&key[..], value.as_deref())).collect();
        batch.push(self.timestamp_ms, self.key.as_deref(), self.value.as_deref(), &headers);
    }

    /// The size of the key, the value and the headers.
    pub fn size_bytes(&self) -> usize {
        let headers = self.headers.iter().flat_map(|(key, value)| value.iter().chain([key]));
        headers.chain(&self.key).chain(&self.value).map(Bytes::len).sum()
    }
}

impl From<esker_segment::batch::Record<'_>> for Record {
    fn from(record: esker_segment::batch::Record<'_>) -> Record {
        let own = Bytes::copy_from_slice;
        Record {
            timestamp_ms: record.timestamp_ms,
            key: record.key.map(own),
            value: record.value.map(own),
            headers: record.headers.map(|(key, value)| (own(key), value.map(own))).collect(),
        }
    }
}

/// Where Java's producer would put `key`.
pub fn partition_of(key: &[u8], partitions: usize) -> usize {
    (murmur2(key) & 0x7fff_ffff) as usize % partitions
}

fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    let scale = |word: u32| word.wrapping_mul(0x5bd1_e995);
    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, |hash, &word| {
        let word = scale(u32::from_le_bytes(word));
        scale(hash) ^ scale(word ^ (word >> 24))
    });
    if !tail.is_empty() {
        hash = scale(hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)));
    }
    hash = scale(hash ^ (hash >> 13));
    hash ^ (hash >> 15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_as_java_does() {
        let hashes = ["21", "abc", "foobar"].map(|key| murmur2(key.as_bytes()) as i32);
        assert_eq!(hashes, [-973_932_308, 479_470_107, -790_332_482]);
    }
}
