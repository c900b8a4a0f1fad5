//! Where each leader epoch began. An epoch is a Raft term.

use esker_types::Offset;
use serde::{Deserialize, Serialize};

/// Past this many epochs, the oldest is forgotten. A consumer that asks about a forgotten epoch is
/// told where the next known epoch began, which is never before the forgotten epoch's true end.
const EPOCHS_MAX: usize = 1024;

/// The epochs that hold records, and the current one, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Epochs(Vec<(i32, Offset)>);

impl Epochs {
    /// Notes that the log is in `epoch` at `offset`.
    pub fn observe(&mut self, epoch: i32, offset: Offset) {
        if self.0.last().is_some_and(|&(last, _)| last >= epoch) {
            return;
        }
        self.0.pop_if(|(_, start)| *start == offset);
        if self.0.len() == EPOCHS_MAX {
            self.0.remove(0);
        }
        self.0.push((epoch, offset));
    }

    /// The history of a log that ends at `end`.
    pub fn until(&self, end: Offset) -> Epochs {
        Epochs(self.0[..self.0.partition_point(|&(_, start)| start <= end)].to_vec())
    }

    /// The epoch that wrote `offset`.
    pub fn at(&self, offset: Offset) -> Option<i32> {
        self.0[..self.0.partition_point(|&(_, start)| start <= offset)]
            .last()
            .map(|&(epoch, _)| epoch)
    }

    /// The last known epoch up to `epoch`, and the offset after it, as OffsetForLeaderEpoch wants.
    pub fn end_of(&self, epoch: i32, log_end: Offset) -> Option<(i32, Offset)> {
        let (before, after) = self.0.split_at(self.0.partition_point(|&(known, _)| known <= epoch));
        let known = before.last().map_or(epoch, |&(known, _)| known);
        match after.first() {
            _ if epoch < 0 => None,
            Some(&(_, next_start)) => Some((known, next_start)),
            None => (known == epoch).then_some((epoch, log_end)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_ends_where_the_next_began() {
        let mut epochs = Epochs::default();
        for (epoch, offset) in [(2, 0), (2, 5), (4, 10), (5, 10), (7, 20)] {
            epochs.observe(epoch, Offset(offset));
        }
        let ends = [-1, 1, 2, 4, 5, 7, 8].map(|epoch| epochs.end_of(epoch, Offset(25)));
        let end = |epoch, offset| Some((epoch, Offset(offset)));
        assert_eq!(ends, [None, end(1, 0), end(2, 10), end(2, 10), end(5, 20), end(7, 25), None]);
        assert_eq!(
            [9, 10, 25].map(|offset| epochs.at(Offset(offset))),
            [Some(2), Some(5), Some(7)]
        );
    }
}
