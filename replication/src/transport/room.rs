//! How much room this node's disk has for records, and each peer's. Pongs carry the figure.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use super::state::Transport;
use crate::ReplicaId;

/// An append up to this size is taken even if the disk is about to run out. It may carry the command
/// that frees space.
const SMALL_APPEND_BYTES_MAX: usize = 64 << 10;
/// A node that was full, and has only a little room, counts as full for this long.
const LITTLE_ROOM_DELAY: Duration = Duration::from_secs(10);

/// Keeps a node at the edge of its limit from changing between full and not full at each measurement.
/// Every change wakes all leaders in the cluster, and changes their in-sync replicas.
///
/// A little room has to count in the end, because retention may never free more.
#[derive(Default)]
pub(super) struct RoomHysteresis {
    little_room_since: Option<Instant>,
}

impl RoomHysteresis {
    /// The room to report, if `room_bytes` are measured now. Less than `margin_bytes` is a little.
    fn filter(&mut self, now: Instant, was_full: bool, room_bytes: i64, margin_bytes: i64) -> i64 {
        if was_full && (1..margin_bytes).contains(&room_bytes) {
            let since = *self.little_room_since.get_or_insert(now);
            if now < since + LITTLE_ROOM_DELAY {
                return 0;
            }
        }
        self.little_room_since = None;
        room_bytes
    }
}

impl Transport {
    /// Notes a measurement of this node's disk. It is full once `room_bytes` are used. A follower
    /// that a commit needs goes on beyond that, until `usable_bytes` are used. A full node has room
    /// again at once only with `margin_bytes` of it.
    pub fn set_room(&self, room_bytes: i64, usable_bytes: i64, margin_bytes: i64) {
        self.usable_bytes.store(usable_bytes, Relaxed);
        let (now, is_full) = (Instant::now(), self.is_full(self.me));
        let room_bytes = self.room_hysteresis.lock().filter(now, is_full, room_bytes, margin_bytes);
        let was_full = self.room_bytes.swap(room_bytes, Relaxed) <= 0;
        if was_full != (room_bytes <= 0) {
            self.announce_room();
        }
    }

    /// Whether an append of this size must be refused, so that it does not take the space that the
    /// node's other logs need to keep running.
    pub(crate) fn lacks_space_for(&self, size_bytes: usize) -> bool {
        size_bytes > SMALL_APPEND_BYTES_MAX && self.usable_bytes.load(Relaxed) <= 0
    }

    /// Counts an append that a follower here has received. A follower that catches up could
    /// otherwise go far past the limit before the next measurement.
    pub(crate) fn use_room(&self, size_bytes: usize) {
        let size_bytes = size_bytes as i64;
        self.usable_bytes.fetch_sub(size_bytes, Relaxed);
        let old_room_bytes = self.room_bytes.fetch_sub(size_bytes, Relaxed);
        if (1..=size_bytes).contains(&old_room_bytes) {
            self.announce_room();
        }
    }

    /// `None` unless the member is live.
    pub(crate) fn room_bytes_of(&self, id: ReplicaId) -> Option<i64> {
        match id == self.me {
            true => Some(self.room_bytes.load(Relaxed)),
            false => self.session(id, |session| session.room_bytes),
        }
    }

    pub(crate) fn is_full(&self, id: ReplicaId) -> bool {
        self.room_bytes_of(id).is_some_and(|room_bytes| room_bytes <= 0)
    }

    /// Tells this node's leaders that some node has filled up, or has room again.
    pub(super) fn announce_room(&self) {
        let leaders = self.led().into_iter().filter_map(|group| self.replica(group));
        leaders.for_each(|replica| replica.on_room_changed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MARGIN_BYTES: i64 = 100;

    /// Takes one measurement a second, and returns the seconds at which the node counts as not full.
    fn seconds_with_room(measurements: &[i64]) -> Vec<u64> {
        let (mut hysteresis, start) = (RoomHysteresis::default(), Instant::now());
        let (mut is_full, mut seconds) = (false, Vec::new());
        for (second, &room_bytes) in (0..).zip(measurements) {
            let now = start + Duration::from_secs(second);
            is_full = hysteresis.filter(now, is_full, room_bytes, MARGIN_BYTES) <= 0;
            if !is_full {
                seconds.push(second);
            }
        }
        seconds
    }

    #[test]
    fn a_node_at_the_edge_of_its_limit_stays_full() {
        assert_eq!(seconds_with_room(&[5, -5].repeat(20)), [0]);
    }

    #[test]
    fn much_room_counts_at_once_and_a_little_after_a_delay() {
        assert_eq!(seconds_with_room(&[0, 5, MARGIN_BYTES, 5]), [2, 3]);
        let twice = [&[0][..], &[5; 12], &[0], &[5; 11]].concat();
        assert_eq!(seconds_with_room(&twice), [11, 12, 24]);
    }
}
