//! A member that speaks the consumer protocol of KIP-848.

use std::collections::BTreeSet;

use esker_client::text;
use esker_protocol::message;
use kafka_protocol::messages::ConsumerGroupHeartbeatRequest;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;

use super::{GROUP, Member};
use crate::plan::Protocols;
use crate::rng;

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// A static member's partitions wait for its return.
const LEAVING_FOR_A_WHILE: i32 = -2;

impl Member {
    fn heartbeat(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        message!(ConsumerGroupHeartbeatRequest {
            group_id: (text(GROUP)),
            member_id: (text(&self.id)),
            member_epoch: (epoch),
            instance_id: (self.instance_id.clone())
        })
    }

    pub(super) async fn follow_consumer(&mut self) -> Option<()> {
        let mut request = self.heartbeat(self.epoch.unwrap_or(JOINING));
        if self.is_in_doubt || self.epoch.is_none() || rng::chance(20) {
            let owned = self.owned.keys().map(|(topic, index)| {
                message!(TopicPartitions {
                    topic_id: (self.topics[topic].0.0),
                    partitions: (vec![*index])
                })
            });
            request.topic_partitions = Some(owned.collect());
            request.subscribed_topic_names = Some(self.topics.keys().map(|it| text(it)).collect());
            request.rebalance_timeout_ms = self.rebalance_timeout_ms;
            request.server_assignor = Some(text(["range", "uniform"][self.number % 2]));
        }
        let response = self.client.call_at(1, request).await?;
        self.heed("ConsumerGroupHeartbeat", response.error_code)?;
        let before = BTreeSet::from_iter(self.owned.keys().cloned());
        let assigned = response.assignment.map_or(before.clone(), |assignment| {
            let mut assigned = BTreeSet::new();
            for topic in assignment.topic_partitions {
                let known = self.topics.iter().find(|(_, (id, _))| id.0 == topic.topic_id);
                let (name, _) =
                    known.expect("a member was given a topic that it had not asked for");
                assigned.extend(topic.partitions.iter().map(|index| (name.clone(), *index)));
            }
            assigned
        });
        self.is_in_doubt = assigned != before;
        self.own(response.member_epoch, assigned);
        Some(())
    }

    pub(super) async fn leave_consumer(&mut self) -> Option<()> {
        let may_return = self.instance_id.is_some() && rng::chance(70);
        let request = self.heartbeat(if may_return { LEAVING_FOR_A_WHILE } else { LEAVING });
        let code = self.client.call_at(1, request).await?.error_code;
        self.heed("ConsumerGroupHeartbeat", code)?;
        // A request to join that was delayed can bring the member back, though in a later epoch.
        // A group that changes protocol while it is empty counts its epochs from the start.
        if !may_return && self.client.cluster.plan.members == Some(Protocols::Consumer) {
            self.client.members().left(&self.id);
        }
        Some(())
    }
}
