//! Checks a batch against its topic's settings and recompresses it, on a thread that can afford the
//! work and within the node's memory limits.

use std::time::Duration;

use bytes::Bytes;
use esker_cluster::ApiError;
use esker_metadata::settings::{TimestampType, TopicSettings};
use esker_segment::batch::{self, Compression, Header, InvalidBatch, Levels, Recompression, Rules};
use kafka_protocol::ResponseError;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use crate::resources::Resources;

const INLINE_INFLATED_BYTES_MAX: usize = 512 << 10;
/// Other tasks get a turn after a batch that has inflated to more than this.
const UNYIELDING_BYTES_MAX: usize = 64 << 10;
/// How long a recompressed batch waits for earlier ones to be committed and give up their memory.
const MEMORY_WAIT: Duration = Duration::from_secs(5);

pub fn rules(resources: &Resources, settings: &TopicSettings) -> Rules {
    let levels = Levels { gzip: settings.gzip_level, zstd: settings.zstd_level };
    Rules {
        size_bytes_max: settings.max_message_bytes,
        inflated_bytes_max: resources.config.inflated_bytes_max,
        inflated_record_bytes_max: settings.max_decompressed_record_bytes,
        recompression: settings.compression.map(|codec| Recompression { codec, levels }),
        log_append_time: settings.timestamp_type == TimestampType::LogAppendTime,
        needs_keys: settings.compacts,
        now_ms: resources.cluster.host.clock.now_ms(),
        timestamp_before_ms_max: settings.timestamp_before_max_ms,
        timestamp_after_ms_max: settings.timestamp_after_max_ms,
    }
}

/// Whether a topic with these settings would take the batch, which is not compressed.
pub fn check_batch(
    resources: &Resources,
    settings: &TopicSettings,
    batch: Bytes,
) -> Result<(), ApiError> {
    let rules = Rules { recompression: None, ..rules(resources, settings) };
    batch::admit(batch, &rules).map(drop).map_err(refusal)
}

/// Returns the batch to store. Codecs can take seconds, and elections and other clients share this
/// thread, so only small jobs run on it.
pub async fn admit(
    resources: &Resources,
    records: Bytes,
    rules: Rules,
) -> Result<(Header, Bytes), ApiError> {
    if let Ok(sent) = Header::parse(&records) {
        if rules.recompression_of(&sent).is_some() {
            return Box::pin(recompress(resources, records, rules)).await;
        }
        if sent.compression() == Ok(Compression::None) {
            return batch::admit(records, &rules).map_err(refusal);
        }
    }
    if records.len() <= INLINE_INFLATED_BYTES_MAX / 4 {
        let (admitted, inflation) = batch::with_inflation_limit(INLINE_INFLATED_BYTES_MAX, || {
            batch::admit(records.clone(), &rules)
        });
        // A decoder that fails does not say how much work it has done.
        match admitted.is_ok() && inflation.size_bytes <= UNYIELDING_BYTES_MAX {
            true => tokio::task::consume_budget().await,
            false => tokio::task::yield_now().await,
        }
        if !inflation.is_cut_short {
            return admitted.map_err(refusal);
        }
    }
    admit_on_blocking_thread(resources, records, rules).await
}

async fn admit_on_blocking_thread(
    resources: &Resources,
    records: Bytes,
    rules: Rules,
) -> Result<(Header, Bytes), ApiError> {
    let admitting = resources.inflating.run((records, rules), admit_job);
    let (_, admitted) = admitting.await.map_err(|_| ResponseError::NotLeaderOrFollower)?;
    admitted.map_err(refusal)
}

fn admit_job((records, rules): &mut (Bytes, Rules)) -> Result<(Header, Bytes), InvalidBatch> {
    batch::admit(records.clone(), rules)
}

/// A recompressed batch can be thousands of times larger than the request that it came in, so it
/// counts against a budget of its own until the log lets go of it.
async fn recompress(
    resources: &Resources,
    records: Bytes,
    rules: Rules,
) -> Result<(Header, Bytes), ApiError> {
    let budget = &resources.recompressed;
    let admitted = admit_on_blocking_thread(resources, records.clone(), rules).await?;
    // A batch that is larger than the whole budget goes alone.
    let counted_bytes = admitted.1.len().min(resources.config.recompressed_bytes_max) as u32;
    let ((header, batch), permit) = match budget.clone().try_acquire_many_owned(counted_bytes) {
        Ok(permit) => (admitted, permit),
        Err(_) => {
            // Keeping the batch while it waits would hold the memory that there is no room for.
            drop(admitted);
            let waited = timeout(MEMORY_WAIT, budget.clone().acquire_many_owned(counted_bytes));
            let Ok(Ok(permit)) = waited.await else {
                let message = "Too many recompressed batches are waiting for their replicas.";
                return Err(ApiError::new(ResponseError::NotEnoughReplicas, message));
            };
            (admit_on_blocking_thread(resources, records, rules).await?, permit)
        }
    };
    Ok((header, Bytes::from_owner(Counted { batch, _permit: permit })))
}

/// A batch that holds its part of the budget.
struct Counted {
    batch: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.batch
    }
}

fn refusal(invalid: InvalidBatch) -> ApiError {
    let error = match &invalid {
        InvalidBatch::Corrupt(_) => ResponseError::CorruptMessage,
        InvalidBatch::Records(records) if records.has_bad_timestamp => {
            ResponseError::InvalidTimestamp
        }
        InvalidBatch::InvalidRecord(_) | InvalidBatch::Records(_) => ResponseError::InvalidRecord,
        InvalidBatch::TooLarge { .. } | InvalidBatch::TooLargeRecompressed { .. } => {
            ResponseError::MessageTooLarge
        }
        InvalidBatch::StampedByProducer => ResponseError::InvalidTimestamp,
        InvalidBatch::UnsupportedCompression(_) => ResponseError::UnsupportedCompressionType,
    };
    let refusal = ApiError::new(error, &invalid);
    match invalid {
        InvalidBatch::Records(records) => ApiError { invalid_records: records.listed, ..refusal },
        _ => refusal,
    }
}
