//! A member that speaks the classic protocol, and gives all its partitions up at each rebalance.

use bytes::{BufMut, Bytes};
use esker_client::text;
use esker_protocol::{consumer, message};
use kafka_protocol::ResponseError::MemberIdRequired;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};

use super::{GROUP, Member, SESSION_TIMEOUT_MS, partitions};
use crate::rng;

impl Member {
    pub(super) async fn follow_classic(&mut self) -> Option<()> {
        let Some(generation) = self.epoch else { return self.join().await };
        let request = message!(HeartbeatRequest {
            group_id: (text(GROUP)),
            generation_id: (generation),
            member_id: (text(&self.id)),
            group_instance_id: (self.instance_id.clone())
        });
        let code = self.client.call_at(3, request).await?.error_code;
        match self.heed("Heartbeat", code) {
            None if self.epoch.is_none() && !self.id.is_empty() && self.is_classic => {
                self.join().await
            }
            outcome => outcome,
        }
    }

    async fn join(&mut self) -> Option<()> {
        let joined = loop {
            let request = message!(JoinGroupRequest {
                group_id: (text(GROUP)),
                session_timeout_ms: (SESSION_TIMEOUT_MS),
                rebalance_timeout_ms: (self.rebalance_timeout_ms),
                member_id: (text(&self.id)),
                group_instance_id: (self.instance_id.clone()),
                protocol_type: (text(consumer::PROTOCOL_TYPE)),
                protocols: [JoinGroupRequestProtocol {
                    name: (text("random")),
                    metadata: (self.subscription())
                }]
            });
            let joined = self.client.call_at(5, request).await?;
            if joined.error_code != MemberIdRequired.code() {
                break joined;
            }
            self.id = joined.member_id.to_string();
        };
        self.heed("JoinGroup", joined.error_code)?;
        self.id = joined.member_id.to_string();
        let request = message!(SyncGroupRequest {
            group_id: (text(GROUP)),
            generation_id: (joined.generation_id),
            member_id: (text(&self.id)),
            group_instance_id: (self.instance_id.clone()),
            assignments: (self.assign(&joined))
        });
        let synced = self.client.call_at(3, request).await?;
        self.heed("SyncGroup", synced.error_code)?;
        let assigned =
            consumer::assignment(&synced.assignment).expect("an assignment is malformed");
        let assigned = assigned.partitions.into_iter().flat_map(|(topic, indexes)| {
            indexes.into_iter().map(move |index| (topic.to_owned(), index))
        });
        self.own(joined.generation_id, assigned.collect());
        Some(())
    }

    /// Version 0, with no user data.
    fn subscription(&self) -> Bytes {
        let mut bytes = Vec::new();
        bytes.put_i16(0);
        bytes.put_u32(self.topics.len() as u32);
        for name in self.topics.keys() {
            bytes.put_u16(name.len() as u16);
            bytes.put_slice(name.as_bytes());
        }
        bytes.put_i32(-1);
        bytes.into()
    }

    /// Only the leader is told the members. It assigns at random, so that partitions move often.
    fn assign(&self, joined: &JoinGroupResponse) -> Vec<SyncGroupRequestAssignment> {
        let (members, all) =
            (rng::shuffled(joined.members.clone()), Vec::from_iter(partitions(&self.topics)));
        let assignments = members.iter().enumerate().map(|(place, member)| {
            let share = all.iter().skip(place).step_by(members.len());
            let share = share.map(|(topic, index)| (topic.as_str(), vec![*index]));
            message!(SyncGroupRequestAssignment {
                member_id: (member.member_id.clone()),
                assignment: (consumer::encode_assignment(&share.collect()))
            })
        });
        assignments.collect()
    }

    /// As in Kafka, this is stored only with the next generation, so it fences nobody until then.
    pub(super) async fn leave_classic(&mut self) -> Option<()> {
        let request =
            message!(LeaveGroupRequest { group_id: (text(GROUP)), member_id: (text(&self.id)) });
        let code = self.client.call_at(1, request).await?.error_code;
        self.heed("LeaveGroup", code)
    }
}
