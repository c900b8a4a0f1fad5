//! What every replica does for its own disk: rolling segments, and removing those that are due.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use esker_host::rig::planted;
use esker_log::Summary;
use esker_metadata::settings::TopicSettings;
use esker_replication::Replica;
use esker_segment::{Damage, Position};
use esker_types::Offset;

use crate::activity::Loop;
use crate::bounds::Bounds;
use crate::command::PartitionCommand;
use crate::partition::{LEADER_WAIT, Partition};
use crate::partitions::Partitions;
use crate::rounds::{LONG_STRIDE, Sizes};
use crate::space::Pressure;

/// How often idle producers are forgotten.
const PRODUCER_CHECK_MS: i64 = 600_000;
/// An idle partition sits out most rounds only if nothing is due for this long. A round can take
/// longer than its second.
const HORIZON: Duration = Duration::from_secs(LONG_STRIDE + LONG_STRIDE / 4);

/// What the decision about a replica's segments rests on.
struct PlanInputs {
    settings: TopicSettings,
    /// No record below this is read from the disk.
    served_from: Offset,
    safe_end: Offset,
    /// See [`Bounds::purged_end`].
    purged_end: Offset,
    /// See [`Bounds::unused_blocks_end_index`] and [`Bounds::needed_index`].
    unused_blocks_end_index: u64,
    needed_index: u64,
    /// The records before this have been here for `local.retention.ms`, whatever their timestamps.
    aged_end: Offset,
    pressure: Pressure,
    now_ms: i64,
}

#[derive(Debug, Default, PartialEq, Eq)]
struct Plan {
    roll: bool,
    evict_until: Option<Position>,
}

/// `segments` come oldest first, and the last is the active one.
fn plan(segments: &[Summary], inputs: &PlanInputs) -> Plan {
    let PlanInputs { settings, now_ms, pressure, .. } = *inputs;
    let Some(active) = segments.last() else { return Plan::default() };
    let age_ms = |since_ms: i64| now_ms.saturating_sub(since_ms).max(0) as u64;
    let mut rest_bytes: u64 = segments.iter().map(|segment| segment.batch_bytes).sum();
    let mut is_short = pressure > Pressure::None;
    let due = segments.iter().take_while(|segment| {
        rest_bytes -= segment.batch_bytes;
        let newest_ms = match segment.largest_timestamp_ms {
            ..0 => segment.created_ms,
            largest_ms => largest_ms,
        };
        let is_due = segment.end.offset <= inputs.served_from.max(inputs.aged_end)
            || segment.start.offset < inputs.purged_end
            || segment.batch_bytes == 0
            || settings.local_retention_ms.is_some_and(|ms| ms <= 1 || age_ms(newest_ms) > ms)
            || settings.local_retention_bytes.is_some_and(|limit| rest_bytes >= limit)
            // A tight disk takes one segment from each log and is measured again.
            || std::mem::replace(&mut is_short, pressure == Pressure::Full);
        is_due
            && segment.end.offset <= inputs.safe_end
            && segment.end.index <= inputs.needed_index
            && (*segment != active || active.batch_bytes > 0)
    });
    let evict_until = due.last().map(|segment| segment.end);
    // Only a whole segment can go, so a short disk must not wait for a large one to fill.
    let holds_uploads = active.start.offset < inputs.safe_end && pressure > Pressure::None;
    let roll = evict_until == Some(active.end)
        || holds_uploads
        || age_ms(active.created_ms) > settings.segment_ms;
    let holds_unused_blocks =
        active.start.index < inputs.unused_blocks_end_index.min(active.end.index);
    Plan { roll: roll && active.batch_bytes > 0 || holds_unused_blocks, evict_until }
}

impl Partitions {
    /// Begins a round of housekeeping: measures the partitions that take part, and then the disk.
    /// Call [`Partitions::end_turn`] for each of them.
    pub fn begin_round(&self) -> Vec<Arc<Partition>> {
        let clock = &self.cluster().host.clock;
        let elapsed_ms = self.started.elapsed().as_millis() as i64;
        let offsets_ms =
            [clock.now_ms(), clock.expiry_ms()].map(|ms| ms.saturating_sub(elapsed_ms));
        let changed = self.take_active(Loop::Housekeeping).into_iter().map(|it| it.id);
        let mut due = self.rounds.lock().begin(changed, offsets_ms);
        for partition in due.iter().filter_map(|id| self.get(*id)) {
            let sizes = partition.sizes();
            self.rounds.lock().set_sizes(partition.id, sizes);
            partition.erase_purged_copies();
        }
        if self.cluster().placed_version().is_some() {
            // The logs that are still closed are damaged, or no longer placed here.
            self.rounds.lock().set_unopened(BTreeMap::new());
        }
        let used_bytes = self.rounds.lock().total().used_bytes;
        self.measure_space(used_bytes);
        self.rounds.lock().note_pressure(self.resources.space.pressure(), &mut due);
        due.into_iter().filter_map(|id| self.get(id)).collect()
    }

    /// Schedules the partition's next turn.
    pub fn end_turn(&self, partition: &Partition) {
        let is_active = self.rounds.lock().is_active(partition.id);
        let may_soon_be_due = is_active || partition.may_be_due_within(HORIZON);
        self.rounds.lock().end_turn(partition.id, may_soon_be_due);
    }

    /// The bytes that could leave the disk, because the bucket has them.
    pub fn spare_bytes(&self) -> u64 {
        self.rounds.lock().total().spare_bytes
    }
}

impl Partition {
    fn sizes(&self) -> Sizes {
        let (used_bytes, Bounds { root, high_watermark, .. }) =
            (self.local_bytes(), self.state.bounds());
        let spare_bytes = match root.end_offset() {
            _ if root.is_empty() => 0,
            end if end >= high_watermark => used_bytes,
            _ => used_bytes.saturating_sub(self.backlog_bytes()),
        };
        Sizes { used_bytes, spare_bytes }
    }

    /// Whether [`Partition::run_housekeeping`] could find work within `time`, if the partition does not
    /// change. It makes the same decisions, with a later clock.
    fn may_be_due_within(&self, time: Duration) -> bool {
        let Some(replica) = self.replica() else { return false };
        let (cluster, leading) = (&self.resources.cluster, self.leading());
        // Housekeeping waits for each of these, and nothing tells it when they come.
        let is_ready = cluster.placed_version().is_some()
            && cluster.host.clock.checked_ms().is_some()
            && self.resources.archive.as_ref().is_none_or(|archive| archive.is_verified())
            && cluster
                .leader(self.id)
                .is_some_and(|it| it.node != cluster.id() || leading.is_some());
        if !is_ready || replica.has_stopped() {
            return true;
        }
        let segments = Vec::from_iter(replica.log().summaries());
        let then_ms = cluster.host.clock.now_ms().saturating_add(time.as_millis() as i64);
        let inputs = self.plan_inputs(&self.state.bounds(), then_ms);
        let is_leaders_work_due = || {
            self.is_retention_due_within(time)
                || self.are_removals_due_within(time)
                || self.is_log_compaction_due_within(time)
        };
        plan(&segments, &inputs) != Plan::default()
            || self.are_copies_due_within(time)
            || (leading.is_some() && is_leaders_work_due())
    }

    fn plan_inputs(&self, bounds: &Bounds, now_ms: i64) -> PlanInputs {
        let settings = self.settings();
        let aged_end = settings.local_retention_ms.map_or(Offset(0), |ms| {
            self.state.append_times(|it| it.end_whatever_the_timestamps(ms as i64, now_ms))
        });
        PlanInputs {
            settings,
            served_from: bounds.log_start.max(bounds.compacted_end),
            safe_end: self.safe_end(bounds),
            purged_end: bounds.purged_end,
            unused_blocks_end_index: bounds.unused_blocks_end_index(),
            needed_index: bounds.needed_index(),
            aged_end,
            pressure: self.resources.space.pressure(),
            now_ms,
        }
    }

    /// Starts whatever is due. It is cheap when nothing is.
    pub fn run_housekeeping(self: &Arc<Self>) {
        let resources = &self.resources;
        self.state.mark_append_time();
        let Some(replica) = self.replica().filter(|_| !self.is_busy.load(SeqCst)) else { return };
        let now_ms = resources.cluster.host.clock.now_ms();
        let checked_ms = self.producers_checked_ms.load(Relaxed);
        if now_ms / PRODUCER_CHECK_MS != checked_ms / PRODUCER_CHECK_MS {
            self.producers_checked_ms.store(now_ms, Relaxed);
            self.state.expire_producers();
        }
        let (leading, uploader) = (self.leading(), self.state.uploader());
        let mut log = replica.log();
        let bounds = self.state.bounds();
        let inputs = self.plan_inputs(&bounds, now_ms);
        let PlanInputs { settings, safe_end, needed_index, .. } = inputs;
        let served_start = log.start().offset.max(bounds.log_start);
        self.state.forget_aborts_before(safe_end.min(bounds.backlog_start()).min(served_start));
        let Plan { roll, evict_until } = plan(&log.summaries().collect::<Vec<_>>(), &inputs);
        let rolled = if roll { log.roll() } else { Ok(()) };
        drop(log);
        self.maintain_copies(&settings);
        self.compact_log_if_due(leading, &settings);
        let trim = leading.and_then(|term| Some((term, self.apply_retention(term)?)));
        let removals = leading.and_then(|term| Some((term, self.due_removals()?)));
        let uploader_to_flush = uploader
            .filter(|_| safe_end < bounds.high_watermark && self.blocking_full_node().is_some());
        if rolled.is_ok()
            && evict_until.is_none()
            && trim.is_none()
            && removals.is_none()
            && uploader_to_flush.is_none()
            && replica.has_released(safe_end)
        {
            return;
        }

        self.is_busy.store(true, SeqCst);
        let (this, replica) = (self.clone(), replica.clone());
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(async move {
            if let Some((term, removals)) = removals {
                this.command(term, &PartitionCommand::UpdateRemovals(removals)).await.ok();
            }
            if let Some((term, start)) = trim {
                this.trim(term, start).await.ok();
            }
            // Damage is left to the repair task. A log that was closed meanwhile refuses every change.
            let evicted = Partition::evict(&replica, safe_end, needed_index, evict_until).await;
            if let Err(error) = rolled.and(evicted)
                && Damage::within(&error).is_none()
                && !this.closed.is_cancelled()
                && !replica.has_stopped()
            {
                tracing::error!(log = %this.id, %error, "can't roll or remove a segment");
                replica.stop().await;
            }
            if let Some(uploader) = uploader_to_flush {
                tokio::time::timeout(LEADER_WAIT, uploader.flush(bounds.high_watermark)).await.ok();
            }
            this.state.note_activity();
            this.is_busy.store(false, SeqCst);
        }));
    }

    /// The records before this are gone for good, compacted into blocks, or in a bucket that is known
    /// to be the cluster's.
    pub(crate) fn safe_end(&self, bounds: &Bounds) -> Offset {
        let is_verified =
            self.resources.archive.as_ref().is_some_and(|archive| archive.is_verified());
        let uploaded_end = if is_verified { bounds.root.end_offset() } else { Offset(0) };
        let uploaded_end =
            if planted("evict-before-commit") { Offset(i64::MAX) } else { uploaded_end };
        let gone_end = bounds.recoverable_start;
        let mut safe_end = uploaded_end.max(gone_end);
        if safe_end >= bounds.backlog_start() {
            safe_end = safe_end.max(bounds.blocks_end());
        }
        // After a snapshot, the state may be ahead of the log.
        safe_end.min(bounds.high_watermark)
    }

    /// From now on, a replica that lacks the records that are safe elsewhere gets a snapshot.
    pub async fn release(&self) -> io::Result<()> {
        let Some(replica) = self.replica() else { return Ok(()) };
        let bounds = self.state.bounds();
        replica.release(self.safe_end(&bounds), bounds.needed_index()).await
    }

    async fn evict(
        replica: &Replica,
        safe_end: Offset,
        needed_index: u64,
        until: Option<Position>,
    ) -> io::Result<()> {
        replica.release(safe_end, needed_index).await?;
        match until {
            Some(until) => replica.evict(until).await,
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_metadata::settings::{Defaults, Overrides};
    use esker_types::Term;

    use super::*;

    const HOUR_MS: i64 = 3600 * 1000;

    /// Three segments of ten records and 100 bytes, written at hours 0, 1 and 2.
    fn planned(change: impl FnOnce(&mut PlanInputs)) -> (bool, Option<i64>) {
        let at = |number: i64| Position {
            index: number as u64,
            term: Term(1),
            offset: Offset(10 * number),
        };
        let segments = [0, 1, 2].map(|number| {
            let written_ms = number * HOUR_MS;
            Summary {
                start: at(number),
                end: at(number + 1),
                batch_bytes: 100,
                file_bytes: 100,
                largest_timestamp_ms: written_ms,
                created_ms: written_ms,
            }
        });
        let mut inputs = PlanInputs {
            settings: Overrides::default().resolve(Defaults::built_in(true)),
            served_from: Offset(0),
            safe_end: Offset(30),
            purged_end: Offset(0),
            unused_blocks_end_index: 0,
            needed_index: u64::MAX,
            aged_end: Offset(0),
            pressure: Pressure::None,
            now_ms: 3 * HOUR_MS,
        };
        change(&mut inputs);
        let Plan { roll, evict_until } = plan(&segments, &inputs);
        (roll, evict_until.map(|until| until.offset.0))
    }

    #[test]
    fn uploaded_segments_go_by_age_size_or_pressure() {
        assert_eq!(planned(|_| {}), (false, None));
        assert_eq!(
            planned(|it| it.settings.local_retention_ms = Some(90 * 60_000)),
            (false, Some(20))
        );
        assert_eq!(planned(|it| it.settings.local_retention_ms = Some(1)), (true, Some(30)));
        assert_eq!(planned(|it| it.settings.local_retention_bytes = Some(150)), (false, Some(10)));
        assert_eq!(planned(|it| it.pressure = Pressure::Tight), (true, Some(10)));
        assert_eq!(planned(|it| it.pressure = Pressure::Full), (true, Some(30)));
        assert_eq!(planned(|it| it.aged_end = Offset(25)), (false, Some(20)));
        assert_eq!(planned(|it| it.served_from = Offset(15)), (false, Some(10)));
        assert_eq!(planned(|it| it.purged_end = Offset(15)), (false, Some(20)));
    }

    #[test]
    fn nothing_goes_before_it_is_safe() {
        let unsafe_from = |offset| {
            planned(|it| {
                (it.safe_end, it.pressure) = (Offset(offset), Pressure::Full);
                it.settings.local_retention_ms = Some(1);
            })
        };
        assert_eq!([0, 9, 19].map(unsafe_from), [(false, None), (false, None), (false, Some(10))]);
        let with_block_in_last_segment = planned(|it| {
            (it.served_from, it.needed_index) = (Offset(30), 2);
        });
        assert_eq!(with_block_in_last_segment, (false, Some(20)));
    }
}
