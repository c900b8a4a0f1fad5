//! Where a partition's records are, as operators see it.

use esker_api_types::operator::TierRow;
use esker_manifest::FAN_OUT;

use crate::partition::Partition;

pub fn tier_row(topic: &str, partition: &Partition) -> TierRow {
    let (bounds, status) = (
        partition.state.bounds(),
        partition.state.uploader().map(|it| it.status()).unwrap_or_default(),
    );
    let is_tiered = partition.settings().remote_storage;
    let published_end = if partition.replica().is_some() {
        status.published_end
    } else {
        Some(bounds.root.end_offset())
    };
    TierRow {
        topic: topic.to_owned(),
        partition: partition.id.index,
        log_start: bounds.log_start.0,
        local_start: partition.local_start().0,
        high_watermark: bounds.high_watermark.0,
        local_bytes: partition.local_bytes(),
        tiered_end: bounds.root.end_offset().0,
        published_end: published_end.map_or(0, |end| end.0),
        remote_bytes: bounds.root.size_bytes(),
        fragments: bounds
            .root
            .entries()
            .iter()
            .map(|entry| (FAN_OUT as u64).saturating_pow(entry.name.level.into()))
            .sum(),
        pending_bytes: if is_tiered { partition.backlog_bytes() } else { 0 },
        upload_lag_ms: status.lag.as_millis() as u64,
        recoverable: partition.recoverable(&bounds),
        last_error: status.last_error.map(|it| it.to_string()).or_else(|| partition.hold_error()),
    }
}
