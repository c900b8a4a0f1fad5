use std::collections::BTreeSet;
use std::sync::Arc;

use esker_metadata::CatalogErrorKind;
use esker_metadata::catalog::placement::{plan_drain, plan_rebalance};
use esker_metadata::catalog::*;
use esker_metadata::settings::Alteration;
use esker_metadata::topic_name;
use esker_types::envelope::{pack, unpack};
use esker_types::{ClusterId, NodeId, PartitionId, RaftGroup, TopicId};
use uuid::Uuid;

fn node(incarnation: u32, rack: Option<String>) -> Node {
    Node {
        incarnation,
        host: "h".into(),
        port: 1,
        peer_address: None,
        rack,
        draining: false,
        listeners: [].into(),
        feature_level: FeatureLevel::LATEST,
    }
}

fn ids(list: &[i32]) -> Vec<NodeId> {
    list.iter().copied().map(NodeId).collect()
}

fn topic(number: u128) -> TopicId {
    TopicId(Uuid::from_u128(number))
}

fn register(id: i32, racks: i32) -> Command {
    Command::Register {
        id: NodeId(id),
        node: node(7, id.checked_rem(racks).map(|it| it.to_string())),
    }
}

fn cluster(nodes: i32, racks: i32) -> Catalog {
    let mut catalog = Catalog::default();
    let identity = Identity { cluster: ClusterId::default(), generation: 1, has_store: false };
    catalog.apply(Command::Found { identity, id: NodeId(1), node: node(7, None) }).unwrap();
    for id in 1..=nodes {
        catalog.apply(register(id, racks)).unwrap();
    }
    carry_out(&mut catalog, Vec::new());
    catalog
}

fn create_as(number: u128, name: &str, layout: Layout) -> Command {
    Command::CreateTopic { id: topic(number), name: name.into(), layout, settings: Vec::new() }
}

fn create(number: u128, partitions: i32, replication_factor: i16) -> Command {
    create_as(number, &format!("t.{number}"), Layout::Spread { partitions, replication_factor })
}

fn carry_out(catalog: &mut Catalog, plan: Vec<Reassignment>) {
    let all_accepted = Applied::Reassigned(vec![Ok(()); plan.len()]);
    assert_eq!(catalog.apply(Command::Reassign(plan)), Ok(all_accepted));
    let moves = catalog
        .placements()
        .map(|(unit, it)| Moved { unit, replicas: it.destination_voters().collect() });
    catalog.apply(Command::Moved(moves.collect())).unwrap();
}

fn loads(catalog: &Catalog) -> Vec<(usize, usize)> {
    let loads = catalog.nodes.keys().map(|id| catalog.topics.load(*id));
    loads.map(|load| (load.replicas, load.leaders)).collect()
}

#[test]
fn a_refused_command_says_why_and_changes_nothing() {
    let mut catalog = cluster(2, 0);
    catalog.apply(create(1, 2, 2)).unwrap();
    let before = catalog.clone();
    let assigned = |lists: &[&[i32]]| Layout::Assigned(lists.iter().map(|it| ids(it)).collect());
    let grow = |total, assignment| Command::AddPartitions { topic: topic(1), total, assignment };
    for (command, reason) in [
        (create_as(2, "t.1", assigned(&[&[1]])), CatalogErrorKind::TopicExists),
        (create_as(2, "t_1", assigned(&[&[1]])), CatalogErrorKind::InvalidTopic),
        (create_as(1, "u", assigned(&[&[1]])), CatalogErrorKind::InvalidRequest),
        (create_as(2, "u", assigned(&[&[1, 1]])), CatalogErrorKind::InvalidAssignment),
        (create_as(2, "u", assigned(&[&[3]])), CatalogErrorKind::InvalidAssignment),
        (create_as(2, "u", assigned(&[&[1], &[1, 2]])), CatalogErrorKind::InvalidAssignment),
        (create(2, 0, 1), CatalogErrorKind::InvalidPartitions),
        (create(2, -2, 1), CatalogErrorKind::InvalidPartitions),
        (create(2, i32::MAX, 1), CatalogErrorKind::Limit),
        (create(2, 1, 0), CatalogErrorKind::InvalidReplicationFactor),
        (create(2, 1, 3), CatalogErrorKind::InvalidReplicationFactor),
        (grow(2, None), CatalogErrorKind::InvalidPartitions),
        (grow(100_001, None), CatalogErrorKind::Limit),
        (grow(4, Some(vec![ids(&[1, 2])])), CatalogErrorKind::InvalidAssignment),
        (Command::DeleteTopic(topic(2)), CatalogErrorKind::UnknownTopic),
        (Command::Remove { node: NodeId(2) }, CatalogErrorKind::InvalidRequest),
        (Command::Drain { node: NodeId(3), draining: true }, CatalogErrorKind::UnknownNode),
    ] {
        assert_eq!(catalog.apply(command.clone()).unwrap_err().reason, reason, "{command:?}");
    }
    assert_eq!(catalog, before);
    assert_eq!(
        Catalog::default().check(&create(1, 1, 1)).unwrap_err().reason,
        CatalogErrorKind::NotFounded
    );
}

#[test]
fn a_topic_is_created_altered_and_deleted() {
    let mut catalog = cluster(1, 0);
    let created = Ok(Applied::TopicCreated { partitions: 1, replication_factor: 1 });
    assert_eq!(catalog.apply(create(1, -1, -1)), created);
    assert_eq!(catalog.apply(create(1, -1, -1)), created, "a retry");
    catalog.apply(create(2, 1, 1)).unwrap();
    assert!(!catalog.topics.by_name("t.1").unwrap().tiered_ever);
    catalog.apply(Command::AttachStore).unwrap();

    let before = catalog.clone();
    let alterations = vec![Alteration::set("remote.storage.enable", Some("false"))];
    catalog.apply(Command::AlterSettings { topic: topic(1), replace: true, alterations }).unwrap();
    catalog.apply(Command::AddPartitions { topic: topic(1), total: 3, assignment: None }).unwrap();
    assert!(!catalog.settings(catalog.topics.by_id(topic(1)).unwrap()).remote_storage);
    let untouched = [&before, &catalog].map(|it| it.topics.by_id(topic(2)).unwrap());
    assert!(Arc::ptr_eq(untouched[0], untouched[1]));

    catalog.apply(Command::DeleteTopic(topic(1))).unwrap();
    assert!(catalog.recoverable.by_id(topic(1)).is_some() && catalog.deleted.is_empty());
    catalog.apply(Command::PurgeTopic(topic(1))).unwrap();
    assert_eq!(catalog.deleted[&topic(1)], Tombstone { partitions: 3, tiered_ever: true });
    assert_eq!(catalog.topics.partition_count(), 1);
    catalog.apply(Command::ForgetDeleted(topic(1))).unwrap();
    assert!(catalog.deleted.is_empty());
}

#[test]
fn producer_ids_are_never_given_twice() {
    let mut catalog = cluster(1, 0);
    let mut allocate = || catalog.apply(Command::AllocateProducerIds { count: 10 }).unwrap();
    assert_eq!([allocate(), allocate()], [0..10, 10..20].map(Applied::ProducerIds));
}

#[test]
fn shards_never_change() {
    // The CRC-32 of these is cbf43926, e8b7be43 and 0.
    assert_eq!(["123456789", "a", ""].map(shard_of), [2, 3, 0]);
}

#[test]
fn new_partitions_spread_over_nodes_and_racks() {
    let mut catalog = cluster(6, 3);
    catalog.apply(create(1, 12, 3)).unwrap();
    assert_eq!(loads(&catalog), [(6, 2); 6]);
    for placement in &catalog.topics.by_id(topic(1)).unwrap().partitions {
        assert_eq!(BTreeSet::from_iter(placement.holders().map(|id| id.0 % 3)).len(), 3);
    }
    (2..8).for_each(|number| drop(catalog.apply(create(number, 1, 1))));
    assert_eq!(loads(&catalog), [(7, 3); 6]);
}

#[test]
fn one_node_grows_into_a_cluster_and_then_leaves_it() {
    let mut catalog = cluster(1, 0);
    catalog.apply(create(1, 12, -1)).unwrap();
    (2..=3).for_each(|id| drop(catalog.apply(register(id, 0))));
    assert!(
        catalog.placements().all(|(_, it)| it.replicas.len() == 1 && it.destination().len() == 3)
    );
    let shard_leaders = catalog.shards.iter().map(|shard| shard.destination()[0]);
    assert_eq!(BTreeSet::from_iter(shard_leaders).len(), 3);
    carry_out(&mut catalog, Vec::new());
    assert_eq!(loads(&catalog), [(12, 4); 3], "joining is enough, with no rebalance");

    catalog.apply(register(4, 0)).unwrap();
    let plan = plan_rebalance(&catalog);
    catalog.apply(Command::Reassign(plan)).unwrap();
    let held: usize = catalog.nodes.keys().map(|id| catalog.topics.load(*id).held).sum();
    assert_eq!(held, 36 + 9, "only the new node's share is copied");
    carry_out(&mut catalog, Vec::new());
    assert_eq!(loads(&catalog), [(9, 3); 4]);

    catalog.apply(Command::Drain { node: NodeId(1), draining: true }).unwrap();
    let plan = plan_drain(&catalog, NodeId(1)).unwrap();
    carry_out(&mut catalog, plan);
    catalog.apply(Command::Remove { node: NodeId(1) }).unwrap();
    assert_eq!(catalog.check(&register(1, 0)).unwrap_err().reason, CatalogErrorKind::UnknownNode);
    assert!(catalog.check(&Command::Register { id: NodeId(1), node: node(8, None) }).is_ok());

    catalog.apply(create(2, 1, 3)).unwrap();
    assert!(plan_drain(&catalog, NodeId(2)).unwrap_err().message.contains("'t.2'"));
}

#[test]
fn a_cancelled_target_keeps_its_data_until_the_group_is_back() {
    let mut catalog = cluster(2, 0);
    catalog.apply(create_as(1, "t", Layout::Assigned(vec![ids(&[1])]))).unwrap();
    let unit = RaftGroup::Partition(PartitionId { topic: topic(1), index: 0 });
    let mut holders_after = |command| {
        catalog.apply(command).unwrap();
        catalog.placement(unit).unwrap().holders().collect::<Vec<_>>()
    };
    let aim = |target| Command::Reassign(vec![Reassignment { unit, target }]);
    let moved = |to| Command::Moved(vec![Moved { unit, replicas: ids(to) }]);
    assert_eq!(holders_after(aim(Some(ids(&[2])))), ids(&[1, 2]));
    assert_eq!(holders_after(aim(None)), ids(&[1, 2]), "node 2 may be the only voter by now");
    assert_eq!(holders_after(moved(&[2])), ids(&[1, 2]));
    assert_eq!(holders_after(moved(&[1])), ids(&[1]));
    assert!(catalog.placement(unit).unwrap().founders.is_empty());
}

#[test]
fn any_history_survives_a_snapshot_and_rebalances_to_rest() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut catalog = cluster(2, 0);
        for _ in 0..80 {
            let (id, number) = (random.i32(1..7), random.u128(0..8));
            let unit = RaftGroup::Partition(PartitionId { topic: topic(number), index: id - 2 });
            let target = Some(ids(&[id, random.i32(1..7)])).filter(|_| random.bool());
            let command = match random.u8(0..9) {
                0 | 1 => register(id, random.i32(0..4)),
                2 => Command::Drain { node: NodeId(id), draining: random.bool() },
                3 => Command::Remove { node: NodeId(id) },
                4 | 5 => create(number, random.i32(-1..9), random.i16(-1..4)),
                6 => Command::DeleteTopic(topic(number)),
                7 => Command::AddPartitions { topic: topic(number), total: id, assignment: None },
                _ => Command::Reassign(vec![Reassignment { unit, target }]),
            };
            let before = catalog.clone();
            assert_eq!(before.check(&command), catalog.apply(unpack(&pack(&command)).unwrap()));
            assert_eq!(catalog.version > before.version, catalog != before);
        }
        assert_eq!(unpack::<Catalog>(&pack(&catalog)).unwrap(), catalog);
        let plan = plan_rebalance(&catalog);
        carry_out(&mut catalog, plan);
        assert_eq!(plan_rebalance(&catalog), [], "seed {seed}");
    }
}

#[test]
fn new_partitions_avoid_absent_nodes_unless_they_would_be_narrower() {
    let mut catalog = cluster(4, 0);
    let avoiding =
        |absent, command| Command::Avoiding { absent: ids(absent), command: Box::new(command) };
    let grow = Command::AddPartitions { topic: topic(1), total: 8, assignment: None };
    catalog.apply(avoiding(&[2], create(1, 4, -1))).unwrap();
    catalog.apply(avoiding(&[2], grow)).unwrap();
    assert_eq!(Vec::from_iter(loads(&catalog).iter().map(|load| load.0)), [8, 0, 8, 8]);
    assert!(catalog.nodes.values().all(|node| !node.draining));

    let assigned = create_as(2, "t.2", Layout::Assigned(vec![ids(&[1, 2, 3])]));
    for command in [create(2, 1, -1), create(2, 1, 3), assigned] {
        let created = Applied::TopicCreated { partitions: 1, replication_factor: 3 };
        assert_eq!(catalog.check(&avoiding(&[1, 2], command)), Ok(created));
    }
    let error = catalog.apply(avoiding(&[2], Command::DeleteTopic(topic(1)))).unwrap_err();
    assert_eq!(error.reason, CatalogErrorKind::InvalidRequest);
}

#[test]
fn a_restored_cluster_starts_alone_and_widens_to_what_each_topic_had() {
    let mut old = cluster(4, 0);
    for (number, replication_factor) in [(1, -1), (2, 1), (3, 2), (4, 4), (5, 1)] {
        old.apply(create(number, 1, replication_factor)).unwrap();
    }
    old.apply(Command::DeleteTopic(topic(5))).unwrap();
    let identity = Identity { generation: 2, ..old.identity.unwrap() };
    let restore = |from: &Catalog| from.restored(identity, NodeId(9), node(8, None));
    // Restored twice, before any other node could join.
    let mut restored = restore(&restore(&old));
    assert_eq!((restored.identity, &restored.deleted), (Some(identity), &old.deleted));
    assert_eq!(Vec::from_iter(restored.nodes.keys().copied()), ids(&[9]));
    assert!(
        restored
            .placements()
            .all(|(_, it)| it.replicas == ids(&[9]) && it.founders == [(NodeId(9), 8)])
    );

    // The old cluster went on after the catalog that it published.
    old.apply(Command::AllocateProducerIds { count: 1_000_000 }).unwrap();
    assert!(restored.version > old.version && restored.next_producer_id > old.next_producer_id);

    for (id, expected) in [(1, [2, 1, 2, 2]), (2, [3, 1, 2, 3]), (3, [3, 1, 2, 4])] {
        restored.apply(register(id, 0)).unwrap();
        let widths = restored.topics.iter().map(|topic| topic.partitions[0].destination().len());
        assert_eq!(widths.collect::<Vec<_>>(), expected, "with node {id}");
    }
}

#[test]
fn a_reader_follows_another_clusters_topics_and_deletes_nothing() {
    let (mut source, mut reader) = (cluster(3, 0), cluster(1, 0));
    let follow = |source: &Catalog, id| Command::Follow {
        topics: source.topics.clone(),
        changed: None,
        node: NodeId(id),
        access: source.access.clone(),
        settings: source.cluster_overrides.clone(),
    };
    (1..=3).for_each(|number| drop(source.apply(create(number, 2, 3)).unwrap()));
    reader.apply(follow(&source, 1)).unwrap();
    let before = reader.clone();
    reader.apply(follow(&source, 1)).unwrap();
    assert_eq!(reader, before, "nothing is new");

    source.apply(set_cluster(&[("log.retention.ms", "5")])).unwrap();
    source.apply(Command::DeleteTopic(topic(1))).unwrap();
    source.apply(create_as(4, "t.1", Layout::Assigned(vec![ids(&[2])]))).unwrap();
    source.apply(Command::AddPartitions { topic: topic(2), total: 5, assignment: None }).unwrap();
    reader.apply(follow(&source, 1)).unwrap();
    let topics: Vec<_> = reader.topics.iter().map(|it| (it.id, it.partitions.len())).collect();
    assert_eq!(topics, [(topic(4), 1), (topic(2), 5), (topic(3), 2)]);
    assert!(reader.placements().all(|(_, placement)| placement.replicas == ids(&[1])));
    assert_eq!(reader.cluster_overrides.get("log.retention.ms"), Some("5"));
    assert!(reader.deleted.is_empty(), "a tombstone would have the source's objects deleted");
    assert_eq!(
        reader.check(&follow(&source, 2)).unwrap_err().reason,
        CatalogErrorKind::UnknownNode
    );
}

fn set_cluster(pairs: &[(&str, &str)]) -> Command {
    let alterations = pairs.iter().map(|(name, value)| Alteration::set(name, Some(value)));
    Command::AlterClusterSettings { replace: false, alterations: alterations.collect() }
}

fn set_topic(number: u128, name: &str, value: &str) -> Command {
    let alterations = vec![Alteration::set(name, Some(value))];
    Command::AlterSettings { topic: topic(number), replace: false, alterations }
}

#[test]
fn topics_inherit_the_clusters_settings_unless_they_have_their_own() {
    let mut catalog = cluster(3, 0);
    let spread = Layout::Spread { partitions: -1, replication_factor: -1 };
    catalog.apply(create(1, -1, -1)).unwrap();
    let settings =
        [("log.retention.ms", "5"), ("num.partitions", "4"), ("default.replication.factor", "2")];
    catalog.apply(set_cluster(&settings)).unwrap();
    let created = [create(2, -1, -1), create(3, 1, 1), create_as(4, topic_name::CANARY, spread)];
    let shapes = created.map(|command| match catalog.apply(command).unwrap() {
        Applied::TopicCreated { partitions, replication_factor } => {
            (partitions, replication_factor)
        }
        other => panic!("{other:?}"),
    });
    assert_eq!(shapes, [(4, 2), (1, 1), (1, 3)]);

    catalog.apply(set_topic(3, "retention.ms", "9")).unwrap();
    let identity = catalog.identity.unwrap();
    let restored = catalog.restored(identity, NodeId(1), node(8, None));
    for catalog in [unpack(&pack(&catalog)).unwrap(), restored] {
        let retention = |number| catalog.settings(catalog.topics.by_id(topic(number)).unwrap());
        let kept = [1, 2, 3, 4].map(|number| retention(number).retention_ms.unwrap());
        assert_eq!(kept, [5, 5, 9, 604_800_000]);
    }
}

#[test]
fn a_topic_is_known_to_be_tiered_once_the_clusters_default_tiers_it() {
    let mut catalog = cluster(1, 0);
    let is_tiered = |catalog: &Catalog| catalog.topics.by_id(topic(1)).unwrap().tiered_ever;
    let tiering = |value| set_cluster(&[("log.remote.storage.enable", value)]);
    assert!(catalog.check(&tiering("true")).unwrap_err().message.contains("object store"));
    for command in [tiering("false"), create(1, 1, 1), Command::AttachStore] {
        catalog.apply(command).unwrap();
    }
    assert!(!is_tiered(&catalog));
    catalog.apply(Command::AlterClusterSettings { replace: true, alterations: vec![] }).unwrap();
    assert!(is_tiered(&catalog));
}

#[test]
fn a_bad_cluster_setting_is_told_why() {
    let mut catalog = cluster(1, 0);
    catalog.apply(create(1, 1, 1)).unwrap();
    catalog.apply(set_topic(1, "max.compaction.lag.ms", "5")).unwrap();
    for (name, value, cause) in [
        ("retention.ms", "1", "Did you mean log.retention.ms?"),
        ("num.partition", "1", "Did you mean num.partitions?"),
        ("log.retention.hours", "1", "use log.retention.ms"),
        ("log.mirror.enable", "true", "no cluster setting log.mirror.enable."),
        ("num.partitions", "0", "at least 1"),
        ("log.segment.bytes", "1", "for configuration log.segment.bytes"),
        ("ssl.principal.mapping.rules", "RULE:(/x/", "can't be used"),
        ("log.cleaner.min.compaction.lag.ms", "6", "In topic t.1, min.compaction.lag.ms exceeds"),
    ] {
        let message = catalog.check(&set_cluster(&[(name, value)])).unwrap_err().message;
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn two_replicas_get_a_third_voter_whenever_a_node_can_take_one() {
    let mut catalog = cluster(2, 0);
    let unit = RaftGroup::Partition(PartitionId { topic: topic(1), index: 0 });
    let carry_out_and_show = |catalog: &mut Catalog, target: Option<&[i32]>| {
        let plan = target.map(|target| Reassignment { unit, target: Some(ids(target)) });
        carry_out(catalog, Vec::from_iter(plan));
        let placement = catalog.placement(unit).unwrap();
        assert!(placement.holders().eq(placement.voters()));
        (
            Vec::from_iter(placement.replicas.iter().map(|id| id.0)),
            placement.third_voter.map(|id| id.0),
        )
    };
    catalog.apply(create_as(1, "pair", Layout::Assigned(vec![ids(&[1, 2])]))).unwrap();
    assert_eq!(carry_out_and_show(&mut catalog, None), (vec![1, 2], None));
    catalog.apply(register(3, 0)).unwrap();
    assert_eq!(carry_out_and_show(&mut catalog, None), (vec![1, 2], Some(3)));
    catalog.apply(register(4, 0)).unwrap();
    assert_eq!(carry_out_and_show(&mut catalog, Some(&[3, 2])), (vec![3, 2], Some(1)));
    catalog.apply(Command::Drain { node: NodeId(1), draining: true }).unwrap();
    assert_eq!(carry_out_and_show(&mut catalog, None), (vec![3, 2], Some(4)));
    assert_eq!(carry_out_and_show(&mut catalog, Some(&[2, 3, 4])), (vec![2, 3, 4], None));
    assert_eq!(carry_out_and_show(&mut catalog, Some(&[4, 3])), (vec![4, 3], Some(2)));
    assert_eq!(carry_out_and_show(&mut catalog, Some(&[4])), (vec![4], None));

    for (absent, live) in [(2, 5), (5, 2)] {
        let mut catalog = catalog.clone();
        catalog.apply(register(5, 0)).unwrap();
        let widen = Command::Reassign(vec![Reassignment { unit, target: Some(ids(&[4, 3])) }]);
        catalog.apply(Command::Avoiding { absent: ids(&[absent]), command: widen.into() }).unwrap();
        assert_eq!(carry_out_and_show(&mut catalog, None), (vec![4, 3], Some(live)));
    }

    catalog.apply(create(2, 3, 2)).unwrap();
    for placement in &catalog.topics.by_id(topic(2)).unwrap().partitions {
        let founders = BTreeSet::from_iter(placement.founders.iter().map(|(id, _)| id.0));
        assert_eq!((placement.replicas.len(), founders), (2, [2, 3, 4].into()));
    }
}
