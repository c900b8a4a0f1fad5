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

impl ReplicaDriver<'_> {
    /// Makes an idle replica dormant, and wakes a leader whose lagging follower has returned.
    pub(super) async fn update_dormancy(&mut self, metrics: &RaftMetrics<Types>, now: Instant) {
        let replica = self.replica;
        if replica.is_dormant() {
            if replica.has_lagging_follower(metrics) {
                replica.awake().await;
            }
            return;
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
        } else if self.transfer.is_none() && !replica.has_lagging_follower(metrics) {
            self.has_gone_dormant = replica.try_to_go_dormant().await;
        }
        if !self.has_gone_dormant {
            self.wake_by(now + long_time);
        }
    }
}
