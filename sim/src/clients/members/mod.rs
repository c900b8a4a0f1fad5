//! The members of one consumer group. They join, commit, leave and crash, and now and then commit a
//! partition that they have given up, as a process that was paused would.
//!
//! They subscribe to the topics that the run has anyway, and read nothing.

mod classic;
mod consumer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use esker_client::text;
use esker_protocol::message;
use esker_types::TopicId;
use kafka_protocol::ResponseError;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    IncrementalAlterConfigsRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use kafka_protocol::protocol::StrBytes;
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::Client;
use crate::checker::members::{GROUP, Members, Partition};
use crate::plan::Protocols;
use crate::rare::Rare;
use crate::rng;
use crate::trace::{note, reach};

/// The shortest that a coordinator allows.
const SESSION_TIMEOUT_MS: i32 = 6000;

/// Each topic's id and number of partitions.
pub type Topics = BTreeMap<String, (TopicId, i32)>;

struct Member {
    client: Client,
    number: usize,
    topics: Arc<Topics>,
    is_classic: bool,
    /// Empty until a classic member is given one.
    id: String,
    instance_id: Option<StrBytes>,
    rebalance_timeout_ms: i32,
    /// Its generation or member epoch, while it takes itself for a member.
    epoch: Option<i32>,
    /// With the number of each grant.
    owned: BTreeMap<Partition, usize>,
    /// The coordinator may not know what it owns, or it may have missed an answer.
    is_in_doubt: bool,
    given_up: Vec<Ownership>,
}

/// All that a commit needs.
#[derive(Clone)]
struct Ownership {
    is_classic: bool,
    id: String,
    instance_id: Option<StrBytes>,
    epoch: i32,
    grants: BTreeMap<Partition, usize>,
}

fn partitions(topics: &Topics) -> impl Iterator<Item = Partition> {
    topics.iter().flat_map(|(name, (_, count))| (0..*count).map(move |index| (name.clone(), index)))
}

fn is_fencing(error: ResponseError) -> bool {
    matches!(error, UnknownMemberId | FencedInstanceId | FencedMemberEpoch | GroupIdNotFound)
}

impl Client {
    fn members(&self) -> MappedMutexGuard<'_, Members> {
        MutexGuard::map(self.cluster.history.lock(), |history| &mut history.members)
    }

    /// Gives the topics to subscribe to.
    pub async fn prepare_group(&mut self, names: &BTreeSet<String>) -> Option<Topics> {
        self.dial_any().await?;
        let request = message!(IncrementalAlterConfigsRequest {
            resources: [AlterConfigsResource {
                resource_type: 32,
                resource_name: (text(GROUP)),
                configs: [AlterableConfig {
                    name: (text("consumer.session.timeout.ms")),
                    value: (Some(text(&SESSION_TIMEOUT_MS.to_string())))
                }]
            }]
        });
        let code = self.call(request).await?.responses[0].error_code;
        self.check("the group's settings", code)?;
        let topics = self.metadata(None).await?.topics.into_iter().filter_map(|it| {
            Some((it.name?.to_string(), (TopicId(it.topic_id), it.partitions.len() as i32)))
        });
        let topics: Topics = topics.filter(|(name, _)| names.contains(name)).collect();
        (topics.len() == names.len()).then_some(topics)
    }

    /// Ends once the faults have stopped and the group has settled.
    pub async fn take_part(self, number: usize, topics: Arc<Topics>) {
        let mut member = Member {
            client: self,
            number,
            topics,
            is_classic: false,
            id: String::new(),
            instance_id: None,
            rebalance_timeout_ms: rng::pick(&[1500, 5000]),
            epoch: None,
            owned: BTreeMap::new(),
            is_in_doubt: true,
            given_up: Vec::new(),
        };
        member.restart();
        let count = partitions(&member.topics).count();
        while !member.client.members().is_settled(count) {
            let may_misbehave = member.client.rest(2).await;
            if member.step(may_misbehave).await.is_none() {
                member.is_in_doubt = true;
                member.client.members().changed();
                member.client.back_off().await;
            }
        }
    }

    pub async fn fetch_group_offsets(&mut self, topics: &Topics) -> Option<()> {
        self.dial_coordinator(GROUP).await?;
        let asked_at = self.members().now();
        let request = OffsetFetchRequest::default().with_group_id(text(GROUP)).with_topics(None);
        let response = self.call(request).await?;
        self.check("OffsetFetch", response.error_code)?;
        let offsets = response.topics.iter().flat_map(|topic| {
            let partitions = topic.partitions.iter();
            partitions
                .map(move |it| ((topic.name.to_string(), it.partition_index), it.committed_offset))
        });
        let offsets: BTreeMap<Partition, i64> = offsets.collect();
        for partition in partitions(topics) {
            self.members().fetched(&partition, offsets.get(&partition).copied(), asked_at);
        }
        Some(())
    }
}

impl Member {
    async fn step(&mut self, may_misbehave: bool) -> Option<()> {
        self.client.dial_coordinator(GROUP).await?;
        if may_misbehave && self.epoch.is_some() {
            // Each member crashes about once in 20 seconds, whatever the pace.
            match rng::in_range(0..=20_000 / (2 * self.client.cluster.plan.pace_ms + 50)) {
                0 => {
                    note!("member {} crashes", self.id);
                    self.restart();
                    self.client.link = None;
                    return None;
                }
                1..=4 => {
                    note!("member {} leaves", self.id);
                    self.give_up_all();
                    if self.is_classic {
                        self.leave_classic().await;
                    } else {
                        self.leave_consumer().await;
                    }
                    self.restart();
                    self.client.rest(4).await;
                    return None;
                }
                _ if !self.given_up.is_empty() && rng::chance(30) => {
                    let latest = self.given_up.len().saturating_sub(3);
                    self.commit(rng::pick(&self.given_up[latest..])).await?;
                }
                _ => {}
            }
        }
        let before = (self.epoch, self.owned.clone());
        let has_committed = self.commit(self.ownership(self.owned.clone())).await?;
        if self.is_classic {
            self.follow_classic().await?;
        } else {
            self.follow_consumer().await?;
        }
        match self.epoch {
            Some(epoch) if has_committed && before == (self.epoch, self.owned.clone()) => {
                if !may_misbehave {
                    let owned = self.owned.keys().cloned().collect();
                    self.client.members().steady(self.number, epoch, owned);
                }
            }
            _ => {
                note!("member {} in epoch {:?} has {:?}", self.id, self.epoch, self.owned);
                self.client.members().changed();
                if !self.owned.is_empty() {
                    self.client.fetch_group_offsets(&self.topics).await?;
                }
            }
        }
        Some(())
    }

    /// Becomes a new process, which remembers nothing of its membership.
    fn restart(&mut self) {
        self.give_up_all();
        self.is_classic = match self.client.cluster.plan.members {
            Some(Protocols::Classic) => true,
            Some(Protocols::Both) => rng::chance(50),
            _ => false,
        };
        self.id = match self.is_classic {
            true => String::new(),
            false => format!("m{}-{}", self.number, self.client.members().now()),
        };
        // The first is a static member.
        self.instance_id = (self.number == 0).then(|| text("instance"));
        (self.epoch, self.is_in_doubt) = (None, true);
    }

    fn ownership(&self, grants: BTreeMap<Partition, usize>) -> Ownership {
        let (id, instance_id) = (self.id.clone(), self.instance_id.clone());
        let epoch = self.epoch.unwrap_or_default();
        Ownership { is_classic: self.is_classic, id, instance_id, epoch, grants }
    }

    fn give_up_all(&mut self) {
        self.give_up_all_but(&BTreeSet::new());
    }

    fn give_up_all_but(&mut self, kept: &BTreeSet<Partition>) {
        let lost: BTreeMap<_, _> = self.owned.extract_if(.., |it, _| !kept.contains(it)).collect();
        if !lost.is_empty() {
            self.given_up.push(self.ownership(lost));
        }
    }

    /// Takes up an assignment.
    fn own(&mut self, epoch: i32, assigned: BTreeSet<Partition>) {
        self.give_up_all_but(&assigned);
        self.epoch = Some(epoch);
        for partition in assigned {
            let given = || self.client.members().given(&self.id, partition.clone());
            self.owned.entry(partition.clone()).or_insert_with(given);
        }
    }

    /// Succeeds if there is no error. A member that is fenced starts again.
    fn heed(&mut self, what: &str, code: i16) -> Option<()> {
        let Some(error) = ResponseError::try_from_code(code) else { return Some(()) };
        note!("node {} answers {what} of member {} with {error:?}", self.client.peer(), self.id);
        match error {
            _ if is_fencing(error) => self.restart(),
            RebalanceInProgress | IllegalGeneration => {
                self.give_up_all();
                self.epoch = None;
            }
            // Its former process has yet to time out.
            UnreleasedInstanceId => {}
            _ => self.client.check(what, code)?,
        }
        None
    }

    /// Says whether all was accepted.
    async fn commit(&mut self, ownership: Ownership) -> Option<bool> {
        let Ownership { is_classic, id, instance_id, epoch, grants } = ownership;
        if grants.is_empty() {
            return Some(true);
        }
        let offsets = Vec::from_iter(grants.values().map(|it| self.client.members().propose(*it)));
        let topics = grants.keys().zip(&offsets).map(|((topic, index), offset)| {
            message!(OffsetCommitRequestTopic {
                name: (text(topic)),
                partitions: [OffsetCommitRequestPartition {
                    partition_index: (*index),
                    committed_offset: (*offset)
                }]
            })
        });
        let request = message!(OffsetCommitRequest {
            group_id: (text(GROUP)),
            member_id: (text(&id)),
            group_instance_id: (instance_id),
            generation_id_or_member_epoch: (epoch),
            topics: (topics.collect())
        });
        let response = self.client.call_at(if is_classic { 7 } else { 9 }, request).await?;
        let codes = Vec::from_iter(response.topics.iter().map(|it| it.partitions[0].error_code));
        note!("member {id} in epoch {epoch} commits {offsets:?} of {grants:?}: {codes:?}");
        assert_eq!(codes.len(), offsets.len(), "a commit was answered in part");
        for (offset, code) in offsets.into_iter().zip(&codes) {
            match ResponseError::try_from_code(*code) {
                None => self.client.members().accepted(offset),
                Some(error)
                    if is_fencing(error)
                        || matches!(
                            error,
                            IllegalGeneration | StaleMemberEpoch | RebalanceInProgress
                        ) =>
                {
                    if self.client.members().refused(offset) {
                        reach(Rare::FencedCommitRefused);
                    }
                }
                Some(_) => self.client.check("OffsetCommit", *code)?,
            }
        }
        Some(codes.iter().all(|code| *code == 0))
    }
}
