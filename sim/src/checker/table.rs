//! A compacted partition with one writer, whose records therefore have known offsets.

use std::collections::BTreeMap;

use esker_client::Fetched;

use crate::rare::Rare;
use crate::trace::reach;

pub const TOPIC: &str = "table";

/// Each key's last offset, as a consumer has it.
pub type Rows = BTreeMap<u8, i64>;

/// A record's key is one byte, and its value is its offset.
#[derive(Clone, Default)]
pub struct Table {
    /// Each offset's key, and whether it has a value. The last few may be on their way.
    pub written: Vec<(u8, bool)>,
    pub acknowledged: usize,
}

impl Table {
    /// Whatever a read passes over must be a tombstone, or have a later record of its key.
    pub fn fetched(&self, fetched: &Fetched, rows: &mut Rows) {
        let mut records = fetched.records().expect("a batch is malformed").into_iter().peekable();
        for offset in fetched.from..fetched.next {
            let (key, has_value) = self.written[offset as usize];
            let Some((_, record)) = records.next_if(|(at, _)| *at == offset) else {
                let is_replaced = self.written[offset as usize + 1..].iter().any(|it| it.0 == key);
                assert!(is_replaced || !has_value, "the last value of key {key} has gone");
                reach(if is_replaced { Rare::Compacted } else { Rare::TombstoneGone });
                continue;
            };
            let value = has_value.then(|| offset.to_string().into());
            assert!(
                (record.key, record.value) == (Some(vec![key].into()), value),
                "offset {offset} has changed"
            );
            match has_value {
                true => rows.insert(key, offset),
                false => rows.remove(&key),
            };
        }
    }

    /// `rows` are from a read of everything below `end`, in less than the tombstones' time.
    pub fn scanned(&self, rows: &Rows, end: i64) {
        for (key, offset) in rows {
            let later = &self.written[*offset as usize + 1..end as usize];
            let is_rewritten = self.written[end as usize..].iter().any(|it| it.0 == *key);
            assert!(
                is_rewritten || later.iter().all(|it| it.0 != *key),
                "key {key} is back at {offset}"
            );
        }
    }
}
