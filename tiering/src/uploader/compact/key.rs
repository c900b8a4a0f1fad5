//! A record's key and offset, in a fixed size.

use aws_lc_rs::digest::{SHA256, digest};
use esker_segment::batch::Record;
use esker_types::Offset;

use super::runs::{Item, put_varint, take_varint};

const KEY_BYTES: usize = 23;
/// The length of a key that is known by its digest.
const DIGESTED: u8 = u8::MAX;

/// A key of up to 23 bytes is held as it is. A longer key is known by 184 bits of its SHA-256, so
/// nobody can find another key that would replace its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// Padded with zeros.
    bytes: [u8; KEY_BYTES],
    length: u8,
}

impl Key {
    pub fn of(key: &[u8]) -> Key {
        let mut bytes = [0; KEY_BYTES];
        if key.len() > KEY_BYTES {
            bytes.copy_from_slice(&digest(&SHA256, key).as_ref()[..KEY_BYTES]);
            return Key { bytes, length: DIGESTED };
        }
        bytes[..key.len()].copy_from_slice(key);
        Key { bytes, length: key.len() as u8 }
    }

    fn used_bytes(&self) -> usize {
        usize::from(self.length).min(KEY_BYTES)
    }
}

/// A record's offset, with a lowest bit that says whether the record is a tombstone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u64);

impl Version {
    pub fn offset(self) -> Offset {
        Offset((self.0 >> 1) as i64)
    }

    pub fn is_tombstone(self) -> bool {
        self.0 & 1 == 1
    }
}

/// Ordered by key, and then by offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyEntry {
    pub key: Key,
    pub version: Version,
}

impl KeyEntry {
    /// `None` if the record has no key.
    pub fn of(record: &Record) -> Option<KeyEntry> {
        let version = Version(((record.offset.0 as u64) << 1) | u64::from(record.value.is_none()));
        record.key.map(|key| KeyEntry { key: Key::of(key), version })
    }
}

/// One byte says how many bytes the key shares with the key before it, and one gives its length.
/// The rest of the key follows, and then the version as a varint.
impl Item for KeyEntry {
    fn encode(&self, previous: &KeyEntry, out: &mut Vec<u8>) {
        let used = &self.key.bytes[..self.key.used_bytes()];
        let pairs = used.iter().zip(&previous.key.bytes);
        let shared = pairs.take_while(|(own, other)| own == other).count();
        out.extend_from_slice(&[shared as u8, self.key.length]);
        out.extend_from_slice(&used[shared..]);
        put_varint(out, self.version.0);
    }

    fn decode(previous: &KeyEntry, bytes: &mut &[u8]) -> Option<KeyEntry> {
        let shared = usize::from(*bytes.split_off_first()?);
        let mut key = Key { bytes: [0; KEY_BYTES], length: *bytes.split_off_first()? };
        let used = key.used_bytes();
        let rest = bytes.split_off(..used.checked_sub(shared)?)?;
        key.bytes[..shared].copy_from_slice(&previous.key.bytes[..shared]);
        key.bytes[shared..used].copy_from_slice(rest);
        Some(KeyEntry { key, version: Version(take_varint(bytes)?) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_that_differ_only_in_length_or_in_their_last_byte_stay_apart() {
        let mut keys = Vec::from_iter((0..60).map(|length| vec![0_u8; length]));
        keys.extend((0..60).map(|length| [vec![0_u8; length], vec![1]].concat()));
        // A short key that spells the digest of a long one.
        keys.push(Key::of(&[0; 40]).bytes.to_vec());
        let entry = |key: &Vec<u8>| KeyEntry { key: Key::of(key), version: Version(u64::MAX) };
        let mut entries = Vec::from_iter(keys.iter().map(entry));
        entries.sort();
        for pair in entries.windows(2) {
            assert_ne!(pair[0].key, pair[1].key);
            let mut encoded = Vec::new();
            pair[1].encode(&pair[0], &mut encoded);
            assert_eq!(KeyEntry::decode(&pair[0], &mut &encoded[..]), Some(pair[1]));
        }
    }
}
