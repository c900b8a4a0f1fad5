//! Each golden file holds a log with every kind of entry, and then the state that it leads to.
//! A release must read both, write the same bytes, and reach the same state, placement included.

use esker_metadata::catalog::{Catalog, Command, FeatureLevel, Limits};
use esker_types::envelope::{pack, unpack};

fn golden_catalog() -> Catalog {
    let (_, catalog): (Vec<Command>, Catalog) =
        unpack(include_bytes!("golden/catalog.msgpack")).unwrap();
    catalog
}

/// Checks how the catalog's encoding ends, and that the catalog survives a round trip.
#[track_caller]
fn assert_stored_with_suffix(catalog: &Catalog, suffix: &[u8]) {
    let stored = pack(catalog);
    assert!(stored.ends_with(suffix));
    assert_eq!(&unpack::<Catalog>(&stored).unwrap(), catalog);
}

#[test]
fn the_catalog_replays_as_it_always_has() {
    let golden = include_bytes!("golden/catalog.msgpack");
    let (log, stored): (Vec<Command>, Catalog) = unpack(golden).unwrap();
    let mut catalog = Catalog::default();
    for command in &log {
        catalog.apply_entry(&pack(command), FeatureLevel::LATEST).unwrap();
    }
    assert_eq!(catalog, stored);
    assert_eq!(pack(&(log, catalog)), golden);
}

#[test]
fn a_command_carries_its_limits() {
    let limits = Limits { topics_max: 1, partitions_max: 2 };
    let command = Command::Within { limits, command: Box::new(Command::AttachStore) };
    let golden: &[u8] = b"\x81\xa6Within\x82\xa6limits\x82\xaatopics_max\x01\xaepartitions_max\x02\
        \xa7command\xabAttachStore";
    assert_eq!((pack(&command), unpack(golden)), (golden.to_vec(), Ok(command)));
}

#[test]
fn a_groups_settings_are_stored_by_name() {
    let command = b"\x81\xb2AlterGroupSettings\x83\xa5group\xa1g\xa7replace\xc2\xabalterations\x91\
        \x83\xa4name\xbbconsumer.session.timeout.ms\xa9operation\xa3Set\xa5value\xa46000";
    let mut catalog = golden_catalog();
    catalog.apply(unpack(command).unwrap()).unwrap();
    let golden = b"\xafgroup_overrides\x81\xa1g\
        \x82\xb5heartbeat_interval_ms\xc0\xb2session_timeout_ms\xcd\x17\x70";
    assert_stored_with_suffix(&catalog, golden);
}

/// Spelled out from `docs/bucket.md`.
#[test]
fn users_acls_and_quotas_replay_as_they_always_have() {
    let credential = b"\x85\xa4hash\xa6Sha256\xaaiterations\x09\xa4salt\xc4\x01s\
        \xaastored_key\xc4\x01t\xaaserver_key\xc4\x01u";
    let acls = b"\x91\x83\xa9principal\xa6User:u\
        \xa7pattern\x83\xadresource_type\xa5Topic\xacpattern_type\xa8Prefixed\xa4name\xa1t\
        \xa5entry\x83\xa4host\xa1*\xa9operation\xa4Read\xaapermission\xa5Allow";
    let changes: [&[&[u8]]; 5] = [
        &[
            b"\xabCredentials\x83\xa7removed\x90\xa3put\x91\x92\xa1u",
            credential,
            b"\xa9decoy_key\xa1k",
        ],
        &[b"\xaaRemoveAcls", acls],
        &[b"\xa7AddAcls", acls],
        &[b"\xaaFirstAdmin\x83\xa4name\xa1a\xabcredentials\x90\xa9decoy_key\xa1l"],
        &[b"\xa6Quotas\x91\x93\x82\xa4user\x81\xa5Named\xa1u\xa9client_id\xa7Default\xa5Fetch\x07"],
    ];
    let mut catalog = golden_catalog();
    let serial = pack(&catalog.version);
    for change in changes {
        let stored = [b"\x81\xa6Access\x81", &change.concat()[..]].concat();
        let command: Command = unpack(&stored).unwrap();
        assert_eq!(pack(&command), stored);
        catalog.apply(command).unwrap();
    }
    let golden: [&[u8]; 7] = [
        b"\xa6access\x83\xa5users\x82\xa7by_name\x81\xa1u\x82\xa6serial",
        &serial,
        b"\xabcredentials\x81\xa6Sha256",
        credential,
        b"\xa9decoy_key\xa1k\xa4acls",
        acls,
        b"\xa6quotas\x81\x81\xa5Named\xa1u\x81\xa7Default\x81\xa5Fetch\x07",
    ];
    assert_stored_with_suffix(&catalog, &golden.concat());
}
