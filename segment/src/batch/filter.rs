//! Batches with fewer records than offsets, as compaction and mirroring make them.

use bytes::Bytes;

use super::header::TRANSACTIONAL;
use super::records::{MALFORMED, take_record};
use super::varint::take_nullable;
use super::{
    Batches, Builder, Compression, HEADER_BYTES, Header, INFLATED_BYTES_MAX, InvalidBatch, Record,
    Records,
};
use esker_types::Offset;

/// The batch with only the records that `keeps` accepts, and whether it has any. It spans the same
/// offsets, and has the same producer and compression.
pub fn retain(
    batch: &[u8],
    mut keeps: impl FnMut(&Record) -> bool,
) -> Result<(Bytes, bool), InvalidBatch> {
    let header = Header::parse(batch)?;
    filter_records(batch, header.compression()?, header.base_offset, |record| Some(keeps(record)))
}

/// Like [`retain`], but the result is not compressed. The records before `from` may be skipped
/// without calling `keeps`. The scan ends when `keeps` returns `None`.
pub fn filter_uncompressed(
    batch: &[u8],
    from: Offset,
    keeps: impl FnMut(&Record) -> Option<bool>,
) -> Result<(Bytes, bool), InvalidBatch> {
    filter_records(batch, Compression::None, from, keeps)
}

fn filter_records(
    batch: &[u8],
    compression: Compression,
    from: Offset,
    mut keeps: impl FnMut(&Record) -> Option<bool>,
) -> Result<(Bytes, bool), InvalidBatch> {
    let records = Records::open(batch, INFLATED_BYTES_MAX)?;
    let (header, mut rest, mut kept) = (records.header, records.bytes(), Vec::new());
    let mut filtered = Header { record_count: 0, max_timestamp_ms: -1, ..header };
    // If the batch has a record for every offset, the records before `from` can be skipped without
    // decoding them.
    if i64::from(header.record_count) == header.next_offset().0 - header.base_offset.0 {
        for _ in header.base_offset.0..from.0.min(header.next_offset().0) {
            take_nullable(&mut rest).ok_or(MALFORMED)?;
        }
    }
    while !rest.is_empty() {
        let before = rest;
        let record = take_record(&mut rest, &header).ok_or(MALFORMED)?;
        let Some(is_kept) = keeps(&record) else { break };
        if is_kept {
            kept.extend_from_slice(&before[..before.len() - rest.len()]);
            filtered.record_count += 1;
            filtered.max_timestamp_ms = filtered.max_timestamp_ms.max(record.timestamp_ms);
        }
    }
    if filtered.record_count == header.record_count && header.compression()? == compression {
        return Ok((Bytes::copy_from_slice(batch), header.record_count > 0));
    }
    let compression = if kept.is_empty() { Compression::None } else { compression };
    let mut out = vec![0; HEADER_BYTES];
    compression.deflate(&kept, &mut out).expect("it is below 2 GiB");
    Header { size_bytes: out.len(), ..filtered.compressed_with(compression) }.seal(&mut out);
    Ok((out.into(), !kept.is_empty()))
}

/// A batch without records that takes up `offset_count` offsets, of which there is one at least.
pub fn filler(offset_count: i32) -> Bytes {
    Builder::new().spanning(offset_count).finish()
}

/// The batch as if it had been written outside a transaction, so that it needs no marker.
pub fn without_transaction(batch: &[u8]) -> Result<Bytes, InvalidBatch> {
    let (mut header, mut out) = (Header::parse(batch)?, batch.to_vec());
    header.attributes &= !TRANSACTIONAL;
    header.seal(&mut out);
    Ok(out.into())
}

/// Leaves out the batches that have no records, because some clients fail on them. If no batch has
/// a record, the last one stays, so that a consumer can advance past it.
pub fn without_empty_batches(runs: &[Bytes]) -> Vec<Bytes> {
    let (mut kept, mut last_empty) = (Vec::new(), None);
    for run in runs {
        let (mut start, mut position) = (0, 0);
        for (header, batch) in Batches(run).flatten() {
            if header.record_count == 0 {
                kept.push(run.slice(start..position));
                start = position + batch.len();
                last_empty = Some(run.slice_ref(batch));
            }
            position += batch.len();
        }
        kept.push(run.slice(start..));
    }
    kept.retain(|run| !run.is_empty());
    if kept.is_empty() { Vec::from_iter(last_empty) } else { kept }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::verify;

    #[test]
    fn an_empty_batch_stays_only_if_no_batch_has_a_record() {
        let mut builder = Builder::new();
        builder.push(1, None, None, &[]);
        let full = builder.finish();
        let run = |batches: &[&[u8]]| Bytes::from(batches.concat());
        let mixed = [run(&[&filler(1), &full, &filler(2), &filler(3)]), run(&[&full, &full])];
        assert_eq!(without_empty_batches(&mixed).concat(), run(&[&full, &full, &full]));
        let empty = [run(&[&filler(1), &filler(2)]), filler(3)];
        assert_eq!(without_empty_batches(&empty), [filler(3)]);
    }

    #[test]
    fn what_is_kept_has_its_offset_time_and_content() {
        use Compression::{Gzip, Lz4, Snappy, Zstd};
        let read = |batch: &[u8]| {
            let records = Records::open(batch, INFLATED_BYTES_MAX).unwrap();
            let own = |it: Record| (it.offset.0, it.timestamp_ms, it.value.map(<[u8]>::to_vec));
            records.iter().map(|record| own(record.unwrap())).collect::<Vec<_>>()
        };
        for compression in [Compression::None, Gzip, Snappy, Lz4, Zstd] {
            let mut builder = Builder::new().compression(compression).producer(7, 1, 20);
            (0..4).for_each(|it| builder.push([5, 9, 3, 7][it], None, Some(&[it as u8]), &[]));
            let whole = builder.finish();
            for chosen in 0..16 {
                let is_chosen = |offset: i64| chosen >> offset & 1 == 1;
                let (filtered, has_any) = retain(&whole, |it| is_chosen(it.offset.0)).unwrap();
                let expected =
                    Vec::from_iter(read(&whole).into_iter().filter(|it| is_chosen(it.0)));
                let header = verify(&filtered).unwrap();
                assert_eq!((read(&filtered), has_any), (expected.clone(), chosen != 0));
                assert_eq!(header.max_timestamp_ms, expected.iter().fold(-1, |a, it| it.1.max(a)));
                assert_eq!((header.next_offset().0, header.last_sequence()), (4, 23));
                for from in 0..5 {
                    let keeps =
                        |it: &Record| (it.offset.0 < from + 2).then_some(it.offset.0 >= from);
                    let (part, _) = filter_uncompressed(&filtered, Offset(from), keeps).unwrap();
                    let within = expected.iter().filter(|it| (from..from + 2).contains(&it.0));
                    assert_eq!(read(&part), Vec::from_iter(within.cloned()));
                }
            }
        }
    }
}
