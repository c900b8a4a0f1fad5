//! A queue's orders that are sent again, after an answer that was lost or that the client pretends
//! not to have seen. Each must act once.

use esker_api_types::operator::{Operation, Outcome};
use esker_api_types::queue::{Delivery, QueueCommand, QueueCommandResponse};

use super::{Client, insist};
use crate::checker::jobs::{PARTITIONS, QUEUE};
use crate::dice;
use crate::rare::Rare;
use crate::timeline::sleep;
use crate::trace::reach;

const ATTEMPTS_MAX: usize = 3;

fn keyed(order: QueueCommand) -> Operation {
    let idempotency_key = Some(dice::roll(0..=u64::MAX).to_string());
    Operation::Queue { queue: QUEUE.to_owned(), order, idempotency_key }
}

impl Client {
    /// Each attempt goes to any node.
    async fn attempt(&mut self, operation: &Operation) -> Option<QueueCommandResponse> {
        match self.ask_any(operation.clone()).await? {
            Outcome::Queue { receipt } => Some(receipt),
            _ => None,
        }
    }

    async fn attempt_a_few_times(&mut self, operation: &Operation) -> Option<QueueCommandResponse> {
        for _ in 0..ATTEMPTS_MAX {
            if let Some(receipt) = self.attempt(operation).await {
                return Some(receipt);
            }
            self.back_off().await;
        }
        None
    }

    pub(super) async fn order(&mut self, order: QueueCommand) -> Option<QueueCommandResponse> {
        let may_repeat = matches!(
            order,
            QueueCommand::Pull { .. }
                | QueueCommand::Ack { .. }
                | QueueCommand::Nack { .. }
                | QueueCommand::Release { .. }
        );
        let operation = keyed(order);
        let first = self.attempt_a_few_times(&operation).await?;
        if !may_repeat || dice::chance(90) {
            return Some(first);
        }
        let Some(second) = self.attempt_a_few_times(&operation).await else { return Some(first) };
        reach(Rare::OrderRepeated);
        match (&first, &second) {
            (
                QueueCommandResponse::Records { records: first },
                QueueCommandResponse::Records { records: second },
            ) => {
                self.check_repeated_pull(first, second).await;
            }
            _ => assert_eq!(first, second, "the repeat of {operation:?} has had another answer"),
        }
        Some(second)
    }

    /// A repeat gets other leases of a partition only if the first ones have ended.
    async fn check_repeated_pull(&mut self, first: &[Delivery], second: &[Delivery]) -> Option<()> {
        let lacks = |all: &[Delivery], one: &Delivery| all.iter().all(|it| it.lease != one.lease);
        let is_replaced = |old: &&Delivery| {
            let mut new = second.iter().filter(|it| lacks(first, it));
            lacks(second, old) && new.any(|it| it.record["partition"] == old.record["partition"])
        };
        let leases =
            Vec::from_iter(first.iter().filter(is_replaced).flat_map(|it| it.lease.clone()));
        if !leases.is_empty() {
            let extend = keyed(QueueCommand::Extend { leases: leases.clone(), lease_ms: None });
            let receipt = self.attempt(&extend).await?;
            assert_eq!(
                receipt,
                QueueCommandResponse::Settled { lost: leases },
                "a repeated pull has leased more"
            );
        }
        Some(())
    }

    /// Purges the queue, submits jobs, and repeats the purge. The audit finds any of these jobs lost.
    pub async fn purge_twice(mut self) {
        sleep(dice::roll(0..=self.cluster.plan.duration_ms)).await;
        let (before, purge) =
            (insist!(self.queue_status()), keyed(QueueCommand::Purge { dead: false }));
        insist!(self.attempt(&purge));
        for partition in 0..PARTITIONS {
            let lane = before.partitions.iter().find(|it| it.partition == partition);
            let (from, until) = (lane.map_or(0, |it| it.position), insist!(self.submit(partition)));
            self.jobs().asked_to_end((from..until).map(|offset| (partition, offset)));
        }
        insist!(self.attempt(&purge));
    }

    /// For a queue that nobody else is using, with `dead` letters.
    pub(super) async fn redrive_twice(&mut self, dead: i64) {
        let redrive = keyed(QueueCommand::Redrive { limit: Some(1) });
        let (first, second) = (insist!(self.attempt(&redrive)), insist!(self.attempt(&redrive)));
        assert_eq!(first, second, "the repeat of a redrive has had another answer");
        let QueueCommandResponse::Redriven { read, .. } = first else {
            panic!("a redrive has had {first:?}")
        };
        let left = insist!(self.queue_status()).dead;
        assert!(left >= dead - read, "a redrive of {read} of {dead} letters has left {left}");
    }
}
