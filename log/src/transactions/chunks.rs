//! The aborts as a checkpoint stores them. The older ones are in chunks, each of which is encoded and
//! written once, so a checkpoint's cost does not grow with the aborts before it.
//!
//! A chunk is a run of rows, in order of marker. A row is four big-endian `i64`:
//!
//! | Byte | Field |
//! |---|---|
//! | 0 | producer id |
//! | 8 | first offset |
//! | 16 | the marker's offset |
//! | 24 | the last stable offset just after the marker |

use std::collections::VecDeque;
use std::io;

use bytes::{Buf, BufMut, Bytes};
use esker_host::rig::scaled;
use esker_segment::AbortedTransaction;
use esker_types::Offset;

use super::Transactions;

const ROW_BYTES: usize = 32;
/// A checkpoint lists fewer aborts than this outside its chunks.
const CHUNK_ROWS: usize = 256;

impl Transactions {
    /// Brings `chunks` up to date, and returns the rest of the state. `chunks` must be empty, or what
    /// the last call or [`Transactions::join_chunks`] was given.
    pub fn split_into_chunks(&self, chunks: &mut Vec<Bytes>) -> Transactions {
        let is_forgotten = |chunk: &Bytes| last_marker(chunk) < Some(self.known_from);
        let forgotten = chunks.partition_point(is_forgotten);
        chunks.drain(..forgotten);

        let chunked_end = chunks.last().and_then(|chunk| last_marker(chunk));
        let mut start =
            self.aborted.partition_point(|(it, _)| Some(it.marker_offset) <= chunked_end);
        let rows = scaled(CHUNK_ROWS, 2);
        while self.aborted.len() - start >= rows {
            let mut chunk = Vec::with_capacity(rows * ROW_BYTES);
            for (aborted, stable) in self.aborted.range(start..start + rows) {
                chunk.put_i64(aborted.producer_id);
                chunk.put_i64(aborted.first_offset.0);
                chunk.put_i64(aborted.marker_offset.0);
                chunk.put_i64(stable.0);
            }
            chunks.push(chunk.into());
            start += rows;
        }
        Transactions {
            open: self.open.clone(),
            oldest: self.oldest,
            aborted: self.aborted.range(start..).copied().collect(),
            known_from: self.known_from,
        }
    }

    /// The reverse of [`Transactions::split_into_chunks`].
    pub fn join_chunks(&mut self, chunks: &[Bytes]) -> io::Result<()> {
        let mut aborted = VecDeque::new();
        for chunk in chunks {
            let (rows, rest) = chunk.as_chunks::<ROW_BYTES>();
            if rows.is_empty() || !rest.is_empty() {
                return Err(io::Error::other("a list of aborted transactions has a wrong size"));
            }
            // The first chunk stays whole until all of its aborts are forgotten.
            let rows = rows.iter().map(decode);
            aborted.extend(rows.filter(|(it, _)| it.marker_offset >= self.known_from));
        }
        aborted.append(&mut self.aborted);
        self.aborted = aborted;
        Ok(())
    }
}

fn decode(row: &[u8; ROW_BYTES]) -> (AbortedTransaction, Offset) {
    let mut fields = &row[..];
    let aborted = AbortedTransaction {
        producer_id: fields.get_i64(),
        first_offset: Offset(fields.get_i64()),
        marker_offset: Offset(fields.get_i64()),
    };
    (aborted, Offset(fields.get_i64()))
}

fn last_marker(chunk: &[u8]) -> Option<Offset> {
    chunk.last_chunk::<ROW_BYTES>().map(|row| decode(row).0.marker_offset)
}

#[cfg(test)]
mod tests {
    use esker_types::envelope::{pack, unpack};
    use fastrand::Rng;

    use super::*;

    /// The abort with this number has its one batch at twice that offset, and its marker next.
    fn abort(transactions: &mut Transactions, number: i64) {
        let (first_offset, marker_offset) = (Offset(2 * number), Offset(2 * number + 1));
        let aborted = AbortedTransaction { producer_id: 7, first_offset, marker_offset };
        transactions.aborted.push_back((aborted, marker_offset + 1));
    }

    #[test]
    fn chunks_and_the_rest_add_up_to_the_whole() {
        let (mut random, mut transactions) = (Rng::with_seed(1), Transactions::default());
        let (mut chunks, mut count) = (Vec::new(), 0);
        for _ in 0..100 {
            let added = random.i64(0..400);
            (count..count + added).for_each(|number| abort(&mut transactions, number));
            count += added;
            if random.u8(..4) == 0 {
                transactions.forget_before(Offset(random.i64(0..=2 * count)));
            }
            let rest = transactions.split_into_chunks(&mut chunks);
            assert!(rest.aborted.len() < CHUNK_ROWS);
            assert!(chunks.len() <= transactions.aborted.len() / CHUNK_ROWS + 1);

            let mut joined: Transactions = unpack(&pack(&rest)).unwrap();
            joined.join_chunks(&chunks).unwrap();
            assert_eq!(joined, transactions);
        }
        transactions.forget_before(Offset(2 * count));
        transactions.split_into_chunks(&mut chunks);
        assert!(chunks.is_empty());
    }

    /// Spelled out from `docs/formats.md`.
    #[test]
    fn golden_bytes() {
        let (mut transactions, mut chunks) = (Transactions::default(), Vec::new());
        (1..=256).for_each(|number| abort(&mut transactions, number));
        assert!(transactions.split_into_chunks(&mut chunks).is_blank());
        assert_eq!((chunks.len(), chunks[0].len()), (1, 8192));
        assert!(chunks[0].starts_with(&[7i64, 2, 3, 4].map(i64::to_be_bytes).concat()));
        assert!(Transactions::default().join_chunks(&[chunks[0].slice(1..)]).is_err());
    }
}
