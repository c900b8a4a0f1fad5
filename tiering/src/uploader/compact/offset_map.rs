//! The last offset of each key, in bounded memory.

use std::collections::HashMap;

use esker_types::Offset;

use super::key::{Key, KeyEntry, Version};

pub struct OffsetMap {
    keys_max: usize,
    last: HashMap<Key, Version>,
}

impl OffsetMap {
    pub fn new(keys_max: usize) -> OffsetMap {
        OffsetMap { keys_max, last: HashMap::new() }
    }

    /// Records the key's latest offset. Returns `false` if the key is new and the map is full.
    pub fn insert(&mut self, entry: KeyEntry) -> bool {
        if self.last.len() >= self.keys_max {
            return self.update(entry);
        }
        let last = self.last.entry(entry.key).or_default();
        *last = entry.version.max(*last);
        true
    }

    /// Records the key's latest offset if the map has the key, and returns whether it has.
    pub fn update(&mut self, entry: KeyEntry) -> bool {
        let Some(last) = self.last.get_mut(&entry.key) else { return false };
        *last = entry.version.max(*last);
        true
    }

    pub fn clear(&mut self) {
        self.last.clear();
    }

    pub fn is_superseded(&self, key: &Key, offset: Offset) -> bool {
        self.last.get(key).is_some_and(|last| last.offset() > offset)
    }

    /// In an order that differs from run to run.
    pub fn entries(&self) -> impl Iterator<Item = KeyEntry> {
        self.last.iter().map(|(&key, &version)| KeyEntry { key, version })
    }
}
