//! Record batches, segment files, their indexes and checksums.
//!
//! A batch keeps its Kafka v2 bytes from the producer's socket to the bucket and back. Nothing here
//! panics on bytes from a socket, a file or a bucket, and nothing here is async.

pub mod batch;
mod file;
mod transactions;

pub use file::{Cursor, Damage, Entry, FileExtent, Payload, Position, Scan, Segment, scan};
pub use transactions::{AbortedTransaction, OpenTransaction, OpenTransactions};
