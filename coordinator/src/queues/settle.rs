//! What happens to a record when its worker settles it, or when its lease ends.

use std::ops::Range;
use std::sync::Arc;

use esker_metadata::settings::DELAY_MS;
use esker_types::PartitionId;

use super::active::ActiveQueue;
use crate::message::queue::{Disposition, Holder, Settlement};
use esker_coordinator_state::queue::{QueueEdit, RecordOutcome, Run, RunState};
use esker_coordinator_state::queue_answers::Settled;

const ERROR_BYTES_MAX: usize = 256;
pub(super) const LEASE_EXPIRED: &str = "the lease ran out";
pub(super) const WORKER_GONE: &str = "its worker went away";

impl ActiveQueue<'_> {
    /// Settles the offsets that the holder has, even if it does not have them all.
    pub(super) fn settle(&mut self, settlement: &Settlement) -> Settled {
        let Settlement { partition, offsets, by, disposition } = settlement;
        let (partition, queue_partition) = (*partition, self.queue.partitions.get(partition));
        let Some(queue_partition) =
            queue_partition.filter(|_| 0 <= offsets.start && !offsets.is_empty())
        else {
            return Settled::NotHeld;
        };
        if let (Holder::Anybody | Holder::Untried, &Disposition::Close(fate)) = (by, disposition) {
            let floor = if let Holder::Untried = by { queue_partition.next } else { 0 };
            let offsets = offsets.start.max(floor)..offsets.end;
            if offsets.end <= queue_partition.next
                && queue_partition.within(offsets.clone()).next().is_none()
            {
                return Settled::NotHeld;
            }
            self.edit(QueueEdit::Close { partition, offsets, fate });
            return Settled::Done;
        }
        let held =
            queue_partition.within(offsets.clone()).filter(|(_, run)| match (by, &run.state) {
                (Holder::Worker(requester), RunState::Leased { worker, .. }) => requester == worker,
                (Holder::Lease(named), RunState::Leased { serial, .. }) => named == serial,
                (Holder::Undelivered(named), RunState::Leased { serial, pull, .. }) => {
                    named == serial && !pull.is_some_and(|pull| pull.is_repeated)
                }
                (Holder::DeadLetterWriter, RunState::PendingDeadLetter { .. }) => true,
                _ => false,
            });
        let held: Vec<_> = held.map(|(part, run)| (part, run.clone())).collect();
        let count: i64 = held.iter().map(|(part, _)| part.end - part.start).sum();
        let settled = match offsets.end - count {
            from if from == offsets.start => Settled::Done,
            from if from <= queue_partition.start() => Settled::Late,
            _ => Settled::NotHeld,
        };
        held.into_iter()
            .for_each(|(part, run)| self.apply_disposition(partition, part, run, disposition));
        settled
    }

    pub(super) fn expire_leases(&mut self) {
        while let Some(&(until_ms, partition, first)) = self.leader.index.leases.first()
            && until_ms <= self.now_ms
        {
            self.revoke(partition, first, LEASE_EXPIRED);
        }
    }

    pub(super) fn abandon(&mut self, gone: &Arc<str>, partitions: Option<&[PartitionId]>) {
        if self.leader.index.by_worker.get(gone) == 0 {
            return;
        }
        let leases =
            self.leader.index.leases.iter().map(|(_, partition, first)| (*partition, *first));
        let held = leases.filter(|(partition, first)| {
            let state = &self.queue.partitions[partition].runs[first].state;
            matches!(state, RunState::Leased { worker, .. } if worker == gone)
                && partitions.is_none_or(|some| some.binary_search(partition).is_ok())
        });
        for (partition, first) in held.collect::<Vec<_>>() {
            self.revoke(partition, first, WORKER_GONE);
        }
    }

    /// Ends a lease as a failed try. The record has already waited, so there is no back-off.
    fn revoke(&mut self, partition: PartitionId, first: i64, cause: &str) {
        let run = self.queue.partitions[&partition].runs[&first].clone();
        let disposition = Disposition::Release { error: cause.into(), delay_ms: Some(0) };
        self.apply_disposition(partition, first..run.end, run, &disposition);
    }

    fn apply_disposition(
        &mut self,
        partition: PartitionId,
        offsets: Range<i64>,
        run: Run,
        disposition: &Disposition,
    ) {
        let (count, Run { mut tries, state, .. }) = (offsets.end - offsets.start, run);
        let cut = |error: &str| Arc::from(&error[..error.floor_char_boundary(ERROR_BYTES_MAX)]);
        if let Disposition::Close(Some(RecordOutcome::Accepted)) | Disposition::Release { .. } =
            disposition
        {
            self.observe(count, matches!(disposition, Disposition::Release { .. }));
        }
        let after = |ms: i64| self.now_ms + ms.clamp(*DELAY_MS.start(), *DELAY_MS.end());
        let state = match (disposition, state) {
            (&Disposition::Close(fate), _) => {
                return self.edit(QueueEdit::Close { partition, offsets, fate });
            }
            (Disposition::Extend(ms), RunState::Leased { worker, serial, pull, .. }) => {
                RunState::Leased { worker, serial, pull, until_ms: after(self.lease_ms(*ms)) }
            }
            (Disposition::Extend(_), state) => state,
            (Disposition::Return { delay_ms }, _) => {
                tries = tries.saturating_sub(1);
                RunState::Waiting { until_ms: after(*delay_ms), error: None }
            }
            (Disposition::Release { error, .. }, _) if self.queue.is_tripped => {
                tries = tries.saturating_sub(1);
                RunState::Waiting { until_ms: after(0), error: Some(cut(error)) }
            }
            (Disposition::Release { error, delay_ms }, _) if tries < self.settings.tries_max => {
                let backoff_ms = self.settings.backoff_ms.iter().take(tries.into()).next_back();
                let delay_ms = delay_ms.or(backoff_ms.copied()).unwrap_or(0);
                RunState::Waiting { until_ms: after(delay_ms), error: Some(cut(error)) }
            }
            _ if self.settings.dead_letter_topic.is_none() => {
                return self.edit(QueueEdit::Close {
                    partition,
                    offsets,
                    fate: Some(RecordOutcome::Dropped),
                });
            }
            (Disposition::Release { error, .. } | Disposition::Reject { error }, _) => {
                RunState::PendingDeadLetter { error: cut(error) }
            }
        };
        self.edit(QueueEdit::Put {
            partition,
            first: offsets.start,
            run: Run { end: offsets.end, tries, state },
        });
    }
}
