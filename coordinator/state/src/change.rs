//! The changes that a shard's Raft log carries.

use std::collections::BTreeSet;

use esker_types::{CommitId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use crate::consumer::{Consumer, Membership};
use crate::generation::{Generation, MemberProfile};
use crate::offsets::{Committed, Staged};
use crate::offsets_log::RecordStamp;
use crate::queue::{QueueEdit, RequestId};
use crate::queue_answers::{Source, StoredAnswer};
use crate::transaction::{Participant, Transaction};

/// A command takes no more commits once those in it have about this size.
const COMMAND_BYTES: usize = 4 << 20;
/// About what a committed offset takes, besides its metadata.
const OFFSET_BYTES: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Stores a group's generation. The group then uses the classic protocol.
    #[serde(rename = "Settle")]
    PutGeneration {
        group: String,
        generation: Generation,
    },
    /// A static member came back under a new id, and keeps its assignment.
    #[serde(rename = "Replace")]
    ReplaceStaticMember {
        group: String,
        old_id: String,
        new_id: String,
        profile: MemberProfile,
    },
    Commit {
        group: String,
        catalog_version: u64,
        offsets: Vec<(PartitionId, Committed)>,
    },
    DeleteOffsets {
        group: String,
        partitions: Vec<PartitionId>,
    },
    DeleteGroup {
        group: String,
    },
    DeleteTopics(BTreeSet<TopicId>),
    /// A group takes up the consumer protocol, until its next `PutGeneration`.
    #[serde(rename = "Enrol")]
    UseConsumerProtocol {
        group: String,
        membership: Membership,
    },
    #[serde(rename = "Epoch")]
    SetGroupEpoch {
        group: String,
        epoch: i32,
        catalog_version: u64,
    },
    PutConsumer {
        group: String,
        id: String,
        consumer: Box<Consumer>,
    },
    DropConsumer {
        group: String,
        id: String,
        wall_ms: i64,
    },
    PutTransaction {
        id: String,
        transaction: Box<Transaction>,
    },
    /// Adds participants to a transaction, and begins the transaction if none is under way.
    #[serde(rename = "Enlist")]
    AddParticipants {
        id: String,
        participants: Vec<Participant>,
        catalog_version: u64,
        wall_ms: i64,
    },
    DropTransaction {
        id: String,
    },
    Stage {
        group: String,
        producer_id: i64,
        staged: Staged,
        catalog_version: u64,
    },
    Unstage {
        group: String,
        producer_id: i64,
        commits: bool,
    },
    /// Edits a queue, and first creates it if it does not exist.
    Queue {
        queue: String,
        clock_ms: i64,
        catalog_version: u64,
        edits: Vec<QueueEdit>,
    },
    RememberAnswer {
        source: Source,
        request: RequestId,
        answer: StoredAnswer,
    },
    RotateAnswers {
        source: Source,
    },
    /// Applies to the records of `__consumer_offsets` that later changes make. It needs feature
    /// level 2.
    StampRecords(RecordStamp),
    /// Like `DeleteTopics`, but the offsets are kept outside their groups. This change and the next
    /// need feature level 2.
    SetAsideOffsets {
        topics: BTreeSet<TopicId>,
        catalog_version: u64,
    },
    ForgetSetAside {
        topic: TopicId,
        catalog_version: u64,
    },
    /// Comes before the `Unstage` of a commit, and keeps the offsets that it will replace. This
    /// change and the next two need feature level 2.
    KeepReplacedOffsets {
        group: String,
        producer_id: i64,
        commit: CommitId,
    },
    ForgetReplacedOffsets(BTreeSet<CommitId>),
    ForgetPendingCommits(BTreeSet<u64>),
}

impl Change {
    /// Divides one step's changes into commands, of which there is at least one.
    ///
    /// A step that recovers a topic's offsets, or moves them back, can commit more than a message
    /// between nodes may hold. It is safe to cut such a step between two commits: if only its first
    /// commands survive, the step is taken again.
    pub fn split_step(changes: &[Change]) -> Vec<&[Change]> {
        let (mut commands, mut start, mut size_bytes) = (Vec::new(), 0, 0);
        for (index, change) in changes.iter().enumerate() {
            let Change::Commit { group, offsets, .. } = change else { continue };
            if size_bytes >= COMMAND_BYTES {
                commands.push(&changes[start..index]);
                start = index;
                size_bytes = 0;
            }
            let sizes = offsets.iter().map(|(_, it)| OFFSET_BYTES + it.metadata.len());
            size_bytes += group.len() + sizes.sum::<usize>();
        }
        commands.push(&changes[start..]);
        commands
    }

    /// Whether the change may make a record of `__consumer_offsets`, now or at a transaction's end.
    pub fn concerns_groups(&self) -> bool {
        !matches!(
            self,
            Change::PutTransaction { .. }
                | Change::AddParticipants { .. }
                | Change::DropTransaction { .. }
                | Change::Queue { .. }
                | Change::ForgetSetAside { .. }
                | Change::KeepReplacedOffsets { .. }
                | Change::ForgetReplacedOffsets(_)
                | Change::ForgetPendingCommits(_)
                | Change::RememberAnswer { .. }
                | Change::RotateAnswers { .. }
        )
    }
}

#[cfg(test)]
mod tests {
    use esker_types::Offset;
    use esker_types::envelope::pack;

    use super::*;

    #[test]
    fn a_step_with_many_commits_becomes_commands_of_bounded_size() {
        let committed = Committed {
            offset: Offset(1),
            leader_epoch: -1,
            metadata: "m".repeat(4096).into(),
            wall_ms: 0,
            retention_ms: None,
        };
        let offsets = vec![(PartitionId { topic: TopicId::default(), index: 0 }, committed); 100];
        let commit = Change::Commit { group: "g".to_owned(), catalog_version: 1, offsets };
        let mut changes = vec![commit; 25];
        changes.push(Change::ForgetSetAside { topic: TopicId::default(), catalog_version: 1 });

        let commands = Change::split_step(&changes);
        assert_eq!(commands.len(), 3);
        assert!(commands.iter().all(|command| pack(command).len() < COMMAND_BYTES + (1 << 20)));
        assert!(commands.concat() == changes, "the changes are not the same");
        assert_eq!(Change::split_step(&changes[..2]).len(), 1);
        assert_eq!(Change::split_step(&[]).len(), 1);
    }
}
