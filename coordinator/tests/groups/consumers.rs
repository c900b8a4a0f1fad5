//! Groups of the consumer protocol.

use std::collections::BTreeSet;

use esker_coordinator::Limits;
use esker_metadata::catalog::Command;
use esker_metadata::settings::Alteration;
use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::*;

use crate::member::{Member, consumer};
use crate::shard::*;

fn start(limits: Limits) -> Shard {
    let mut shard = Shard::new(limits);
    shard.grow_topic(1, 4);
    shard
}

fn settle(shard: &mut Shard, members: &mut [&mut Member]) {
    for _ in 0..4 {
        members.iter_mut().for_each(|member| assert_eq!(member.step(shard), None));
    }
    assert_eq!(shard.state(), "Stable");
}

#[test]
fn a_partition_moves_only_once_its_holder_has_let_go() {
    let mut shard = start(Limits::default());
    let (mut first, mut second) = (consumer("first"), consumer("second"));
    first.step(&mut shard);
    assert_eq!(first.owned.len(), 4);
    second.step(&mut shard);

    let (epoch, everything) = (first.epoch, first.heartbeat());
    let told = shard.ask(1, everything.clone());
    assert_eq!(told.assignment.unwrap().topic_partitions[0].partitions.len(), 2);
    assert_eq!(shard.ask(1, everything).member_epoch, epoch);
    shard.fail_over();
    let waiting = shard.ask(1, second.heartbeat());
    assert_eq!(waiting.heartbeat_interval_ms, 500);
    assert!(waiting.assignment.unwrap().topic_partitions.is_empty());

    settle(&mut shard, &mut [&mut first, &mut second]);
    assert_eq!((first.owned.len(), second.owned.len()), (2, 2));
    assert_eq!(shard.ask(1, second.heartbeat()).heartbeat_interval_ms, 5_000);
}

#[test]
fn a_settled_group_stores_nothing_even_over_a_failover() {
    let mut shard = start(Limits::default());
    let (mut first, mut second) = (consumer("first"), consumer("second"));
    settle(&mut shard, &mut [&mut first, &mut second]);
    let before = shard.changes;
    shard.fail_over();
    settle(&mut shard, &mut [&mut first, &mut second]);
    assert_eq!(shard.changes, before);
}

#[test]
fn a_member_that_is_silent_or_does_not_revoke_is_removed() {
    let mut shard = start(Limits::default());
    let alterations = vec![Alteration::set("consumer.session.timeout.ms", Some("20000"))];
    let command = Command::AlterGroupSettings { group: "g".into(), replace: false, alterations };
    shard.catalog.apply(command).unwrap();
    let (mut holder, mut silent, mut successor) = (consumer("c"), consumer("s"), consumer("h"));
    holder.step(&mut shard);
    silent.step(&mut shard);
    successor.step(&mut shard);
    for second in 0..=30 {
        let expected = (second == 30).then_some(UnknownMemberId);
        assert_eq!(error(shard.ask(1, holder.heartbeat()).error_code), expected);
        assert_eq!(successor.step(&mut shard), None);
        assert_eq!(successor.owned.len(), if second == 30 { 4 } else { 0 });
        if second == 20 {
            assert_eq!(silent.step(&mut shard), Some(UnknownMemberId));
        }
        shard.wait(1_000);
    }
}

#[test]
fn a_late_commit_counts_only_for_what_the_member_still_has() {
    let mut shard = start(Limits::default());
    let (mut first, mut second) = (consumer("first"), consumer("second"));
    first.step(&mut shard);
    let late = first.clone();
    settle(&mut shard, &mut [&mut first, &mut second]);
    for index in 0..4 {
        let kept = first.owned.iter().any(|(_, it)| *it == index);
        assert_eq!(late.commit(&mut shard, index), (!kept).then_some(StaleMemberEpoch));
    }
    // Getting a partition back does not revive the old epoch's right to it.
    let lost = second.owned.first().unwrap().1;
    second.leave(&mut shard);
    settle(&mut shard, &mut [&mut first]);
    assert_eq!(late.commit(&mut shard, lost), Some(StaleMemberEpoch));
    assert_eq!(first.commit(&mut shard, lost), None);
}

#[test]
fn a_member_that_stays_in_its_epoch_to_give_up_more_cannot_commit_what_it_has_given_up() {
    let mut shard = start(Limits::default());
    let [mut first, mut second, mut third, mut fourth] = ["1", "2", "3", "4"].map(consumer);
    first.step(&mut shard);
    let epoch = first.epoch;
    second.step(&mut shard);
    first.step(&mut shard);
    let held = first.owned.clone();
    third.step(&mut shard);
    fourth.step(&mut shard);
    first.step(&mut shard);
    assert_eq!((first.epoch, held.len(), first.owned.len()), (epoch, 2, 1));
    for index in 0..4 {
        let failure = (!held.contains(&(1, index))).then_some(StaleMemberEpoch);
        assert_eq!(first.commit(&mut shard, index), failure);
    }
}

#[test]
fn a_pattern_follows_topics_as_they_come_grow_and_go() {
    let mut shard = start(Limits::default());
    let mut member = Member { topics: vec![], pattern: Some("b|c.*"), ..consumer("m") };
    let mut owned = |shard: &mut Shard| {
        shard.wait(100);
        settle(shard, &mut [&mut member]);
        Vec::from_iter(member.owned.clone())
    };
    assert_eq!(owned(&mut shard), [(2, 0)]);
    shard.create_topic(3, "c1");
    shard.create_topic(4, "bc");
    shard.grow_topic(2, 2);
    assert_eq!(owned(&mut shard), [(2, 0), (2, 1), (3, 0)]);
    shard.catalog.apply(Command::DeleteTopic(topic_id(2))).unwrap();
    assert_eq!(owned(&mut shard), [(3, 0)]);
}

#[test]
fn a_coordinator_with_an_old_catalog_takes_nothing_away() {
    let mut shard = start(Limits::default());
    let old = shard.catalog.clone();
    shard.grow_topic(1, 8);
    let mut member = consumer("m");
    member.step(&mut shard);
    shard.fail_over();
    shard.catalog = old;
    assert_eq!(member.step(&mut shard), Some(CoordinatorLoadInProgress));
}

#[test]
fn members_that_arrive_together_share_a_plan() {
    let mut shard = start(Limits::default());
    shard.grow_topic(1, 1_000);
    let mut members: Vec<_> = (0..200).map(|number| consumer(&number.to_string())).collect();
    for _ in 0..4 {
        members.iter_mut().for_each(|member| assert_eq!(member.step(&mut shard), None));
        shard.wait(500);
    }
    assert!(members.iter().all(|member| member.owned.len() == 5 && member.epoch == 3));
}

#[test]
fn limits_turn_a_newcomer_away_and_leave_the_rest_alone() {
    let mut shard =
        start(Limits { group_members_max: 2, shard_bytes_max: 2_000, ..Limits::default() });
    shard.grow_topic(2, 100);
    let (mut first, mut second) = (consumer("first"), consumer("second"));
    first.step(&mut shard);
    let mut greedy = Member { topics: vec!["b"], ..consumer("greedy") };
    assert_eq!(greedy.step(&mut shard), Some(GroupMaxSizeReached));
    shard.wait(100);
    settle(&mut shard, &mut [&mut first, &mut second]);
    assert_eq!(consumer("third").step(&mut shard), Some(GroupMaxSizeReached));
}

#[test]
fn offsets_outlast_their_retention_only_while_they_are_read() {
    let mut shard = start(Limits::default());
    shard.keep_offsets_for("17");
    let mut member = consumer("m");
    member.step(&mut shard);
    member.commit(&mut shard, 0);
    for _ in 0..100 {
        shard.wait(30_000);
        assert_eq!(member.step(&mut shard), None);
    }
    member.leave(&mut shard);
    shard.wait(900_000);
    assert_eq!(shard.replicated.offsets("g").count(), 1);
    shard.wait(900_000);
    assert_eq!(shard.replicated.groups().count(), 0);
}

#[test]
fn a_group_of_another_kind_is_not_converted() {
    let mut shard = start(Limits::default());
    let workers = shard.form(vec![join("", &["p"]).with_protocol_type(text("connect"))]);
    assert_eq!(consumer("m").step(&mut shard), Some(GroupIdNotFound));
    assert_eq!(shard.beat(&workers[0]), None);
}

/// Members of both protocols come, go and lose answers, while topics grow and coordinators fail.
#[test]
fn no_partition_ever_has_two_readers_and_each_has_one_in_the_end() {
    let mut conversions = 0;
    for seed in 0..120 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut shard = start(Limits { initial_rebalance_delay_ms: 0, ..Limits::default() });
        let (mut members, mut partitions, mut kind) = (Vec::<Member>::new(), 4, String::new());
        for step in 0..200 {
            let chosen = random.usize(..members.len().max(1));
            match random.u8(..40) {
                0 => {
                    shard.fail_over();
                    members.iter_mut().for_each(Member::lose_answer);
                }
                1 => {
                    partitions += 1;
                    shard.grow_topic(1, partitions);
                }
                2..5 => members.push(Member {
                    is_classic: random.bool(),
                    assignor: random.choice([None, Some("range")]).unwrap(),
                    ..consumer(&step.to_string())
                }),
                _ if members.is_empty() => {}
                5..7 => members.swap_remove(chosen).leave(&mut shard),
                7..9 => {
                    let mut stale = members[chosen].clone();
                    if !stale.is_classic && stale.epoch > 0 {
                        stale.step(&mut shard);
                    }
                }
                _ => _ = members[chosen].step(&mut shard),
            }
            let owned: Vec<_> = members.iter().flat_map(|member| &member.owned).collect();
            assert_eq!(BTreeSet::from_iter(&owned).len(), owned.len(), "seed {seed}");
            let listed = shard.ask(5, ListGroupsRequest::default()).groups;
            let now = listed.iter().map(|it| it.group_type.as_str()).collect::<String>();
            conversions += usize::from(std::mem::replace(&mut kind, now.clone()) != now);
        }
        // Long enough for the ids that members lost on the way to expire.
        for _ in 0..100 {
            members.iter_mut().for_each(|member| _ = member.step(&mut shard));
            shard.wait(1_000);
        }
        let shares = members.iter().map(|member| member.owned.len());
        let all: BTreeSet<_> = members.iter().flat_map(|member| &member.owned).collect();
        if let Some(least) = shares.clone().min() {
            assert_eq!(all.len(), partitions as usize, "seed {seed}");
            assert_eq!(shares.clone().sum::<usize>(), all.len(), "seed {seed}");
            assert!(shares.max() <= Some(least + 1), "seed {seed}");
        }
        shard.wait(30 * 86_400_000);
        assert_eq!(shard.replicated.groups().count(), 0, "seed {seed}");
    }
    assert!(conversions > 240, "only {conversions} conversions were reached");
}
