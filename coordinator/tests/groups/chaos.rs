//! Confused clients at every version. The driver checks each reply as it comes.

use esker_coordinator::{Limits, Response};
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::*;

use crate::member::consumer;
use crate::shard::*;

#[test]
fn every_ticket_is_answered_once_and_everything_is_forgotten_in_the_end() {
    let mut assignments = 0;
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shard = Shard::new(Limits {
            initial_rebalance_delay_ms: seed % 2 * 3_000,
            group_members_max: 5,
            shard_bytes_max: if seed % 5 == 0 { 300 } else { 1 << 20 },
            ..Limits::default()
        });
        shard.keep_offsets_for("2");
        let mut known = vec![JoinGroupResponse::default()];
        for _ in 0..300 {
            let member = &known[known.len() - 1 - random.usize(..known.len().min(4))];
            match random.u8(..200) {
                0 => shard.fail_over(),
                1..40 => shard.wait(random.u64(1..6_000)),
                _ => act(&mut shard, &mut random, member),
            }
            for response in std::mem::take(&mut shard.replies).into_values() {
                match response {
                    Response::JoinGroup(it) if matches!(it.error_code, 0 | 79) => known.push(it),
                    Response::SyncGroup(it) if !it.assignment.is_empty() => assignments += 1,
                    _ => {}
                }
            }
        }
        shard.wait(3_600_000);
        assert!(shard.open.is_empty(), "seed {seed}");
        assert_eq!(shard.coordinator.next_deadline(), None, "seed {seed}");
        assert_eq!(shard.replicated.groups().count(), 0, "seed {seed}");
    }
    assert!(assignments > 500, "only {assignments} assignments were reached");
}

pub fn act(shard: &mut Shard, random: &mut fastrand::Rng, member: &JoinGroupResponse) {
    let instance_id = [None, None, Some("x"), Some("y")][random.usize(..4)].map(text);
    let version = random.i16(0..10);
    let group: GroupId = text("g");
    match random.u8(..18) {
        0..6 => {
            let id = if random.u8(..3) == 0 { "" } else { &member.member_id };
            let protocols = [&["p"][..], &["p", "q"], &["q", "p"], &["q"]][random.usize(..4)];
            let request = join(id, protocols)
                .with_rebalance_timeout_ms([-1, 0, 5_000, 400_000][random.usize(..4)])
                .with_group_instance_id(instance_id.filter(|_| version >= 5));
            shard.send(version, request)
        }
        6..10 => shard.send(version % 6, sync(member)),
        10 => shard.send(version % 5, heartbeat(member).with_group_instance_id(instance_id)),
        11 => {
            let id = member.member_id.clone();
            let leaver = MemberIdentity::default().with_member_id(id.clone());
            let members = vec![leaver.with_group_instance_id(instance_id)];
            let request = LeaveGroupRequest::default().with_group_id(group).with_member_id(id);
            shard.send(version % 6, request.with_members(members))
        }
        12 => {
            let mut request = commit(member, "a", 1);
            request.topics[0].partitions[0].committed_leader_epoch = 3;
            shard.send(version.max(2), request)
        }
        13 => {
            let all = OffsetFetchRequestGroup::default().with_group_id(group.clone());
            let request = OffsetFetchRequest::default().with_group_id(group).with_topics(None);
            shard.send(version.max(1), request.with_groups(vec![all.with_topics(None)]))
        }
        14 => {
            shard.send(version % 6, ListGroupsRequest::default());
            shard.send(version % 7, DescribeGroupsRequest::default().with_groups(vec![group]))
        }
        15 | 16 => {
            let epoch = random.choice([0, 0, -1, -2, member.generation_id]).unwrap();
            let id = random.choice([&member.member_id, "", "m", "n"]).unwrap();
            let request = consumer(id).heartbeat().with_member_epoch(epoch);
            shard.send(version % 2, request.with_instance_id(instance_id));
            let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![group]);
            shard.send(version % 2, request)
        }
        _ => {
            shard.send(0, OffsetDeleteRequest::default().with_group_id(group.clone()));
            shard.send(version % 3, DeleteGroupsRequest::default().with_groups_names(vec![group]))
        }
    };
}
