//! Where a log should start. As in Kafka, the oldest piece goes while it is too old, or while the
//! rest is big enough without it; a piece that must stay protects all that follow.

use esker_segment::Offset;

use crate::Root;

/// A topic's limits. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub age_ms: Option<i64>,
    pub size_bytes: Option<u64>,
}

/// A piece of a log that leaves whole: a segment, a fragment or a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub base_offset: Offset,
    pub next_offset: Offset,
    pub size_bytes: u64,
    /// Its age counts from here. If no record has a timestamp, give the time of the last write.
    pub largest_timestamp_ms: i64,
}

/// What retention wants now, and when to ask again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    /// Never below the present start.
    pub log_start: Offset,
    /// The time at which the next piece gets too old.
    pub due_ms: Option<i64>,
    /// Appending fewer bytes than this makes nothing else due, by size or by age.
    pub headroom_bytes: Option<u64>,
}

impl Retention {
    /// Applies the limits to `spans`, oldest first. Nothing from `committed_end` on is dropped.
    pub fn expire(
        self,
        spans: impl Iterator<Item = Span> + Clone,
        log_start: Offset,
        committed_end: Offset,
        now_ms: i64,
    ) -> Expiry {
        let spans = spans.filter(|span| span.next_offset > log_start.max(span.base_offset));
        let mut rest_bytes: u128 = spans.clone().map(|span| u128::from(span.size_bytes)).sum();
        // With nothing left, it takes an append to set a new deadline.
        let headroom_bytes = (self != Retention::default()).then_some(1);
        let mut expiry = Expiry { log_start, due_ms: None, headroom_bytes };
        for span in spans {
            rest_bytes -= u128::from(span.size_bytes);
            let due_ms = self
                .age_ms
                .map(|age_ms| span.largest_timestamp_ms.saturating_add(age_ms).saturating_add(1));
            let headroom_bytes =
                self.size_bytes.map(|limit| u128::from(limit).saturating_sub(rest_bytes) as u64);
            if due_ms.is_none_or(|due_ms| now_ms < due_ms) && headroom_bytes != Some(0) {
                return Expiry { due_ms, headroom_bytes, ..expiry };
            }
            if span.next_offset > committed_end {
                break;
            }
            expiry.log_start = span.next_offset;
        }
        expiry
    }
}

impl Root {
    /// The pieces of the whole log, each byte counted once: this root's entries, then the local
    /// `segments` that reach beyond them, of which `backlog_bytes` are not uploaded.
    pub fn spans<'a>(
        &'a self,
        segments: &'a [Span],
        backlog_bytes: u64,
    ) -> impl Iterator<Item = Span> + Clone + 'a {
        let uploaded = segments.partition_point(|segment| segment.next_offset <= self.end_offset);
        let mut local = segments[uploaded..].iter().copied();
        let first = local.next().map(|mut first| {
            if first.base_offset < self.end_offset {
                let later_bytes = local.clone().map(|segment| segment.size_bytes).sum();
                first.size_bytes = first.size_bytes.min(backlog_bytes.saturating_sub(later_bytes));
            }
            first
        });
        let remote = self.entries.iter().map(|entry| Span {
            base_offset: entry.base_offset(),
            next_offset: entry.next_offset,
            size_bytes: entry.size_bytes,
            largest_timestamp_ms: entry.retention_timestamp_ms,
        });
        remote.chain(first).chain(local)
    }
}
