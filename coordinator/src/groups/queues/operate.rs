//! The errands that are answered at once.

use esker_segment::{PartitionId, TopicId};
use kafka_protocol::ResponseError;

use super::Visit;
use super::ask::{Answer, Errand, Redrive, Redriven, When};
use super::state::{Edit, Run, State, partitions_of};
use crate::groups::require;

impl Visit<'_> {
    pub(super) fn run(&mut self, errand: &Errand) -> Result<Answer, ResponseError> {
        let check_vacant =
            |it: &Self| require(it.queue.members.is_empty(), ResponseError::NonEmptyGroup);
        match errand {
            Errand::Settle(all) => {
                return Ok(Answer::Settled(all.iter().map(|it| self.settle(it)).collect()));
            }
            Errand::Describe(_) => {
                self.tidy();
                return Ok(Answer::Reports(vec![self.report()]));
            }
            Errand::Peek(count) => return Ok(Answer::Spans(self.peek(*count))),
            Errand::Dying(count) => return Ok(Answer::Spans(self.dying(*count))),
            Errand::Redrive(Some(redrive)) => return self.redrive(redrive).map(Answer::Redriven),
            Errand::Redrive(None) => return Ok(Answer::Redriven(Redriven::default())),
            Errand::WriteOff(ends) => {
                for &(dead, until) in ends {
                    if self.queue.redriven.get(&dead).is_none_or(|passed| *passed < until) {
                        self.edit(Edit::Redriven(dead, until));
                    }
                }
            }
            Errand::Abandon { worker, partitions } => self.abandon(worker, partitions.as_deref()),
            Errand::Pause(is_paused) => {
                self.reset_breaker();
                self.edit(Edit::Pause(*is_paused));
            }
            Errand::Seek { offsets, when } => {
                if *when == When::Vacant {
                    check_vacant(self)?;
                }
                for &(partition, next) in offsets {
                    if *when != When::Unopened || !self.queue.lanes.contains_key(&partition) {
                        self.seek(partition, next)?;
                    }
                }
            }
            Errand::Forget(topics) => {
                check_vacant(self)?;
                topics.iter().for_each(|topic| self.forget(*topic));
            }
            Errand::Note(part, Some(problem)) => {
                _ = self.desk.problems.insert(part.clone(), problem.clone())
            }
            Errand::Note(part, None) => _ = self.desk.problems.remove(part),
            Errand::Take(_) | Errand::Delete => return Err(ResponseError::InvalidRequest),
        }
        Ok(Answer::Done)
    }

    pub(super) fn seek(&mut self, partition: PartitionId, next: i64) -> Result<(), ResponseError> {
        let topic = self.catalog.topics.by_id(partition.topic);
        let width = topic.ok_or(ResponseError::CoordinatorLoadInProgress)?.partitions.len() as i32;
        let has_room = self.room() > 0 || self.queue.lanes.contains_key(&partition);
        require(has_room, ResponseError::PolicyViolation)?;
        self.edit(Edit::Seek { partition, next: next.max(0), width });
        Ok(())
    }

    pub(super) fn forget(&mut self, topic: TopicId) {
        let has_letters = self.queue.redriven.range(partitions_of(topic)).next().is_some();
        if has_letters || self.queue.widths.contains_key(&topic) {
            self.desk.turns.forget(topic);
            self.edit(Edit::Forget(topic));
        }
    }

    fn redrive(&mut self, redrive: &Redrive) -> Result<Redriven, ResponseError> {
        let &Redrive { dead, after, ref letters, ref origins, gone } = redrive;
        require(
            self.queue.redriven.get(&dead).copied() == after,
            ResponseError::InvalidRecordState,
        )?;
        // Half the room stays for new records.
        require(
            origins.is_empty() || self.room() >= origins.len() + self.size_max / 2,
            ResponseError::PolicyViolation,
        )?;
        let mut count = 0;
        for &(partition, first) in origins {
            let Some(lane) = self.queue.lanes.get(&partition) else { continue };
            // A letter can be read before its record is known to have been buried.
            let is_over = |(_, run): (_, &Run)| matches!(run.state, State::Dying { .. });
            if (0..lane.next).contains(&first) && lane.within(first..first + 1).all(is_over) {
                let run = Run { end: first + 1, tries: 0, state: State::READY };
                self.edit(Edit::Put { partition, first, run });
                count += 1;
            }
        }
        self.edit(Edit::Redriven(dead, letters.end));
        Ok(Redriven { redriven: count, gone, read: letters.end - letters.start })
    }
}
