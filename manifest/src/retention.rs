//! Where a log should start. As in Kafka, the oldest piece goes while it is too old, or while the
//! rest is big enough without it; a piece that must stay protects all that follow.
//!
//! A batch's age counts from its largest timestamp, with two exceptions. If it has none, the age
//! counts from its append. And a timestamp that is still in the future counts as an hour after the
//! append, or one `retention.ms` if that is less, so that it does not keep the log for ever. Append
//! times never overrule a timestamp in the past, since they may come from a clock that was behind.

use std::ops::Range;

use esker_host::rig::planted;
use esker_types::Offset;
use serde::{Deserialize, Serialize};

use crate::{AppendTimes, Entry, Root};

/// How far after its append a timestamp can count. It is the default of
/// `message.timestamp.after.max.ms`.
pub const FUTURE_MS_MAX: i64 = 3600 * 1000;

/// A topic's limits. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    pub age_ms: Option<i64>,
    pub size_bytes: Option<u64>,
}

/// A piece of a log: a segment, a fragment, an index node, or a part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub base_offset: Offset,
    pub next_offset: Offset,
    pub size_bytes: u64,
    /// Negative if no record has a timestamp.
    pub largest_timestamp_ms: i64,
}

/// What retention wants now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expiry {
    /// Never below the present start.
    pub log_start: Offset,
    /// The first piece that stays. More may go if the caller divides it and asks again.
    pub first_kept: Option<Span>,
}

impl Retention {
    /// Applies the limits to `spans`, oldest first. Only the `committed` offsets can be dropped.
    pub fn expire(
        self,
        spans: impl Iterator<Item = Span> + Clone,
        committed: Range<Offset>,
        appended: &AppendTimes,
        now_ms: i64,
    ) -> Expiry {
        let mut log_start = committed.start;
        let spans = spans.filter(|span| span.next_offset > committed.start.max(span.base_offset));
        let mut rest_bytes: u128 = spans.clone().map(|span| u128::from(span.size_bytes)).sum();
        for span in spans {
            rest_bytes -= u128::from(span.size_bytes);
            let is_surplus = self.size_bytes.is_some_and(|limit| rest_bytes >= u128::from(limit));
            let expired_end = match self.age_ms {
                _ if is_surplus => span.next_offset,
                Some(age_ms) => old_end(span, log_start, appended, age_ms, now_ms),
                None => log_start,
            };
            log_start = log_start.max(expired_end.min(span.next_offset).min(committed.end));
            if log_start < span.next_offset {
                return Expiry { log_start, first_kept: Some(span) };
            }
        }
        Expiry { log_start, first_kept: None }
    }
}

/// The offset up to which the batches from `from` on are known to be older than `age_ms`.
fn old_end(span: Span, from: Offset, appended: &AppendTimes, age_ms: i64, now_ms: i64) -> Offset {
    let cutoff_ms = now_ms.saturating_sub(age_ms);
    if planted("unstamped-expires-early") && span.largest_timestamp_ms < cutoff_ms {
        return span.next_offset;
    }
    let by_timestamp = match span.largest_timestamp_ms {
        ..0 => appended.end_before(cutoff_ms),
        largest_ms if largest_ms < cutoff_ms => span.next_offset,
        _ => from,
    };
    let unstamped = appended.first_unstamped_since(cutoff_ms, from);
    let by_timestamp = unstamped.map_or(by_timestamp, |first| first.min(by_timestamp));
    if span.largest_timestamp_ms <= now_ms {
        return by_timestamp;
    }
    by_timestamp.max(appended.end_whatever_the_timestamps(age_ms, now_ms))
}

impl AppendTimes {
    /// Every record below this offset is older than `age_ms`, even if it is stamped in the future.
    pub fn end_whatever_the_timestamps(&self, age_ms: i64, now_ms: i64) -> Offset {
        self.end_before(now_ms.saturating_sub(age_ms).saturating_sub(age_ms.min(FUTURE_MS_MAX)))
    }
}

impl From<&Entry> for Span {
    fn from(entry: &Entry) -> Span {
        Span {
            base_offset: entry.base_offset(),
            next_offset: entry.next_offset,
            size_bytes: entry.size_bytes,
            largest_timestamp_ms: entry.largest_timestamp_ms,
        }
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
        self.entries.iter().map(Span::from).chain(first).chain(local)
    }
}
