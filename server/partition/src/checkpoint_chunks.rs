//! The parts of a partition's state that its checkpoints write only once: the older aborts, and the
//! sealed runs of HTTP record ids.
//!
//! A checkpoint writes all of its chunks again unless it only drops some from the front and adds some
//! at the back. So both kinds share one list, in the order in which they were made, and an expired
//! chunk stays there until it is at the front or the expired ones outweigh the others.

use std::collections::BTreeSet;
use std::io;

use bytes::Bytes;
use esker_types::envelope::pack;

use crate::message_ids::is_run;
use crate::snapshot::PartitionSnapshot;

/// The chunks of one state's last checkpoint. A state that replaces it must begin with none.
#[derive(Default)]
pub(crate) struct CheckpointChunks {
    all: Vec<Bytes>,
    /// Those that hold aborts.
    aborts: Vec<Bytes>,
}

impl CheckpointChunks {
    /// Completes `state`, which was decoded from the checkpoint that has these `chunks`.
    pub fn join(state: &mut PartitionSnapshot, chunks: &[Bytes]) -> io::Result<CheckpointChunks> {
        let (runs, aborts): (Vec<_>, Vec<_>) = chunks.iter().cloned().partition(|it| is_run(it));
        state.messages.join_chunks(&runs)?;
        state.transactions.join_chunks(&aborts)?;
        Ok(CheckpointChunks { all: chunks.to_vec(), aborts })
    }

    /// Encodes `state` as a checkpoint and its chunks. `state` is the same afterwards.
    pub fn split(&mut self, state: &mut PartitionSnapshot) -> (Vec<u8>, Vec<Bytes>) {
        // The large parts are taken out for a moment, so that the other parts need no copy.
        let rest = state.transactions.split_into_chunks(&mut self.aborts);
        let transactions = std::mem::replace(&mut state.transactions, rest);
        let runs = state.messages.take_chunks();
        let encoded = pack(&*state);
        state.messages.join_chunks(&runs).expect("these are the runs' own chunks");
        state.transactions = transactions;
        self.keep(&[&self.aborts[..], &runs[..]].concat());
        (encoded, self.all.clone())
    }

    /// Adds the new chunks of `live`, and drops expired ones. A chunk is known by its address, which
    /// no other can take while `all` holds it.
    fn keep(&mut self, live: &[Bytes]) {
        let addresses = |chunks: &[Bytes]| BTreeSet::from_iter(chunks.iter().map(|it| it.as_ptr()));
        let size_bytes = |chunks: &[Bytes]| chunks.iter().map(Bytes::len).sum::<usize>();
        let (old_addresses, live_addresses) = (addresses(&self.all), addresses(live));
        let is_live = |chunk: &Bytes| live_addresses.contains(&chunk.as_ptr());
        self.all.extend(live.iter().filter(|it| !old_addresses.contains(&it.as_ptr())).cloned());
        let expired_count = self.all.iter().position(is_live).unwrap_or(self.all.len());
        self.all.drain(..expired_count);
        if size_bytes(&self.all) > 2 * size_bytes(live) {
            self.all.retain(is_live);
        }
    }
}

impl PartitionSnapshot {
    /// Completes a state that was decoded from the checkpoint that has these `chunks`.
    pub fn join_chunks(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        CheckpointChunks::join(self, chunks).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use esker_api_types::MESSAGE_IDS_FROM;
    use esker_host::Clock;
    use esker_segment::batch::{Builder, Header, end_marker};
    use esker_types::Offset;
    use esker_types::envelope::unpack;
    use tokio::time::Instant;

    use super::*;

    const IDS_EACH_MINUTE: usize = 100;

    struct Fixed(i64);

    impl Clock for Fixed {
        fn now_ms(&self) -> i64 {
            self.0
        }
    }

    #[derive(Default)]
    struct Replica {
        state: PartitionSnapshot,
        chunks: CheckpointChunks,
        end: Offset,
        now_ms: i64,
        /// The chunks of the last checkpoint.
        saved: Vec<Bytes>,
    }

    impl Replica {
        fn apply(&mut self, batch: &[u8]) {
            let header = Header { base_offset: self.end, ..Header::parse(batch).unwrap() };
            self.state.apply_batch(&header, batch, self.now_ms, 1);
            self.end = header.next_offset();
        }

        fn apply_record(&mut self, mut batch: Builder) {
            batch.push(42, None, None, &[]);
            self.apply(&batch.finish());
        }

        fn abort(&mut self, count: usize) {
            for _ in 0..count {
                self.apply_record(Builder::new().producer(7, 1, 0).transactional());
                self.apply(&end_marker(7, 1, false, 42));
            }
        }

        /// Publishes a run of ids, and writes a checkpoint. Returns whether that had to write the
        /// earlier chunks again.
        fn pass_minute(&mut self) -> bool {
            self.now_ms += 60_000;
            for _ in 0..IDS_EACH_MINUTE {
                self.apply_record(Builder::new().producer(MESSAGE_IDS_FROM + self.end.0, 1, 0));
            }
            self.state.messages.expire(&Fixed(self.now_ms), Instant::now());
            let whole = pack(&self.state);
            let (encoded, chunks) = self.chunks.split(&mut self.state);
            assert_eq!(pack(&self.state), whole);
            assert!(encoded.len() < 3000, "{} bytes are not in chunks", encoded.len());
            assert!(chunks.concat().len() < 4 * whole.len());

            let mut joined: PartitionSnapshot = unpack(&encoded).unwrap();
            joined.join_chunks(&chunks).unwrap();
            assert_eq!(pack(&joined), whole);

            let kept = self.saved.iter().filter(|it| chunks.contains(it)).count();
            let is_increment = self.saved.ends_with(&chunks[..kept]) && chunks.len() - kept <= 2;
            self.saved = chunks;
            !is_increment
        }

        fn count_rewrites(&mut self, minutes: usize) -> usize {
            (0..minutes).filter(|_| self.pass_minute()).count()
        }
    }

    #[test]
    fn a_checkpoint_writes_only_the_newest_ids() {
        let mut replica = Replica::default();
        assert_eq!(replica.count_rewrites(50), 0);
        // The wall clock ends an id after half an hour.
        assert_eq!(replica.saved.len(), 30);

        let (encoded, chunks) = replica.chunks.split(&mut replica.state);
        assert!(unpack::<PartitionSnapshot>(&encoded).unwrap().join_chunks(&chunks[1..]).is_err());
        replica.state = unpack(&encoded).unwrap();
        replica.chunks = CheckpointChunks::join(&mut replica.state, &chunks).unwrap();
        assert_eq!(replica.count_rewrites(2), 0);
    }

    #[test]
    fn ids_that_expire_behind_aborts_seldom_make_a_checkpoint_write_everything() {
        let mut replica = Replica::default();
        replica.abort(256);
        assert_eq!(replica.count_rewrites(45), 0);
        replica.abort(256);
        assert_eq!(replica.count_rewrites(45), 1);
        replica.state.transactions.forget_before(replica.end);
        assert_eq!(replica.count_rewrites(45), 0);
        assert!(replica.saved.iter().all(|it| is_run(it)));
    }
}
