//! A shard's commands beyond its published document: how a leader keeps them for the next tail object,
//! and how they are read back.

use std::collections::VecDeque;

use bytes::Bytes;
use esker_tiering::{Bucket, Error, TailBuilder, TailListing};
use esker_types::RaftGroup;

use crate::shard::{Shard, ShardSnapshot};
use crate::shard_document;

/// Beyond this, the commands are dropped, and a document has to take their place.
const KEPT_BYTES_MAX: usize = 4 << 20;

#[derive(Default)]
pub struct ShardTail {
    /// Commands are kept only while this node uploads them.
    is_kept: bool,
    /// The version before the first of `commands`.
    base_version: u64,
    commands: VecDeque<Bytes>,
    size_bytes: usize,
    /// The highest version that this node has published as a document.
    document_version: u64,
    /// A restore would find this version, or a later one.
    bucket_version: u64,
    /// Someone waits for `bucket_version` to reach this.
    awaited_version: u64,
}

impl ShardTail {
    pub(crate) fn record(&mut self, version_before: u64, command: &[u8]) {
        let follows = self.base_version + self.commands.len() as u64 == version_before;
        if !follows || self.size_bytes > KEPT_BYTES_MAX {
            self.drop_commands_until(u64::MAX);
            self.base_version = version_before;
        }
        if self.is_kept {
            self.size_bytes += command.len();
            self.commands.push_back(Bytes::copy_from_slice(command));
        }
    }

    pub(crate) fn note_document(&mut self, version: u64) {
        self.document_version = self.document_version.max(version);
        self.note_in_bucket(version);
    }

    fn note_in_bucket(&mut self, version: u64) {
        self.bucket_version = self.bucket_version.max(version);
        self.drop_commands_until(self.bucket_version);
    }

    fn drop_commands_until(&mut self, version: u64) {
        while let Some(command) = self.commands.pop_front_if(|_| self.base_version < version) {
            self.base_version += 1;
            self.size_bytes -= command.len();
        }
    }
}

impl Shard {
    pub fn keep_commands(&self, is_kept: bool) {
        let mut tail = self.state.1.lock();
        tail.is_kept = is_kept;
        if !is_kept {
            tail.drop_commands_until(u64::MAX);
        }
    }

    /// Whether a transaction depends on a version that the bucket lacks. Other changes don't cause an
    /// upload of their own, and can wait for the next document.
    pub fn has_urgent_commands(&self) -> bool {
        let ShardSnapshot { version, coordinator } = &*self.state.0.lock();
        let (commits, tail) = (&coordinator.commits, self.state.1.lock());
        let has_commits = !commits.pending.is_empty() || !commits.replaced.is_empty();
        tail.bucket_version < if has_commits { *version } else { tail.awaited_version }
    }

    /// Adds the commands that the bucket lacks to `object`, and returns the version after them. It
    /// returns `None` if there are none, or if they would not continue what the bucket has.
    pub fn add_commands(&self, object: &mut TailBuilder) -> Option<u64> {
        let tail = &mut *self.state.1.lock();
        if tail.commands.is_empty() || tail.base_version > tail.bucket_version {
            return None;
        }
        object.add_commands(self.index, tail.base_version, tail.commands.make_contiguous());
        Some(tail.base_version + tail.commands.len() as u64)
    }

    /// Call this once the object that [`Shard::add_commands`] added to is stored.
    pub fn note_commands_stored(&self, version: u64) {
        self.state.1.lock().note_in_bucket(version);
    }

    pub fn document_version(&self) -> u64 {
        self.state.1.lock().document_version
    }

    /// Whether a restore would find `version`. If not, the next round of uploads sees to that.
    pub fn request_in_bucket(&self, version: u64) -> bool {
        let mut tail = self.state.1.lock();
        tail.awaited_version = tail.awaited_version.max(version);
        tail.bucket_version >= version
    }
}

/// What the bucket has of a shard.
#[derive(Default)]
pub struct ShardHistory {
    pub snapshot: ShardSnapshot,
    /// The generation that published the document, if there is one.
    pub generation: Option<u32>,
    /// Why some of the last commands are left out.
    pub loss: Option<Error>,
}

impl ShardHistory {
    /// `tails` must have been listed before the call.
    pub async fn read(
        bucket: &Bucket,
        index: u16,
        tails: &TailListing,
    ) -> Result<ShardHistory, Error> {
        let group = RaftGroup::Shard(index);
        let name = group.to_string();
        let document = bucket.read_state(name.as_str()).await?;
        let revision = document.as_ref().map(|it| (it.generation, it.version));
        let mut snapshot = ShardSnapshot::default();
        if let Some(document) = document {
            let decoding = esker_host::spawn_blocking(move || shard_document::decode(&document));
            let decoded = decoding.await.map_err(|_| Error::Stopped)?;
            snapshot = decoded.map_err(|error| Error::Damaged {
                key: format!("state/{name}"),
                reason: error.to_string(),
            })?;
        }
        let runs = tails.shard_chain(index, revision);
        let places = Vec::from_iter(runs.iter().map(|(object, run)| (*object, run.extent)));
        let mut read = runs.iter().zip(bucket.read_extents(&places).await?);
        let applied = read.try_for_each(|((_, run), bytes)| {
            let damaged =
                |reason| Error::Damaged { key: format!("of the tail of {group}"), reason };
            let commands = run.after(snapshot.version, &bytes?);
            let commands = commands.ok_or_else(|| damaged("its commands can't be read".into()))?;
            commands
                .iter()
                .try_for_each(|it| snapshot.apply(it))
                .map_err(|it| damaged(it.to_string()))
        });
        Ok(ShardHistory { snapshot, generation: revision.map(|it| it.0), loss: applied.err() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_commands_never_have_a_gap() {
        let kept = |tail: &ShardTail| (tail.base_version, tail.commands.len(), tail.size_bytes);
        let mut tail = ShardTail { is_kept: true, ..ShardTail::default() };
        (4..7).for_each(|version| tail.record(version, b"ab"));
        assert_eq!(kept(&tail), (4, 3, 6));
        tail.note_document(5);
        assert_eq!(kept(&tail), (5, 2, 4));
        // A snapshot has moved the version on.
        tail.record(20, &vec![0; KEPT_BYTES_MAX + 1]);
        assert_eq!(kept(&tail), (20, 1, KEPT_BYTES_MAX + 1));
        tail.record(21, b"c");
        assert_eq!(kept(&tail), (21, 1, 1));
    }
}
