use bytes::Bytes;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use esker_types::Offset;

const RULES: Rules = Rules {
    needs_keys: false,
    size_bytes_max: 1 << 20,
    inflated_bytes_max: 1 << 20,
    inflated_record_bytes_max: usize::MAX,
    recompression: None,
    log_append_time: false,
    now_ms: 1_000,
    timestamp_before_ms_max: i64::MAX,
    timestamp_after_ms_max: i64::MAX,
};

fn batch(compression: Compression, timestamps_ms: &[i64]) -> Bytes {
    let mut builder = Builder::new().compression(compression);
    timestamps_ms.iter().for_each(|&ms| builder.push(ms, None, Some(b"value"), &[]));
    builder.finish()
}

/// `batch` with an edited header and records, and the length and CRC to match.
fn edited(batch: &[u8], edit: impl FnOnce(&mut Header, &mut Vec<u8>)) -> Bytes {
    let (mut header, mut records) = (Header::parse(batch).unwrap(), batch[HEADER_BYTES..].to_vec());
    edit(&mut header, &mut records);
    let mut bytes = [&batch[..HEADER_BYTES], &records].concat();
    header.size_bytes = bytes.len();
    header.seal(&mut bytes);
    bytes.into()
}

fn rejection(batch: impl Into<Bytes>) -> InvalidBatch {
    admit(batch.into(), &RULES).unwrap_err()
}

fn timestamps(batch: &[u8]) -> Vec<i64> {
    let records = Records::open(batch, INFLATED_BYTES_MAX).unwrap();
    records.iter().map(|record| record.unwrap().timestamp_ms).collect()
}

#[test]
fn golden_bytes() {
    let mut builder = Builder::new().producer(1, 2, 3);
    builder.push(5, Some(b"k"), None, &[(b"h", Some(b"x")), (b"h", None)]);
    builder.push(4, None, Some(b"v"), &[]);
    let bytes = builder.finish();
    assert_eq!(&bytes[..17], b"\0\0\0\0\0\0\0\0\0\0\0\x48\xff\xff\xff\xff\x02");
    let summed = b"\0\0\0\0\0\x01\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0\x05\
        \0\0\0\0\0\0\0\x01\0\x02\0\0\0\x03\0\0\0\x02\
        \x1c\0\0\0\x02k\x01\x04\x02h\x02x\x02h\x01\x0e\0\x01\x02\x01\x02v\0";
    assert_eq!(&bytes[21..], summed);
    assert_eq!(verify(&bytes).unwrap().last_sequence(), 4);
}

#[test]
fn malformed_batches_are_invalid_records() {
    let good = batch(Compression::None, &[1, 2]);
    type Edit = fn(&mut Header, &mut Vec<u8>);
    let edits: [(&str, Edit); 12] = [
        ("base offset 0", |header, _| header.base_offset = Offset(1)),
        ("no records", |header, _| (header.record_count, header.last_offset_delta) = (0, -1)),
        ("last offset delta", |header, _| header.last_offset_delta = 2),
        ("declares", |header, _| (header.record_count, header.last_offset_delta) = (3, 2)),
        ("declares", |header, _| (header.record_count, header.last_offset_delta) = (1, 0)),
        ("declares", |_, records| records.push(0)),
        ("control", |header, _| header.attributes = 1 << 5),
        ("negative sequence", |header, _| header.producer_id = 0),
        ("count up", |_, records| records[3] = 2),
        ("malformed", |_, records| records[0] += 2),
        ("malformed", |_, records| records[11] = 2),
        ("malformed", |_, records| records[11] = 1),
    ];
    let mut cases = edits.map(|(reason, edit)| (reason, edited(&good, edit))).to_vec();
    cases.extend([
        ("no whole batch", Bytes::new()),
        ("no whole batch", good.slice(..good.len() - 1)),
        ("only one batch", good.repeat(2).into()),
        ("magic 2", [&good[..16], &[1], &good[17..]].concat().into()),
    ]);
    for (reason, bytes) in cases {
        let error = rejection(bytes);
        let matches = matches!(error, InvalidBatch::InvalidRecord(text) if text.contains(reason));
        assert!(matches, "{reason}: {error:?}");
    }
}

#[test]
fn damage_is_corruption() {
    let good = batch(Compression::None, &[1]);
    let cases = [(11, 13, BatchError::Short), (16, 3, BatchError::Magic(3))];
    for (at, byte, error) in cases.into_iter().chain([(70, 0, BatchError::Checksum)]) {
        let mut bytes = good.to_vec();
        bytes[at] = byte;
        assert_eq!(rejection(bytes), InvalidBatch::Corrupt(error));
    }
    let unknown = edited(&good, |header, _| header.attributes = 5);
    assert_eq!(rejection(unknown), InvalidBatch::UnsupportedCompression(5));
}

#[test]
fn a_fragment_after_the_batch_is_dropped() {
    let good = batch(Compression::None, &[1]);
    assert_eq!(admit([&good, &good[..30]].concat().into(), &RULES).unwrap().1, good);
}

#[test]
fn both_size_limits_are_exact() {
    let plain_bytes = batch(Compression::None, &[1; 50]).len() - HEADER_BYTES;
    for &compression in &Compression::ALL[1..] {
        let bytes = batch(compression, &[1; 50]);
        let outcome = |size_bytes_max, inflated_bytes_max| {
            admit(bytes.clone(), &Rules { size_bytes_max, inflated_bytes_max, ..RULES }).err()
        };
        let over = |size_bytes_max, inflated| InvalidBatch::TooLarge { size_bytes_max, inflated };
        assert_eq!(outcome(bytes.len(), plain_bytes), None);
        assert_eq!(outcome(bytes.len() - 1, plain_bytes), Some(over(bytes.len() - 1, false)));
        assert_eq!(outcome(bytes.len(), plain_bytes - 1), Some(over(plain_bytes - 1, true)));
    }
}

#[test]
fn a_compressed_stream_must_reach_its_end() {
    for &compression in &Compression::ALL[1..] {
        for cut_bytes in 1..=8 {
            let whole = batch(compression, &[1, 2]);
            let cut = edited(&whole, |_, records| records.truncate(records.len() - cut_bytes));
            assert!(matches!(rejection(cut), InvalidBatch::InvalidRecord(_)), "{compression:?}");
        }
    }
}

#[test]
fn snappy_is_read_in_xerial_framing() {
    let framed = edited(&batch(Compression::None, &[1, 2, 3]), |header, records| {
        header.attributes = Compression::Snappy as i16;
        let plain = std::mem::replace(records, b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01".to_vec());
        for chunk in plain.chunks(10) {
            let block = snap::raw::Encoder::new().compress_vec(chunk).unwrap();
            records.extend((block.len() as u32).to_be_bytes());
            records.extend(block);
        }
    });
    assert_eq!(timestamps(&admit(framed, &RULES).unwrap().1), [1, 2, 3]);
}

#[test]
fn the_timestamp_window_includes_its_ends_and_spares_unset_times() {
    let rules = Rules { timestamp_before_ms_max: 10, timestamp_after_ms_max: 20, ..RULES };
    assert!(admit(batch(Compression::None, &[990, -1, 1_020]), &rules).is_ok());
    for timestamp_ms in [989, 1_021, i64::MIN] {
        let bytes = batch(Compression::None, &[1_000, timestamp_ms]);
        let outside = RecordFault::Timestamp { timestamp_ms, earliest_ms: 990, latest_ms: 1_020 };
        let invalid =
            InvalidRecords { listed: vec![(1, outside)], count: 1, has_bad_timestamp: true };
        assert_eq!(admit(bytes.clone(), &rules), Err(InvalidBatch::Records(invalid)));
        assert!(admit(bytes, &Rules { log_append_time: true, ..rules }).is_ok());
    }
}

#[test]
fn the_invalid_records_are_listed_up_to_a_limit() {
    let mut builder = Builder::new();
    builder.push(1_000, Some(b"key"), None, &[]);
    (0..20_000).for_each(|_| builder.push(1_000, None, None, &[]));
    builder.push(2_000, Some(b"key"), None, &[]);
    let rules = Rules {
        needs_keys: true,
        timestamp_after_ms_max: 20,
        size_bytes_max: usize::MAX,
        inflated_bytes_max: usize::MAX,
        ..RULES
    };
    let Err(InvalidBatch::Records(invalid)) = admit(builder.finish(), &rules) else { panic!() };
    assert_eq!(invalid.listed, Vec::from_iter((1..=10_000).map(|it| (it, RecordFault::NoKey))));
    assert_eq!((invalid.count, invalid.has_bad_timestamp), (20_001, true));
}

#[test]
fn the_topic_decides_the_timestamp_type() {
    let rules = Rules { log_append_time: true, ..RULES };
    let created = batch(Compression::Lz4, &[1, 2]);
    let (header, appended) = admit(created.clone(), &rules).unwrap();
    assert_eq!(verify(&appended), Ok(header));
    assert_eq!(timestamps(&appended), [1_000, 1_000]);
    assert_eq!(admit(appended.clone(), &rules), Err(InvalidBatch::StampedByProducer));
    assert_eq!(admit(appended, &RULES).unwrap().1, created);
}

#[test]
fn a_wrong_largest_timestamp_is_patched_in_place() {
    for compression in Compression::ALL {
        let good = batch(compression, &[5, 9, 7]);
        let unset = edited(&good, |header, _| header.max_timestamp_ms = -1);
        let address = unset.as_ptr();
        let (header, patched) = admit(unset, &RULES).unwrap();
        assert_eq!((Ok(header), patched.as_ptr(), &patched), (verify(&good), address, &good));
    }
}

#[test]
fn time_searches_find_the_first_record_from_an_offset() {
    let bytes = batch(Compression::Zstd, &[5, 9, 7, 9, 6]);
    let bytes = edited(&bytes, |header, _| header.base_offset = Offset(100));
    assert_eq!(first_at_or_after(&bytes, 6, Offset(0)), Ok(Some((Offset(101), 9))));
    assert_eq!(first_at_or_after(&bytes, 7, Offset(102)), Ok(Some((Offset(102), 7))));
    assert_eq!(first_at_or_after(&bytes, 10, Offset(0)), Ok(None));
    assert_eq!(largest_timestamp(&bytes, Offset(0)), Ok(Some((Offset(101), 9))));
    assert_eq!(largest_timestamp(&bytes, Offset(104)), Ok(Some((Offset(104), 6))));
    assert_eq!(largest_timestamp(&bytes, Offset(105)), Ok(None));
}

fn field() -> impl Strategy<Value = Option<Vec<u8>>> {
    option::of(vec(any::<u8>(), 0..150))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_built_is_admitted_uncopied_and_read_back(
        codec in 0..5usize,
        sent in vec((-1..i64::MAX, field(), field(), vec((vec(0..2u8, 0..2), field()), 0..3)), 1..6),
    ) {
        let mut builder = Builder::new().compression(Compression::ALL[codec]);
        let mut expected = Vec::new();
        for ((ms, key, value, headers), offset) in sent.iter().zip(0..) {
            let headers: Vec<_> = headers.iter().map(|(k, v)| (&k[..], v.as_deref())).collect();
            builder.push(*ms, key.as_deref(), value.as_deref(), &headers);
            expected.push((Offset(offset), *ms, key.as_deref(), value.as_deref(), headers));
        }
        let built = builder.finish();
        let (_, admitted) = admit(built.clone(), &RULES).unwrap();
        prop_assert_eq!(admitted.as_ptr(), built.as_ptr());
        let records = Records::open(&admitted, INFLATED_BYTES_MAX).unwrap();
        let read = records.iter().map(Result::unwrap).map(|record| {
            (record.offset, record.timestamp_ms, record.key, record.value, record.headers.collect())
        });
        prop_assert_eq!(read.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_mangled_batch_is_refused_or_else_readable(
        codec in 0..5usize,
        changes in vec(any::<(prop::sample::Index, u8)>(), 32),
    ) {
        let good = batch(Compression::ALL[codec], &[1, 300, 2]);
        for (at, byte) in changes {
            let mut bytes = good.to_vec();
            *at.get_mut(&mut bytes) = byte;
            reseal(&mut bytes);
            if let Ok((header, admitted)) = admit(bytes.into(), &RULES) {
                prop_assert_eq!(verify(&admitted), Ok(header));
                let largest_ms = timestamps(&admitted).into_iter().fold(-1, i64::max);
                prop_assert_eq!(header.max_timestamp_ms, largest_ms);
            }
        }
    }
}
