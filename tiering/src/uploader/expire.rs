//! Retention across both tiers. It only moves the log start, and never asks the store.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Context;

/// The least time between two looks, however busy the partition is.
const INTERVAL: Duration = Duration::from_millis(250);
/// The wall clock can jump, so a far deadline is looked at again.
const SLEEP_MS_MAX: i64 = 60_000;

pub async fn run(context: &Context) {
    loop {
        let changes = context.signals.subscribe();
        let view = context.partition.view();
        let now_ms = context.node.clock.now_ms();
        let expiry = view.settings.retention.expire(
            view.root.spans(&context.partition.segments(), view.backlog_bytes),
            view.log_start,
            view.committed_end,
            now_ms,
        );
        if expiry.log_start > view.log_start {
            if let Err(error) = context.partition.advance_start(expiry.log_start).await {
                let partition = context.objects.keys.partition;
                tracing::debug!(%partition, "a new log start was not committed: {error}");
            }
            context.signals.wake();
        } else {
            let delay_ms =
                expiry.due_ms.map(|due| due.saturating_sub(now_ms).clamp(0, SLEEP_MS_MAX));
            let until = delay_ms.map(|delay| Instant::now() + Duration::from_millis(delay as u64));
            let backlog_bytes =
                expiry.headroom_bytes.map(|headroom| view.backlog_bytes.saturating_add(headroom));
            drop(view);
            context.wait(changes, until, backlog_bytes).await;
        }
        sleep(INTERVAL).await;
    }
}
