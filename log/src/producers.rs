//! A partition's idempotent producer state, which tells a new batch from a retry.
//!
//! | The batch, against its producer's newest | Result |
//! |---|---|
//! | an older epoch | fenced |
//! | a newer epoch | next if it starts at sequence 0, or else out of order |
//! | the first and last sequence of one of the last five batches | a repeat |
//! | the following sequence, which wraps at 2^31 | next |
//! | anything else | out of order |
//!
//! A producer that is unknown, or forgotten, may start anywhere. A transaction's marker has no
//! sequence and is never refused, but it can raise the epoch.

use std::collections::{BTreeMap, BTreeSet};

use esker_segment::batch::Header;
use esker_types::Offset;
use serde::{Deserialize, Serialize};

/// An idempotent client keeps no more requests than this in flight.
const BATCHES_MAX: usize = 5;

/// Where a batch stands among its producer's batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequence {
    Next,
    /// It is in the log already, at this offset and with this largest timestamp.
    Repeat {
        base_offset: Offset,
        timestamp_ms: i64,
    },
    OutOfOrder,
    Fenced,
    /// The partition could not remember the batch, and so would not recognize a retry.
    NoRoom,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Batch {
    base_sequence: i32,
    last_sequence: i32,
    base_offset: Offset,
    timestamp_ms: i64,
}

/// One producer's latest batches in one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    epoch: i16,
    /// By the broker's clock, so that a producer of old records does not expire early.
    written_ms: i64,
    /// Oldest first, and all of this epoch.
    batches: Vec<Batch>,
}

impl Producer {
    /// The producer of `header`, whose base offset is stamped, with that batch recorded.
    pub fn new(header: &Header, now_ms: i64) -> Producer {
        let batches = Vec::with_capacity(BATCHES_MAX);
        let mut producer = Producer { epoch: header.producer_epoch, written_ms: now_ms, batches };
        producer.record(header, now_ms);
        producer
    }

    /// Notes a batch that has its place in the log.
    pub fn record(&mut self, header: &Header, now_ms: i64) {
        self.written_ms = now_ms;
        if header.is_control() {
            if header.producer_epoch > self.epoch {
                self.epoch = header.producer_epoch;
                self.batches.clear();
            }
            return;
        }
        let kept = if header.producer_epoch == self.epoch { BATCHES_MAX - 1 } else { 0 };
        self.batches.drain(..self.batches.len().saturating_sub(kept));
        self.batches.push(Batch {
            base_sequence: header.base_sequence,
            last_sequence: header.last_sequence(),
            base_offset: header.base_offset,
            timestamp_ms: header.max_timestamp_ms,
        });
        self.epoch = header.producer_epoch;
    }

    pub fn check(&self, header: &Header) -> Sequence {
        if header.is_control() {
            return Sequence::Next;
        }
        if header.producer_epoch < self.epoch {
            return Sequence::Fenced;
        }
        let batches = if header.producer_epoch == self.epoch { &self.batches[..] } else { &[] };
        let sequences = (header.base_sequence, header.last_sequence());
        let same = batches.iter().find(|old| (old.base_sequence, old.last_sequence) == sequences);
        if let Some(&Batch { base_offset, timestamp_ms, .. }) = same {
            return Sequence::Repeat { base_offset, timestamp_ms };
        }
        let next = batches.last().map_or(0, |last| last.last_sequence.wrapping_add(1) & i32::MAX);
        if header.base_sequence == next { Sequence::Next } else { Sequence::OutOfOrder }
    }

    pub fn epoch(&self) -> i16 {
        self.epoch
    }

    /// The last sequence and the largest timestamp of its newest batch in this epoch.
    pub fn last_written(&self) -> Option<(i32, i64)> {
        self.batches.last().map(|batch| (batch.last_sequence, batch.timestamp_ms))
    }

    /// Batches never overlap, so this orders producers as their last offsets would.
    fn newest_offset(&self) -> Option<Offset> {
        self.batches.last().map(|batch| batch.base_offset)
    }
}

/// A partition's producers. It is stored with named fields, so a new field needs only a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredProducers")]
pub struct Producers {
    by_id: BTreeMap<i64, Producer>,
    /// Each producer's newest offset and id. Offsets, unlike clocks, are the same on every replica.
    #[serde(skip)]
    by_age: BTreeSet<(Option<Offset>, i64)>,
}

#[derive(Deserialize)]
struct StoredProducers {
    by_id: BTreeMap<i64, Producer>,
}

impl From<StoredProducers> for Producers {
    fn from(StoredProducers { by_id }: StoredProducers) -> Producers {
        let by_age = by_id.iter().map(|(&id, producer)| (producer.newest_offset(), id)).collect();
        Producers { by_id, by_age }
    }
}

impl Producers {
    /// Notes a batch whose base offset is stamped, if it has a producer id. Past `count_max`, the
    /// producer that has been silent for longest is forgotten.
    pub fn record(&mut self, header: &Header, now_ms: i64, count_max: usize) {
        if !header.has_producer() {
            return;
        }
        let id = header.producer_id;
        let known = self.by_id.entry(id).and_modify(|producer| {
            self.by_age.remove(&(producer.newest_offset(), id));
            producer.record(header, now_ms);
        });
        let producer = known.or_insert_with(|| Producer::new(header, now_ms));
        self.by_age.insert((producer.newest_offset(), id));
        while self.by_id.len() > count_max
            && let Some((_, oldest)) = self.by_age.pop_first()
        {
            self.by_id.remove(&oldest);
        }
    }

    pub fn get(&self, id: i64) -> Option<&Producer> {
        self.by_id.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (i64, &Producer)> {
        self.by_id.iter().map(|(id, producer)| (*id, producer))
    }

    /// The producer state of a log that ends at `end`, as far as the retained batches show it.
    pub fn until(&self, end: Offset) -> Producers {
        let mut by_id = self.by_id.clone();
        by_id.retain(|_, producer| {
            producer.batches.retain(|batch| batch.base_offset < end);
            !producer.batches.is_empty()
        });
        StoredProducers { by_id }.into()
    }

    /// Notes that no producer has written after `now_ms`, whatever time was recorded for it.
    pub fn limit_times(&mut self, now_ms: i64) {
        self.by_id.values_mut().for_each(|it| it.written_ms = it.written_ms.min(now_ms));
    }

    /// Forgets the producers whose last write was before `before_ms`.
    pub fn expire(&mut self, before_ms: i64) {
        for (id, producer) in self.by_id.extract_if(.., |_, kept| kept.written_ms < before_ms) {
            self.by_age.remove(&(producer.newest_offset(), id));
        }
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use esker_segment::batch::Builder;
    use esker_types::envelope::{pack, unpack};

    use super::*;

    const PRODUCERS_MAX: usize = 100;

    /// Two records, whose largest timestamp is 7.
    fn batch(id: i64, epoch: i16, sequence: i32, offset: i64) -> Header {
        let mut builder = Builder::new().producer(id, epoch, sequence);
        builder.push(7, None, None, &[]);
        builder.push(6, None, None, &[]);
        Header { base_offset: Offset(offset), ..Header::parse(&builder.finish()).unwrap() }
    }

    fn repeat(offset: i64) -> Sequence {
        Sequence::Repeat { base_offset: Offset(offset), timestamp_ms: 7 }
    }

    #[test]
    fn the_last_five_batches_repeat_and_gaps_are_refused() {
        let mut producer = Producer::new(&batch(1, 0, 10, 100), 0);
        for sequence in [12, 14, 16, 18, 20] {
            let next = batch(1, 0, sequence, i64::from(sequence) * 10);
            assert_eq!(producer.check(&next), Sequence::Next);
            producer.record(&next, 0);
        }
        assert_eq!(producer.check(&batch(1, 0, 12, 0)), repeat(120));
        assert_eq!(producer.check(&batch(1, 0, 20, 0)), repeat(200));
        let longer = Header { last_offset_delta: 2, ..batch(1, 0, 20, 0) };
        for refused in [batch(1, 0, 10, 0), batch(1, 0, 21, 0), batch(1, 0, 23, 0), longer] {
            assert_eq!(producer.check(&refused), Sequence::OutOfOrder);
        }
    }

    #[test]
    fn a_new_epoch_starts_at_zero_and_fences_the_old() {
        let mut producer = Producer::new(&batch(1, 3, 0, 0), 0);
        producer.record(&batch(1, 3, 2, 2), 0);
        assert_eq!(producer.check(&batch(1, 4, 4, 0)), Sequence::OutOfOrder);
        assert_eq!(producer.check(&batch(1, 4, 0, 0)), Sequence::Next);
        producer.record(&batch(1, 4, 0, 4), 0);
        assert_eq!(producer.check(&batch(1, 4, 0, 0)), repeat(4));
        assert_eq!(producer.check(&batch(1, 4, 2, 0)), Sequence::Next);
        assert_eq!(producer.check(&batch(1, 3, 2, 0)), Sequence::Fenced);
    }

    #[test]
    fn sequences_wrap_between_and_within_batches() {
        for (last, next) in [(i32::MAX - 1, 0), (i32::MAX, 1)] {
            let producer = Producer::new(&batch(1, 0, last, 9), 0);
            assert_eq!(producer.check(&batch(1, 0, next, 0)), Sequence::Next);
            assert_eq!(producer.check(&batch(1, 0, last, 0)), repeat(9));
        }
    }

    #[test]
    fn the_longest_silent_producer_makes_room_even_after_a_reload() {
        let (mut producers, full) = (Producers::default(), PRODUCERS_MAX as i64);
        (0..full).for_each(|id| producers.record(&batch(id, 0, 0, id * 2), 0, PRODUCERS_MAX));
        producers.record(&batch(0, 0, 2, full * 2), 0, PRODUCERS_MAX);
        let mut reloaded: Producers = unpack(&pack(&producers)).unwrap();
        assert_eq!(reloaded, producers);
        reloaded.record(&batch(full, 0, 0, full * 2 + 2), 0, PRODUCERS_MAX);
        assert_eq!(reloaded.len(), PRODUCERS_MAX);
        assert_eq!([0, 1, 2, full].map(|id| reloaded.get(id).is_some()), [true, false, true, true]);
    }

    #[test]
    fn expired_and_anonymous_producers_leave_no_trace() {
        let (mut producers, mut expected) = (Producers::default(), Producers::default());
        producers.record(&batch(1, 0, 0, 0), 49, PRODUCERS_MAX);
        producers.record(&batch(-1, -1, -1, 2), 50, PRODUCERS_MAX);
        producers.record(&batch(2, 0, 0, 4), 50, PRODUCERS_MAX);
        producers.expire(50);
        expected.record(&batch(2, 0, 0, 4), 50, PRODUCERS_MAX);
        assert_eq!((producers.len(), producers), (1, expected));
    }

    #[test]
    fn golden_bytes() {
        let mut producers = Producers::default();
        producers.record(&batch(1, 2, 3, 5), 6, PRODUCERS_MAX);
        let golden = b"\x81\xa5by_id\x81\x01\x83\xa5epoch\x02\xaawritten_ms\x06\xa7batches\x91\x84\
            \xadbase_sequence\x03\xadlast_sequence\x04\xabbase_offset\x05\xactimestamp_ms\x07";
        assert_eq!(pack(&producers), golden);
        assert_eq!(unpack(golden), Ok(producers));
    }
}
