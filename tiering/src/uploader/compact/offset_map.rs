//! The last offset of each key, in bounded memory.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use esker_host::rig::scaled;
use esker_types::Offset;

/// A key is known by 128 bits of a salted hash, so no producer can make two of them collide.
pub struct OffsetMap {
    salt: u128,
    last: HashMap<[u64; 2], Offset>,
}

impl OffsetMap {
    pub fn new(salt: u128) -> OffsetMap {
        OffsetMap { salt, last: HashMap::new() }
    }

    /// Records the key's latest offset. Returns `false` if the key is new and the map is full.
    pub fn insert(&mut self, key: &[u8], offset: Offset) -> bool {
        let digest = self.digest(key);
        // 900,000 keys fill a table of 25 MiB.
        let has_room = self.last.len() < scaled(900_000, 3) || self.last.contains_key(&digest);
        if has_room {
            self.last.insert(digest, offset);
        }
        has_room
    }

    /// Records the key's latest offset, if the map has the key.
    pub fn update(&mut self, key: &[u8], offset: Offset) {
        self.last.entry(self.digest(key)).and_modify(|last| *last = offset);
    }

    pub fn clear(&mut self) {
        self.last.clear();
    }

    pub fn is_superseded(&self, key: &[u8], offset: Offset) -> bool {
        self.last.get(&self.digest(key)).is_some_and(|last| *last > offset)
    }

    fn digest(&self, key: &[u8]) -> [u64; 2] {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        [0_u8, 1].map(|half| hasher.hash_one((self.salt, half, key)))
    }
}
