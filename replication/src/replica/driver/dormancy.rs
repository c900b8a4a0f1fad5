//! When the driver makes its replica [dormant](crate::replica::instance).

use std::sync::atomic::Ordering;
use std::time::Duration;

use esker_host::rig::scaled;
use openraft::RaftMetrics;
use tokio::time::Instant;

use super::ReplicaDriver;
use crate::raft::Types;

/// A partition's replica goes dormant once Raft has been unused for this long.
const IDLE_TIME: Duration = Duration::from_secs(10);
/// The same, if it has had no records since it woke. That bounds the instances that exist at once
/// while many partitions start or fail over.
const IDLE_TIME_WITHOUT_RECORDS: Duration = Duration::from_secs(1);
/// A follower that can't catch up, or a partition that has become busy, holds a slot only this long.
const CATCH_UP_SLOT_TIME_MAX: Duration = Duration::from_secs(10);

impl ReplicaDriver<'_> {
    /// Makes an idle replica dormant, and wakes a leader whose lagging follower has returned.
    pub(super) async fn update_dormancy(&mut self, metrics: &RaftMetrics<Types>, now: Instant) {
        let replica = self.replica;
        if replica.is_dormant() {
            return self.wake_for_lagging_follower(metrics, now).await;
        }
        match self.catch_up_until {
            Some(until) if now < until => self.wake_by(until),
            _ => self.release_catch_up_slot(),
        }
        let (applied, end, unannounced) = {
            let state = replica.core.state.lock();
            (state.applied, state.log.end(), state.direct.unannounced)
        };
        let long_time = scaled(IDLE_TIME, Duration::from_millis(100));
        let short_time = scaled(IDLE_TIME_WITHOUT_RECORDS, Duration::from_millis(20));
        let idle_at =
            replica.idle_at(if end.offset == self.idle_offset { short_time } else { long_time });
        if now < idle_at {
            return self.wake_by(idle_at);
        }
        self.idle_offset = end.offset;
        if unannounced > 0 {
            replica.announce_direct_appends().await;
            return self.wake_by(now + short_time);
        }
        if applied != end {
            // The message with the commit index may be lost, and a dormant leader sends no other.
            if self.leadership.is_none()
                && replica.knows_commit_index.swap(false, Ordering::Relaxed)
            {
                self.wake_by(now);
            }
        } else if self.transfer.is_none() && replica.lagging_followers(metrics).is_empty() {
            self.has_gone_dormant = replica.try_to_go_dormant().await;
        }
        if self.has_gone_dormant {
            self.release_catch_up_slot();
        } else {
            self.wake_by(now + long_time);
        }
    }

    /// A node that returns may lag behind every leader here, so they take turns. None wakes while that
    /// node is starting, since it would stay awake until its follower's log is open. A follower that is
    /// open by then asks for a heartbeat, which wakes its own leader.
    async fn wake_for_lagging_follower(&mut self, metrics: &RaftMetrics<Types>, now: Instant) {
        let replica = self.replica;
        let transport = &replica.transport;
        if replica.lagging_followers(metrics).into_iter().all(|id| transport.is_starting(id)) {
            return self.release_catch_up_slot();
        }
        if self.catch_up_slot.take(&transport.backlog.catch_ups) {
            let until = now + scaled(CATCH_UP_SLOT_TIME_MAX, Duration::from_millis(500));
            self.catch_up_until = Some(until);
            self.wake_by(until);
            replica.awake().await;
        }
    }

    fn release_catch_up_slot(&mut self) {
        self.catch_up_slot.release();
        self.catch_up_until = None;
    }
}
