use esker_coordinator::Limits;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::*;

use crate::shard::*;

const RANGE: &[&str] = &["range"];

fn static_join(instance_id: &str) -> JoinGroupRequest {
    join("", RANGE).with_group_instance_id(Some(text(instance_id)))
}

fn pair() -> (Shard, JoinGroupResponse, JoinGroupResponse) {
    let mut shard = Shard::new(Limits::default());
    let mut members = shard.form(vec![join("", RANGE); 2]);
    (shard, members.remove(0), members.remove(0))
}

#[test]
fn a_member_joins_and_a_second_makes_it_rejoin() {
    let mut shard = Shard::new(Limits::default());
    let named = shard.ask(9, join("", RANGE));
    assert_eq!(error(named.error_code), Some(MemberIdRequired));
    let waiting = shard.send(9, join(&named.member_id, RANGE));
    shard.wait(2_999);
    assert!(shard.open.contains_key(&waiting), "a new group waits for company");
    shard.wait(1);
    let ann: JoinGroupResponse = shard.reply(waiting);
    assert_eq!((ann.generation_id, &ann.leader), (1, &ann.member_id));
    shard.ask(5, sync(&ann));

    let waiting = shard.send(3, join("", RANGE));
    assert_eq!(shard.beat(&ann), Some(RebalanceInProgress));
    let described = shard.describe();
    let shown = described.members.iter().find(|it| it.member_id == ann.member_id).unwrap();
    assert_eq!(shown.member_assignment, ann.member_id.as_bytes(), "the last one, as in Kafka");
    assert_eq!(shown.member_metadata, "");
    let new_ann = shard.ask(9, join(&ann.member_id, RANGE));
    let bob: JoinGroupResponse = shard.reply(waiting);
    assert_eq!((bob.generation_id, bob.members.len(), new_ann.members.len()), (2, 0, 2));
    assert_eq!(shard.beat(&ann), Some(IllegalGeneration));

    let waiting = shard.send(0, sync(&bob));
    assert_eq!(shard.describe().group_state.as_str(), "CompletingRebalance");
    shard.ask(5, sync(&new_ann));
    assert_eq!(shard.reply::<SyncGroupResponse>(waiting).assignment, bob.member_id.as_bytes());
}

#[test]
fn a_follower_starts_a_rebalance_only_with_something_new() {
    let (mut shard, ann, bob) = pair();
    assert_eq!(shard.ask(9, join(&bob.member_id, RANGE)).generation_id, 1);
    assert_eq!(shard.beat(&ann), None);
    // As a cooperative consumer does once it has given up partitions.
    let mut changed = join(&bob.member_id, RANGE);
    changed.protocols[0].metadata = "fewer".into();
    shard.send(9, changed);
    assert_eq!(shard.beat(&ann), Some(RebalanceInProgress));
    assert_eq!(shard.ask(9, join(&ann.member_id, RANGE)).members[1].metadata, "fewer");
}

#[test]
fn the_silent_the_late_and_the_idle_leader_are_all_dropped() {
    let (mut shard, ann, _silent) = pair();
    shard.wait(9_999);
    assert_eq!(shard.beat(&ann), None);
    shard.wait(1);
    assert_eq!(shard.beat(&ann), Some(RebalanceInProgress));

    let beat_for_30_s = |shard: &mut Shard, member| {
        for _ in 0..6 {
            assert_ne!(shard.beat(member), Some(UnknownMemberId));
            shard.wait(5_000);
        }
        assert_eq!(shard.beat(member), Some(UnknownMemberId));
    };
    let tickets = [(); 2].map(|()| shard.send(3, join("", RANGE)));
    beat_for_30_s(&mut shard, &ann);
    let [leader, follower]: [JoinGroupResponse; 2] = tickets.map(|ticket| shard.reply(ticket));
    let waiting = shard.send(5, sync(&follower));
    beat_for_30_s(&mut shard, &leader);
    let synced: SyncGroupResponse = shard.reply(waiting);
    assert_eq!(error(synced.error_code), Some(RebalanceInProgress));
}

#[test]
fn the_favourite_among_common_protocols_wins() {
    let mut shard = Shard::new(Limits::default());
    let joins = vec![join("", &["z", "a"]), join("", &["x", "a", "z"]), join("", &["a", "a", "z"])];
    assert_eq!(shard.form(joins)[0].protocol_name.as_deref(), Some("a"));
    for (request, failure) in [
        (join("", &["x"]), InconsistentGroupProtocol),
        (join("", &[]), InconsistentGroupProtocol),
        (join("", &["a"]).with_protocol_type(text("connect")), InconsistentGroupProtocol),
        (join("", &["a"]).with_session_timeout_ms(5_999), InvalidSessionTimeout),
        (join("", &["a"]).with_group_id(text("")), InvalidGroupId),
        (join("stranger", &["a"]), UnknownMemberId),
    ] {
        assert_eq!(error(shard.ask(9, request).error_code), Some(failure));
    }
    assert_eq!(shard.describe().group_state.as_str(), "Stable");
}

#[test]
fn a_static_leader_restarts_unnoticed_and_fences_its_former_self() {
    let mut shard = Shard::new(Limits::default());
    let old = shard.form(vec![static_join("ann"), static_join("bob")]);
    let second = shard.ask(8, static_join("ann"));
    assert_eq!((&second.leader, second.members.len()), (&old[0].member_id, 0));
    let third = shard.ask(9, static_join("ann"));
    assert!(third.skip_assignment && third.leader == third.member_id);
    shard.fail_over();
    assert_eq!(shard.ask(5, sync(&third)).assignment, old[0].member_id.as_bytes());
    assert_eq!(shard.beat(&old[1]), None);
    let zombie = heartbeat(&second).with_group_instance_id(Some(text("ann")));
    assert_eq!(error(shard.ask(4, zombie).error_code), Some(FencedInstanceId));
}

#[test]
fn a_failover_in_mid_rebalance_does_not_fence_a_restarted_static_member() {
    let mut shard = Shard::new(Limits::default());
    shard.form(vec![static_join("ann")]);
    shard.send(9, static_join("bob"));
    let ann = shard.ask(9, static_join("ann"));
    shard.fail_over();
    let beat = heartbeat(&ann).with_group_instance_id(Some(text("ann")));
    assert_eq!(error(shard.ask(4, beat).error_code), Some(IllegalGeneration));
}

#[test]
fn members_leave_in_a_batch() {
    let mut shard = Shard::new(Limits::default());
    let members = shard.form(vec![static_join("ann"), join("", RANGE)]);
    let ann = MemberIdentity::default().with_group_instance_id(Some(text("ann")));
    let bob = MemberIdentity::default().with_member_id(members[1].member_id.clone());
    let batch = vec![ann.clone().with_member_id(text("old")), ann, bob.clone(), bob];
    let left =
        shard.ask(5, LeaveGroupRequest::default().with_group_id(text("g")).with_members(batch));
    let errors: Vec<_> = left.members.iter().map(|member| error(member.error_code)).collect();
    assert_eq!(errors, [Some(FencedInstanceId), None, None, Some(UnknownMemberId)]);
    shard.fail_over();
    assert_eq!(shard.describe().group_state.as_str(), "Empty");
}

#[test]
fn groups_are_listed_described_and_deleted() {
    let (mut shard, ann, _) = pair();
    let mut listed = |state, kind| {
        let request = ListGroupsRequest::default().with_states_filter(vec![text(state)]);
        shard.ask(5, request.with_types_filter(vec![text(kind)])).groups.len()
    };
    let counts =
        [listed("STABLE", "Classic"), listed("Empty", "classic"), listed("Stable", "share")];
    assert_eq!(counts, [1, 0, 0]);
    assert_eq!(shard.describe().members[0].member_assignment, ann.member_id.as_bytes());
    let delete = |shard: &mut Shard| {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text("g")]);
        error(shard.ask(2, request).results[0].error_code)
    };
    assert_eq!(delete(&mut shard), Some(NonEmptyGroup));
    shard.wait(10_000);
    assert_eq!([delete(&mut shard), delete(&mut shard)], [None, Some(GroupIdNotFound)]);
    assert_eq!(error(shard.describe().error_code), Some(GroupIdNotFound));
    let old = shard.ask(5, DescribeGroupsRequest::default().with_groups(vec![text("g")]));
    assert_eq!((old.groups[0].error_code, old.groups[0].group_state.as_str()), (0, "Dead"));
}

#[test]
fn a_thousand_members_form_one_generation_and_limits_hold() {
    let limits = Limits { group_members_max: 1_000, shard_groups_max: 1, ..Limits::default() };
    let mut shard = Shard::new(limits);
    let members = shard.form(vec![join("", RANGE); 1_000]);
    assert_eq!(error(shard.ask(9, join("", RANGE)).error_code), Some(GroupMaxSizeReached));
    let other = join("", RANGE).with_group_id(text("other"));
    assert_eq!(error(shard.ask(9, other).error_code), Some(PolicyViolation));
    let mut huge = join(&members[1].member_id, RANGE);
    huge.protocols[0].metadata = vec![0; limits.group_bytes_max].into();
    assert_eq!(error(shard.ask(9, huge).error_code), Some(GroupMaxSizeReached));
    shard.fail_over();
    assert!(members.iter().all(|member| shard.beat(member).is_none()));
}
