//! Judges the copies of a topic by all that its clients were ever told. It does no I/O.
//!
//! A value is `PRODUCER.NUMBER`, perhaps with padding after a space. Each producer's numbers rise.

use std::collections::BTreeMap;

const FAULTS_SHOWN_MAX: usize = 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub partition: i32,
    pub offset: i64,
    pub value: String,
}

#[derive(Clone, Default)]
pub struct History {
    /// The records that each witness had acknowledged to it, or read.
    pub sightings: BTreeMap<String, Vec<Record>>,
    /// The values, in order of time, of numbers that may never fall, such as a group's commit.
    pub marks: BTreeMap<String, Vec<i64>>,
}

/// One replica's account of a partition, or the bucket's, from offset 0.
#[derive(Clone)]
pub struct Holding {
    pub holder: String,
    pub partition: i32,
    pub records: Vec<Record>,
}

impl History {
    pub fn sight(&mut self, witness: &str, record: Record) {
        self.sightings.entry(witness.to_owned()).or_default().push(record);
    }

    pub fn mark(&mut self, name: &str, value: i64) {
        self.marks.entry(name.to_owned()).or_default().push(value);
    }

    pub fn latest(&self, name: &str) -> Option<i64> {
        self.marks.get(name)?.last().copied()
    }

    /// The holdings must have been read after the last of this history, and up to the same ends.
    #[track_caller]
    pub fn assert_agrees_with(&self, holdings: &[Holding]) {
        let faults = self.faults(holdings);
        let shown = faults[..faults.len().min(FAULTS_SHOWN_MAX)].join("\n");
        assert!(faults.is_empty(), "the checker found {} faults:\n{shown}", faults.len());
    }

    fn faults(&self, holdings: &[Holding]) -> Vec<String> {
        // The first holding of each partition stands for the log, and all else is held against it.
        let mut logs = BTreeMap::new();
        let mut faults = Vec::new();
        for holding in holdings {
            let log = *logs.entry(holding.partition).or_insert(holding);
            faults.extend(holding.gap().or_else(|| holding.departure_from(log)));
        }
        faults.extend(logs.values().filter_map(|log| log.disorder()));
        for (witness, records) in &self.sightings {
            let contradictions =
                records.iter().filter_map(|Record { partition, offset, value }| {
                    let held =
                        logs.get(partition).and_then(|log| log.records.get(*offset as usize));
                    let found = match held {
                        Some(held) if held.value == *value => return None,
                        Some(held) => format!("has two values: the log has {}", label(&held.value)),
                        None => "is lost".to_owned(),
                    };
                    let value = label(value);
                    Some(format!("{witness} saw {value} at {partition}@{offset}, which {found}"))
                });
            faults.extend(contradictions.take(3));
        }
        for (name, values) in &self.marks {
            let fall = values.windows(2).find(|pair| pair[1] < pair[0]);
            faults.extend(
                fall.map(|pair| format!("{name} went back from {} to {}", pair[0], pair[1])),
            );
        }
        faults
    }
}

impl Holding {
    fn gap(&self) -> Option<String> {
        let Holding { holder, partition, records } = self;
        let (due, record) = (0..).zip(records).find(|(due, record)| record.offset != *due)?;
        Some(format!("{holder} has offset {} where {partition}@{due} is due", record.offset))
    }

    fn departure_from(&self, log: &Holding) -> Option<String> {
        let length = self.records.len().max(log.records.len());
        let offset = (0..length).find(|&at| self.records.get(at) != log.records.get(at))?;
        let [ours, theirs] = [self, log].map(|Holding { holder, records, .. }| {
            let value = records.get(offset).map_or("nothing", |record| label(&record.value));
            format!("{holder} has {value}")
        });
        Some(format!("copies differ at {}@{offset}: {ours}, and {theirs}", self.partition))
    }

    fn disorder(&self) -> Option<String> {
        let mut latest = BTreeMap::new();
        self.records.iter().find_map(|Record { partition, offset, value }| {
            let numbered = label(value).split_once('.');
            let numbered = numbered.and_then(|(who, number)| Some((who, number.parse().ok()?)));
            let fault = match numbered {
                None => "was never written".to_owned(),
                Some((producer, number)) => match latest.insert(producer, number) {
                    Some::<u64>(before) if before >= number => {
                        format!("is a repeat or out of order, after {producer}.{before}")
                    }
                    _ => return None,
                },
            };
            Some(format!("{} at {partition}@{offset} {fault}", label(value)))
        })
    }
}

fn label(value: &str) -> &str {
    value.split_once(' ').map_or(value, |(label, _)| label)
}

mod tests {
    use super::*;

    const SOUND: &[&str] = &["a.0", "b.5", "a.1 padding", "a.2"];

    fn holding(holder: &str, values: &[&str]) -> Holding {
        let records = (0..).zip(values);
        let records = records.map(|(offset, value)| Record {
            partition: 0,
            offset,
            value: value.to_string(),
        });
        Holding { holder: holder.to_owned(), partition: 0, records: records.collect() }
    }

    fn seen(values: &[&str]) -> History {
        let mut history = History::default();
        holding("", values).records.into_iter().for_each(|record| history.sight("writer", record));
        history
    }

    #[test]
    fn a_sound_history_passes_with_a_record_that_was_never_acknowledged() {
        let mut history = seen(&SOUND[..3]);
        [1, 1, 4].into_iter().for_each(|value| history.mark("the commit", value));
        history.assert_agrees_with(&[holding("node 1", SOUND), holding("the bucket", SOUND)]);
    }

    #[test]
    #[should_panic = "writer saw a.2 at 0@3, which is lost"]
    fn a_lost_record_fails() {
        seen(SOUND).assert_agrees_with(&[holding("node 1", &SOUND[..3])]);
    }

    #[test]
    #[should_panic = "writer saw a.0 at 0@0, which is lost"]
    fn a_partition_that_nobody_holds_fails() {
        seen(SOUND).assert_agrees_with(&[]);
    }

    #[test]
    #[should_panic = "writer saw b.4 at 0@1, which has two values: the log has b.5"]
    fn an_offset_with_two_values_fails() {
        seen(&["a.0", "b.4"]).assert_agrees_with(&[holding("node 1", SOUND)]);
    }

    #[test]
    fn a_repeat_a_swap_or_a_foreign_record_fails() {
        for (values, fault) in [
            (["a.0", "b.0", "a.0"], "a.0 at 0@2 is a repeat or out of order, after a.0"),
            (["a.9", "a.11", "a.10"], "a.10 at 0@2 is a repeat or out of order, after a.11"),
            (["a.0", "noise", "a.1"], "noise at 0@1 was never written"),
        ] {
            assert_eq!(seen(&values).faults(&[holding("node 1", &values)]), [fault]);
        }
    }

    #[test]
    fn a_copy_that_differs_fails() {
        let mut holed = holding("the bucket", SOUND);
        holed.records.remove(1);
        for (copy, fault) in [
            (holed, "the bucket has offset 2 where 0@1 is due"),
            (
                holding("node 2", &["a.0", "b.6"]),
                "copies differ at 0@1: node 2 has b.6, and node 1 has b.5",
            ),
            (
                holding("node 2", &SOUND[..3]),
                "copies differ at 0@3: node 2 has nothing, and node 1 has a.2",
            ),
        ] {
            assert_eq!(seen(SOUND).faults(&[holding("node 1", SOUND), copy]), [fault]);
        }
    }

    #[test]
    #[should_panic = "the commit went back from 7 to 6"]
    fn a_commit_that_goes_back_fails() {
        let mut history = History::default();
        [5, 7, 6, 8].into_iter().for_each(|value| history.mark("the commit", value));
        history.assert_agrees_with(&[]);
    }
}
