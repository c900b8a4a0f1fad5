//! Each golden file holds a log with every kind of entry, and then the state that it leads to.
//! A release must read both, write the same bytes, and reach the same state.

use esker_coordinator::{Change, CoordinatorState};
use esker_types::envelope::{pack, unpack};

/// Applies an encoded list of changes to an empty state. Checks that both the changes and the
/// resulting state survive a round trip.
#[track_caller]
fn replay(log: &[u8]) -> CoordinatorState {
    let changes: Vec<Change> = unpack(log).unwrap();
    assert_eq!(pack(&changes), log);
    let mut state = CoordinatorState::default();
    changes.into_iter().for_each(|change| state.apply(change));
    assert_eq!(unpack::<CoordinatorState>(&pack(&state)).unwrap(), state);
    state
}

#[test]
fn the_coordinator_state_replays_as_it_always_has() {
    let golden = include_bytes!("golden/ledger.msgpack");
    let (log, stored): (Vec<Change>, CoordinatorState) = unpack(golden).unwrap();
    let mut state = CoordinatorState::default();
    log.iter().for_each(|change| state.apply(change.clone()));
    assert_eq!(state, stored);
    assert_eq!(pack(&(log, state)), golden);
}

/// Spelled out from `docs/bucket.md`.
#[test]
fn consumers_replay_as_they_always_have() {
    let partition =
        |index| [&b"\x82\xa5topic\xc4\x10"[..], &[7; 16], b"\xa5index", &[index]].concat();
    let consumer = [
        &b"\x88\xa7profile\x86\xabinstance_id\xc0\xa9client_id\xa1c\xabclient_host\xa1h"[..],
        b"\xb2session_timeout_ms\x01\xb4rebalance_timeout_ms\x02\xa9protocols\x90\xa4rack\xa1r",
        b"\xacsubscription\x82\xa6topics\x91\xa1t\xa7pattern\xa1p\xa8assignor\xa5Range",
        b"\xa5epoch\x03\xaeprevious_epoch\x02\xa8assigned\x81",
        &partition(0),
        b"\x02\xa8revoking\x81",
        &partition(1),
        b"\x03",
    ]
    .concat();
    let log = [
        &b"\x94\x81\xa5Enrol\x82\xa5group\xa1g\xaamembership\x82\xa5epoch\x03\xa7members\x81\xa1m"
            [..],
        &consumer,
        b"\x81\xa5Epoch\x83\xa5group\xa1g\xa5epoch\x04\xafcatalog_version\x05",
        b"\x81\xabPutConsumer\x83\xa5group\xa1g\xa2id\xa1n\xa8consumer",
        &consumer,
        b"\x81\xacDropConsumer\x83\xa5group\xa1g\xa2id\xa1m\xa7wall_ms\x63",
    ]
    .concat();
    let golden = [
        &b"\x83\xa6groups\x81\xa1g\x83\xaageneration\x86\xa2id\0\xadprotocol_type\xa0"[..],
        b"\xa8protocol\xa0\xa6leader\xa0\xa7members\x80\xafsettled_wall_ms\x63\xa7offsets\x80",
        b"\xaamembership\x82\xa5epoch\x04\xa7members\x81\xa1n",
        &consumer,
        b"\xacoffset_count\0\xafcatalog_version\x05",
    ]
    .concat();
    let state = replay(&log);
    assert_eq!(pack(&state), golden);
}

/// Spelled out from `docs/bucket.md`.
#[test]
fn transactions_replay_as_they_always_have() {
    let partition = [&b"\x82\xa5topic\xc4\x10"[..], &[7; 16], b"\xa5index\0"].concat();
    let transaction = |serial: u8, progress: &[u8], participants: &[u8]| {
        [
            &b"\x89\xa8producer\x82\xa2id\x07\xa5epoch\x01\xa8previous\xc0\xaatimeout_ms\x09\xa6serial"[..],
            &[serial],
            b"\xa8progress",
            progress,
            b"\xacparticipants",
            participants,
            b"\xafcatalog_version\x05\xadbegun_wall_ms\x63\xafchanged_wall_ms\x62",
        ]
        .concat()
    };
    let ending = b"\x81\xa6Ending\x82\xa7commits\xc3\xa8producer\x82\xa2id\x07\xa5epoch\x01";
    let both = [&b"\x92\x81\xa9Partition"[..], &partition, b"\x81\xa5Group\xa1g"].concat();
    let committed = b"\x84\xa6offset\x2a\xacleader_epoch\x03\xa8metadata\xa0\xa7wall_ms\x63";
    let staged = [&b"\x82\xa6serial\x02\xa7offsets\x81"[..], &partition, committed].concat();
    let stage = |producer_id: u8| {
        let front = b"\x81\xa5Stage\x84\xa5group\xa1g\xabproducer_id";
        [&front[..], &[producer_id], b"\xa6staged", &staged, b"\xafcatalog_version\x05"].concat()
    };
    let log = [
        &b"\x97\x81\xaePutTransaction\x82\xa2id\xa1u\xabtransaction"[..],
        &transaction(1, ending, &both),
        b"\x81\xafDropTransaction\x81\xa2id\xa1u",
        b"\x81\xaePutTransaction\x82\xa2id\xa1t\xabtransaction",
        &transaction(1, b"\x81\xa5Ended\x81\xa7commits\xc2", b"\x90"),
        b"\x81\xa6Enlist\x84\xa2id\xa1t\xacparticipants",
        &both,
        b"\xafcatalog_version\x04\xa7wall_ms\x63",
        &stage(7),
        &stage(8),
        b"\x81\xa7Unstage\x83\xa5group\xa1g\xabproducer_id\x08\xa7commits\xc3",
    ]
    .concat();
    let end_of_state = [
        &b"\xa7offsets\x81"[..],
        &partition,
        committed,
        b"\xacoffset_count\x01\xafcatalog_version\x05\xactransactions\x81\xa1t",
        &transaction(2, b"\xa7Ongoing", &both),
        b"\xa6staged\x81\xa1g\x81\x07",
        &staged,
        b"\xacstaged_count\x01",
    ]
    .concat();
    let state = replay(&log);
    assert!(pack(&state).ends_with(&end_of_state));
}

/// Spelled out from `docs/bucket.md`.
#[test]
fn a_queue_replays_as_it_always_has() {
    let topic: &[u8] = &[&b"\xc4\x10"[..], &[7; 16]].concat();
    let id: &[u8] = &[b"\x82\xa5topic", topic, b"\xa5index\x00"].concat();
    let runs: [&[u8]; 3] = [
        b"\x83\xa3end\x01\xa5tries\x01\xa5state\x81\xa6Leased\x83\xa6worker\xa1w\xa8until_ms\x09\xa6serial\x07",
        b"\x83\xa3end\x02\xa5tries\x02\xa5state\x81\xa7Waiting\x82\xa8until_ms\x08\xa5error\xc0",
        b"\x83\xa3end\x03\xa5tries\x03\xa5state\x81\xa5Dying\x81\xa5error\xa1e",
    ];
    let member: &[u8] = &[
        b"\x87\xa5epoch\x04\xaeprevious_epoch\x03\xa9client_id\xa1c\xabclient_host\xa1h\xa4rack\xc0\
          \xa6topics\x91\xa1t\xa8assigned\x81", topic, b"\x01",
    ].concat();
    let put = |first: u8| {
        [
            b"\x81\xa3Put\x83\xa9partition",
            id,
            b"\xa5first",
            &[first],
            b"\xa3run",
            runs[first as usize],
        ]
        .concat()
    };
    let stored = [
        b"\x81\xa5Queue\x84\xa5queue\xa1q\xa8clock_ms\x05\xafcatalog_version\x00\xa5edits\x9b\x81\xa6Forget", topic,
        b"\x81\xa4Seek\x83\xa9partition", id, b"\xa4next\x00\xa5width\x01",
        &put(0), &put(1), &put(2),
        b"\x81\xa5Close\x83\xa9partition", id, b"\xa7offsets\x82\xa5start\x03\xa3end\x06\xa4fate\xa8Accepted",
        b"\x81\xa5Close\x83\xa9partition", id, b"\xa7offsets\x82\xa5start\x06\xa3end\x08\xa4fate\xa7Expired",
        b"\x81\xa4Seat\x92\xa1m", member,
        b"\x81\xa5Pause\xc3\x81\xa4Trip\xc2\x81\xa8Redriven\x92", id, b"\x02",
    ].concat();
    let state = replay(&[b"\x91", &stored[..]].concat());
    let golden = [
        b"\xa6queues\x81\xa1q\x8a\xa5lanes\x81", id, b"\x82\xa4next\x08\xa4runs\x83\x00", runs[0], b"\x01", runs[1], b"\x02", runs[2],
        b"\xa6widths\x81", topic, b"\x01\xa7members\x81\xa1m", member,
        b"\xa5epoch\x04\xa9is_paused\xc3\xaais_tripped\xc2\xa5tally\x82\xa8Accepted\x03\xa7Expired\x02\xa8redriven\x81", id, b"\x02\xa6serial\x07\xa4lost\x02\xaequeue_clock_ms\x05",
    ];
    assert!(pack(&state).ends_with(&golden.concat()));
}

/// Spelled out from `docs/bucket.md`.
#[test]
fn answers_pulls_and_sequences_replay_as_they_always_have() {
    let uuid = |byte: u8| [&b"\xc4\x10"[..], &[byte; 16]].concat();
    let id: &[u8] = &[&b"\x82\xa5topic"[..], &uuid(7), b"\xa5index\x00"].concat();
    let answers: [&[u8]; 3] = [
        b"\xa4Done",
        b"\x81\xa7Settled\x93\x92\xa4Done\x02\x92\xa4Late\x01\x92\xa7NotHeld\x01",
        b"\x81\xa8Redriven\x83\xa8redriven\x01\xa4gone\x02\xa4read\x03",
    ];
    let remember = |number: u8| {
        let front: &[u8] = b"\x81\xaeRememberAnswer\x83\xa6source\xa8Operator\xa7request";
        [front, &uuid(number), b"\xa6answer", answers[number as usize]].concat()
    };
    let log = [
        &b"\x96"[..], &remember(0), b"\x81\xadRotateAnswers\x81\xa6source\xa8Operator", &remember(1), &remember(2),
        b"\x81\xa5Queue\x84\xa5queue\xa1q\xa8clock_ms\x00\xafcatalog_version\x00\xa5edits\x91",
        b"\x81\xa3Put\x83\xa9partition", id, b"\xa5first\x00\xa3run\x83\xa3end\x01\xa5tries\x01",
        b"\xa5state\x81\xa6Leased\x84\xa6worker\xa1w\xa8until_ms\x09\xa6serial\x07",
        b"\xa4pull\x82\xa7request", &uuid(3), b"\xabis_repeated\xc3",
        b"\x81\xa5Stage\x84\xa5group\xa1g\xabproducer_id\x07\xa6staged\x83\xa6serial\x02\xa7offsets\x81", id,
        b"\x84\xa6offset\x2a\xacleader_epoch\x03\xa8metadata\xa0\xa7wall_ms\x63",
        b"\xa9sequences\x81", id, b"\x04\xafcatalog_version\x05",
    ].concat();
    let end_of_state = [
        &b"\xadqueue_answers\x81\xa8Operator\x83\xa6recent\x82"[..],
        &uuid(1),
        answers[1],
        &uuid(2),
        answers[2],
        b"\xabrecent_size\x04\xa5older\x81",
        &uuid(0),
        answers[0],
        b"\xb0staging_sequence\x04",
    ]
    .concat();
    let state = replay(&log);
    assert!(pack(&state).ends_with(&end_of_state));
}

/// Spelled out from `docs/formats.md`.
#[test]
fn the_offsets_log_replays_as_it_always_has() {
    let topic: &[u8] = &[&b"\xc4\x10"[..], &[7; 16]].concat();
    let id = |index: u8| [b"\x82\xa5topic", topic, b"\xa5index", &[index]].concat();
    let committed = b"\x84\xa6offset\x2a\xacleader_epoch\x03\xa8metadata\xa0\xa7wall_ms\x63";
    let log = [
        &b"\x93\x81\xacStampRecords\x84\xa5epoch\x02\xa7wall_ms\x63\xa9expiry_ms\x62"[..],
        b"\xa6topics\x81",
        topic,
        b"\xa1t",
        b"\x81\xa6Commit\x83\xa5group\xa1g\xafcatalog_version\x05\xa7offsets\x92",
        b"\x92",
        &id(0),
        committed,
        b"\x92",
        &id(1),
        committed,
        b"\x81\xadDeleteOffsets\x82\xa5group\xa1g\xaapartitions\x91",
        &id(0),
    ]
    .concat();
    let end_of_state = [
        &b"\xaboffsets_log\x86\xa3end\x03\xa7wall_ms\x63\xa6epochs\x91\x92\x02\x00"[..],
        b"\xa6topics\x81",
        topic,
        b"\xa1t",
        b"\xa6groups\x81\xa1g\x81\x81\xa6Offset\x92",
        topic,
        b"\x01\x92\x01\x63",
        b"\xaatombstones\x81\x02\x84\xactimestamp_ms\x63\xa5group\xa1g",
        b"\xa7subject\x81\xa6Offset\x92",
        topic,
        b"\x00\xa5topic\xa1t",
    ]
    .concat();
    assert!(pack(&replay(&log)).ends_with(&end_of_state));
}

/// Spelled out from `docs/formats.md`.
#[test]
fn replaced_and_set_aside_offsets_replay_as_they_always_have() {
    let (topic, commit) =
        ([&b"\xc4\x10"[..], &[7; 16]].concat(), b"\x82\xa5shard\x01\xa6number\x02");
    let keep = |log: &[u8]| {
        let kept = b"\x81\xb3KeepReplacedOffsets\x83\xa5group\xa1g\xabproducer_id\x07\xa6commit";
        replay(&[&[0x92][..], kept, commit, log].concat())
    };
    let state = keep(b"\x81\xb4ForgetPendingCommits\x91\x02");
    let stored = [
        &b"\xa7commits\x83\xablast_number\0\xa7pending\x80\xa8replaced\x91\x83\xa6commit"[..],
        commit,
        b"\xa5group\xa1g\xa7offsets\x90",
    ];
    assert!(pack(&state).ends_with(&stored.concat()));
    let forgotten = keep(&[&b"\x81\xb5ForgetReplacedOffsets\x91"[..], commit].concat());
    assert_eq!(forgotten, CoordinatorState::default());

    let set_aside = [
        &b"\x92\x81\xafSetAsideOffsets\x82\xa6topics\x91"[..],
        &topic,
        b"\xafcatalog_version\x05\x81\xaeForgetSetAside\x82\xa5topic",
        &topic,
        b"\xafcatalog_version\x06",
    ];
    assert_eq!(replay(&set_aside.concat()).catalog_version, 6);
}
