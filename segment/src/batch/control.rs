//! The control batch that ends a transaction in a partition.
//!
//! It has one record. The key is a version and a type, commit or abort, of 16 bits each. The value
//! is a version and the coordinator's epoch, which Esker leaves at 0 because it detects a late
//! marker in another way.
//!
//! A commit marker may also have the header `esker`, by which a restore tells whether the rest of
//! its transaction has survived:
//!
//! | Bytes | Field |
//! |---|---|
//! | 16 | the cluster's id, since a mirror copies markers to other clusters |
//! | 2 | the shard of the [`CommitId`] |
//! | 8 | its number |

use bytes::{Buf, Bytes};
use esker_types::{ClusterId, CommitId};

use super::{Builder, HEADER_BYTES, Header, Records, stamp};

const ABORT: [u8; 4] = [0, 0, 0, 0];
const COMMIT: [u8; 4] = [0, 0, 0, 1];
const ID_HEADER: &[u8] = b"esker";

pub fn end_marker(producer_id: i64, producer_epoch: i16, commits: bool, now_ms: i64) -> Bytes {
    let mut builder = Builder::new().producer(producer_id, producer_epoch, -1).control();
    builder.push(now_ms, Some(if commits { &COMMIT } else { &ABORT }), Some(&[0; 6]), &[]);
    builder.finish()
}

/// A commit marker that names its transaction.
pub fn commit_marker(
    producer_id: i64,
    producer_epoch: i16,
    cluster: ClusterId,
    id: CommitId,
    now_ms: i64,
) -> Bytes {
    let (shard, number) = (id.shard.to_be_bytes(), id.number.to_be_bytes());
    let value = [&cluster.0.as_bytes()[..], &shard, &number].concat();
    let mut builder = Builder::new().producer(producer_id, producer_epoch, -1).control();
    builder.push(now_ms, Some(&COMMIT), Some(&[0; 6]), &[(ID_HEADER, Some(&value))]);
    builder.finish()
}

/// The transaction that a [`commit_marker`] of this cluster names. Any other batch gives `None`.
pub fn commit_id(header: &Header, batch: &[u8], cluster: ClusterId) -> Option<CommitId> {
    let (named, commit) = named_commit(header, batch)?;
    (named == cluster).then_some(commit)
}

/// The cluster and the transaction that a [`commit_marker`] of any cluster names.
pub fn named_commit(header: &Header, batch: &[u8]) -> Option<(ClusterId, CommitId)> {
    let value = id_header(header, batch)?;
    let (cluster, mut fields) = value.split_first_chunk::<16>()?;
    let commit = CommitId { shard: fields.try_get_u16().ok()?, number: fields.try_get_u64().ok()? };
    Some((ClusterId::from_bytes(*cluster), commit))
}

fn id_header(header: &Header, batch: &[u8]) -> Option<Vec<u8>> {
    let records = header.is_control().then(|| Records::open(batch, 0))?.ok()?;
    let mut headers = records.iter().next()?.ok()?.headers;
    headers.find(|(key, _)| *key == ID_HEADER)?.1.map(<[u8]>::to_vec)
}

/// An abort marker to take the place of the stored marker with this header.
pub fn abort_in_place_of(marker: &Header) -> Bytes {
    let abort =
        end_marker(marker.producer_id, marker.producer_epoch, false, marker.max_timestamp_ms);
    let front = stamp(marker.base_offset, abort.len(), marker.leader_epoch);
    [&front[..], &abort[front.len()..]].concat().into()
}

/// A copy of all that applying a batch needs: its header, or the whole of a control batch.
pub fn part_to_apply(batch: &[u8]) -> Bytes {
    let control = Header::parse(batch).ok().filter(Header::is_control);
    let size_bytes = control.map_or(HEADER_BYTES, |header| header.size_bytes);
    Bytes::copy_from_slice(&batch[..size_bytes.min(batch.len())])
}

/// Whether a control batch aborts its transaction.
pub fn is_abort(batch: &[u8]) -> bool {
    Records::open(batch, 0).is_ok_and(|records| {
        records.iter().flatten().any(|it| it.key.is_some_and(|key| key.ends_with(&ABORT[2..])))
    })
}

#[cfg(test)]
mod tests {
    use esker_types::Offset;

    use super::*;
    use crate::batch::verify;

    #[test]
    fn a_commit_marker_names_its_transaction_only_to_its_own_cluster() {
        let (cluster, id) = (ClusterId::default(), CommitId { shard: 3, number: 258 });
        let marker = commit_marker(7, 1, cluster, id, 42);
        assert!(
            marker.ends_with(
                &[b"\x0aesker\x34", &[0; 16][..], b"\0\x03\0\0\0\0\0\0\x01\x02"].concat()
            )
        );
        let header = verify(&marker).unwrap();
        assert_eq!((commit_id(&header, &marker, cluster), is_abort(&marker)), (Some(id), false));
        let other = ClusterId("00000000-0000-0000-0000-000000000001".parse().unwrap());
        assert_eq!(commit_id(&header, &marker, other), None);

        let abort =
            abort_in_place_of(&Header { base_offset: Offset(9), leader_epoch: 4, ..header });
        let header = verify(&abort).unwrap();
        assert_eq!((header.base_offset, header.leader_epoch), (Offset(9), 4));
        assert_eq!((commit_id(&header, &abort, cluster), is_abort(&abort)), (None, true));
    }
}
