//! How much room this node's disk has for records, and each peer's. Pongs carry the figure.

use std::sync::atomic::Ordering::Relaxed;

use super::state::Transport;
use crate::ReplicaId;

/// An append up to this size is taken even if the disk is about to run out. It may carry the command
/// that frees space.
const SMALL_APPEND_BYTES_MAX: usize = 64 << 10;

impl Transport {
    /// Notes a measurement of this node's disk. It is full once `room_bytes` are used. A follower
    /// that a commit needs goes on beyond that, until `usable_bytes` are used.
    pub fn set_room(&self, room_bytes: i64, usable_bytes: i64) {
        self.usable_bytes.store(usable_bytes, Relaxed);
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
