//! Esker's own request, which carries over the Kafka port the operations that Kafka has no API for.
//!
//! It is API key 10000, version 0, with a v1 request header and a v0 response header. Each body is
//! one JSON document. A node answers the operations on records for the partitions that it leads,
//! and names those partitions, so that the client can ask again for any that moved. Any node answers
//! the operations about the cluster.
//!
//! A mirror's operations go to the partition's leader. Their document may be followed by a zero
//! byte and record batches.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

pub use crate::cluster::{ClusterStatus, Node};
use crate::health::{Health, Lag};
use crate::queue::{QueueCommand, QueueCommandResponse, Status};
pub use crate::undo::{DeletedTopic, PartitionRestart, Recoverable, RecoveryPlan, UndoPeriod};

const API_KEY: i16 = 10_000;
const API_VERSION: i16 = 0;

/// What an operator asks of a node. A `topic` of `None` means every topic.
#[derive(
    Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantNames,
)]
#[serde(tag = "operation", rename_all = "snake_case")]
pub enum Operation {
    TierStatus {
        topic: Option<String>,
    },
    TierFlush {
        topic: Option<String>,
    },
    TierVerify {
        topic: Option<String>,
    },
    TierGc {
        topic: Option<String>,
        dry_run: bool,
    },
    ClusterStatus,
    Drain {
        node: i32,
    },
    Resume {
        node: i32,
    },
    Remove {
        node: i32,
    },
    Rebalance,
    Copy(Copy),
    /// Makes a mirrored partition forget the producers of its source.
    SealCopy {
        topic: String,
        partition: i32,
    },
    Queues,
    Queue {
        queue: String,
        order: QueueCommand,
        /// A command that is sent again with the same key acts only once.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        idempotency_key: Option<String>,
    },
    Health,
    /// Asks for the lag of a group or a queue.
    Lag {
        name: String,
    },
    /// Asks what retention would remove after these changes to a topic's settings, and changes
    /// nothing. A value of `None` puts a setting back to its default.
    PreviewRetention {
        topic: String,
        changes: Vec<(String, Option<String>)>,
    },
    /// Asks for how long records that were removed from the topic now could be recovered.
    UndoPeriod {
        topic: String,
    },
    DeletedTopics,
    /// Brings the deleted topic with this id back, under this name.
    RecoverTopic {
        id: String,
        name: String,
    },
    /// Erases the deleted topic with this id.
    PurgeTopic {
        id: String,
    },
    /// Brings back what a live topic has removed.
    RecoverRecords {
        topic: String,
        dry_run: bool,
    },
    /// Erases what a live topic has removed.
    PurgeRecords {
        topic: String,
    },
    /// Restarts those of these partitions that have lost the majority of their replicas.
    RestartPartitions {
        topic: String,
        partitions: Vec<i32>,
        dry_run: bool,
        /// Partitions, each with the end that the operator has agreed to. Nothing is changed if one
        /// would end earlier.
        #[serde(default)]
        confirmed_ends: Vec<(i32, i64)>,
    },
}

/// What retention would remove from a topic now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct RetentionPreview {
    pub partitions: Vec<PartitionCut>,
    /// The groups and queues that have not read all that would be removed. Only those that the
    /// requester may see are listed.
    pub unread_by: Vec<String>,
    /// For how long the removal could be taken back. 0 means not at all.
    #[serde(default)]
    pub undo_ms: u64,
    /// The removal could then be taken back only if the bucket has every removed record already.
    #[serde(default)]
    pub uploads_off: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PartitionCut {
    pub partition: i32,
    /// Where the partition would start.
    pub log_start: i64,
    pub records: i64,
    /// An estimate.
    pub bytes: u64,
}

/// Another cluster's batches, which enter a mirrored partition only if it ends at `from`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copy {
    pub topic: String,
    pub partition: i32,
    pub from: i64,
    /// Where the log is to end afterwards. The batches may leave gaps.
    pub until: i64,
    /// The source's log start, if it is beyond `from`. The copy's open transactions are then
    /// aborted.
    pub log_start: Option<i64>,
}

/// A node's answer to an [`Operation`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Outcome {
    TierStatus {
        store: Store,
        partitions: Vec<TierRow>,
    },
    /// All that these partitions had committed is published, with the catalog and group offsets.
    Flushed {
        partitions: Vec<Partition>,
    },
    /// One result for each partition that was checked, including those without problems.
    Verified {
        partitions: Vec<PartitionCheck>,
    },
    /// The partitions that were swept, and what was deleted, or would be in a dry run.
    Swept {
        partitions: Vec<Partition>,
        objects: Vec<Object>,
    },
    ClusterStatus(ClusterStatus),
    /// Answers a drain, a removal or a rebalance. [`ClusterStatus::moving`] already counts these.
    Moving {
        moves: u64,
    },
    /// Where a mirrored partition ends now.
    Copied {
        end: i64,
    },
    Queues {
        queues: Vec<Status>,
    },
    Queue {
        receipt: QueueCommandResponse,
    },
    Health(Health),
    Lag {
        lag: Option<Box<Lag>>,
    },
    RetentionPreview(RetentionPreview),
    UndoPeriod(UndoPeriod),
    /// In the order of their deletion.
    DeletedTopics {
        topics: Vec<DeletedTopic>,
    },
    /// What was done to each partition, or would be in a dry run.
    Recovered {
        partitions: Vec<(Partition, RecoveryPlan)>,
    },
    Purged {
        partitions: Vec<Partition>,
    },
    /// How each partition was restarted, or would be in a dry run.
    Restarted {
        partitions: Vec<PartitionRestart>,
    },
    Done,
    /// `message` is a sentence for the operator. `retry` says that asking again may succeed.
    Error {
        message: String,
        retry: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Partition {
    pub topic: String,
    pub partition: i32,
}

/// A node's object store.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Store {
    /// `None` when the node runs without one.
    pub url: Option<String>,
    /// Requests since the node started, by kind: `get`, `put` and so on.
    pub requests: BTreeMap<String, u64>,
}

/// Where one partition's records are. Each end is the offset after the last record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TierRow {
    pub topic: String,
    pub partition: i32,
    pub log_start: i64,
    pub local_start: i64,
    pub high_watermark: i64,
    pub local_bytes: u64,
    pub tiered_end: i64,
    pub published_end: i64,
    pub remote_bytes: u64,
    pub fragments: u64,
    /// Committed, and not yet uploaded.
    pub pending_bytes: u64,
    /// How long the oldest of those bytes has waited.
    pub upload_lag_ms: u64,
    pub last_error: Option<String>,
    pub recoverable: Option<Recoverable>,
}

impl TierRow {
    /// The mean size in bytes of each offset that the partition holds.
    pub fn record_bytes(&self) -> f64 {
        // Tiered bytes are preferred, because a segment holds far more expired records than a
        // fragment does.
        let size_bytes = match self.remote_bytes + self.pending_bytes {
            0 => self.local_bytes,
            tiered_bytes => tiered_bytes,
        };
        size_bytes as f64 / (self.high_watermark - self.log_start).max(1) as f64
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionCheck {
    pub topic: String,
    pub partition: i32,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Object {
    pub key: String,
    pub size_bytes: u64,
}

impl Operation {
    pub const NAMES: &[&str] = <Operation as strum::VariantNames>::VARIANTS;

    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// The whole request, length first.
    pub fn encode(&self, correlation_id: i32) -> Bytes {
        let null_client_id = (-1_i16).to_be_bytes();
        let (key, version) = (API_KEY.to_be_bytes(), API_VERSION.to_be_bytes());
        frame(&[&key, &version, &correlation_id.to_be_bytes(), &null_client_id], self)
    }

    /// Encodes the start of a request that `records_bytes` bytes of batches will follow.
    pub fn encode_before(&self, correlation_id: i32, records_bytes: usize) -> Bytes {
        let mut front = BytesMut::from(self.encode(correlation_id));
        front.put_u8(0);
        let length = front.len() - 4 + records_bytes;
        (&mut front[..]).put_u32(length as u32);
        front.freeze()
    }

    /// Takes a frame without its length. `None` means that the frame has no version 0 header of
    /// this API. Otherwise returns the correlation id, and either the operation with its batches or
    /// an error message.
    pub fn decode(frame: &[u8]) -> Option<(i32, Decoded<'_>)> {
        let rest = frame.strip_prefix(&API_KEY.to_be_bytes())?;
        let rest = rest.strip_prefix(&API_VERSION.to_be_bytes())?;
        let (correlation_id, rest) = rest.split_first_chunk()?;
        let (client_id_bytes, rest) = rest.split_first_chunk()?;
        let body =
            rest.get(usize::try_from(i16::from_be_bytes(*client_id_bytes)).unwrap_or(0)..)?;
        let (body, records) = match body.iter().position(|byte| *byte == 0) {
            Some(end) => (&body[..end], &body[end + 1..]),
            None => (body, &[][..]),
        };
        let operation = match body.len() {
            0..=OPERATION_BYTES_MAX => serde_json::from_slice(body)
                .map_err(|cause| format!("this node does not understand the operation: {cause}")),
            _ => Err(format!("an operation takes at most {OPERATION_BYTES_MAX} bytes")),
        };
        Some((i32::from_be_bytes(*correlation_id), operation.map(|it| (it, records))))
    }
}

pub type Decoded<'a> = Result<(Operation, &'a [u8]), String>;

pub const OPERATION_BYTES_MAX: usize = 512 << 10;

impl Outcome {
    /// The whole response, length first.
    pub fn encode(&self, correlation_id: i32) -> Bytes {
        frame(&[&correlation_id.to_be_bytes()], self)
    }

    /// Takes a frame without its length.
    pub fn decode(frame: &[u8]) -> Result<Outcome, serde_json::Error> {
        serde_json::from_slice(frame.get(4..).unwrap_or_default())
    }
}

fn frame(header: &[&[u8]], body: &impl Serialize) -> Bytes {
    let header = header.concat();
    let body = serde_json::to_vec(body).expect("every map in these types has string keys");
    let mut frame = BytesMut::with_capacity(4 + header.len() + body.len());
    frame.put_u32((header.len() + body.len()) as u32);
    frame.put_slice(&header);
    frame.put_slice(&body);
    frame.freeze()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_has_these_bytes() {
        let frame = Operation::Drain { node: 2 }.encode(7);
        let expected =
            b"\0\0\0\x28\x27\x10\0\0\0\0\0\x07\xff\xff{\"operation\":\"drain\",\"node\":2}";
        assert_eq!(&frame[..], expected);
        assert_eq!(
            Operation::decode(&frame[4..]),
            Some((7, Ok((Operation::Drain { node: 2 }, &[][..]))))
        );
    }

    #[test]
    fn a_cut_request_is_refused() {
        let frame = b"\x27\x10\0\0\0\0\0\x07\0\x02me{\"operation\":\"rebalance\"}";
        assert_eq!(Operation::decode(frame), Some((7, Ok((Operation::Rebalance, &[][..])))));
        for length in 0..frame.len() {
            assert!(!matches!(Operation::decode(&frame[..length]), Some((_, Ok(_)))));
        }
    }

    #[test]
    fn an_outcome_comes_back_whole() {
        let nodes = vec![Node { id: 1, live: true, ..Node::default() }];
        let outcome = Outcome::ClusterStatus(ClusterStatus { nodes, ..ClusterStatus::default() });
        assert_eq!(Outcome::decode(&outcome.encode(7)[4..]).unwrap(), outcome);
    }
}
