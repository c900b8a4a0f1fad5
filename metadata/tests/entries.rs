//! The catalog's log: entries that carry edits, the first release's commands, and feature levels.

use std::sync::Arc;

use esker_metadata::CatalogErrorKind;
use esker_metadata::catalog::*;
use esker_metadata::settings::Alteration;
use esker_types::envelope::{Format, pack, unpack};
use esker_types::{ClusterId, NodeId, TopicId};
use uuid::Uuid;

const LATEST: FeatureLevel = FeatureLevel::LATEST;

/// Histories of commands, each with the checksum of the catalog that the code of the first release
/// had after it. They try every setting at its bounds, and every kind of command at random.
fn first_release_histories() -> Vec<Vec<(Command, u32)>> {
    unpack(include_bytes!("golden/first-release.msgpack")).unwrap()
}

fn checksum(catalog: &Catalog) -> u32 {
    let sealed = Format { magic: *b"GOLD", version: 1 }.encode(catalog);
    u32::from_be_bytes(*sealed.last_chunk().unwrap())
}

fn node(level: u16) -> Node {
    Node {
        incarnation: 7,
        host: "h".into(),
        port: 1,
        peer_address: None,
        rack: None,
        draining: false,
        listeners: [].into(),
        feature_level: FeatureLevel(level),
    }
}

fn register(id: i32, level: u16) -> Command {
    Command::Register { id: NodeId(id), node: node(level) }
}

fn founded_at(level: u16) -> Catalog {
    let mut catalog = Catalog::default();
    let identity = Identity { cluster: ClusterId::default(), generation: 1, has_store: true };
    catalog.apply(Command::Found { identity, id: NodeId(1), node: node(level) }).unwrap();
    catalog
}

fn create(number: u128, settings: &[(&str, &str)]) -> Command {
    Command::CreateTopic {
        id: TopicId(Uuid::from_u128(number)),
        name: format!("t{number}"),
        layout: Layout::Spread { partitions: 1, replication_factor: 1 },
        settings: settings.iter().map(|(name, value)| Alteration::set(name, Some(value))).collect(),
    }
}

fn entry_for(catalog: &Catalog, command: &Command) -> Vec<u8> {
    let mut proposal = Proposal::on(Arc::new(catalog.clone()));
    proposal.decide(command).unwrap();
    proposal.into_entry()
}

#[test]
fn the_first_releases_entries_replay_as_they_did() {
    for history in first_release_histories() {
        let mut catalog = Catalog::default();
        for (command, expected) in history {
            assert_eq!(catalog.apply_entry(&pack(&command), LATEST), Ok(true));
            assert_eq!(checksum(&catalog), expected, "after {command:?}");
        }
    }
}

#[test]
fn a_replica_reaches_the_leaders_catalog_however_commands_share_entries() {
    let mut random = fastrand::Rng::with_seed(1);
    for history in first_release_histories() {
        let (mut alone, mut replica) = (Catalog::default(), Catalog::default());
        let mut commands = history.into_iter().map(|(command, _)| command).peekable();
        while commands.peek().is_some() {
            let mut proposal = Proposal::on(Arc::new(replica.clone()));
            for command in commands.by_ref().take(random.usize(1..6)) {
                assert_eq!(proposal.decide(&command), alone.apply(command));
                assert_eq!(proposal.version(), alone.version);
            }
            assert_eq!(replica.apply_entry(&proposal.into_entry(), LATEST), Ok(true));
            assert_eq!(replica, alone);
        }
    }
}

#[test]
fn an_entry_changes_only_the_version_that_it_was_decided_on() {
    let start = founded_at(2);
    let (first, rival) = (entry_for(&start, &create(1, &[])), entry_for(&start, &create(2, &[])));
    let mut catalog = start.clone();
    assert_eq!(catalog.apply_entry(&first, LATEST), Ok(true));
    let after_first = catalog.clone();
    assert_eq!(catalog.apply_entry(&rival, LATEST), Ok(false));
    assert_eq!(catalog, after_first);

    let (mut behind, next) = (start.clone(), entry_for(&catalog, &create(2, &[])));
    let gap = ReadError::Gap { decided_on: catalog.version, version: start.version };
    assert_eq!(behind.apply_entry(&next, LATEST), Err(gap));
}

/// Spelled out from `docs/formats.md`. No leader of this release would decide on these edits: the
/// name and the setting are invalid, and node 9 does not exist.
#[test]
fn a_replica_neither_checks_nor_places() {
    let id = [&b"\xc4\x10"[..], &[7; 16]].concat();
    let entry = [
        &b"\x83\xa7version\x01\xadfeature_level\x02\xa7changes\x92\x91\x81\xa8AddTopic\x86\xa2id"[..],
        &id,
        b"\xa4name\xa3a b\xa9overrides\x80\xabtiered_ever\xc2\xb3default_replication\xc2",
        b"\xaapartitions\x91\x81\xa8replicas\x91\x09",
        b"\x92\x81\xa9Configure\x83\xa5topic",
        &id,
        b"\xa9overrides\x81\xa1x\xa1y\xabtiered_ever\xc2\x81\xaeNextProducerId\x05",
    ];
    let mut catalog = founded_at(2);
    assert_eq!(catalog.apply_entry(&entry.concat(), LATEST), Ok(true));
    let topic = catalog.topics.by_name("a b").unwrap();
    assert_eq!(topic.partitions[0].replicas, [NodeId(9)]);
    assert_eq!(Vec::from_iter(topic.overrides.iter()), [("x", "y")]);
    assert_eq!((catalog.version, catalog.next_producer_id, topic.tiered_ever), (3, 5, false));
}

#[test]
fn a_later_releases_entries_and_snapshots_are_refused_by_their_level() {
    let later = b"\x83\xa7version\x01\xadfeature_level\x63\xa7changes\x91\x91\x81\xa3New\x01";
    let (mut catalog, unsupported) = (founded_at(2), ReadError::Unsupported(FeatureLevel(99)));
    assert_eq!(catalog.apply_entry(later, LATEST), Err(unsupported.clone()));
    assert_eq!(catalog, founded_at(2));
    assert_eq!(Catalog::decode(later, LATEST), Err(unsupported));

    // A rise that lost to a node's step back took no effect, and must not stop that node.
    let mut catalog = founded_at(1);
    let rise = entry_for(&catalog, &register(1, 2));
    let refused = catalog.apply_entry(&rise, FeatureLevel::FIRST);
    assert_eq!(refused, Err(ReadError::Unsupported(FeatureLevel(2))));
    catalog.apply(register(2, 1)).unwrap();
    assert_eq!(catalog.apply_entry(&rise, FeatureLevel::FIRST), Ok(false));
}

#[test]
fn the_level_is_the_lowest_that_every_node_supports() {
    let mut catalog = founded_at(1);
    for id in 2..=4 {
        catalog.apply(register(id, 1)).unwrap();
    }
    for command in [register(1, 2), register(2, 3), register(3, 2), register(3, 1), register(3, 2)]
    {
        catalog.apply(command).unwrap();
        assert_eq!(catalog.feature_level, FeatureLevel(1));
    }
    assert_eq!(catalog.nodes_holding_level_back(), [NodeId(4)]);
    catalog.apply(Command::Remove { node: NodeId(4) }).unwrap();
    assert_eq!(catalog.feature_level, FeatureLevel(2));
    assert_eq!(catalog.nodes_holding_level_back(), [NodeId(1), NodeId(3)], "node 2 supports 3");
    for id in [1, 5] {
        let error = catalog.apply(register(id, 1)).unwrap_err();
        assert!(error.message.starts_with(&format!("Node {id} supports")), "{error}");
    }
    let restored = catalog.restored(catalog.identity.unwrap(), NodeId(1), node(2));
    assert_eq!(Catalog::decode(&pack(&restored), LATEST).unwrap().feature_level, FeatureLevel(2));
}

#[test]
fn settings_that_the_first_release_refused_need_level_two() {
    let (held, free) = (founded_at(1), founded_at(2));
    held.check(&create(1, &[("compression.type", "producer"), ("retention.ms", " +5")])).unwrap();
    for setting in [("compression.type", "lz4"), ("flush.ms", "1"), ("preallocate", "true")] {
        free.check(&create(1, &[setting])).unwrap();
        let error = held.check(&create(1, &[setting])).unwrap_err();
        assert_eq!(error.reason, CatalogErrorKind::InvalidSetting);
        assert!(error.message.contains("needs feature level 2"), "{error}");
    }
}

/// Spelled out from `docs/formats.md`.
#[test]
fn a_deletion_a_recovery_and_a_restart_are_stored_as_they_always_have_been() {
    let mut catalog = founded_at(2);
    catalog.apply(create(1, &[])).unwrap();
    let (id, id_bytes) =
        (TopicId(Uuid::from_u128(1)), [&b"\xc4\x10"[..], &1_u128.to_be_bytes()].concat());
    let partition = esker_types::PartitionId { topic: id, index: 0 };
    let (term, next_replicas) = (esker_types::Term(9), vec![NodeId(1)]);
    let restart = Restart { term, replica: Some((NodeId(1), 7)), next_replicas };
    let topics = [id].into();
    let expire = Command::ExpireDeleted { topics, version: u64::MAX, now_ms: 5, expiry_ms: 5 };
    for (command, edit) in [
        (Command::DeleteTopic(id), [&b"\xb1DeleteRecoverably"[..], &id_bytes].concat()),
        (expire, [&b"\xafSetDeletionTime\x92"[..], &id_bytes, b"\x05"].concat()),
        (
            Command::RecoverTopic { id, name: "u".into() },
            [&b"\xacRecoverTopic\x92"[..], &id_bytes, b"\xa1u"].concat(),
        ),
        (
            Command::RestartPartition { partition, last_term: None, restart },
            b"\xa7restart\x83\xa4term\x09\xa7replica\x92\x01\x07\xadnext_replicas\x91\x01".to_vec(),
        ),
    ] {
        let entry = entry_for(&catalog, &command);
        assert!(entry.windows(edit.len()).any(|part| part == edit), "{command:?}");
        assert_eq!(catalog.apply_entry(&entry, LATEST), Ok(true));
    }
}
