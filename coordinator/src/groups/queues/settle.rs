//! What becomes of a record once its worker has spoken, or has failed to.

use std::ops::Range;
use std::sync::Arc;

use esker_segment::PartitionId;

use super::Visit;
use super::ask::{Holder, Settled, Settlement, Verdict};
use super::state::{Edit, Fate, Run, State};
use crate::settings::DELAY_MS;

const ERROR_BYTES_MAX: usize = 256;
pub(super) const LAPSED: &str = "the lease ran out";
pub(super) const DESERTED: &str = "its worker went away";

impl Visit<'_> {
    /// What is held is settled, even if the rest is not.
    pub(super) fn settle(&mut self, settlement: &Settlement) -> Settled {
        let Settlement { partition, offsets, by, verdict } = settlement;
        let (partition, lane) = (*partition, self.queue.lanes.get(partition));
        let Some(lane) = lane.filter(|_| 0 <= offsets.start && !offsets.is_empty()) else {
            return Settled::NotHeld;
        };
        if let (Holder::Anybody | Holder::Untried, &Verdict::Close(fate)) = (by, verdict) {
            let floor = if let Holder::Untried = by { lane.next } else { 0 };
            let offsets = offsets.start.max(floor)..offsets.end;
            if offsets.end <= lane.next && lane.within(offsets.clone()).next().is_none() {
                return Settled::NotHeld;
            }
            self.edit(Edit::Close { partition, offsets, fate });
            return Settled::Done;
        }
        let held = lane.within(offsets.clone()).filter(|(_, run)| match (by, &run.state) {
            (Holder::Worker(asker), State::Leased { worker, .. }) => asker == worker,
            (Holder::Lease(named), State::Leased { serial, .. }) => named == serial,
            (Holder::Undelivered(named), State::Leased { serial, pull, .. }) => {
                named == serial && !pull.is_some_and(|pull| pull.is_repeated)
            }
            (Holder::Undertaker, State::Dying { .. }) => true,
            _ => false,
        });
        let held: Vec<_> = held.map(|(part, run)| (part, run.clone())).collect();
        let count: i64 = held.iter().map(|(part, _)| part.end - part.start).sum();
        let settled = match offsets.end - count {
            from if from == offsets.start => Settled::Done,
            from if from <= lane.start() => Settled::Late,
            _ => Settled::NotHeld,
        };
        held.into_iter().for_each(|(part, run)| self.conclude(partition, part, run, verdict));
        settled
    }

    pub(super) fn expire_leases(&mut self) {
        while let Some(&(until_ms, partition, first)) = self.desk.index.leases.first()
            && until_ms <= self.now_ms
        {
            self.revoke(partition, first, LAPSED);
        }
    }

    pub(super) fn abandon(&mut self, gone: &Arc<str>, partitions: Option<&[PartitionId]>) {
        if self.desk.index.by_worker.get(gone) == 0 {
            return;
        }
        let leases =
            self.desk.index.leases.iter().map(|(_, partition, first)| (*partition, *first));
        let held = leases.filter(|(partition, first)| {
            let state = &self.queue.lanes[partition].runs[first].state;
            matches!(state, State::Leased { worker, .. } if worker == gone)
                && partitions.is_none_or(|some| some.binary_search(partition).is_ok())
        });
        for (partition, first) in held.collect::<Vec<_>>() {
            self.revoke(partition, first, DESERTED);
        }
    }

    /// It has waited long enough, so there is no back-off.
    fn revoke(&mut self, partition: PartitionId, first: i64, cause: &str) {
        let run = self.queue.lanes[&partition].runs[&first].clone();
        let verdict = Verdict::Release { error: cause.into(), delay_ms: Some(0) };
        self.conclude(partition, first..run.end, run, &verdict);
    }

    fn conclude(
        &mut self,
        partition: PartitionId,
        offsets: Range<i64>,
        run: Run,
        verdict: &Verdict,
    ) {
        let (count, Run { mut tries, state, .. }) = (offsets.end - offsets.start, run);
        let cut = |error: &str| Arc::from(&error[..error.floor_char_boundary(ERROR_BYTES_MAX)]);
        if let Verdict::Close(Some(Fate::Accepted)) | Verdict::Release { .. } = verdict {
            self.observe(count, matches!(verdict, Verdict::Release { .. }));
        }
        let after = |ms: i64| self.now_ms + ms.clamp(*DELAY_MS.start(), *DELAY_MS.end());
        let state = match (verdict, state) {
            (&Verdict::Close(fate), _) => {
                return self.edit(Edit::Close { partition, offsets, fate });
            }
            (Verdict::Extend(ms), State::Leased { worker, serial, pull, .. }) => {
                State::Leased { worker, serial, pull, until_ms: after(self.lease_ms(*ms)) }
            }
            (Verdict::Extend(_), state) => state,
            (Verdict::Return { delay_ms }, _) => {
                tries = tries.saturating_sub(1);
                State::Waiting { until_ms: after(*delay_ms), error: None }
            }
            (Verdict::Release { error, .. }, _) if self.queue.is_tripped => {
                tries = tries.saturating_sub(1);
                State::Waiting { until_ms: after(0), error: Some(cut(error)) }
            }
            (Verdict::Release { error, delay_ms }, _) if tries < self.settings.tries_max => {
                let backoff_ms = self.settings.backoff_ms.iter().take(tries.into()).next_back();
                let delay_ms = delay_ms.or(backoff_ms.copied()).unwrap_or(0);
                State::Waiting { until_ms: after(delay_ms), error: Some(cut(error)) }
            }
            _ if self.settings.dead_letter_topic.is_none() => {
                return self.edit(Edit::Close { partition, offsets, fate: Some(Fate::Dropped) });
            }
            (Verdict::Release { error, .. } | Verdict::Reject { error }, _) => {
                State::Dying { error: cut(error) }
            }
        };
        self.edit(Edit::Put {
            partition,
            first: offsets.start,
            run: Run { end: offsets.end, tries, state },
        });
    }
}
