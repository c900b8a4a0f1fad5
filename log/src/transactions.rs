//! What a partition remembers of transactions: which are open, and which were aborted.
//!
//! An abort is kept here for as long as its marker is on the disk. From then on, it is in the
//! footer of the fragment that holds the marker.

mod chunks;

use std::collections::VecDeque;
use std::ops::Range;

use esker_segment::batch::{self, Header};
use esker_segment::{AbortedTransaction, OpenTransactions};
use esker_types::Offset;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transactions {
    open: OpenTransactions,
    /// Where the oldest open transaction began.
    oldest: Option<Offset>,
    /// In order of marker, each with the offset below which nothing was open after it.
    aborted: VecDeque<(AbortedTransaction, Offset)>,
    /// Aborts whose markers lie below this are forgotten.
    known_from: Offset,
}

impl Transactions {
    /// The state of a log that resumes at `offset`, with the transactions that are `open` there.
    pub fn resumed(open: OpenTransactions, offset: Offset) -> Transactions {
        Transactions { oldest: open.oldest(), open, aborted: VecDeque::new(), known_from: offset }
    }

    /// For a reader that knows only where the oldest open transaction began.
    pub fn with_oldest(oldest: Option<Offset>, offset: Offset) -> Transactions {
        Transactions { oldest, known_from: offset, ..Transactions::default() }
    }

    pub fn is_blank(&self) -> bool {
        self.open.is_empty() && self.aborted.is_empty() && self.known_from == Offset(0)
    }

    /// Notes a batch that has its place in the log.
    pub fn record(&mut self, header: &Header, bytes: &[u8]) {
        let Some(ended) = self.open.pass(header) else {
            if header.is_transactional() && !header.is_control() {
                self.oldest.get_or_insert(header.base_offset);
            }
            return;
        };
        if self.oldest == Some(ended.first_offset) {
            self.oldest = self.open.oldest();
        }
        if batch::is_abort(bytes) {
            let (producer_id, first_offset) = (header.producer_id, ended.first_offset);
            let aborted =
                AbortedTransaction { producer_id, first_offset, marker_offset: header.base_offset };
            self.aborted.push_back((aborted, self.oldest.unwrap_or(header.next_offset())));
        }
    }

    /// Notes that a commit marker has been replaced with an abort.
    pub fn add_abort(&mut self, aborted: AbortedTransaction) {
        let place =
            self.aborted.partition_point(|(it, _)| it.marker_offset < aborted.marker_offset);
        // What was stable after the abort before it was still stable after this one.
        let stable = place.checked_sub(1).map_or(Offset(0), |before| self.aborted[before].1);
        self.aborted.insert(place, (aborted, stable));
    }

    pub fn open(&self) -> &OpenTransactions {
        &self.open
    }

    /// Where the oldest open transaction began.
    pub fn oldest(&self) -> Option<Offset> {
        self.oldest
    }

    pub fn known_from(&self) -> Offset {
        self.known_from
    }

    /// The known aborted transactions that have a batch or their marker within `offsets`.
    pub fn aborted(&self, offsets: &Range<Offset>) -> Vec<AbortedTransaction> {
        let first = self.aborted.partition_point(|(it, _)| it.marker_offset < offsets.start);
        let last = self.aborted.partition_point(|(_, stable)| *stable < offsets.end);
        let near = self.aborted.range(first..(last + 1).clamp(first, self.aborted.len()));
        near.map(|(aborted, _)| *aborted).filter(|it| it.overlaps(offsets)).collect()
    }

    pub fn forget_before(&mut self, offset: Offset) {
        while let Some((aborted, _)) = self.aborted.pop_front_if(|it| it.0.marker_offset < offset) {
            self.known_from = aborted.marker_offset + 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use esker_segment::batch::{Builder, end_marker};
    use fastrand::Rng;

    use super::*;

    #[test]
    fn answers_as_a_scan_of_the_whole_log_would() {
        for seed in 0..100 {
            let (mut random, mut transactions) = (Rng::with_seed(seed), Transactions::default());
            let (mut open, mut aborted) = (BTreeMap::new(), Vec::new());
            for offset in (0..60).map(Offset) {
                let (producer_id, action) = (random.i64(0..4), random.u8(..6));
                let mut data = Builder::new().producer(producer_id, 0, 0);
                data.push(0, None, None, &[]);
                let bytes = match action {
                    0 => data.finish(),
                    1..4 => {
                        open.entry(producer_id).or_insert(offset);
                        data.transactional().finish()
                    }
                    _ => {
                        let ended = open.remove(&producer_id).filter(|_| action == 4);
                        aborted.extend(ended.map(|first_offset| AbortedTransaction {
                            producer_id,
                            first_offset,
                            marker_offset: offset,
                        }));
                        end_marker(producer_id, 0, action == 5, 0)
                    }
                };
                let header = Header { base_offset: offset, ..Header::parse(&bytes).unwrap() };
                transactions.record(&header, &bytes);
                assert_eq!(transactions.oldest(), open.values().min().copied(), "seed {seed}");
            }
            transactions.forget_before(Offset(random.i64(0..30)));
            for start in transactions.known_from().0..60 {
                let offsets = Offset(start)..Offset(random.i64(start + 1..=60));
                let expected = aborted.iter().copied().filter(|it| it.overlaps(&offsets));
                assert_eq!(transactions.aborted(&offsets), Vec::from_iter(expected), "seed {seed}");
            }
        }
    }
}
