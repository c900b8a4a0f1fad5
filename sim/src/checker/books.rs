//! Transactions over two partitions and a group's offset, as their producers and readers saw them.

use std::collections::{BTreeMap, BTreeSet};

use esker_client::Fetched;

use crate::rare::Rare;
use crate::trace::reach;

pub const TOPIC: &str = "books";
pub const PARTITIONS: [i32; 2] = [0, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Nobody has asked to commit it.
    Unasked,
    /// Its commit was sent, and has not been answered.
    Asked,
    Committed,
    Aborted,
}

#[derive(Clone, Debug)]
struct Transaction {
    writer: usize,
    fate: Fate,
    /// The partitions and offsets of its acknowledged records.
    records: BTreeSet<(i32, i64)>,
    has_offset: bool,
}

/// A transaction's number is the value of its records, and the offset that it commits.
#[derive(Clone, Default)]
pub struct Books {
    transactions: Vec<Transaction>,
    read: BTreeMap<(i32, i64), usize>,
    /// A restore may abort, or lose, any part of a transaction that had committed.
    pub is_restored: bool,
}

impl Books {
    pub fn begin(&mut self, writer: usize) -> usize {
        let records = BTreeSet::new();
        self.transactions.push(Transaction {
            writer,
            fate: Fate::Unasked,
            records,
            has_offset: false,
        });
        self.transactions.len() - 1
    }

    pub fn wrote(&mut self, number: usize, partition: i32, offset: i64) {
        self.transactions[number].records.insert((partition, offset));
    }

    pub fn staged(&mut self, number: usize) {
        self.transactions[number].has_offset = true;
    }

    pub fn decide(&mut self, number: usize, fate: Fate) {
        let known = &mut self.transactions[number].fate;
        let follows = match (*known, fate) {
            (Fate::Committed | Fate::Aborted, Fate::Asked) => return,
            (Fate::Unasked, _) => fate != Fate::Committed,
            (Fate::Asked, _) => true,
            (Fate::Committed | Fate::Aborted, _) => fate == *known,
        };
        assert!(follows, "transaction {number} was {known:?}, and is {fate:?}");
        *known = fate;
    }

    /// All that a consumer of committed records is sent belongs to transactions that have ended.
    pub fn fetched(&mut self, fetched: &Fetched) {
        let shown = fetched.records().expect("a batch is malformed");
        let everything = Fetched { aborted: BTreeSet::new(), ..fetched.clone() }.records();
        for (offset, record) in everything.expect("a batch is malformed") {
            let number = str::from_utf8(record.value.as_deref().unwrap_or_default());
            let number = number.ok().and_then(|it| it.parse().ok()).expect("nobody sent a record");
            self.read.insert((fetched.partition, offset), number);
            if shown.iter().any(|(at, _)| *at == offset) {
                self.decide(number, Fate::Committed);
            } else if !self.is_restored {
                reach(Rare::AbortHidden);
                self.decide(number, Fate::Aborted);
            }
        }
    }

    /// Once every partition has been read whole. `offsets` are those of the writers' groups.
    pub fn conclude(&self, offsets: &[i64]) {
        let mut written = BTreeMap::<usize, BTreeSet<_>>::new();
        self.read
            .iter()
            .for_each(|(place, number)| _ = written.entry(*number).or_default().insert(*place));
        for (number, it) in self.transactions.iter().enumerate() {
            let found = written.remove(&number).unwrap_or_default();
            let is_whole = found == it.records
                || (it.fate != Fate::Committed && found.is_superset(&it.records));
            assert!(is_whole, "transaction {number} wrote {:?}, and has {found:?}", it.records);
        }
        for (writer, offset) in offsets.iter().enumerate() {
            let counts = |it: &Transaction| {
                it.writer == writer && it.has_offset && it.fate == Fate::Committed
            };
            let last = self.transactions.iter().rposition(counts).map_or(-1, |it| it as i64);
            assert!(*offset == last, "writer {writer} committed offset {last}, and has {offset}");
        }
    }
}
