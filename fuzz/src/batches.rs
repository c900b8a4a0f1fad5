//! A producer's batch. Whatever is admitted must read back whole.

use esker_segment::batch::{self, Compression, Levels, Recompression, Records, Rules};
use esker_types::Offset;

use crate::forge;

const RULES: Rules = Rules {
    needs_keys: false,
    size_bytes_max: 1 << 20,
    inflated_bytes_max: 1 << 20,
    inflated_record_bytes_max: usize::MAX,
    recompression: None,
    log_append_time: false,
    now_ms: 1000,
    timestamp_before_ms_max: i64::MAX,
    timestamp_after_ms_max: 1 << 40,
};

pub fn run(input: &[u8]) -> bool {
    let codec = Compression::ALL.get(input.len() / 2 % 16);
    let recompression = codec.map(|&codec| Recompression { codec, levels: Levels::DEFAULT });
    let rules = Rules { log_append_time: input.len() % 2 == 1, recompression, ..RULES };
    let Ok((header, stored)) = batch::admit(forge::sealed(input).into(), &rules) else {
        return false;
    };
    assert_eq!(batch::verify(&stored), Ok(header));
    let records = Records::open(&stored, RULES.inflated_bytes_max).expect("it has inflated before");
    let offsets = records.iter().map(|record| record.expect("it has been checked").offset.0);
    assert!(offsets.eq(0..header.record_count.into()));
    let largest = batch::largest_timestamp(&stored, Offset(0)).ok().flatten();
    let (_, largest_ms) = largest.expect("it has records");
    assert_eq!(largest_ms.max(-1), header.max_timestamp_ms);
    assert_eq!(batch::first_at_or_after(&stored, largest_ms, Offset(0)).ok().flatten(), largest);
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    use Compression::*;
    [None, Gzip, Snappy, Lz4, Zstd].map(|codec| forge::batch(codec, 0)).into()
}
