//! A driver that commits at once. It checks that every reply answers an open request and can be
//! encoded.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use esker_coordinator::transactions::Ending;
use esker_coordinator::*;
use esker_metadata::catalog::{Catalog, Command, Identity, Layout, Node};
use esker_metadata::settings::{Alteration, OFFSETS_RETENTION};
use esker_types::envelope::{pack, unpack};
use esker_types::{ClusterId, NodeId, TopicId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::*;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

pub fn text<T: From<StrBytes>>(string: &str) -> T {
    StrBytes::from_string(string.to_owned()).into()
}

pub fn error(code: i16) -> Option<ResponseError> {
    ResponseError::try_from_code(code)
}

pub fn topic_id(number: u128) -> TopicId {
    TopicId(uuid::Uuid::from_u128(number))
}

/// A consumer of topic "a", with a session of 10 s and a rebalance timeout of 30 s.
pub fn join(id: &str, protocols: &[&str]) -> JoinGroupRequest {
    let subscription = Bytes::from_static(b"\0\0\0\0\0\x01\0\x01a\xff\xff\xff\xff");
    let protocol = JoinGroupRequestProtocol::default().with_metadata(subscription);
    JoinGroupRequest::default()
        .with_group_id(text("g"))
        .with_member_id(text(id))
        .with_session_timeout_ms(10_000)
        .with_rebalance_timeout_ms(30_000)
        .with_protocol_type(text("consumer"))
        .with_protocols(protocols.iter().map(|it| protocol.clone().with_name(text(it))).collect())
}

/// A leader assigns each member its own id.
pub fn sync(joined: &JoinGroupResponse) -> SyncGroupRequest {
    let assignments = joined.members.iter().map(|member| {
        SyncGroupRequestAssignment::default()
            .with_member_id(member.member_id.clone())
            .with_assignment(member.member_id.clone().into_bytes())
    });
    SyncGroupRequest::default()
        .with_group_id(text("g"))
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
        .with_assignments(assignments.collect())
}

pub fn heartbeat(joined: &JoinGroupResponse) -> HeartbeatRequest {
    HeartbeatRequest::default()
        .with_group_id(text("g"))
        .with_member_id(joined.member_id.clone())
        .with_generation_id(joined.generation_id)
}

pub fn commit(by: &JoinGroupResponse, topic: &str, offset: i64) -> OffsetCommitRequest {
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default().with_name(text(topic));
    OffsetCommitRequest::default()
        .with_group_id(text("g"))
        .with_member_id(by.member_id.clone())
        .with_generation_id_or_member_epoch(by.generation_id)
        .with_topics(vec![topic.with_partitions(vec![partition])])
}

pub struct Shard {
    pub catalog: Catalog,
    pub replicated: CoordinatorState,
    pub coordinator: Coordinator,
    pub now: Now,
    pub open: BTreeMap<Ticket, i16>,
    pub replies: BTreeMap<Ticket, Response>,
    /// How many changes have been stored.
    pub changes: usize,
    pub endings: Vec<Ending>,
    limits: Limits,
    leader_epoch: i32,
    tickets: Ticket,
}

impl Shard {
    /// With topics "a" and "b", of one partition each.
    pub fn new(limits: Limits) -> Self {
        let mut shard = Self {
            catalog: Catalog::default(),
            replicated: CoordinatorState::default(),
            coordinator: Coordinator::new(
                CoordinatorState::default(),
                &Catalog::default(),
                limits,
                1,
                Now::default(),
            ),
            now: Now::default(),
            open: BTreeMap::new(),
            replies: BTreeMap::new(),
            changes: 0,
            endings: Vec::new(),
            limits,
            leader_epoch: 1,
            tickets: 0,
        };
        let cluster = ClusterId::default();
        let identity = Identity { cluster, generation: 1, has_store: true };
        let host = String::new();
        let node = Node {
            host,
            port: 1,
            incarnation: 1,
            draining: false,
            rack: None,
            peer_address: None,
            listeners: [].into(),
            feature_level: esker_metadata::catalog::FeatureLevel::LATEST,
        };
        shard.catalog.apply(Command::Found { identity, id: NodeId(1), node }).unwrap();
        shard.create_topic(1, "a");
        shard.create_topic(2, "b");
        shard
    }

    pub fn keep_offsets_for(&mut self, minutes: &str) {
        let alterations = vec![Alteration::set(OFFSETS_RETENTION, Some(minutes))];
        self.catalog.apply(Command::AlterClusterSettings { replace: false, alterations }).unwrap();
    }

    pub fn create_topic(&mut self, number: u128, name: &str) {
        let (id, layout) = (topic_id(number), Layout::Assigned(vec![vec![NodeId(1)]]));
        let command = Command::CreateTopic { id, name: name.into(), layout, settings: Vec::new() };
        self.catalog.apply(command).unwrap();
    }

    pub fn grow_topic(&mut self, number: u128, total: i32) {
        let command = Command::AddPartitions { topic: topic_id(number), total, assignment: None };
        self.catalog.apply(command).unwrap();
    }

    pub fn send(&mut self, version: i16, request: impl Into<Request>) -> Ticket {
        self.tickets += 1;
        let (ticket, request) = (self.tickets, request.into());
        let failure = request.error_response(version, ResponseError::NotCoordinator);
        failure.encode(&mut BytesMut::new(), version).unwrap();
        self.open.insert(ticket, version);
        let random = ticket.into();
        let call =
            Call { ticket, version, client_id: "c", client_host: "/h", restricted: None, random };
        let step = self.coordinator.handle(self.now, &self.catalog, call, &request);
        self.apply_step(step);
        ticket
    }

    pub fn apply_step(&mut self, step: Step) {
        self.changes += step.changes.len();
        self.endings.extend(step.endings);
        step.changes
            .iter()
            .for_each(|change| self.replicated.apply(unpack(&pack(change)).unwrap()));
        for (ticket, response) in step.replies {
            let version = self.open.remove(&ticket).expect("a ticket is answered once");
            response.encode(&mut BytesMut::new(), version).unwrap();
            self.replies.insert(ticket, response);
        }
    }

    #[track_caller]
    pub fn reply<T: TryFrom<Response, Error = Response>>(&mut self, ticket: Ticket) -> T {
        self.replies.remove(&ticket).expect("still waiting").try_into().unwrap()
    }

    #[track_caller]
    pub fn ask<R>(&mut self, version: i16, request: R) -> R::Response
    where
        R: kafka_protocol::protocol::Request + Into<Request>,
        R::Response: TryFrom<Response, Error = Response>,
    {
        let ticket = self.send(version, request);
        self.reply(ticket)
    }

    pub fn beat(&mut self, member: &JoinGroupResponse) -> Option<ResponseError> {
        error(self.ask(4, heartbeat(member)).error_code)
    }

    pub fn wait(&mut self, ms: u64) {
        let end = self.now.monotonic_ms + ms;
        while self.now.monotonic_ms < end {
            let next = self.coordinator.next_deadline().unwrap_or(end);
            let at = next.clamp(self.now.monotonic_ms, end);
            self.now = Now { monotonic_ms: at, wall_ms: at as i64, expiry_ms: at as i64 };
            let step = self.coordinator.tick(self.now, &self.catalog);
            self.apply_step(step);
        }
    }

    pub fn fail_over(&mut self) {
        self.open.clear();
        let replicated = unpack(&pack(&self.replicated)).unwrap();
        self.leader_epoch += 1;
        self.coordinator =
            Coordinator::new(replicated, &self.catalog, self.limits, self.leader_epoch, self.now);
        self.endings = self.coordinator.endings();
    }

    /// Brings new members to a stable group. The first leads.
    pub fn form(&mut self, requests: Vec<JoinGroupRequest>) -> Vec<JoinGroupResponse> {
        let mut send = |it: JoinGroupRequest| {
            self.send(if it.group_instance_id.is_some() { 9 } else { 3 }, it)
        };
        let tickets: Vec<_> = requests.into_iter().map(&mut send).collect();
        self.wait(6_000);
        let members: Vec<_> = tickets.into_iter().map(|ticket| self.reply(ticket)).collect();
        for member in &members {
            assert_eq!(self.ask(5, sync(member)).assignment, member.member_id.as_bytes());
        }
        members
    }

    pub fn state(&mut self) -> String {
        self.ask(5, ListGroupsRequest::default()).groups[0].group_state.to_string()
    }

    pub fn describe(&mut self) -> describe_groups_response::DescribedGroup {
        self.ask(6, DescribeGroupsRequest::default().with_groups(vec![text("g")])).groups.remove(0)
    }
}
