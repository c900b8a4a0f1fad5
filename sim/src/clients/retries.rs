//! Queue commands that are sent again, after an answer that was lost or that the client pretends
//! not to have seen. Each must act once.

use esker_api_types::operator::{Operation, Outcome};
use esker_api_types::queue::{Delivery, QueueCommand, QueueCommandResponse};

use super::{Client, retry};
use crate::checker::jobs::{PARTITIONS, QUEUE};
use crate::rare::Rare;
use crate::rng;
use crate::timeline::sleep;
use crate::trace::reach;

const ATTEMPTS_MAX: usize = 3;

fn keyed(order: QueueCommand) -> Operation {
    let idempotency_key = Some(rng::in_range(0..=u64::MAX).to_string());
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
        if !may_repeat || rng::chance(90) {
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
        sleep(rng::in_range(0..=self.cluster.plan.duration_ms)).await;
        let (before, purge) =
            (retry!(self.queue_status()), keyed(QueueCommand::Purge { dead: false }));
        retry!(self.attempt(&purge));
        for partition in 0..PARTITIONS {
            let lane = before.partitions.iter().find(|it| it.partition == partition);
            let (from, until) = (lane.map_or(0, |it| it.position), retry!(self.submit(partition)));
            self.jobs().asked_to_end((from..until).map(|offset| (partition, offset)));
        }
        retry!(self.attempt(&purge));
    }

    /// For a queue that nobody else is using, with `dead` letters.
    pub(super) async fn redrive_twice(&mut self, dead: i64) {
        let redrive = keyed(QueueCommand::Redrive { limit: Some(1) });
        let (first, second) = (retry!(self.attempt(&redrive)), retry!(self.attempt(&redrive)));
        assert_eq!(first, second, "the repeat of a redrive has had another answer");
        let QueueCommandResponse::Redriven { read, .. } = first else {
            panic!("a redrive has had {first:?}")
        };
        let left = retry!(self.queue_status()).dead;
        assert!(left >= dead - read, "a redrive of {read} of {dead} letters has left {left}");
    }
}
