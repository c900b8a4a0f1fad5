//! Uploads a partition's backlog, several fragments at once, and commits them in order.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use esker_manifest::{Change, Entry};
use esker_segment::OpenTransactions;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::Worker;
use crate::error::Result;
use crate::uploader::context::Context;
use crate::uploader::partition::View;
use crate::uploader::width::Outcome;

/// A turn that has stored a fragment and has lasted this long begins no other. Commits, flushes and
/// retention all wait for the turn to end.
const TURN_TIME: Duration = Duration::from_secs(1);

/// A fragment that is in the bucket, and the transactions that are open at its end.
type Stored = (Entry, OpenTransactions);

impl Worker<'_> {
    /// No fragment is committed after one that has failed, so the root never has a gap. No permit
    /// is held during a commit, which can take until the term ends.
    pub(super) async fn upload(&mut self, fragments_max: u64, view: &View) -> Result<()> {
        let Context { partition, signals, .. } = self.context;
        let _backlog = partition.lock_backlog().await;
        for result in self.store_fragments(fragments_max, view).await? {
            let (fragment, open_at_end) = result?;
            self.commit(&partition.view().root, Change::Append(fragment), open_at_end).await?;
            let viewed_at = Instant::now();
            self.planner.observe(&partition.view(), viewed_at);
            *signals.backlog_since.lock() = self.planner.backlog_since();
        }
        Ok(())
    }

    /// Cuts each fragment once it has a permit, while the earlier ones are being sent. Returns the
    /// results in the order of the log, once every request has ended.
    async fn store_fragments(
        &mut self,
        fragments_max: u64,
        view: &View,
    ) -> Result<Vec<Result<Stored>>> {
        let context = self.context;
        let deadline = Instant::now() + TURN_TIME;
        let (mut base, mut rest_bytes) = (view.root.end_offset(), view.backlog_bytes);
        let mut open = context.partition.open_transactions();
        let mut puts = FuturesUnordered::new();
        let mut results = BTreeMap::<u64, Result<Stored>>::new();
        'turn: for number in 0..fragments_max {
            if base >= view.uploadable_end() {
                break;
            }
            let name = self.allocate_name();
            let size_bytes = rest_bytes.min(view.settings.fragment_size_bytes);
            let mut open_at_end = open.clone();
            let mut cutting = pin!(async move {
                let permit = context.node.uploads.acquire(size_bytes).await;
                let cut = context.cut_next(name, base, view, &mut open_at_end).await;
                (permit, cut, open_at_end)
            });
            let (permit, cut, open_at_end) = loop {
                tokio::select! {
                    biased;
                    Some((ended, result)) = puts.next() => {
                        results.insert(ended, result);
                        if results[&ended].is_err() {
                            break 'turn;
                        }
                    }
                    () = sleep_until(deadline), if !results.is_empty() => break 'turn,
                    ready = &mut cutting => break ready,
                }
            };
            // Retention may delete the data while this upload waits for a permit or reads the log.
            if context.partition.view().recoverable_start() > view.root.end_offset() {
                break;
            }
            let (fragment, payload) = match cut {
                // The fragments that could be read are still uploaded, and the next turn reports
                // the error.
                Err(_) if number > 0 => break,
                cut => cut?,
            };
            base = fragment.next_offset;
            rest_bytes = rest_bytes.saturating_sub(fragment.size_bytes);
            open.clone_from(&open_at_end);
            puts.push(async move {
                let put = context.put(&fragment, payload).await;
                permit.finish(match &put {
                    Ok(()) => Outcome::Stored(fragment.size_bytes),
                    Err(_) => Outcome::Overloaded,
                });
                (number, put.map(|()| (fragment, open_at_end)))
            });
        }
        while let Some((ended, result)) = puts.next().await {
            results.insert(ended, result);
        }
        Ok(results.into_values().collect())
    }
}
