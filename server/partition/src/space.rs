//! How much room the logs have left. Uploaded data leaves first, and then no more records are taken.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

use esker_cluster::Cluster;
use esker_types::NodeOption::DiskLimit;

/// Kept free for what must go on when producers can't: commits, checkpoints and followers.
const RESERVE_BYTES_MAX: u64 = 1 << 30;
const RESERVE_SHARE_MAX: u64 = 10;
/// A follower that catches up although its disk is full leaves an eighth of the reserve.
const KEPT_RESERVE_SHARE: u64 = 8;
/// To its peers, a full node has room again at once if that is a tenth of what its records take.
const MARGIN_SHARE: u64 = 10;
/// With less than a fifth of their room left, the logs give up what is in the bucket.
const TIGHT_SHARE: i64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    None,
    Tight,
    Full,
}

#[derive(Default)]
pub struct Space {
    /// As last measured, less what producers have been promised since.
    room_bytes: AtomicI64,
    pub used_bytes: AtomicU64,
    /// The last measurement found no room.
    was_full: AtomicBool,
}

impl Space {
    /// `used_bytes` is what the partitions hold.
    pub(crate) fn measure(&self, cluster: &Cluster, limit_bytes: Option<u64>, used_bytes: u64) {
        let Ok(disk) = cluster.host.disk.space(&cluster.config.data_directory) else { return };
        let reserve_bytes = RESERVE_BYTES_MAX.min(disk.total_bytes / RESERVE_SHARE_MAX);
        let signed = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
        let allowed_bytes = limit_bytes.map_or(i64::MAX, signed) - signed(used_bytes);
        let room_bytes = allowed_bytes.min(signed(disk.free_bytes) - signed(reserve_bytes));
        self.used_bytes.store(used_bytes, Relaxed);
        self.room_bytes.store(room_bytes, Relaxed);
        let usable_bytes = signed(disk.free_bytes) - signed(reserve_bytes / KEPT_RESERVE_SHARE);
        cluster.transport.set_room(room_bytes, usable_bytes, signed(used_bytes / MARGIN_SHARE));
        let was_full = self.was_full.swap(room_bytes <= 0, Relaxed);
        if room_bytes <= 0 && !was_full {
            tracing::warn!(
                used_bytes,
                free_bytes = disk.free_bytes,
                reserve_bytes,
                "the disk is full, and takes no records until uploads or retention make room: \
                 check `esker tier status`, free some space, or raise {DiskLimit}"
            );
        }
    }

    pub fn room_bytes(&self) -> i64 {
        self.room_bytes.load(Relaxed)
    }

    /// Takes room for a batch, if any is left.
    pub fn take(&self, size_bytes: usize) -> bool {
        self.room_bytes() > 0 && self.room_bytes.fetch_sub(size_bytes as i64, Relaxed) > 0
    }

    /// Takes room for a copy of something that the bucket has, but only if the disk then stays well
    /// clear of [`Pressure::Tight`], at which the copy would be removed again.
    pub(crate) fn take_spare(&self, size_bytes: u64) -> bool {
        self.has_spare(size_bytes) && self.take(size_bytes as usize)
    }

    pub(crate) fn has_spare(&self, size_bytes: u64) -> bool {
        let used_bytes = self.used_bytes.load(Relaxed).saturating_add(size_bytes);
        let needed_bytes = size_bytes.saturating_add(used_bytes / (TIGHT_SHARE as u64 - 2));
        u64::try_from(self.room_bytes()).is_ok_and(|room_bytes| room_bytes > needed_bytes)
    }

    pub fn pressure(&self) -> Pressure {
        match self.room_bytes() {
            ..=0 => Pressure::Full,
            room if room < self.used_bytes.load(Relaxed) as i64 / (TIGHT_SHARE - 1) => {
                Pressure::Tight
            }
            _ => Pressure::None,
        }
    }
}
