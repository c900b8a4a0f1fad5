//! One reader's view of the partition of `__consumer_offsets` that holds a group.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use esker_client::Record;

#[derive(Clone, Default)]
pub struct OffsetsTopic {
    /// The reader has seen every record below this offset that was there when it passed.
    pub next: i64,
    /// The group's position in the latest of its records.
    pub position: Option<i64>,
    seen: BTreeMap<i64, Record>,
}

impl OffsetsTopic {
    /// `records` are from a fetch at or below [`OffsetsTopic::next`].
    pub fn fetched(&mut self, group: usize, records: Vec<(i64, Record)>) {
        let name = group.to_string();
        let key_start = [&[0, 1, 0, name.len() as u8], name.as_bytes()].concat();
        for (offset, record) in records {
            if offset < self.next {
                let seen = self.seen.get(&offset);
                assert!(seen == Some(&record), "record {offset} of __consumer_offsets has changed");
                continue;
            }
            if record.key.as_ref().is_some_and(|key| key.starts_with(&key_start)) {
                self.position = record.value.as_ref().map(committed_offset);
            }
            self.next = offset + 1;
            self.seen.insert(offset, record);
        }
    }
}

fn committed_offset(value: &Bytes) -> i64 {
    value.slice(2..).get_i64()
}
