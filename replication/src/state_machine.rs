//! The state machine that a Raft group's entries are applied to.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_log::Sequence;
use esker_segment::Position;
use esker_segment::batch::Header;

/// The state that a Raft group replicates. Its methods are called with the replica's lock held, so
/// they must not call the replica, and nobody may call the replica while holding a lock that they
/// take.
///
/// A snapshot holds the latest state, although its position is an earlier one in the log. So after
/// [`StateMachine::restore`] the state may be ahead of [`StateMachine::advance`], until the entries
/// in between have arrived. Those entries are not applied twice, and a leader is never in that
/// condition.
pub trait StateMachine: Send + Sync + 'static {
    /// Decides on a batch that is about to enter the leader's log, at the offset and in the epoch
    /// of `header`. Calls come in log order, ahead of [`StateMachine::apply_batch`].
    fn admit(&self, _header: &Header, _batch: &[u8]) -> Sequence {
        Sequence::Next
    }

    /// Applies a committed batch. Only the part that [`esker_segment::batch::part_to_apply`] keeps
    /// is sure to be there.
    fn apply_batch(&self, _header: &Header, _batch: &[u8]) {}

    /// Returns the answer for whoever proposed `command`. An error stops this replica.
    fn apply_command(&self, command: &[u8]) -> io::Result<Bytes>;

    /// Everything before `applied` is committed and applied. Proposers hear of it after this.
    fn advance(&self, _applied: Position) {}

    /// Called when the replica has stopped, has found damage, or leads while some node's disk fills
    /// up. None of these brings an entry, so whoever maintains the replica would not notice.
    fn request_maintenance(&self) {}

    fn encode(&self) -> Vec<u8>;

    fn restore(&self, state: &[u8]) -> io::Result<()>;

    /// Like [`StateMachine::encode`], but with a part of the state left to the
    /// [chunks](esker_log::Checkpoint::chunks) of a checkpoint. A snapshot always has the whole.
    fn encode_checkpoint(&self) -> (Vec<u8>, Vec<Bytes>) {
        (self.encode(), Vec::new())
    }

    /// Follows [`StateMachine::restore`] of a checkpoint's state, with that checkpoint's chunks.
    fn restore_chunks(&self, _chunks: &[Bytes]) -> io::Result<()> {
        Ok(())
    }

    /// A machine whose state can grow too large to encode under the replica's lock returns itself.
    /// Its checkpoints are then incremental, and a start applies again the entries since the last
    /// full one.
    fn large_state(self: Arc<Self>) -> Option<Arc<dyn LargeState>> {
        None
    }
}

/// Gives what [`StateMachine::encode`] would have given when this was made.
pub type Encoder = Box<dyn FnOnce() -> Vec<u8> + Send>;

/// Puts a decoded state in the place of the machine's.
pub type Installer = Box<dyn FnOnce() + Send>;

/// Encoding and restoring, each split into a slow step that takes no lock and a quick one.
pub trait LargeState: Send + Sync + 'static {
    /// Called with the replica's lock held. The result runs on a thread for blocking work.
    fn encoder(&self) -> Encoder;

    /// Called on a thread for blocking work. The result runs with the replica's lock held.
    fn decode(self: Arc<Self>, state: &[u8]) -> io::Result<Installer>;
}
