//! The loop that changes the manifest: upload, commit, publish, delete, always in that order.

mod root_check;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use esker_host::rig::planted;
use esker_manifest::{Change, ObjectName, Root};
use esker_segment::{Offset, OpenTransactions};
use futures::future::join_all;
use object_store::path::Path;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::compact::{Pass, Rewrite, Task};
use super::handle::{REQUESTS_MAX, Reply, Request, Settled};
use super::outage::{Affected, Backoff};
use super::plan::{Planner, Step};
use super::{Context, View};
use crate::error::Result;
use crate::{Error, PublishedRoot};

/// More than this is left for a sweep to find.
const GARBAGE_KEYS_MAX: usize = 4096;
const RETRY: Duration = Duration::from_secs(1);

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
    /// The version last published. Version 0 is empty, so only an heir publishes it: to outrank a
    /// root of the old cluster's that lands late.
    published_version: Option<u64>,
    /// When to compare the root with the bucket's again. `None` until that has been done once.
    root_check_at: Option<Instant>,
    /// A root that has gone from the bucket, to report once it has been replaced.
    lost_root: Option<Path>,
    /// What committed edits have dropped, to delete once a root without it is published.
    garbage: Vec<Path>,
    flushes: Vec<Flush>,
    outage: Option<Affected<'a>>,
    pass: Option<Pass>,
}

pub async fn run(context: &Context, planner: Planner, mut requests: mpsc::Receiver<Request>) {
    let mut worker = Worker {
        context,
        planner,
        objects: 0,
        published_version: (context.bucket().owner.generation == 1).then_some(0),
        root_check_at: None,
        lost_root: None,
        garbage: Vec::new(),
        flushes: Vec::new(),
        outage: None,
        pass: None,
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
                // Only a leader can tell a lost object from one that its successor has dropped.
                let is_missing = matches!(error, Error::Missing { .. });
                while is_missing && context.partition.confirm().await.is_err() {
                    sleep(backoff.next(&context.node.random)).await;
                }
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
                self.ask_for_root_check();
                self.flushes.push(Flush { log_start, until, reply });
            }
            Request::Repair(offset, reply) => {
                let _upload = self.context.node.uploads.acquire().await;
                let _ = reply.send(self.context.repair(offset).await);
            }
            Request::CheckRoot(reply) => {
                self.ask_for_root_check();
                let checked = match self.check_root().await {
                    Ok(was_missing) => self.publish().await.map(|()| was_missing),
                    Err(error) => Err(error),
                };
                let _ = reply.send(checked);
            }
        }
    }

    /// Takes one step at most, and publishes. Returns what to wait for, if there was none to take.
    async fn turn(&mut self) -> Result<Option<(Option<Instant>, Option<u64>)>> {
        let Context { node, partition, signals, .. } = self.context;
        let bucket = self.context.bucket();
        let viewed_at = Instant::now();
        let view = partition.view();
        let step = self.planner.next(&view, viewed_at);
        *signals.backlog_since.lock() = self.planner.backlog_since();
        if self.outage.is_some() {
            // Far cheaper than finding out with a fragment.
            let _step = node.steps.acquire().await;
            bucket.store.check_owner(bucket.owner).await?;
        }
        if signals.doubts_root.swap(false, SeqCst) {
            self.ask_for_root_check();
        }
        // A partition that has never had anything to publish sends the store no request.
        let uses_bucket = self.is_stored(view.root.version())
            || !matches!(step, Step::Wait { .. })
            || !self.flushes.is_empty();
        if uses_bucket && self.root_check_at.is_none_or(|due| due <= viewed_at) {
            self.check_root().await?;
        }
        let root_check_at = self.root_check_at.filter(|_| uses_bucket);
        let mut wait = match step {
            Step::Wait { until, backlog_bytes } => {
                Some((until.into_iter().chain(root_check_at).min(), backlog_bytes))
            }
            _ => None,
        };
        // Neither may hold up the other: a later version gets past a root that cannot be published.
        let mut edited = self.edit(step, &view).await;
        if edited.is_ok() {
            edited = self.compact().await.map(|next_look| match (&mut wait, next_look) {
                (Some((until, _)), Some(look)) => {
                    *until = [*until, look].into_iter().flatten().min()
                }
                _ => wait = None,
            });
        }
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

    async fn edit(&mut self, step: Step, view: &View) -> Result<()> {
        let context = self.context;
        let node = &context.node;
        let entries = view.root.entries();
        let change = match step {
            Step::Wait { .. } => return Ok(()),
            Step::Trim(start) => Ok(Change::Trim(start)),
            Step::Upload(fragments) => return self.upload(fragments, view).await,
            Step::Unfold(group) => {
                context.objects.children(&group).await.map(|all| Change::Unfold(all.to_vec()))
            }
            Step::Fold(range) => {
                let _step = node.steps.acquire().await;
                context.fold(self.name(), &entries[range]).await.map(Change::Fold)
            }
            Step::Merge(range) => {
                let _upload = node.uploads.acquire().await;
                let merged = context.merge(self.name(), &entries[range]).await;
                merged.map(|one| Change::Replace(vec![one]))
            }
        };
        match change {
            Ok(change) => self.commit(&view.root, change, Default::default()).await,
            Err(error) if error.is_loss() => {
                self.planner.leave_untidy(view.root.version());
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    /// Takes one step of a pass, in turn with the other edits. Without one to take, it returns when
    /// to look again, if ever.
    async fn compact(&mut self) -> Result<Option<Option<Instant>>> {
        let (context, view) = (self.context, self.context.partition.view());
        let is_possible = view.settings.compaction.is_some()
            && !self.planner.is_untidy(view.root.version())
            && !view.root.entries().iter().any(|entry| entry.is_group());
        if !is_possible {
            self.pass = None;
            return Ok(Some(None));
        }
        let mut pass = match self.pass.take().map_or_else(|| context.begin_pass(&view), Ok) {
            Ok(pass) => pass,
            Err(delay) => return Ok(Some(delay.map(|delay| Instant::now() + delay))),
        };
        let stepped = match pass.next(context, &view.root) {
            Task::Note(entry) => pass.note(context, &view, entry).await,
            Task::Rewrite => self.rewrite(&mut pass, &view).await,
            Task::Finish(compacted) => {
                let committed = context.partition.commit_compacted(compacted).await;
                return committed.map(|()| None).or(Ok(Some(Some(Instant::now() + RETRY))));
            }
        };
        match &stepped {
            Err(error) if error.is_loss() => self.planner.leave_untidy(view.root.version()),
            _ => self.pass = Some(pass),
        }
        stepped.map(|()| None)
    }

    async fn rewrite(&mut self, pass: &mut Pass, view: &View) -> Result<()> {
        let context = self.context;
        let (entries, next) = Rewrite::run(context, pass, view, &mut || self.name()).await?;
        if let Some(&last) = entries.last() {
            self.commit(&view.root, Change::Replace(entries), Default::default()).await?;
            if !context.partition.view().root.entries().contains(&last) {
                return Ok(());
            }
        }
        pass.advance(next);
        Ok(())
    }

    fn name(&mut self) -> ObjectName {
        self.objects += 1;
        self.context.name(self.objects - 1)
    }

    /// Stores fragments side by side, as far as the node has room, and commits them in order.
    async fn upload(&mut self, fragments_max: u64, view: &View) -> Result<()> {
        let context = self.context;
        let Context { node, partition, signals, .. } = context;
        // While it queues or reads, retention may take the data.
        let has_expired = || partition.view().log_start > view.root.end_offset();
        let mut permits = vec![node.uploads.acquire().await.ok()];
        permits.extend((1..fragments_max).map_while(|_| node.uploads.try_acquire().ok()).map(Some));
        let (mut base, mut puts) = (view.root.end_offset(), Vec::new());
        let mut open = partition.open_transactions();
        while puts.len() < permits.len() && base < view.committed_end {
            let (fragment, payload) =
                match context.cut_next(self.name(), base, view, &mut open).await {
                    _ if has_expired() => return Ok(()),
                    // What can be read still goes up, and the next turn reports the rest.
                    Err(_) if !puts.is_empty() => break,
                    cut => cut?,
                };
            base = fragment.next_offset;
            let stored = (fragment, open.clone());
            puts.push(async move { context.put(&fragment, payload).await.map(|()| stored) });
        }
        let stored = join_all(puts).await;
        drop(permits);
        for stored in stored {
            let (fragment, open) = stored?;
            self.commit(&partition.view().root, Change::Append(fragment), open).await?;
            let viewed_at = Instant::now();
            self.planner.observe(&partition.view(), viewed_at);
            *signals.backlog_since.lock() = self.planner.backlog_since();
        }
        Ok(())
    }

    /// Returns only once the edit's fate is known, so no object of ours is in doubt afterwards.
    async fn commit(&mut self, root: &Root, change: Change, open: OpenTransactions) -> Result<()> {
        let Context { node, partition, objects, signals, .. } = self.context;
        let dropped = root.dropped_by(&change);
        let edit = root.edit(change);
        let mut expected = root.clone();
        expected.apply(&edit).map_err(|error| Error::damaged(&objects.keys.roots(), error))?;
        let mut backoff = Backoff::default();
        let committed = loop {
            if let Err(error) = partition.commit_amid(edit.clone(), open.clone()).await {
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
        if Some(root.version()) != self.published_version {
            let _step = node.steps.acquire().await;
            if planted("delete-before-publish") {
                bucket.delete(self.garbage.clone()).await?;
            }
            bucket.publish_root(&key(root.version()), &self.published(&root)).await?;
            if let Some(lost) = self.lost_root.take() {
                bucket.store.counters().rewrote(&lost);
            }
            let replaced = self.published_version.filter(|version| self.is_stored(*version));
            if self.garbage.len() < 2 * GARBAGE_KEYS_MAX {
                self.garbage.extend(replaced.map(key));
            }
            // This also shows that the bucket is still ours, before a flush is told so.
            bucket.delete(self.garbage.clone()).await?;
            self.garbage = Vec::new();
            self.published_version = Some(root.version());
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
        if matches!(error, Error::Misconfigured(_) | Error::Fenced(_) | Error::RolledBack(_)) {
            self.refuse_flushes(&error);
        }
        let repeated = signals.last_error.lock().replace(error.clone()).as_ref() == Some(&error);
        if !error.is_loss() && !matches!(error, Error::RolledBack(_)) {
            self.outage.get_or_insert_with(|| node.outage.join(&error));
        } else if !repeated {
            tracing::error!("{error}");
        }
    }
}
