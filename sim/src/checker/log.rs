//! One partition's log, as far as acknowledgements and reads have shown it.
//!
//! Each answer is checked against what was [`Known`] when its request was sent. So no rule depends on
//! how requests that overlap are ordered.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use esker_history::{PartitionHistory, Write};
use esker_segment::batch::{self, Batches, HEADER_BYTES, Header};

use crate::clock::WallClock;
use crate::rare::Rare;
use crate::topic::Topic;
use crate::trace::reach;

/// The log has come at least this far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Known {
    pub start: i64,
    pub end: i64,
    pub epoch: i32,
}

#[derive(Clone)]
pub struct Log {
    pub topic: Topic,
    pub partition: i32,
    pub known: Known,
    /// The furthest that anybody has asked to delete.
    pub truncated: i64,
    /// The furthest that a flush has said is published.
    pub flushed: i64,
    batches: Vec<Sent>,
    by_records: BTreeMap<Bytes, usize>,
    history: PartitionHistory<BatchId>,
    questions: Vec<OffsetQuery>,
}

#[derive(Clone)]
struct Sent {
    header: Header,
    /// One for each record. The leader's, on a topic that takes those, are learned by reading.
    timestamps: Option<Vec<i64>>,
    /// The true time at which it was first sent.
    sent_ms: i64,
    before: Known,
    /// The batch must never be read.
    is_refused: bool,
    epoch: Option<i32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct BatchId {
    /// The producer's id and the batch's sequence, if the producer is idempotent.
    producer: Option<(i64, i32)>,
    number: usize,
}

impl Write for BatchId {
    fn has_same_producer(&self, other: &BatchId) -> bool {
        self.producer.zip(other.producer).is_some_and(|(ours, theirs)| ours.0 == theirs.0)
    }
}

impl fmt::Display for BatchId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "batch {}", self.number)
    }
}

/// An answer that is judged at the end, when most is known of the log.
#[derive(Clone, Debug)]
pub enum OffsetQuery {
    /// The first record at `time` or later, or without one the first of the latest. The offsets in
    /// `held` were in the log for all the time that the search took.
    Seek {
        time: Option<i64>,
        held: Range<i64>,
        found: Option<(i64, i64)>,
    },
    EndOfEpoch {
        epoch: i32,
        before: Known,
        end: i64,
    },
}

macro_rules! require {
    ($log:expr, $holds:expr, $($words:tt)*) => {
        assert!($holds, "{}: {}", $log.name(), format_args!($($words)*))
    };
}

impl Log {
    pub fn new(topic: Topic, partition: i32) -> Log {
        Log {
            topic,
            partition,
            known: Known::default(),
            truncated: 0,
            flushed: 0,
            batches: Vec::new(),
            by_records: BTreeMap::new(),
            history: PartitionHistory::default(),
            questions: Vec::new(),
        }
    }

    pub fn name(&self) -> String {
        format!("{}-{}", self.topic.name, self.partition)
    }

    /// The number that the next batch gets. Its records hold that, so they are like no others.
    pub fn next_number(&self) -> usize {
        self.batches.len()
    }

    /// Comes before a batch is first sent.
    pub fn sending(&mut self, batch: &Bytes, timestamps: Vec<i64>) {
        self.by_records.insert(batch.slice(HEADER_BYTES..), self.batches.len());
        self.batches.push(Sent {
            header: Header::parse(batch).expect("it was just built"),
            timestamps: (!self.topic.has_append_time).then_some(timestamps),
            sent_ms: WallClock::true_ms(),
            before: self.known,
            is_refused: false,
            epoch: None,
        });
    }

    pub fn refused(&mut self, number: usize) {
        self.batches[number].is_refused = true;
        require!(self, !self.is_stored(number), "batch {number} was stored, and refused");
    }

    pub fn is_stored(&self, number: usize) -> bool {
        self.offsets_of(number).is_some()
    }

    fn offsets_of(&self, number: usize) -> Option<Range<i64>> {
        self.history.offsets_of(&self.id_of(number))
    }

    fn id_of(&self, number: usize) -> BatchId {
        let header = self.batches[number].header;
        let producer = header.has_producer().then_some((header.producer_id, header.base_sequence));
        BatchId { producer, number }
    }

    /// An acknowledgement or a read has put a batch at `base`.
    pub fn stored(&mut self, number: usize, base: i64) {
        let Sent { header, before, is_refused, .. } = self.batches[number];
        let offsets = base..base + i64::from(header.record_count);
        let was_stored = self.is_stored(number);
        if let Err(violation) = self.history.observe(self.id_of(number), offsets.clone()) {
            panic!("{}: {violation}", self.name());
        }
        if was_stored {
            return;
        }
        require!(self, !is_refused, "batch {number} was refused, and is at offset {base}");
        require!(
            self,
            base >= before.end,
            "batch {number} is at {base}, and was sent when the end was {}",
            before.end
        );
        self.known.end = self.known.end.max(offsets.end);
    }

    /// Returns the offset to fetch next.
    pub fn fetched(&mut self, from: i64, high_watermark: i64, records: &[u8]) -> i64 {
        // Some clients take such an answer for a gap that compaction has left, and skip ahead.
        let looks_like_gap = records.is_empty() && from < high_watermark;
        require!(self, !looks_like_gap, "a read for offset {from} gave no records and no error");
        let mut next = from;
        for batch in Batches(records) {
            let batch = batch.and_then(|(_, bytes)| Ok((batch::verify(bytes)?, bytes)));
            require!(self, batch.is_ok(), "damaged bytes were served at offset {next}");
            let Ok((header, bytes)) = batch else { break };
            let (base, end) = (header.base_offset.0, header.next_offset().0);
            let follows = base == next || (next == from && (base..end).contains(&from));
            require!(self, follows, "a read for offset {next} gave {base}..{end}");
            require!(self, end <= high_watermark, "offset {base} was read before its commit");
            self.read(header, bytes);
            next = end;
        }
        self.known.end = self.known.end.max(high_watermark);
        next
    }

    fn read(&mut self, header: Header, bytes: &[u8]) {
        let (base, epoch) = (header.base_offset.0, header.leader_epoch);
        let number = self.by_records.get(&bytes[HEADER_BYTES..]).copied().filter(|number| {
            let sent = self.batches[*number].header;
            let origin = |it: Header| (it.producer_id, it.base_sequence, it.record_count);
            origin(header) == origin(sent) && (self.topic.has_append_time || header.crc == sent.crc)
        });
        require!(self, number.is_some(), "nobody sent the batch at offset {base}");
        let Some(number) = number else { return };
        self.stored(number, base);
        let Sent { before, epoch: seen, .. } = self.batches[number];
        if let Some(seen) = seen {
            return require!(
                self,
                seen == epoch,
                "offset {base} was in epoch {seen}, and is in {epoch}"
            );
        }
        let in_order = self.placed().all(|(other, at)| {
            other
                .epoch
                .is_none_or(|theirs| theirs == epoch || (theirs < epoch) == (at.start < base))
        });
        require!(self, in_order && epoch >= before.epoch, "the epoch goes back at offset {base}");
        self.known.epoch = self.known.epoch.max(epoch);
        let sent = &mut self.batches[number];
        sent.epoch = Some(epoch);
        sent.timestamps.get_or_insert(vec![header.max_timestamp_ms; header.record_count as usize]);
    }

    /// Some node has said that the records below `start` have gone.
    pub fn expired(&mut self, start: i64) {
        if start > self.known.start.max(self.truncated) {
            let gone = |at: &Range<i64>| at.end > self.truncated && at.start < start;
            let is_old = |age_ms: u64| {
                let gone = self.placed().filter(|(_, at)| gone(at));
                let mut times = gone.map(|(sent, _)| match sent.header.max_timestamp_ms {
                    stamp if stamp < 0 || self.topic.has_append_time => {
                        // A majority of clocks that goes back takes earlier append times with it.
                        sent.sent_ms - WallClock::credible_lag_ms()
                    }
                    stamp => stamp,
                });
                times.all(|time| time + (age_ms as i64) < WallClock::latest_ms())
            };
            let is_large = |limit_bytes: u64| {
                let rest = (0..self.batches.len())
                    .filter(|number| self.offsets_of(*number).is_none_or(|at| at.end > start))
                    .map(|number| self.batches[number].header.size_bytes as u64);
                rest.sum::<u64>() >= limit_bytes
            };
            let is_due = self.topic.retention_ms.is_some_and(is_old)
                || self.topic.retention_bytes.is_some_and(is_large);
            require!(self, is_due, "the records below offset {start} have gone before their time");
            reach(Rare::Expired);
        }
        (self.known.start, self.known.end) =
            (self.known.start.max(start), self.known.end.max(start));
    }

    pub fn earliest(&mut self, before: Known, start: i64) {
        require!(
            self,
            start >= before.start,
            "the start went back from {} to {start}",
            before.start
        );
        self.expired(start);
    }

    pub fn latest(&mut self, before: Known, end: i64, epoch: i32) {
        require!(self, end >= before.end, "the end went back from {} to {end}", before.end);
        require!(
            self,
            epoch >= before.epoch,
            "the epoch went back from {} to {epoch}",
            before.epoch
        );
        (self.known.end, self.known.epoch) = (self.known.end.max(end), self.known.epoch.max(epoch));
    }

    pub fn answered(&mut self, question: OffsetQuery) {
        self.questions.push(question);
    }

    /// Checks each offset query's answer against a plain scan.
    pub fn conclude(&mut self) {
        let records =
            self.placed().flat_map(|(sent, at)| at.zip(sent.timestamps.iter().flatten().copied()));
        let records: BTreeMap<i64, i64> = records.collect();
        for question in std::mem::take(&mut self.questions) {
            let is_right = match question {
                OffsetQuery::Seek { time, ref held, found } => {
                    let fits = |(_, stamp): &(i64, i64)| time.is_none_or(|time| *stamp >= time);
                    let rank = |(offset, stamp): (i64, i64)| (time.map_or(-stamp, |_| 0), offset);
                    let scanned = records.iter().map(|(offset, stamp)| (*offset, *stamp));
                    let best =
                        scanned.filter(|it| held.contains(&it.0)).filter(fits).map(rank).min();
                    let is_real = |it: (i64, i64)| {
                        fits(&it) && records.get(&it.0).is_none_or(|stamp| *stamp == it.1)
                    };
                    found.is_none_or(is_real)
                        && best.is_none_or(|best| found.is_some_and(|it| rank(it) <= best))
                }
                OffsetQuery::EndOfEpoch { epoch, before, end } => {
                    self.placed().all(|(sent, at)| match sent.epoch {
                        Some(later) if later > epoch => at.start >= end,
                        Some(_) => at.end <= end || at.end > before.end,
                        None => true,
                    })
                }
            };
            require!(self, is_right, "a plain scan contradicts {question:?}");
        }
    }

    /// From now on it is a restored cluster's log, which need have only what was flushed.
    pub fn restore(&mut self) -> Known {
        self.questions.clear();
        let old = self.known;
        self.known = Known { start: 0, end: self.flushed, epoch: 0 };
        old
    }

    /// The restored log has been read to its end, and the old one's tail must never be seen again.
    pub fn fork(&mut self, old: Known) {
        self.known.epoch = self.known.epoch.max(old.epoch + 1);
        // A truncation can leave the end inside a batch.
        let end = self.known.end;
        let first_lost = self.placed().find(|(_, at)| at.end > end).map_or(end, |(_, at)| at.start);
        for _ in 0..self.history.truncate(first_lost) {
            reach(Rare::RestoreLostTail);
        }
        for number in 0..self.batches.len() {
            self.batches[number].is_refused = !self.is_stored(number);
        }
    }

    fn placed(&self) -> impl Iterator<Item = (&Sent, Range<i64>)> {
        self.history.writes().map(|(id, offsets)| (&self.batches[id.number], offsets))
    }
}
