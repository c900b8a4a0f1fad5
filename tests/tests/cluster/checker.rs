//! Checks the copies of a topic against every response that its clients received. The checker does
//! no I/O.
//!
//! A value is `PRODUCER.NUMBER`, perhaps with padding after a space. Each producer's numbers rise.

use std::collections::BTreeMap;
use std::fmt;

use esker_history::{PartitionHistory, Write};

const VIOLATIONS_SHOWN_MAX: usize = 20;
const VIOLATIONS_PER_CLIENT_MAX: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub value: String,
}

#[derive(Clone, Default)]
pub struct History {
    /// For each client, the records that were acknowledged to it or that it read.
    observed: BTreeMap<String, Vec<Record>>,
    /// The values, in order of time, of numbers that may never fall, such as a group's commit.
    counters: BTreeMap<String, Vec<i64>>,
}

/// One replica's copy of a partition, or the bucket's, from offset 0.
#[derive(Clone)]
pub struct PartitionCopy {
    pub source: String,
    pub partition: i32,
    pub records: Vec<Record>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Value<'a> {
    producer: &'a str,
    number: u64,
    text: &'a str,
}

impl Write for Value<'_> {
    fn has_same_producer(&self, other: &Self) -> bool {
        self.producer == other.producer
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(label(self.text))
    }
}

impl History {
    pub fn observe(&mut self, client: &str, record: Record) {
        self.observed.entry(client.to_owned()).or_default().push(record);
    }

    pub fn observe_counter(&mut self, name: &str, value: i64) {
        self.counters.entry(name.to_owned()).or_default().push(value);
    }

    pub fn latest(&self, name: &str) -> Option<i64> {
        self.counters.get(name)?.last().copied()
    }

    /// The copies must have been read after the last observation in this history, and up to the
    /// same ends.
    #[track_caller]
    pub fn assert_agrees_with(&self, copies: &[PartitionCopy]) {
        let violations = self.violations(copies);
        let shown = violations[..violations.len().min(VIOLATIONS_SHOWN_MAX)].join("\n");
        assert!(
            violations.is_empty(),
            "the checker found {} violations:\n{shown}",
            violations.len()
        );
    }

    fn violations(&self, copies: &[PartitionCopy]) -> Vec<String> {
        // The first copy of each partition is the reference, and everything else is compared with
        // it.
        let mut logs = BTreeMap::new();
        let mut violations = Vec::new();
        for copy in copies {
            let log = *logs.entry(copy.partition).or_insert(copy);
            violations.extend(copy.gap().or_else(|| copy.difference_from(log)));
        }
        let mut histories = BTreeMap::new();
        for log in logs.values() {
            violations.extend(
                log.records.iter().find_map(|record| observe(&mut histories, record).err()),
            );
        }
        for (client, records) in &self.observed {
            let contradictions = records.iter().filter_map(|record| {
                let end = logs.get(&record.partition).map_or(0, |log| log.records.len() as i64);
                let violation = match record.offset < end {
                    true => observe(&mut histories, record).err()?,
                    false => format!("{record} is lost"),
                };
                Some(format!("as {client} saw it, {violation}"))
            });
            violations.extend(contradictions.take(VIOLATIONS_PER_CLIENT_MAX));
        }
        for (name, values) in &self.counters {
            let decrease = values.windows(2).find(|pair| pair[1] < pair[0]);
            violations.extend(
                decrease.map(|pair| format!("{name} went back from {} to {}", pair[0], pair[1])),
            );
        }
        violations
    }
}

fn observe<'a>(
    histories: &mut BTreeMap<i32, PartitionHistory<Value<'a>>>,
    record: &'a Record,
) -> Result<(), String> {
    let Record { partition, offset, value: text } = record;
    let value = label(text).split_once('.').and_then(|(producer, number)| {
        Some(Value { producer, number: number.parse().ok()?, text })
    });
    let value = value.ok_or_else(|| format!("{record} was never written"))?;
    let observed = histories.entry(*partition).or_default().observe(value, *offset..offset + 1);
    observed.map_err(|violation| format!("in partition {partition}, {violation}"))
}

impl fmt::Display for Record {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at {}@{}", label(&self.value), self.partition, self.offset)
    }
}

impl PartitionCopy {
    fn gap(&self) -> Option<String> {
        let PartitionCopy { source, partition, records } = self;
        let (expected, record) =
            (0..).zip(records).find(|(expected, record)| record.offset != *expected)?;
        Some(format!("{source} has offset {} where {partition}@{expected} is due", record.offset))
    }

    fn difference_from(&self, log: &PartitionCopy) -> Option<String> {
        let length = self.records.len().max(log.records.len());
        let offset = (0..length).find(|&at| self.records.get(at) != log.records.get(at))?;
        let [ours, theirs] = [self, log].map(|PartitionCopy { source, records, .. }| {
            let value = records.get(offset).map_or("nothing", |record| label(&record.value));
            format!("{source} has {value}")
        });
        Some(format!("copies differ at {}@{offset}: {ours}, and {theirs}", self.partition))
    }
}

fn label(value: &str) -> &str {
    value.split_once(' ').map_or(value, |(label, _)| label)
}

mod tests {
    use super::*;

    const VALID: &[&str] = &["a.0", "b.5", "a.1 padding", "a.2"];

    fn copy_of(source: &str, values: &[&str]) -> PartitionCopy {
        let records = (0..).zip(values);
        let records = records.map(|(offset, value)| Record {
            partition: 0,
            offset,
            value: value.to_string(),
        });
        PartitionCopy { source: source.to_owned(), partition: 0, records: records.collect() }
    }

    fn seen(values: &[&str]) -> History {
        let mut history = History::default();
        copy_of("", values)
            .records
            .into_iter()
            .for_each(|record| history.observe("writer", record));
        history
    }

    #[test]
    fn a_valid_history_passes_with_a_record_that_was_never_acknowledged() {
        let mut history = seen(&VALID[..3]);
        [1, 1, 4].into_iter().for_each(|value| history.observe_counter("the commit", value));
        history.assert_agrees_with(&[copy_of("node 1", VALID), copy_of("the bucket", VALID)]);
    }

    #[test]
    #[should_panic = "as writer saw it, a.2 at 0@3 is lost"]
    fn a_lost_record_fails() {
        seen(VALID).assert_agrees_with(&[copy_of("node 1", &VALID[..3])]);
    }

    #[test]
    #[should_panic = "as writer saw it, a.0 at 0@0 is lost"]
    fn a_partition_that_nobody_holds_fails() {
        seen(VALID).assert_agrees_with(&[]);
    }

    #[test]
    #[should_panic = "as writer saw it, in partition 0, b.4 has replaced b.5 at offset 1"]
    fn an_offset_with_two_values_fails() {
        seen(&["a.0", "b.4"]).assert_agrees_with(&[copy_of("node 1", VALID)]);
    }

    #[test]
    fn a_repeat_a_swap_or_a_foreign_record_fails() {
        for (values, violation) in [
            (["a.0", "b.0", "a.0"], "in partition 0, a.0 is at offset 0 and at 2"),
            (["a.9", "a.11", "a.10"], "in partition 0, a.10 and a.11 have changed places"),
            (["a.0", "noise", "a.1"], "noise at 0@1 was never written"),
        ] {
            assert_eq!(History::default().violations(&[copy_of("node 1", &values)]), [violation]);
        }
    }

    #[test]
    fn a_copy_that_differs_fails() {
        let mut with_gap = copy_of("the bucket", VALID);
        with_gap.records.remove(1);
        for (copy, violation) in [
            (with_gap, "the bucket has offset 2 where 0@1 is due"),
            (
                copy_of("node 2", &["a.0", "b.6"]),
                "copies differ at 0@1: node 2 has b.6, and node 1 has b.5",
            ),
            (
                copy_of("node 2", &VALID[..3]),
                "copies differ at 0@3: node 2 has nothing, and node 1 has a.2",
            ),
        ] {
            assert_eq!(seen(VALID).violations(&[copy_of("node 1", VALID), copy]), [violation]);
        }
    }

    #[test]
    #[should_panic = "the commit went back from 7 to 6"]
    fn a_commit_that_goes_back_fails() {
        let mut history = History::default();
        [5, 7, 6, 8].into_iter().for_each(|value| history.observe_counter("the commit", value));
        history.assert_agrees_with(&[]);
    }
}
