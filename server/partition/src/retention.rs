//! What retention removes from a partition. The deletion and its preview both come from here.
//!
//! [`Retention::expire`] decides, from what is known of each segment and each entry of the manifest.
//! That takes no I/O, so a leader does it in every round, even while the store hangs. The first piece
//! that stays may begin with batches that are too old. A search opens that piece, divides it, and
//! asks again.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use esker_log::Log;
use esker_manifest::{AppendTimes, Entry, Expiry, Retention, Span};
use esker_metadata::settings::TopicSettings;
use esker_types::{Offset, Term};
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::activity::Loop;
use crate::backlog;
use crate::bounds::Bounds;
use crate::partition::{NextSearch, Partition};

/// A search may read from the bucket, and a new log start is published there. So unless the limits
/// change, searches are this part of `retention.ms` apart, and an hour at most.
const RETENTION_PARTS: u64 = 10;
const SEARCH_INTERVAL_MS_MAX: u64 = 3600 * 1000;
const SEARCH_RETRY: Duration = Duration::from_secs(10);

pub fn retention_of(settings: &TopicSettings) -> Retention {
    Retention {
        age_ms: settings.retention_ms.map(|ms| ms as i64),
        size_bytes: settings.retention_bytes,
    }
}

/// Those of a topic's settings that decide what its retention removes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct PreviewedSettings {
    limits: Retention,
    /// `None` if the topic uploads nothing.
    fragment_bytes: Option<u64>,
}

impl From<&TopicSettings> for PreviewedSettings {
    fn from(settings: &TopicSettings) -> PreviewedSettings {
        let fragment_bytes = settings.remote_storage.then_some(settings.fragment_bytes);
        PreviewedSettings { limits: retention_of(settings), fragment_bytes }
    }
}

/// What some limits would remove now.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RetentionCut {
    pub from: Offset,
    /// The new log start.
    pub until: Offset,
    /// An estimate, where only a part of a piece goes.
    pub size_bytes: u64,
    /// The timestamp of the first batch that stays, if a search has found it.
    first_kept_ms: Option<i64>,
}

/// A partition's pieces at one moment.
struct Layout {
    bounds: Bounds,
    spans: Vec<Span>,
    appended: AppendTimes,
}

impl Layout {
    fn expire(&self, limits: Retention, now_ms: i64) -> Expiry {
        let committed = self.bounds.log_start..self.bounds.high_watermark;
        limits.expire(self.spans.iter().copied(), committed, &self.appended, now_ms)
    }

    fn divide(&mut self, whole: Span, parts: impl IntoIterator<Item = Span>) {
        if let Some(index) = self.spans.iter().position(|span| *span == whole) {
            self.spans.splice(index..=index, parts);
        }
    }
}

impl Partition {
    /// The leader's turn in a round of housekeeping. It returns the new log start if whole pieces
    /// have expired, and starts a search if one is due.
    pub(crate) fn apply_retention(self: &Arc<Self>, term: Term) -> Option<Offset> {
        let resources = &self.resources;
        let limits = retention_of(&self.settings());
        if limits == Retention::default() {
            self.next_search.lock().limits = None;
            return None;
        }
        let layout = self.layout(None, limits)?;
        let Expiry { log_start, first_kept } =
            layout.expire(limits, resources.cluster.host.clock.expiry_ms());

        let mut next = self.next_search.lock();
        let is_due = next.limits != Some(limits) || next.due.is_some_and(|at| at <= Instant::now());
        if is_due && !next.is_running && limits.age_ms.is_some() && first_kept.is_some() {
            next.is_running = true;
            let this = self.clone();
            let search = self.closed.clone().run_until_cancelled_owned(async move {
                let wait = this.search_and_trim(term, limits).await.unwrap_or(SEARCH_RETRY);
                let due = Instant::now().checked_add(wait);
                *this.next_search.lock() =
                    NextSearch { is_running: false, limits: Some(limits), due };
            });
            resources.cluster.tasks.spawn_in_background(async { _ = search.await });
        }
        (log_start > layout.bounds.log_start).then_some(log_start)
    }

    /// Whether [`Partition::apply_retention`] will have work within `time`.
    pub(crate) fn is_retention_due_within(&self, time: Duration) -> bool {
        let limits = retention_of(&self.settings());
        let Some(layout) = self.layout(None, limits) else { return false };
        let now_ms = self.resources.cluster.host.clock.expiry_ms();
        let Expiry { log_start, first_kept } =
            layout.expire(limits, now_ms.saturating_add(time.as_millis() as i64));
        let next = self.next_search.lock();
        let is_search_due =
            next.limits != Some(limits) || next.due.is_some_and(|at| at <= Instant::now() + time);
        log_start > layout.bounds.log_start
            || (is_search_due && limits.age_ms.is_some() && first_kept.is_some())
    }

    /// Returns how long to wait for the next search, or `None` after a failure.
    async fn search_and_trim(&self, term: Term, limits: Retention) -> Option<Duration> {
        let resources = &self.resources;
        let turn = resources.retention_searches.acquire().await;
        let now_ms = resources.cluster.host.clock.expiry_ms();
        let removal = self.removal(limits, now_ms).await.ok()?;
        drop(turn);
        // The limits may have been raised while the store was slow.
        if removal.until > removal.from && retention_of(&self.settings()) == limits {
            self.trim(term, removal.until).await.ok()?;
        }
        let age_ms = limits.age_ms?.max(0);
        let interval_ms = (age_ms as u64 / RETENTION_PARTS).min(SEARCH_INTERVAL_MS_MAX);
        let left_ms = removal.first_kept_ms.map_or(0, |first_ms| {
            first_ms.saturating_add(age_ms).saturating_sub(now_ms).clamp(0, age_ms)
        });
        Some(Duration::from_millis(interval_ms.max(left_ms as u64)))
    }

    /// All that `limits` remove at `now_ms`. It changes nothing.
    pub async fn removal(
        &self,
        limits: Retention,
        now_ms: i64,
    ) -> Result<RetentionCut, ResponseError> {
        self.removal_from(None, limits, now_ms).await
    }

    /// Like [`Partition::removal`], but from the log as it would be with `bounds`, if they are given.
    pub(crate) async fn removal_from(
        &self,
        bounds: Option<Bounds>,
        limits: Retention,
        now_ms: i64,
    ) -> Result<RetentionCut, ResponseError> {
        let mut layout = self.layout(bounds, limits).ok_or(ResponseError::NotLeaderOrFollower)?;
        let (from, committed_end) = (layout.bounds.log_start, layout.bounds.high_watermark);
        let (whole_spans, mut entries) =
            (layout.spans.clone(), layout.bounds.root.entries().to_vec());
        let cutoff_ms = limits.age_ms.map(|ms| now_ms.saturating_sub(ms)).filter(|ms| *ms > 0);
        let (mut searched_end, mut first_kept_ms) = (from, None);
        let until = loop {
            let Expiry { log_start, first_kept } = layout.expire(limits, now_ms);
            let Some(kept) = first_kept else { break log_start };
            let entry = entries.iter().copied().find(|entry| Span::from(entry) == kept);
            if let Some(index_node) = entry.filter(Entry::is_index_node) {
                let children = self.reader()?.children(self.id, &index_node).await;
                entries.retain(|entry| *entry != index_node);
                let children = children.map_err(|error| self.search_failed(error))?;
                layout.divide(kept, children.iter().map(Span::from));
                entries.extend(children.iter());
                continue;
            }
            let end = kept.next_offset.min(committed_end);
            let is_searchable = kept.largest_timestamp_ms >= 0 && end > searched_end.max(log_start);
            let Some(cutoff_ms) = cutoff_ms.filter(|_| is_searchable) else { break log_start };
            // The search would pass over a young batch that has no timestamp.
            if layout.appended.is_untracked_since(cutoff_ms, log_start) {
                break log_start;
            }
            let young = self.first_young_batch(entry, log_start, end, cutoff_ms).await?;
            (searched_end, first_kept_ms) = (end, young.map(|(_, timestamp_ms)| timestamp_ms));
            let middle = young.map_or(end, |(offset, _)| offset);
            if middle <= log_start.max(kept.base_offset) {
                break log_start;
            }
            // The size limit takes only whole pieces. With the size on the first part, it takes
            // neither.
            let old = Span { next_offset: middle, largest_timestamp_ms: cutoff_ms - 1, ..kept };
            layout.divide(kept, [old, Span { base_offset: middle, size_bytes: 0, ..kept }]);
        };
        Ok(RetentionCut {
            from,
            until,
            size_bytes: size_between(&whole_spans, from, until),
            first_kept_ms,
        })
    }

    /// What `settings` would remove now, and once the records that wait for an upload are uploaded.
    ///
    /// The size limit removes only whole pieces. A segment that stays now may be about to become
    /// several fragments, of which the first would go at once.
    pub async fn preview(
        &self,
        settings: PreviewedSettings,
        now_ms: i64,
    ) -> Result<RetentionCut, ResponseError> {
        let mut cut = self.removal(settings.limits, now_ms).await?;
        let Some((limit_bytes, fragment_bytes)) =
            settings.limits.size_bytes.zip(settings.fragment_bytes)
        else {
            return Ok(cut);
        };
        let replica = self.replica().ok_or(ResponseError::NotLeaderOrFollower)?;
        let Bounds { root, high_watermark, compacted_end, .. } = self.state.bounds();
        while (root.end_offset().max(compacted_end)..high_watermark).contains(&cut.until) {
            let next_fragment = || {
                let log = replica.log();
                let end = fragment_end(&log, cut.until..high_watermark, fragment_bytes)?;
                io::Result::Ok((
                    end,
                    log.size_bytes(cut.until..end)?,
                    log.size_bytes(end..high_watermark)?,
                ))
            };
            let (end, size_bytes, rest_bytes) =
                next_fragment().map_err(|error| self.search_failed(error))?;
            if rest_bytes < limit_bytes || end <= cut.until {
                break;
            }
            cut.until = end;
            cut.size_bytes += size_bytes;
            tokio::task::consume_budget().await;
        }
        Ok(cut)
    }

    /// The base offset and a timestamp of the first batch from `from` to `end` that has a record
    /// stamped `cutoff_ms` or later. `fragment` holds those offsets, if they are uploaded.
    async fn first_young_batch(
        &self,
        fragment: Option<Entry>,
        from: Offset,
        end: Offset,
        cutoff_ms: i64,
    ) -> Result<Option<(Offset, i64)>, ResponseError> {
        {
            let log = self.replica().ok_or(ResponseError::NotLeaderOrFollower)?.log();
            let bounds = self.state.bounds();
            if let Some(block) = bounds.block_at(from) {
                return block
                    .find_batch(&log, cutoff_ms, from)
                    .map_err(|it| self.search_failed(it));
            }
            if from >= log.start().offset.max(bounds.compacted_end) {
                let batch_at =
                    |offset| log.last_position(|at| at.offset <= offset).map(|at| at.offset);
                // A batch expires whole, so its records below the log start count for its age too.
                let search = || match log.find_time(cutoff_ms, batch_at(from)?..end)? {
                    Some(found) => Ok(Some((batch_at(found.offset)?, found.timestamp_ms))),
                    None => io::Result::Ok(None),
                };
                return search().map_err(|error| self.search_failed(error));
            }
        }
        let fragment = fragment.ok_or_else(|| self.search_failed("the segment was evicted"))?;
        let found = self.reader()?.find_batch(self.id, fragment, cutoff_ms, from).await;
        found.map_err(|error| self.search_failed(error))
    }

    fn reader(&self) -> Result<&esker_tiering::Reader, ResponseError> {
        self.resources
            .archive
            .as_ref()
            .map(|archive| &archive.reader)
            .ok_or(ResponseError::KafkaStorageError)
    }

    /// Reads and uploads report damage and outages. Here the piece just stays for longer.
    fn search_failed(&self, error: impl std::fmt::Display) -> ResponseError {
        self.revisit(Loop::Housekeeping);
        tracing::debug!(log = %self.id, "can't search for expired batches: {error}");
        ResponseError::KafkaStorageError
    }

    fn layout(&self, bounds: Option<Bounds>, limits: Retention) -> Option<Layout> {
        let log = self.replica()?.log();
        let bounds = bounds.unwrap_or_else(|| self.state.bounds());
        let segments = bounds.local_spans(&log);
        // Measuring takes a seek, and matters only where a segment is partly uploaded.
        let is_measured = limits.size_bytes.is_some() && !bounds.root.is_empty();
        let backlog_bytes =
            if is_measured { backlog::backlog_bytes(&log, &bounds) } else { u64::MAX };
        let spans = bounds.root.spans(&segments, backlog_bytes).collect();
        Some(Layout { bounds, spans, appended: self.state.append_times(AppendTimes::clone) })
    }
}

/// Where the uploader will end the first fragment of `offsets`: after the batch that brings the
/// fragment to `fragment_bytes` or more.
fn fragment_end(log: &Log, offsets: Range<Offset>, fragment_bytes: u64) -> io::Result<Offset> {
    let below_size = log.read(offsets.clone(), fragment_bytes.saturating_sub(1), false)?;
    let last_start = below_size.last().map_or(offsets.start, |extent| extent.end().offset);
    let last_batch = log.read(last_start..offsets.end, 0, true)?;
    Ok(last_batch.last().map_or(offsets.end, |extent| extent.end().offset))
}

/// Takes the records of each span to be of one size.
pub(crate) fn size_between(spans: &[Span], from: Offset, until: Offset) -> u64 {
    let mut next = from;
    let sizes = spans.iter().map(|span| {
        // A segment may begin with records that a fragment before it holds too.
        let start = next.max(span.base_offset);
        next = next.max(span.next_offset);
        let records = span.next_offset.min(until).0.saturating_sub(start.0).max(0);
        let all_records = span.next_offset.0.saturating_sub(span.base_offset.0).max(1);
        (u128::from(span.size_bytes) * records as u128 / all_records as u128) as u64
    });
    sizes.fold(0, u64::saturating_add)
}
