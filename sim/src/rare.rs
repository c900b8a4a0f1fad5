//! States that only some seeds reach. A check proves little about a state that no seed reaches.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Rare {
    /// A node failed while the cluster was forming
    FaultWhileForming,
    /// A replica dropped entries that were never committed
    TailDropped,
    /// A replica was sent a snapshot
    SnapshotInstalled,
    /// A shard's state was checkpointed in a file of its own
    SnapshotFileWritten,
    /// A dormant leader woke, and went on in its term
    LeaderWoke,
    /// A dormant follower woke
    FollowerWoke,
    /// A retried batch was recognised as a duplicate
    RetryRecognised,
    /// A consumer fell behind the log's start
    OutOfRange,
    /// Retention moved a log's start
    Expired,
    /// Power was cut while a sync was waiting
    PowerCutBeforeSync,
    /// A node died before it was ready
    DiedWhileStarting,
    /// A replica started from a cached checkpoint
    Resumed,
    /// A replica stopped for a disk error
    ReplicaStopped,
    /// A replica was repaired after damage
    DamageRepaired,
    /// A node ran out of room
    DiskFull,
    /// A leader went on without a full follower
    EntriesWithheld,
    /// A full follower took its leader's state, and kept its log
    StateAdopted,
    /// A node came back with an empty disk
    DiskReplaced,
    /// A node came back with an older copy of its disk
    DiskRolledBack,
    /// A node stopped because the bucket knew more than its disk
    RollbackRefused,
    /// A restore found that the old cluster still ran
    RestoreRefused,
    /// An object that had vanished from the bucket was published again
    Republished,
    /// The bucket held the catalog as a full copy and deltas
    CatalogDelta,
    /// A replica moved back to a node that it had left
    ReplicaReturned,
    /// A node was removed from the cluster
    NodeRemoved,
    /// Groups committed and a topic was created while two nodes were down
    TwoNodesDown,
    /// A node stopped with no successor for some of its Raft groups
    NoSuccessor,
    /// An edit of a manifest was left in doubt
    EditInDoubt,
    /// Records were read from the bucket
    BucketRead,
    /// Fragments were folded into an index node
    Folded,
    /// A shard was published as the commands since its last whole document
    DocumentExtended,
    /// A write landed in the store after its caller had given up
    LateWrite,
    /// An object was deleted that no published root had named
    OrphanSwept,
    /// A consumer was told to drop an aborted record
    AbortHidden,
    /// A consumer passed over a record that a later one had replaced
    Compacted,
    /// A consumer passed over a tombstone that had expired
    TombstoneGone,
    /// A log was compacted without the bucket
    LogCompacted,
    /// A compacted topic was read while the store was down
    TableReadWithoutStore,
    /// A partition aborted a transaction that no coordinator knew of
    HangingAborted,
    /// A worker's lease had ended when it was settled
    LeaseLost,
    /// A queue got the same admin request twice
    OrderRepeated,
    /// A commit was refused from a member whose partition had another owner
    FencedCommitRefused,
    /// Two transactions ended that had staged the same offset
    RivalOffsetsCommitted,
    /// A dead letter was written twice
    LetterRepeated,
    /// A cluster was restored while the old one was running under faults
    RestoredUnderFire,
    /// A restore lost a tail that was not published
    RestoreLostTail,
    /// A restore made fragments of tail objects
    TailsSealed,
    /// A restore aborted a committed transaction that it had only a part of
    RestoreAbortedCommit,
    /// A restore took records from a surviving disk
    RestoredFromDisk,
    /// A partition that had lost its majority was restarted from a replica
    RestartedFromReplica,
    /// A partition that had lost its majority was restarted from the bucket
    RestartedFromBucket,
    /// A deleted topic was recovered
    TopicRecovered,
    /// Truncated records were recovered
    RecordsRecovered,
    /// Compaction was taken back
    CompactionUndone,
}

impl Rare {
    pub fn logged_as(words: &str) -> Option<Rare> {
        let signs = [
            ("dropping entries", Rare::TailDropped),
            ("installing a snapshot", Rare::SnapshotInstalled),
            ("resuming from a cached checkpoint", Rare::Resumed),
            ("a snapshot file is written", Rare::SnapshotFileWritten),
            ("a leader wakes", Rare::LeaderWoke),
            ("a follower wakes", Rare::FollowerWoke),
            ("a replica has stopped", Rare::ReplicaStopped),
            ("the damage is repaired", Rare::DamageRepaired),
            ("a log has come back", Rare::ReplicaReturned),
            ("the disk is full", Rare::DiskFull),
            ("withholding entries", Rare::EntriesWithheld),
            ("taking the leader's state", Rare::StateAdopted),
            ("some leaders found no successor", Rare::NoSuccessor),
            ("aborting a hanging", Rare::HangingAborted),
            ("an edit is in doubt", Rare::EditInDoubt),
            ("the log is compacted", Rare::LogCompacted),
            ("restarting from this node's replica", Rare::RestartedFromReplica),
            ("restarting from the store", Rare::RestartedFromBucket),
        ];
        signs.into_iter().find(|(sign, _)| words.starts_with(sign)).map(|(_, state)| state)
    }
}
