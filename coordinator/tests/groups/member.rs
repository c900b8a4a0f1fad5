//! A consumer of group "g" that keeps to its protocol, a request at a time.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use esker_coordinator::Ticket;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, Encodable};

use crate::shard::*;

#[derive(Clone, Default)]
pub struct Member {
    pub id: String,
    pub epoch: i32,
    pub topics: Vec<&'static str>,
    pub pattern: Option<&'static str>,
    pub assignor: Option<&'static str>,
    /// Topics by number, and their partitions.
    pub owned: BTreeSet<(u128, i32)>,
    /// A classic member is an eager consumer of topic "a".
    pub is_classic: bool,
    pub stage: Stage,
    /// How many partitions it saw when it joined. It joins again when there are more.
    pub known: i32,
}

#[derive(Clone, Default)]
pub enum Stage {
    #[default]
    Outside,
    Joining(Ticket),
    Syncing(Ticket),
    Reading,
}

pub fn consumer(id: &str) -> Member {
    Member { id: id.to_owned(), topics: vec!["a"], ..Member::default() }
}

fn versioned(message: &impl Encodable) -> Bytes {
    let mut out = BytesMut::new();
    out.put_i16(0);
    message.encode(&mut out, 0).unwrap();
    out.freeze()
}

impl Member {
    pub fn heartbeat(&self) -> ConsumerGroupHeartbeatRequest {
        let owned = self.owned.iter().map(|&(topic, index)| {
            TopicPartitions::default().with_topic_id(topic_id(topic).0).with_partitions(vec![index])
        });
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text("g"))
            .with_member_id(text(&self.id))
            .with_member_epoch(self.epoch)
            .with_rebalance_timeout_ms(30_000)
            .with_subscribed_topic_names(Some(self.topics.iter().map(|it| text(it)).collect()))
            .with_subscribed_topic_regex(self.pattern.map(text))
            .with_server_assignor(self.assignor.map(text))
            .with_topic_partitions(Some(owned.collect()))
    }

    /// Sends its next request. After an error it owns nothing, and starts again.
    pub fn step(&mut self, shard: &mut Shard) -> Option<ResponseError> {
        let failure =
            error(if self.is_classic { self.classic(shard) } else { self.consumer(shard) });
        if failure.is_some() {
            (self.epoch, self.owned, self.stage) = Default::default();
        }
        failure
    }

    /// Its coordinator has gone without answering.
    pub fn lose_answer(&mut self) {
        if matches!(self.stage, Stage::Joining(_) | Stage::Syncing(_)) {
            self.stage = Stage::Outside;
        }
    }

    pub fn leave(self, shard: &mut Shard) {
        let classic = LeaveGroupRequest::default().with_group_id(text("g"));
        match self.is_classic {
            true => shard.send(0, classic.with_member_id(text(&self.id))),
            false => shard.send(1, self.heartbeat().with_member_epoch(-1)),
        };
    }

    pub fn commit(&self, shard: &mut Shard, index: i32) -> Option<ResponseError> {
        let mut request = commit(&self.as_joined(), "a", 1);
        request.topics[0].partitions[0].partition_index = index;
        error(shard.ask(9, request).topics[0].partitions[0].error_code)
    }

    fn as_joined(&self) -> JoinGroupResponse {
        JoinGroupResponse::default().with_member_id(text(&self.id)).with_generation_id(self.epoch)
    }

    fn consumer(&mut self, shard: &mut Shard) -> i16 {
        let response = shard.ask(1, self.heartbeat());
        self.epoch = response.member_epoch;
        if let Some(assignment) = response.assignment {
            let owned = assignment.topic_partitions.iter().flat_map(|topic| {
                topic.partitions.iter().map(|index| (topic.topic_id.as_u128(), *index))
            });
            self.owned = owned.collect();
        }
        response.error_code
    }

    fn classic(&mut self, shard: &mut Shard) -> i16 {
        let count = shard.catalog.topics.by_name("a").unwrap().partitions.len() as i32;
        match self.stage {
            Stage::Outside => {
                let mut request = join(&self.id, &["p"]);
                let subscription = ConsumerProtocolSubscription::default();
                request.protocols[0].metadata =
                    versioned(&subscription.with_topics(vec![text("a")]));
                self.stage = Stage::Joining(shard.send(9, request));
                0
            }
            Stage::Joining(ticket) | Stage::Syncing(ticket) if shard.open.contains_key(&ticket) => {
                0
            }
            Stage::Joining(ticket) => {
                self.known = count;
                self.joined(shard.reply(ticket), shard)
            }
            Stage::Syncing(ticket) => {
                let SyncGroupResponse { error_code, mut assignment, .. } = shard.reply(ticket);
                if assignment.try_get_i16().is_ok() {
                    let given = ConsumerProtocolAssignment::decode(&mut assignment, 0).unwrap();
                    let indexes =
                        given.assigned_partitions.into_iter().flat_map(|it| it.partitions);
                    self.owned = indexes.map(|index| (1, index)).collect();
                }
                self.stage = Stage::Reading;
                error_code
            }
            Stage::Reading if self.known != count => ResponseError::RebalanceInProgress.code(),
            Stage::Reading => shard.ask(4, heartbeat(&self.as_joined())).error_code,
        }
    }

    /// A leader deals the partitions out in turn.
    fn joined(&mut self, joined: JoinGroupResponse, shard: &mut Shard) -> i16 {
        self.id = match error(joined.error_code) {
            Some(ResponseError::UnknownMemberId) => String::new(),
            _ => joined.member_id.to_string(),
        };
        if joined.error_code == 0 {
            let mut request = sync(&joined);
            for (first, share) in (0..).zip(&mut request.assignments) {
                let indexes = (first..self.known).step_by(joined.members.len()).collect();
                let topic =
                    TopicPartition::default().with_topic(text("a")).with_partitions(indexes);
                let given =
                    ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]);
                share.assignment = versioned(&given);
            }
            (self.epoch, self.stage) =
                (joined.generation_id, Stage::Syncing(shard.send(5, request)));
        }
        joined.error_code
    }
}
