//! Transactions over two partitions and a group's offset, as their producers and readers saw them.

use std::collections::{BTreeMap, BTreeSet};

use esker_client::Fetched;

use crate::rare::Rare;
use crate::trace::reach;

pub const TOPIC: &str = "books";
pub const PARTITIONS: [i32; 2] = [0, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionState {
    /// No commit has been requested.
    Open,
    /// Its commit was sent, and has not been answered.
    CommitSent,
    Committed,
    Aborted,
}

#[derive(Clone, Debug)]
struct Transaction {
    writer: usize,
    state: TransactionState,
    /// The partitions and offsets of its acknowledged records.
    records: BTreeSet<(i32, i64)>,
    has_offset: bool,
}

/// A transaction's number is the value of its records, and the offset that it commits.
#[derive(Clone, Default)]
pub struct Transactions {
    transactions: Vec<Transaction>,
    read: BTreeMap<(i32, i64), usize>,
    /// After a restore: the committed records that the restored cluster has shown.
    pub restored: Option<BTreeSet<(i32, i64)>>,
    /// The restore is given disks that it can tell to have every acknowledged write.
    pub has_complete_disks: bool,
}

impl Transactions {
    pub fn begin(&mut self, writer: usize) -> usize {
        let records = BTreeSet::new();
        self.transactions.push(Transaction {
            writer,
            state: TransactionState::Open,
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

    pub fn decide(&mut self, number: usize, state: TransactionState) {
        let known = &mut self.transactions[number].state;
        let follows = match (*known, state) {
            (
                TransactionState::Committed | TransactionState::Aborted,
                TransactionState::CommitSent,
            ) => return,
            (TransactionState::Open, _) => state != TransactionState::Committed,
            (TransactionState::CommitSent, _) => true,
            (TransactionState::Committed | TransactionState::Aborted, _) => state == *known,
        };
        assert!(follows, "transaction {number} was {known:?}, and is {state:?}");
        *known = state;
    }

    /// Every record that a `read_committed` consumer receives must be from a finished transaction.
    pub fn fetched(&mut self, fetched: &Fetched) {
        let shown = fetched.records().expect("a batch is malformed");
        let everything = Fetched { aborted: BTreeSet::new(), ..fetched.clone() }.records();
        for (offset, record) in everything.expect("a batch is malformed") {
            let number = str::from_utf8(record.value.as_deref().unwrap_or_default());
            let number = number.ok().and_then(|it| it.parse().ok()).expect("nobody sent a record");
            self.read.insert((fetched.partition, offset), number);
            if shown.iter().any(|(at, _)| *at == offset) {
                self.decide(number, TransactionState::Committed);
                self.restored.iter_mut().for_each(|it| _ = it.insert((fetched.partition, offset)));
            } else if self.restored.is_none() {
                reach(Rare::AbortHidden);
                self.decide(number, TransactionState::Aborted);
            }
        }
    }

    /// A restore may lose a transaction that had committed, but only all of it, and only with all later
    /// ones of its writer. With `keeps_all` or complete disks it may lose none. `end` is that of the
    /// first partition, to which it moves a higher offset back.
    pub fn conclude_restored(&self, offsets: &[i64], end: i64, keeps_all: bool) {
        let shown = self.restored.as_ref().expect("there was a restore");
        let (mut last_offsets, mut first_lost) = (vec![-1; offsets.len()], BTreeMap::new());
        for (number, it) in self.transactions.iter().enumerate() {
            let found = shown.iter().filter(|place| self.read[place] == number).copied();
            let found = BTreeSet::from_iter(found);
            if found.is_empty() {
                if it.state == TransactionState::Committed {
                    assert!(!keeps_all, "transaction {number} is lost, though it was published");
                    assert!(
                        !self.has_complete_disks,
                        "transaction {number} is lost, though the disks have all of it"
                    );
                    first_lost.entry(it.writer).or_insert(number);
                }
                continue;
            }
            assert!(
                found == it.records,
                "transaction {number} is torn: {found:?} of {:?}",
                it.records
            );
            let earlier = first_lost.get(&it.writer);
            assert!(
                earlier.is_none(),
                "transaction {number} stands, and {earlier:?} before it is lost"
            );
            if it.has_offset {
                last_offsets[it.writer] = number as i64;
            }
        }
        for (writer, (offset, last)) in offsets.iter().zip(last_offsets).enumerate() {
            // Each writer's open transaction has been aborted since, which has moved the end.
            let lowest = last.min(end - offsets.len() as i64);
            let is_right = (lowest..=last).contains(offset) && (last < 0 || *offset >= 0);
            assert!(
                is_right,
                "writer {writer} has offset {offset}, and its last one that stands is {last}"
            );
        }
    }

    /// Runs the final checks, once every partition has been read. `offsets` are the committed
    /// offsets of the writers' groups.
    pub fn conclude(&self, offsets: &[i64]) {
        let mut written = BTreeMap::<usize, BTreeSet<_>>::new();
        self.read
            .iter()
            .for_each(|(place, number)| _ = written.entry(*number).or_default().insert(*place));
        for (number, it) in self.transactions.iter().enumerate() {
            let found = written.remove(&number).unwrap_or_default();
            let is_whole = found == it.records
                || (it.state != TransactionState::Committed && found.is_superset(&it.records));
            assert!(is_whole, "transaction {number} wrote {:?}, and has {found:?}", it.records);
        }
        for (writer, offset) in offsets.iter().enumerate() {
            let counts = |it: &Transaction| {
                it.writer == writer && it.has_offset && it.state == TransactionState::Committed
            };
            let last = self.transactions.iter().rposition(counts).map_or(-1, |it| it as i64);
            assert!(*offset == last, "writer {writer} committed offset {last}, and has {offset}");
        }
    }
}
