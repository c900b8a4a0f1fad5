//! A queue's producer, and its workers: some pull as HTTP does, and one is a share consumer.

use std::collections::BTreeSet;

use esker_api_types::queue::{QueueCommand, QueueCommandResponse, Status};
use esker_client::text;
use esker_protocol::message;
use esker_segment::batch::Builder;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::share_acknowledge_request::{
    AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch,
};
use kafka_protocol::messages::share_fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::{
    IncrementalAlterConfigsRequest, ShareAcknowledgeRequest, ShareFetchRequest,
};
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::{Client, producer, retry};
use crate::checker::jobs::{DEAD_TOPIC, Jobs, PARTITIONS, Place, QUEUE, TOPIC, TRIES_MAX};
use crate::clock::WallClock;
use crate::rare::Rare;
use crate::rng;
use crate::timeline::sleep;
use crate::trace::reach;

/// About two years, so a node that followed a clock ten years ahead would drop fresh jobs.
const AGE_MS_MAX: i64 = 1 << 36;
/// Too old even for a node that holds its expiry back for a clock ten years behind.
const STALE_AGE_MS: i64 = 8 * AGE_MS_MAX;

impl Client {
    pub(super) fn jobs(&self) -> MappedMutexGuard<'_, Jobs> {
        MutexGuard::map(self.cluster.history.lock(), |history| &mut history.jobs)
    }

    pub async fn create_queue(&mut self) -> Option<()> {
        self.dial_any().await?;
        let settings = [
            ("queue.topics", TOPIC.to_owned()),
            ("share.auto.offset.reset", "earliest".to_owned()),
            ("share.record.lock.duration.ms", rng::pick(&[300, 1000, 5000]).to_string()),
            ("share.delivery.count.limit", TRIES_MAX.to_string()),
            ("queue.backoff.ms", rng::pick(&["", "50,800"]).to_owned()),
            ("queue.max.age.ms", AGE_MS_MAX.to_string()),
            ("errors.deadletterqueue.topic.name", DEAD_TOPIC.to_owned()),
        ];
        let settings = settings.map(|(key, value)| {
            message!(AlterableConfig { name: (text(key)), value: (Some(text(&value))) })
        });
        let group = message!(AlterConfigsResource {
            resource_type: 32,
            resource_name: (text(QUEUE)),
            configs: (settings.into())
        });
        let answer = self
            .call(message!(IncrementalAlterConfigsRequest { resources: (vec![group]) }))
            .await?;
        self.check("the queue's settings", answer.responses[0].error_code)
    }

    pub async fn submit_jobs(mut self) {
        while self.rest(2).await {
            self.submit(rng::in_range(0..=PARTITIONS as u64 - 1) as i32).await;
        }
    }

    /// Gives the offset of the first job.
    pub(super) async fn submit(&mut self, partition: i32) -> Option<i64> {
        let mut batch = Builder::new();
        let are_stale = Vec::from_iter((0..rng::in_range(1..=4)).map(|_| rng::chance(10)));
        for is_stale in &are_stale {
            batch.push(
                WallClock::true_ms() - i64::from(*is_stale) * STALE_AGE_MS,
                None,
                Some(b"job"),
                &[],
            );
        }
        self.dial_leader_of(TOPIC, partition).await?;
        let response = self.call(producer::request(TOPIC, partition, -1, batch.finish())).await?;
        let answer = &response.responses[0].partition_responses[0];
        self.check("a job", answer.error_code)?;
        self.jobs()
            .stored
            .extend((answer.base_offset..).map(|offset| (partition, offset)).zip(are_stale));
        Some(answer.base_offset)
    }

    pub async fn work(mut self) {
        while self.rest(1).await {
            self.work_once(false).await;
        }
    }

    /// Each command goes to a random node.
    async fn work_once(&mut self, is_diligent: bool) -> Option<()> {
        let (asked_at, limit) =
            (self.jobs().moment, if is_diligent { 100 } else { rng::in_range(1..=4) as u32 });
        let pull = QueueCommand::Pull {
            limit: Some(limit),
            wait_ms: 500,
            lease_ms: is_diligent.then_some(20_000),
            worker: None,
        };
        let QueueCommandResponse::Records { records } = self.order(pull).await? else {
            return None;
        };
        let jobs = records.into_iter().map(|it| {
            let place = (
                it.record["partition"].as_i64().unwrap() as i32,
                it.record["offset"].as_i64().unwrap(),
            );
            self.jobs().delivered(place, it.tries, asked_at);
            (place, it.tries, it.lease.unwrap())
        });
        let jobs: Vec<(Place, _, _)> = jobs.collect();
        for jobs in jobs.chunks(if is_diligent { 100 } else { rng::in_range(1..=2) as usize }) {
            let (leases, (partition, offset)) =
                (jobs.iter().map(|it| it.2.clone()).collect(), jobs[0].0);
            let (order, jobs) = match if is_diligent { 0 } else { rng::in_range(0..=15) } {
                0..=7 => (QueueCommand::Ack { leases }, jobs),
                8..=11 => (
                    QueueCommand::Nack {
                        leases,
                        error: None,
                        delay_ms: None,
                        reject: rng::chance(30),
                    },
                    jobs,
                ),
                12 => (QueueCommand::Release { leases }, jobs),
                13 => (QueueCommand::Extend { leases, lease_ms: None }, jobs),
                14 => {
                    (QueueCommand::Drop { topic: TOPIC.to_owned(), partition, offset }, &jobs[..1])
                }
                _ => continue,
            };
            let (closes, fails) = (
                matches!(order, QueueCommand::Ack { .. } | QueueCommand::Drop { .. }),
                matches!(order, QueueCommand::Nack { .. }),
            );
            self.jobs().asked_to_end(jobs.iter().filter(|_| closes).map(|it| it.0));
            let lost = if let QueueCommandResponse::Settled { lost } = self.order(order).await? {
                lost
            } else {
                Vec::new()
            };
            for (place, tries, lease) in jobs {
                match (lost.contains(lease), closes, fails) {
                    (true, ..) => {
                        reach(Rare::LeaseLost);
                        if closes {
                            self.jobs().not_ended(*place);
                        }
                    }
                    (_, true, _) => self.jobs().closed(*place),
                    (.., true) => self.jobs().failed(*place, *tries),
                    _ => {}
                }
            }
        }
        Some(())
    }

    pub async fn share(mut self) {
        while self.rest(2).await {
            self.share_session().await;
            self.link = None;
        }
    }

    /// Runs until the first error.
    async fn share_session(&mut self) -> Option<()> {
        let (partition, member) = (
            rng::in_range(0..=PARTITIONS as u64 - 1) as i32,
            rng::in_range(0..=1 << 40).to_string(),
        );
        self.dial_leader_of(TOPIC, partition).await?;
        let topic_id = self.metadata(Some(TOPIC)).await?.topics[0].topic_id;
        let mut epochs = 0..;
        macro_rules! in_session { ($request:ident { $($field:tt)* }) => {
            message!($request { group_id: (Some(text(QUEUE))), member_id: (Some(text(&member))), share_session_epoch: (epochs.next()?), $($field)* })
        }}
        while self.rest(1).await {
            let asked_at = self.jobs().moment;
            let request = in_session!(ShareFetchRequest {
                max_wait_ms: 500,
                max_records: 4,
                topics: [FetchTopic {
                    topic_id: (topic_id),
                    partitions: [FetchPartition { partition_index: (partition) }]
                }]
            });
            let answer = self.call(request).await.filter(|it| it.error_code == 0)?;
            for answer in answer.responses.into_iter().flat_map(|it| it.partitions) {
                (answer.error_code == 0).then_some(())?;
                for run in answer.acquired_records {
                    let places =
                        || (run.first_offset..=run.last_offset).map(|offset| (partition, offset));
                    places().for_each(|place| {
                        self.jobs().delivered(place, run.delivery_count as u16, asked_at)
                    });
                    let [accept, release, reject] = [1, 2, 3];
                    let verdict = rng::pick(&[accept, accept, release, reject]);
                    self.jobs().asked_to_end(places().filter(|_| verdict == accept));
                    let request = in_session!(ShareAcknowledgeRequest {
                        topics: [AcknowledgeTopic {
                            topic_id: (topic_id),
                            partitions: [AcknowledgePartition {
                                partition_index: (partition),
                                acknowledgement_batches: [AcknowledgementBatch {
                                    first_offset: (run.first_offset),
                                    last_offset: (run.last_offset),
                                    acknowledge_types: (vec![verdict])
                                }]
                            }]
                        }]
                    });
                    (self.call(request).await?.responses.first()?.partitions[0].error_code == 0)
                        .then_some(())?;
                    places().for_each(|place| match verdict == release {
                        true => self.jobs().failed(place, run.delivery_count as u16),
                        false => self.jobs().closed(place),
                    });
                }
            }
        }
        Some(())
    }

    pub(super) async fn queue_status(&mut self) -> Option<Status> {
        let QueueCommandResponse::Status(status) = self.order(QueueCommand::Describe {}).await?
        else {
            return None;
        };
        status.is_complete.then_some(*status)
    }

    /// Does what is left, and then accounts for every job.
    pub async fn audit_jobs(&mut self) {
        let status = loop {
            match retry!(self.queue_status()) {
                status if status.counts.backlog() == 0 => break status,
                _ => _ = self.work_once(true).await,
            }
            sleep(50).await;
        };
        let (mut letters, mut position) = (BTreeSet::new(), 0);
        while position < status.dead {
            let (fetched, _) = retry!(self.fetch_committed(DEAD_TOPIC, 0, position));
            letters.extend(fetched.records().unwrap().iter().map(|(_, letter)| {
                let number = |name: &str| {
                    let (_, value) =
                        letter.headers.iter().find(|(key, _)| key.ends_with(name.as_bytes()))?;
                    str::from_utf8(value.as_ref()?).ok()?.parse::<i64>().ok()
                };
                (number(".partition").unwrap() as i32, number(".offset").unwrap())
            }));
            position = fetched.next;
        }
        if letters.len() < position as usize {
            reach(Rare::LetterRepeated);
        }
        self.jobs().conclude(
            &status,
            status.partitions.iter().map(|it| it.position).sum(),
            &letters,
        );
        self.redrive_twice(status.dead).await;
    }
}
