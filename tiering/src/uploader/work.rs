//! The loop that changes the manifest: upload, commit, publish, delete, always in that order.

use std::sync::Arc;

use esker_manifest::{Change, Root};
use esker_segment::Offset;
use object_store::path::Path;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::handle::{REQUESTS_MAX, Reply, Request, Settled};
use super::outage::{Affected, Backoff};
use super::plan::{Planner, Step};
use super::{Context, View};
use crate::error::Result;
use crate::{Error, PublishedRoot};

/// More than this is left for a sweep to find.
const GARBAGE_KEYS_MAX: usize = 4096;

struct Flush {
    log_start: Offset,
    until: Offset,
    reply: Reply<()>,
}

struct Worker<'a> {
    context: &'a Context,
    planner: Planner,
    /// How many objects it has named.
    objects: u64,
    /// The version last published. Version 0 is empty, and never is.
    published_version: u64,
    /// What committed edits have dropped, to delete once a root without it is published.
    garbage: Vec<Path>,
    flushes: Vec<Flush>,
    outage: Option<Affected<'a>>,
}

pub async fn run(context: &Context, planner: Planner, mut requests: mpsc::Receiver<Request>) {
    let mut worker = Worker {
        context,
        planner,
        objects: 0,
        published_version: 0,
        garbage: Vec::new(),
        flushes: Vec::new(),
        outage: None,
    };
    let mut backoff = Backoff::default();
    loop {
        worker.flushes.retain(|flush| !flush.reply.is_closed());
        while worker.flushes.len() < REQUESTS_MAX
            && let Ok(request) = requests.try_recv()
        {
            Box::pin(worker.accept(request)).await;
        }
        let changes = context.signals.subscribe();
        // Boxed, so that an idle uploader holds none of the state of a request.
        match Box::pin(worker.turn()).await {
            Ok(wait) => {
                backoff = Backoff::default();
                let Some((until, backlog_bytes)) = wait else { continue };
                let request = tokio::select! {
                    biased;
                    Some(request) = requests.recv() => request,
                    () = context.wait(changes, until, backlog_bytes) => continue,
                };
                Box::pin(worker.accept(request)).await;
            }
            Err(error) => {
                worker.failed(error);
                sleep(backoff.next(&context.node.random)).await;
            }
        }
    }
}

impl Worker<'_> {
    async fn accept(&mut self, request: Request) {
        match request {
            Request::Flush(until, reply) => {
                let View { log_start, committed_end, .. } = self.context.partition.view();
                let until = until.min(committed_end);
                self.planner.hurry(until);
                self.flushes.push(Flush { log_start, until, reply });
            }
            Request::Repair(offset, reply) => {
                let _upload = self.context.node.uploads.acquire().await;
                let _ = reply.send(self.context.repair(offset).await);
            }
        }
    }

    /// Makes one edit at most, and publishes. Returns what to wait for, if there was none to make.
    async fn turn(&mut self) -> Result<Option<(Option<Instant>, Option<u64>)>> {
        let Context { node, partition, signals, .. } = self.context;
        let bucket = self.context.bucket();
        let viewed_at = Instant::now();
        let view = partition.view();
        let step = self.planner.next(&view, viewed_at);
        if self.outage.is_some() {
            // Far cheaper than finding out with a fragment.
            let _step = node.steps.acquire().await;
            bucket.store.check_owner(bucket.owner).await?;
        }
        let wait = match step {
            Step::Wait { until, backlog_bytes } => Some((until, backlog_bytes)),
            _ => None,
        };
        // Neither may hold up the other: a later version gets past a root that cannot be published.
        let edited = self.edit(step, &view, viewed_at).await;
        let published = self.publish().await;
        self.answer_flushes(view.settings.uploads_enabled);
        edited.and(published)?;
        if self.outage.take().is_some() {
            // A write that seemed to fail may have landed.
            signals.littered.notify_one();
        }
        if wait.is_none() || signals.last_error.lock().is_some() {
            node.outage.served();
        }
        *signals.last_error.lock() = None;
        Ok(wait)
    }

    async fn edit(&mut self, step: Step, view: &View, viewed_at: Instant) -> Result<()> {
        let context = self.context;
        let node = &context.node;
        let entries = view.root.entries();
        let name = context.name(self.objects);
        if matches!(step, Step::Upload | Step::Fold(_) | Step::Merge(_)) {
            self.objects += 1;
        }
        let change = match step {
            Step::Wait { .. } => return Ok(()),
            Step::Trim(start) => Ok(Change::Trim(start)),
            Step::Upload => {
                let _upload = node.uploads.acquire().await;
                // While it queued, retention may have taken the data.
                if context.partition.view().log_start > view.root.end_offset() {
                    return Ok(());
                }
                let uploaded = context.upload(name, view).await;
                if uploaded.is_err() && context.partition.view().log_start > view.root.end_offset()
                {
                    return Ok(());
                }
                let fragment = uploaded?;
                if fragment.next_offset >= view.committed_end {
                    self.planner.caught_up(viewed_at);
                }
                Ok(Change::Append(fragment))
            }
            Step::Unfold(group) => {
                context.objects.children(&group).await.map(|all| Change::Unfold(all.to_vec()))
            }
            Step::Fold(range) => {
                let _step = node.steps.acquire().await;
                context.fold(name, &entries[range]).await.map(Change::Fold)
            }
            Step::Merge(range) => {
                let _upload = node.uploads.acquire().await;
                context.merge(name, &entries[range]).await.map(|one| Change::Replace(vec![one]))
            }
        };
        match change {
            Ok(change) => self.commit(&view.root, change).await,
            Err(error) if error.is_loss() => {
                self.planner.leave_untidy(view.root.version());
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    /// Returns only once the edit's fate is known, so no object of ours is in doubt afterwards.
    async fn commit(&mut self, root: &Root, change: Change) -> Result<()> {
        let Context { node, partition, objects, signals, .. } = self.context;
        let dropped = root.dropped_by(&change);

        let edit = root.edit(change);
        let mut expected = root.clone();
        expected.apply(&edit).map_err(|error| Error::damaged(&objects.keys.roots(), error))?;
        let mut backoff = Backoff::default();
        let committed = loop {
            if let Err(error) = partition.commit(edit.clone()).await {
                tracing::debug!(partition = %objects.keys.partition, "an edit is in doubt: {error}");
            }
            let committed = partition.view().root;
            if committed.version() != root.version() {
                break committed;
            }
            sleep(backoff.next(&node.random)).await;
        };
        // What lies under an expired group is found by listing, and never held in memory.
        let drops_subtree = dropped
            .iter()
            .any(|entry| entry.is_group() && entry.next_offset <= expected.start_offset());
        let applied = *committed == expected;
        let has_room = self.garbage.len() + dropped.len() <= GARBAGE_KEYS_MAX;
        if applied && has_room {
            self.garbage.extend(dropped.iter().map(|entry| objects.key(entry)));
        }
        if !applied || !has_room || drops_subtree {
            signals.littered.notify_one();
        }
        signals.wake();
        Ok(())
    }

    /// Publishes the committed root, and then deletes what it has made garbage.
    async fn publish(&mut self) -> Result<()> {
        let Context { node, partition, objects, signals, .. } = self.context;
        let bucket = self.context.bucket();
        let root = partition.view().root;
        let key = |version| bucket.revision(version).key(&objects.keys.roots());
        if root.version() != self.published_version {
            let _step = node.steps.acquire().await;
            bucket.publish_root(&key(root.version()), &self.published(&root)).await?;
            if self.published_version != 0 && self.garbage.len() < 2 * GARBAGE_KEYS_MAX {
                self.garbage.push(key(self.published_version));
            }
            // This also shows that the bucket is still ours, before a flush is told so.
            bucket.delete(self.garbage.clone()).await?;
            self.garbage = Vec::new();
            self.published_version = root.version();
        }
        signals.settled.send_replace(Some(Settled { root, objects: self.objects }));
        Ok(())
    }

    fn published(&self, root: &Arc<Root>) -> PublishedRoot {
        let oldest_open = root.entries().last().and_then(|last| last.oldest_open_transaction);
        PublishedRoot {
            root: root.clone(),
            last_stable_offset: oldest_open.unwrap_or(root.end_offset()).max(root.start_offset()),
            state: self.context.partition.state(root.end_offset()),
        }
    }

    fn answer_flushes(&mut self, uploads_enabled: bool) {
        if let Some(Settled { root, .. }) = &*self.context.signals.settled.borrow() {
            let is_done = |flush: &mut Flush| {
                flush.until <= root.end_offset() && flush.log_start <= root.start_offset()
            };
            self.flushes.extract_if(.., is_done).for_each(|flush| drop(flush.reply.send(Ok(()))));
        }
        if !uploads_enabled {
            self.refuse_flushes(&Error::Misconfigured(
                "the topic is not tiered: set remote.storage.enable=true on it".into(),
            ));
        }
    }

    fn refuse_flushes(&mut self, error: &Error) {
        self.flushes.drain(..).for_each(|flush| drop(flush.reply.send(Err(error.clone()))));
    }

    fn failed(&mut self, error: Error) {
        let Context { node, signals, .. } = self.context;
        if matches!(error, Error::Misconfigured(_) | Error::Fenced(_)) {
            self.refuse_flushes(&error);
        }
        let repeated = signals.last_error.lock().replace(error.clone()).as_ref() == Some(&error);
        if !error.is_loss() {
            self.outage.get_or_insert_with(|| node.outage.join(&error));
        } else if !repeated {
            tracing::error!("{error}");
        }
    }
}
