//! The queue operations that are answered at once.

use esker_types::{PartitionId, TopicId};
use kafka_protocol::ResponseError;

use super::active::ActiveQueue;
use crate::message::queue::{QueueOperation, QueueResponse, Redrive, When};
use esker_coordinator_state::queue::{QueueEdit, Run, RunState, partitions_of};
use esker_coordinator_state::queue_answers::Redriven;
use esker_coordinator_state::require;

impl ActiveQueue<'_> {
    pub(super) fn run(
        &mut self,
        operation: &QueueOperation,
    ) -> Result<QueueResponse, ResponseError> {
        let check_no_members =
            |it: &Self| require(it.queue.members.is_empty(), ResponseError::NonEmptyGroup);
        match operation {
            QueueOperation::Settle(all) => {
                return Ok(QueueResponse::Settled(all.iter().map(|it| self.settle(it)).collect()));
            }
            QueueOperation::Describe(_) => {
                self.follow_topics();
                return Ok(QueueResponse::Reports(vec![self.report()]));
            }
            QueueOperation::Peek(count) => return Ok(QueueResponse::Spans(self.peek(*count))),
            QueueOperation::PendingDeadLetters(count) => {
                return Ok(QueueResponse::Spans(self.pending_dead_letters(*count)));
            }
            QueueOperation::Redrive(Some(redrive)) => {
                return self.redrive(redrive).map(QueueResponse::Redriven);
            }
            QueueOperation::Redrive(None) => {
                return Ok(QueueResponse::Redriven(Redriven::default()));
            }
            QueueOperation::WriteOff(ends) => {
                for &(dead, until) in ends {
                    if self.queue.redriven.get(&dead).is_none_or(|passed| *passed < until) {
                        self.edit(QueueEdit::Redriven(dead, until));
                    }
                }
            }
            QueueOperation::Abandon { worker, partitions } => {
                self.abandon(worker, partitions.as_deref())
            }
            QueueOperation::Pause(is_paused) => {
                self.reset_breaker();
                self.edit(QueueEdit::Pause(*is_paused));
            }
            QueueOperation::Seek { offsets, when } => {
                if *when == When::Vacant {
                    check_no_members(self)?;
                }
                for &(partition, next) in offsets {
                    if *when != When::Unopened || !self.queue.partitions.contains_key(&partition) {
                        self.seek(partition, next)?;
                    }
                }
            }
            QueueOperation::Forget(topics) => {
                check_no_members(self)?;
                topics.iter().for_each(|topic| self.forget(*topic));
            }
            QueueOperation::Note(part, Some(problem)) => {
                _ = self.leader.problems.insert(part.clone(), problem.clone())
            }
            QueueOperation::Note(part, None) => _ = self.leader.problems.remove(part),
            QueueOperation::Take(_) | QueueOperation::Delete => {
                return Err(ResponseError::InvalidRequest);
            }
        }
        Ok(QueueResponse::Done)
    }

    pub(super) fn seek(&mut self, partition: PartitionId, next: i64) -> Result<(), ResponseError> {
        let topic = self.catalog.topics.by_id(partition.topic);
        let width = topic.ok_or(ResponseError::CoordinatorLoadInProgress)?.partitions.len() as i32;
        let has_room = self.room() > 0 || self.queue.partitions.contains_key(&partition);
        require(has_room, ResponseError::PolicyViolation)?;
        self.edit(QueueEdit::Seek { partition, next: next.max(0), width });
        Ok(())
    }

    /// Unlike a seek, this keeps the unfinished records below `end`.
    pub(super) fn rewind(&mut self, partition: PartitionId, end: i64) -> Result<(), ResponseError> {
        if self.queue.redriven.get(&partition).is_some_and(|passed| *passed > end) {
            self.edit(QueueEdit::Redriven(partition, end));
        }
        let Some(ahead) = self.queue.partitions.get(&partition).filter(|it| it.next > end) else {
            return Ok(());
        };
        let mut unfinished = Vec::new();
        for (part, run) in ahead.within(0..end) {
            unfinished.push((part.start, Run { end: part.end, ..run.clone() }));
        }
        self.seek(partition, end)?;
        for (first, run) in unfinished {
            self.edit(QueueEdit::Put { partition, first, run });
        }
        Ok(())
    }

    pub(super) fn forget(&mut self, topic: TopicId) {
        let has_letters = self.queue.redriven.range(partitions_of(topic)).next().is_some();
        if has_letters || self.queue.widths.contains_key(&topic) {
            self.leader.scheduler.forget(topic);
            self.edit(QueueEdit::Forget(topic));
        }
    }

    fn redrive(&mut self, redrive: &Redrive) -> Result<Redriven, ResponseError> {
        let &Redrive { dead, after, ref letters, ref origins, gone } = redrive;
        require(
            self.queue.redriven.get(&dead).copied() == after,
            ResponseError::InvalidRecordState,
        )?;
        // Half of the queue's capacity is kept for new records.
        require(
            origins.is_empty() || self.room() >= origins.len() + self.size_max / 2,
            ResponseError::PolicyViolation,
        )?;
        let mut count = 0;
        for &(partition, first) in origins {
            let Some(queue_partition) = self.queue.partitions.get(&partition) else { continue };
            // A dead letter can be read before the coordinator learns that it was written, so its
            // record may still be pending.
            let is_over =
                |(_, run): (_, &Run)| matches!(run.state, RunState::PendingDeadLetter { .. });
            if (0..queue_partition.next).contains(&first)
                && queue_partition.within(first..first + 1).all(is_over)
            {
                let run = Run { end: first + 1, tries: 0, state: RunState::READY };
                self.edit(QueueEdit::Put { partition, first, run });
                count += 1;
            }
        }
        self.edit(QueueEdit::Redriven(dead, letters.end));
        Ok(Redriven { redriven: count, gone, read: letters.end - letters.start })
    }
}
