//! A mirror's writes: another cluster's batches, at the offsets that they have there.
//!
//! A log has no holes, so a batch without records takes the place of each gap. Where the source's
//! log starts beyond the copy's end, the copy's is made to start there too.

use std::ops::Range;

use bytes::Bytes;
use esker_cluster::ApiError;
use esker_segment::batch::{self, Batches, Header, Records};
use esker_types::{Offset, Term};
use futures::future::join_all;
use kafka_protocol::ResponseError;

use crate::partition::{Partition, replication_error};
use crate::resources::Resources;
use crate::state::with_required_offset;

/// That is 2,048 batches without records.
const GAP_MAX: i64 = 1 << 42;

/// What a mirror has read from one partition of the other cluster.
pub struct CopiedBatches {
    /// The batches lie within these offsets, and what they leave out is a gap.
    pub offsets: Range<Offset>,
    pub records: Bytes,
    /// Where the source's log starts, if that is beyond the copy's end.
    pub log_start: Option<Offset>,
}

impl Partition {
    /// Appends another cluster's batches as the leader of `term`. Batches that are in the log
    /// already are passed over, so a copy can be repeated.
    pub async fn append_copied(&self, term: Term, copied: CopiedBatches) -> Result<(), ApiError> {
        let CopiedBatches { offsets, records, log_start } = copied;
        let Resources { cluster, config, inflating, .. } = &*self.resources;
        self.claim_room(records.len())?;
        // The markers of open transactions may have expired in the gap, and their records are about
        // to go.
        let cut_off = log_start.map(|_| self.state.transactions(|all| all.open().clone()));
        let now_ms = cluster.host.clock.now_ms();
        let cut_off = cut_off.unwrap_or_default().0.into_iter();
        let aborts =
            cut_off.map(move |(id, it)| batch::end_marker(id, it.producer_epoch, false, now_ms));
        let job = (Vec::from_iter(aborts), records, offsets, config.inflated_bytes_max);
        let checking = inflating.run(job, |(aborts, records, offsets, limit_bytes)| {
            lay_out(aborts.iter().cloned(), records, offsets.start, offsets.end, *limit_bytes)
        });
        let checked = checking.await;
        let (_, batches) =
            checked.map_err(|error| ApiError::new(ResponseError::NotLeaderOrFollower, error))?;
        let batches =
            batches.map_err(|cause| ApiError::new(ResponseError::InvalidRecord, cause))?;
        let replica = self.replica().ok_or(ResponseError::NotLeaderOrFollower)?;
        let receipts: Vec<_> =
            batches.into_iter().map(|batch| replica.propose_batch(term, batch)).collect();
        for outcome in join_all(receipts).await {
            outcome.map_err(replication_error)?;
        }
        // The log start moves even if the batches were declined, as those of a retry are.
        let end = self.state.bounds().high_watermark;
        if let Some(start) = log_start.filter(|start| *start <= end) {
            self.trim(term, start).await.map_err(replication_error)?;
        }
        Ok(())
    }
}

/// The batches that fill `from..until`, each of which enters the log only at its own offset.
/// `markers` go before the records, if there is a gap.
fn lay_out(
    markers: impl ExactSizeIterator<Item = Bytes>,
    records: &[u8],
    from: Offset,
    until: Offset,
    inflated_bytes_max: usize,
) -> Result<Vec<Bytes>, String> {
    if from.0 < 0 || until < from || until - from > GAP_MAX {
        return Err(format!("offsets {from} to {until} can't be copied at once"));
    }
    let first =
        Header::parse(records).map_or(until, |header| header.base_offset.clamp(from, until));
    if (1..markers.len() as i64).contains(&(first - from)) {
        return Err(format!(
            "the source no longer shows which transactions ended before offset {first}: delete the \
             topic here, and mirror again"
        ));
    }
    let markers =
        markers.zip(from.0..first.0).map(|(marker, at)| with_required_offset(&marker, Offset(at)));
    let mut laid: Vec<_> = markers.collect();
    let mut next = from + laid.len() as i64;
    let fill = |laid: &mut Vec<Bytes>, from: Offset, until: Offset| {
        for base in (from.0..until.0).step_by(i32::MAX as usize).map(Offset) {
            laid.push(with_required_offset(
                &batch::filler((until - base).min(i32::MAX.into()) as i32),
                base,
            ));
        }
    };
    for batch in Batches(records) {
        let faulty = |cause: &dyn ToString| {
            format!("the batch after offset {next} is faulty: {}", cause.to_string())
        };
        let (header, batch) = batch.map_err(|error| faulty(&error))?;
        batch::verify(batch).map_err(|error| faulty(&error))?;
        let (mut free, end) = (header.base_offset, header.next_offset());
        for record in
            Records::open(batch, inflated_bytes_max).map_err(|error| faulty(&error))?.iter()
        {
            let offset = record.map_err(|error| faulty(&error))?.offset;
            if !(free..end).contains(&offset) {
                return Err(faulty(&"its records are out of order"));
            }
            free = offset + 1;
        }
        if !(next <= header.base_offset && header.base_offset < end && end <= until) {
            return Err(faulty(&"its offsets are out of order"));
        }
        fill(&mut laid, next, header.base_offset);
        laid.push(with_required_offset(batch, header.base_offset));
        next = end;
    }
    fill(&mut laid, next, until);
    Ok(laid)
}

#[cfg(test)]
mod tests {
    use esker_segment::batch::Builder;

    use super::*;

    fn at(offset: i64) -> Vec<u8> {
        let mut builder = Builder::new();
        (0..2).for_each(|_| builder.push(0, None, None, &[]));
        [&offset.to_be_bytes()[..], &builder.finish()[8..]].concat()
    }

    #[test]
    fn a_gap_takes_all_the_markers_or_is_refused() {
        let count = |first| {
            let markers = [7, 8].map(|id| batch::end_marker(id, 0, false, 0)).into_iter();
            lay_out(markers, &at(first), Offset(10), Offset(first + 2), 0).ok().map(|it| it.len())
        };
        assert_eq!([10, 11, 12, 13].map(count), [Some(1), None, Some(3), Some(4)]);
    }

    #[test]
    fn gaps_are_filled_and_disorder_is_refused() {
        let spans = |records: &[u8], from, until| {
            let laid = lay_out([].into_iter(), records, Offset(from), Offset(until), 0)?;
            let headers = laid.iter().map(|batch| Header::parse(batch).unwrap());
            let span = |it: Header| (!it.base_offset.0, it.last_offset_delta + 1, it.record_count);
            Ok::<_, String>(headers.map(span).collect::<Vec<_>>())
        };
        let far = i64::from(i32::MAX);
        let expected =
            [(0, 2, 2), (2, i32::MAX, 0), (far + 2, 3, 0), (far + 5, 2, 2), (far + 7, 1, 0)];
        assert_eq!(spans(&[at(0), at(far + 5)].concat(), 0, far + 8), Ok(expected.into()));
        for (records, from, until) in [
            (at(4), 5, 9),
            (at(4), 0, 5),
            ([at(4), at(5)].concat(), 0, 9),
            (at(4)[..70].to_vec(), 0, 9),
            (Vec::new(), 0, i64::MAX),
            (Vec::new(), -1, 0),
            (at(4), i64::MAX, i64::MIN),
        ] {
            assert!(spans(&records, from, until).is_err(), "{from}..{until}");
        }
    }
}
