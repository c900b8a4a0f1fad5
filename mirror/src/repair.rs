//! Finds the records that give a compacted copy the same value for every key as its source.
//!
//! While no mirror runs, the source can compact away a tombstone, or the marker that aborted a
//! transaction. The copy then keeps a value that the source no longer has.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use bytes::Bytes;
use esker_client::Record;

use crate::compare::{Copies, Ranges};
use crate::reader::Reader;

const KEYS_NAMED_MAX: usize = 10;
const KEY_BYTES_SHOWN_MAX: usize = 100;

impl Copies<'_> {
    pub async fn find_repairs(&self, keys: &BTreeSet<Bytes>, logs: Ranges) -> Result<Vec<Record>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let (source, target) = self.readers(logs.clone());
        let (originals, copies) = tokio::try_join!(
            last_values(source, keys, |record| record),
            last_values(target, keys, |record| value_hash(&record))
        )?;
        let (mut repairs, mut expired) = (Vec::new(), Vec::new());
        let source_start = self.map.target_position(logs.source.start);
        for (&key, (offset, _)) in copies.iter().filter(|(key, _)| !originals.contains_key(*key)) {
            match *offset < source_start {
                true => expired.push(key),
                false => repairs.push(tombstone(key)),
            }
        }
        let target_start = self.map.source_position(logs.target.start);
        for (key, (offset, original)) in originals {
            let is_wrong = match copies.get(key) {
                Some((_, hash)) => *hash != value_hash(&original),
                None => offset >= target_start,
            };
            repairs.extend(is_wrong.then_some(original));
        }
        self.report("the copy keeps these keys, which lie before the source's start", &expired);
        Ok(repairs)
    }

    /// Names the keys of repairs that have been written.
    pub fn report_repairs(&self, repairs: &[Record]) {
        let keys = |are_tombstones: bool| {
            let repairs = repairs.iter().filter(|it| it.value.is_none() == are_tombstones);
            Vec::from_iter(repairs.filter_map(|it| it.key.as_ref()))
        };
        self.report("wrote tombstones for these keys, which the source has deleted", &keys(true));
        self.report("wrote the source's values again for these keys, which differed", &keys(false));
    }

    fn report(&self, what: &str, keys: &[&Bytes]) {
        if keys.is_empty() {
            return;
        }
        let quoted = keys
            .iter()
            .take(KEYS_NAMED_MAX)
            .map(|key| format!("\"{}\"", key[..key.len().min(KEY_BYTES_SHOWN_MAX)].escape_ascii()));
        let mut list = quoted.collect::<Vec<_>>().join(", ");
        if keys.len() > KEYS_NAMED_MAX {
            list += &format!(" and {} more", keys.len() - KEYS_NAMED_MAX);
        }
        let sentence = format!("Partition {}-{}: {what}: {list}.", self.topic.name, self.partition);
        self.clusters.reporter.notice(sentence);
    }
}

/// The offset and the summary of the last record of each of `keys`, unless it is a tombstone.
async fn last_values<T>(
    mut reader: Reader,
    keys: &BTreeSet<Bytes>,
    summarize: impl Fn(Record) -> T,
) -> Result<BTreeMap<&Bytes, (i64, T)>> {
    let mut values = BTreeMap::new();
    while let Some((offset, record)) = reader.next().await? {
        let Some(key) = record.key.as_ref().and_then(|key| keys.get(key)) else { continue };
        match record.value {
            Some(_) => values.insert(key, (offset, summarize(record))),
            None => values.remove(key),
        };
    }
    Ok(values)
}

fn value_hash(record: &Record) -> u64 {
    let mut hasher = DefaultHasher::new();
    record.value.hash(&mut hasher);
    hasher.finish()
}

fn tombstone(key: &Bytes) -> Record {
    let timestamp_ms = jiff::Timestamp::now().as_millisecond();
    Record { timestamp_ms, key: Some(key.clone()), ..Record::default() }
}
