//! Keeping in step with the catalog by its changes alone.

use std::collections::BTreeSet;
use std::sync::Arc;

use esker_access::quota::{Entity, Flow, Scope};
use esker_access::scram::{Credential, Hash};
use esker_access::{Change, PatternType, Role};
use esker_metadata::catalog::*;
use esker_metadata::settings::Alteration;
use esker_types::envelope::{pack, unpack};
use esker_types::{ClusterId, NodeId, PartitionId, RaftGroup, TopicId};
use fastrand::Rng;
use uuid::Uuid;

fn topic(number: u128) -> TopicId {
    TopicId(Uuid::from_u128(number))
}

fn node() -> Node {
    Node {
        incarnation: 7,
        host: "h".into(),
        port: 1,
        peer_address: None,
        rack: None,
        draining: false,
        listeners: [].into(),
        feature_level: FeatureLevel::LATEST,
    }
}

/// Two nodes and a store, so that a deleted topic can be recovered.
fn cluster() -> Catalog {
    let mut catalog = Catalog::default();
    let identity = Identity { cluster: ClusterId::default(), generation: 1, has_store: true };
    catalog.apply(Command::Found { identity, id: NodeId(1), node: node() }).unwrap();
    catalog.apply(Command::Register { id: NodeId(2), node: node() }).unwrap();
    catalog
}

fn create(id: TopicId, name: String, partitions: i32) -> Command {
    let layout = Layout::Assigned(vec![vec![NodeId(1)]; partitions as usize]);
    Command::CreateTopic { id, name, layout, settings: Vec::new() }
}

fn set(name: &str, value: u32) -> Vec<Alteration> {
    vec![Alteration::set(name, Some(value.to_string().as_str()))]
}

fn reassign(topic: TopicId, index: i32, to: NodeId) -> Command {
    let unit = RaftGroup::Partition(PartitionId { topic, index });
    Command::Reassign(vec![Reassignment { unit, target: Some(vec![to]) }])
}

fn expire_all(catalog: &Catalog, now_ms: i64) -> Command {
    let topics = catalog.recoverable.iter().map(|it| it.topic.id).collect();
    Command::ExpireDeleted { topics, version: catalog.version, now_ms, expiry_ms: now_ms }
}

/// Mostly within the undo periods that [`change_at_random`] sets, and sometimes hours later.
fn random_time_ms(random: &mut Rng) -> i64 {
    random.i64(0..4000) + if random.u8(..8) == 0 { 10_000_000 } else { 0 }
}

/// Tries a few commands, of which some are refused.
fn change_at_random(catalog: &mut Catalog, random: &mut Rng) {
    for _ in 0..random.u8(1..5) {
        let (id, name) = (topic(random.u128(0..12)), format!("t{}", random.u8(0..12)));
        let (to, undo_ms) = (NodeId(random.i32(1..5)), 1000 * random.u32(0..4));
        let command = match random.u8(0..16) {
            0..=3 => create(id, name, random.i32(1..4)),
            4 | 5 => Command::DeleteTopic(id),
            6 => Command::RecoverTopic { id, name },
            7 => Command::ForgetDeleted(id),
            8 => Command::AddPartitions { topic: id, total: random.i32(2..6), assignment: None },
            9 => reassign(id, random.i32(0..3), to),
            10 => {
                let arrive = |(unit, it): (RaftGroup, &Placement)| Moved {
                    unit,
                    replicas: it.destination_voters().collect(),
                };
                Command::Moved(catalog.placements().map(arrive).collect())
            }
            11 => {
                let alterations = set("undo.ms", undo_ms);
                Command::AlterSettings { topic: id, replace: false, alterations }
            }
            12 => {
                let alterations = set("log.undo.ms", undo_ms + 1000);
                Command::AlterClusterSettings { replace: false, alterations }
            }
            13 => expire_all(catalog, random_time_ms(random)),
            14 => Command::Register { id: to, node: node() },
            _ => Command::AllocateProducerIds { count: 1 },
        };
        catalog.apply(command).ok();
    }
}

/// Calls `check` with each version of several random histories, and with the version before it.
fn in_random_histories(mut check: impl FnMut(&Arc<Catalog>, &Arc<Catalog>, &mut Rng)) {
    let mut old = Arc::new(Catalog::default());
    for seed in 0..10 {
        let (mut catalog, mut random) = (cluster(), Rng::with_seed(seed));
        for _ in 0..100 {
            change_at_random(&mut catalog, &mut random);
            let new = Arc::new(catalog.clone());
            check(&old, &new, &mut random);
            old = new;
        }
    }
}

#[test]
fn a_change_names_only_the_partitions_that_it_concerns() {
    let mut catalog = cluster();
    for number in 0..200 {
        catalog.apply(create(topic(number), format!("t{number}"), 3)).unwrap();
    }
    let alterations = set("retention.ms", 5);
    for (command, number, indexes) in [
        (create(topic(500), "new".into(), 2), 500, 0..2),
        (reassign(topic(7), 1, NodeId(2)), 7, 1..2),
        (Command::AddPartitions { topic: topic(8), total: 5, assignment: None }, 8, 3..5),
        (Command::AlterSettings { topic: topic(9), replace: false, alterations }, 9, 0..3),
        (Command::DeleteTopic(topic(10)), 10, 0..3),
        (Command::RecoverTopic { id: topic(10), name: "t10".into() }, 10, 0..3),
        (Command::DeleteTopic(topic(11)), 11, 0..3),
        (Command::PurgeTopic(topic(11)), 11, 0..3),
        (Command::AllocateProducerIds { count: 1 }, 0, 0..0),
    ] {
        let old = catalog.clone();
        catalog.apply(command.clone()).unwrap();
        let expected = indexes.map(|index| PartitionId { topic: topic(number), index });
        assert_eq!(catalog.changed_partitions(&old), Vec::from_iter(expected), "{command:?}");
    }
}

#[test]
fn the_matching_placements_are_those_that_a_full_scan_finds() {
    let is_moving = |placement: &Placement| placement.target.is_some();
    let (mut moving, mut found) = (MatchingPlacements::default(), 0);
    in_random_histories(|_, new, _| {
        moving.follow(new, is_moving);
        let scanned = new.placements().filter(|(_, it)| is_moving(it)).map(|(group, _)| group);
        let scanned = BTreeSet::from_iter(scanned);
        assert_eq!(BTreeSet::from_iter(moving.iter().map(|(group, _)| group)), scanned);
        found += scanned.iter().filter(|it| matches!(it, RaftGroup::Partition(_))).count();
    });
    assert!(found > 0);
}

#[test]
fn the_undo_deadlines_name_exactly_the_topics_that_are_due() {
    let (mut deadlines, mut due_count) = (UndoDeadlines::default(), 0);
    in_random_histories(|_, new, random| {
        let now_ms = random_time_ms(random);
        let mut scanned = Catalog::clone(new);
        scanned.apply(expire_all(new, now_ms)).unwrap();
        let changed = scanned.recoverable.changes_since(&new.recoverable).map(|(id, ..)| *id);
        let changed = BTreeSet::from_iter(changed);

        deadlines.follow(new);
        let named = match deadlines.due(now_ms, now_ms) {
            Some(Command::ExpireDeleted { topics, .. }) => topics,
            _ => BTreeSet::new(),
        };
        assert_eq!(named, changed);
        due_count += named.len();
    });
    assert!(due_count > 0);
}

fn through_delta(base: &Catalog, new: &Catalog) -> Catalog {
    base.with_delta(&new.delta_from(base).unwrap(), FeatureLevel::LATEST).unwrap()
}

#[test]
fn a_delta_leads_from_any_earlier_version_to_a_later_one() {
    let mut earlier = Vec::new();
    in_random_histories(|old, new, random| {
        earlier.push(old.clone());
        assert_eq!(through_delta(old, new), **new);
        // A reader's catalog shares nothing with the writer's.
        let base: Catalog = unpack(&pack(&earlier[random.usize(..earlier.len())])).unwrap();
        assert_eq!(through_delta(&base, new), **new);
    });
}

#[test]
fn a_delta_has_only_what_has_changed() {
    let mut catalog = cluster();
    for number in 0..200 {
        catalog.apply(create(topic(number), format!("t{number}"), 50)).unwrap();
    }
    let alterations = set("retention.ms", 5);
    let group_alterations = set("consumer.session.timeout.ms", 6000);
    for command in [
        create(topic(500), "new".into(), 1),
        reassign(topic(7), 1, NodeId(2)),
        Command::AlterSettings { topic: topic(9), replace: false, alterations },
        Command::AlterGroupSettings {
            group: "g".into(),
            replace: false,
            alterations: group_alterations,
        },
        Command::AllocateProducerIds { count: 1 },
    ] {
        let base = catalog.clone();
        catalog.apply(command.clone()).unwrap();
        let size_bytes = catalog.delta_from(&base).unwrap().len();
        assert!(size_bytes < 300, "{command:?} takes {size_bytes} bytes");
        assert_eq!(through_delta(&base, &catalog), catalog);
    }
}

#[test]
fn a_delta_holds_changes_of_access_unless_a_credential_has_gone() {
    let put = |user: &str, password: &[u8]| Change::Credentials {
        removed: Vec::new(),
        put: vec![(user.to_owned(), Credential::of_salted(Hash::Sha256, password, b"salt", 4096))],
        decoy_key: "key".into(),
    };
    let acls = |name| Role::Admin.bindings("User:ann", PatternType::Literal, name);
    let entity = Entity { user: Scope::Default, client_id: Scope::Unnamed };
    let quota = |rate| Change::Quotas(vec![(entity.clone(), Flow::Fetch, rate)]);
    let removed = vec![("ann".to_owned(), Hash::Sha256)];
    let mut catalog = cluster();
    for (change, has_delta) in [
        (put("ann", b"one"), true),
        (put("bob", b"two"), true),
        (Change::AddAcls(acls("a")), true),
        (Change::AddAcls(acls("b")), true),
        (Change::RemoveAcls(acls("a")), true),
        (quota(Some(1)), true),
        (quota(Some(2)), true),
        (quota(None), true),
        (put("bob", b"three"), false),
        (Change::Credentials { removed, put: Vec::new(), decoy_key: "key".into() }, false),
    ] {
        let base = catalog.clone();
        catalog.apply(Command::Access(change.clone())).unwrap();
        assert_eq!(catalog.delta_from(&base).is_some(), has_delta, "{change:?}");
        if has_delta {
            assert_eq!(through_delta(&base, &catalog), catalog, "{change:?}");
        }
    }
}

/// Spelled out from `docs/bucket.md`.
#[test]
fn a_delta_is_stored_as_it_always_has_been() {
    let mut base = cluster();
    base.apply(create(topic(1), "t".into(), 1)).unwrap();
    let mut catalog = base.clone();
    let grow = Command::AddPartitions { topic: topic(1), total: 2, assignment: None };
    catalog.apply(grow).unwrap();
    let id = [&b"\xc4\x10"[..], &1_u128.to_be_bytes()].concat();
    let golden: [&[u8]; 9] = [
        b"\x84\xa7version",
        &pack(&catalog.version),
        b"\xadfeature_level\x02\xb0next_producer_id\x00\xa6topics\x91\x92",
        &id,
        b"\x82\xa5topic\x86\xa2id",
        &id,
        b"\xa4name\xa1t\xa9overrides\x80\xabtiered_ever\xc3\xb3default_replication\xc2",
        b"\xaapartitions\x91\x82\xa8replicas\x91\x02\xa8founders\x91\x92\x02\x07",
        b"\xa4kept\x01",
    ];
    let golden = golden.concat();
    assert_eq!(catalog.delta_from(&base), Some(golden.clone()));
    let unsupported = ReadError::Unsupported(FeatureLevel(2));
    assert_eq!(base.with_delta(&golden, FeatureLevel::FIRST), Err(unsupported));
    assert!(cluster().with_delta(&golden, FeatureLevel::LATEST).is_err(), "it lacks the topic");
}

#[test]
fn a_reader_that_is_told_only_the_changes_has_the_same_topics() {
    let (mut by_changes, mut by_all) = (cluster(), cluster());
    in_random_histories(|old, new, _| {
        let follow = |topics, changed| Command::Follow {
            topics,
            changed,
            node: NodeId(1),
            access: new.access.clone(),
            settings: new.cluster_overrides.clone(),
        };
        let changes = || new.topics.changes_since(&old.topics);
        let topics = Topics::from(Vec::from_iter(changes().filter_map(|(.., new)| new.cloned())));
        let changed = Vec::from_iter(changes().map(|(id, ..)| *id));
        by_changes.apply(follow(topics, Some(changed))).unwrap();
        by_all.apply(follow(new.topics.clone(), None)).unwrap();
        assert_eq!(by_changes.topics, by_all.topics);
    });
}
