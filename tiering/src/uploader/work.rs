//! The loop that changes the manifest: upload, commit, publish, delete, always in that order.

mod compaction;
mod publish;
mod root_check;
mod undo;
mod upload;

use std::sync::atomic::Ordering::SeqCst;

use esker_manifest::{Change, ObjectName, Root};
use esker_segment::OpenTransactions;
use esker_types::Offset;
use object_store::path::Path;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::compact::Pass;
use super::context::{BACKOFF, Context};
use super::handle::{REQUESTS_MAX, Reply, Request};
use super::outage::OutageGuard;
use super::partition::View;
use super::plan::{Planner, Step};
use crate::Error;
use crate::error::Result;

/// The most keys that are remembered for deletion. A sweep finds any others.
const GARBAGE_KEYS_MAX: usize = 4096;

struct Flush {
    log_start: Offset,
    recoverable_start: Offset,
    until: Offset,
    reply: Reply<()>,
}

/// The worker has nothing to do before this time, or before the backlog reaches this size.
struct Idle {
    until: Option<Instant>,
    backlog_bytes: Option<u64>,
}

/// What came of giving compaction its turn.
enum CompactionTurn {
    Progressed,
    /// There was no step to take. This is when to look again, if ever.
    IdleUntil(Option<Instant>),
}

struct Worker<'a> {
    context: &'a Context,
    planner: Planner,
    /// How many object names this worker has allocated, which is also the number of the next one.
    names_allocated: u64,
    /// The version of the root that this worker knows to be in the bucket.
    published_version: Option<u64>,
    /// The last root check found no root, and none has been published since.
    bucket_lacks_root: bool,
    /// When to compare the root with the bucket's again. `None` until that has been done once.
    root_check_at: Option<Instant>,
    /// A root that has gone from the bucket, to report once it has been replaced.
    lost_root: Option<Path>,
    /// The objects that committed edits have dropped. They are deleted once a root without them is
    /// published.
    garbage: Vec<Path>,
    flushes: Vec<Flush>,
    outage: Option<OutageGuard<'a>>,
    pass: Option<Pass>,
}

pub async fn run(context: &Context, planner: Planner, mut requests: mpsc::Receiver<Request>) {
    let mut worker = Worker {
        context,
        planner,
        names_allocated: 0,
        published_version: None,
        bucket_lacks_root: false,
        root_check_at: None,
        lost_root: None,
        garbage: Vec::new(),
        flushes: Vec::new(),
        outage: None,
        pass: None,
    };
    let mut backoff = BACKOFF;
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
                backoff = BACKOFF;
                let Some(Idle { until, backlog_bytes }) = wait else { continue };
                let request = tokio::select! {
                    biased;
                    Some(request) = requests.recv() => request,
                    () = context.wait(changes, until, backlog_bytes) => continue,
                };
                Box::pin(worker.accept(request)).await;
            }
            Err(error) => {
                // Only a confirmed leader can tell a lost object from an object that a later leader
                // has deleted.
                if matches!(error, Error::Missing { .. }) {
                    context.await_confirmation().await;
                }
                worker.failed(error);
                sleep(backoff.next_random_delay(&context.node.random)).await;
            }
        }
    }
}

impl Worker<'_> {
    async fn accept(&mut self, request: Request) {
        match request {
            Request::Flush(until, reply) => {
                let view = self.context.partition.view();
                let (log_start, recoverable_start) = (view.log_start, view.recoverable_start());
                let until = until.min(view.committed_end);
                self.planner.upload_now_until(until);
                self.ask_for_root_check();
                self.flushes.push(Flush { log_start, recoverable_start, until, reply });
            }
            Request::Repair(offset, reply) => {
                let size_bytes = self.context.partition.view().settings.fragment_size_bytes;
                let _upload = self.context.node.uploads.acquire(size_bytes).await;
                let _ = reply.send(self.context.repair(offset).await);
            }
            Request::Recover { start, restores_originals, reply } => {
                let _ = reply.send(self.recover(start, restores_originals).await);
            }
            Request::EraseTrimmed(reply) => {
                let _ = reply.send(self.erase_trimmed().await);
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

    /// Takes at most one step, and publishes the root. If there was no step to take, returns what
    /// to wait for.
    async fn turn(&mut self) -> Result<Option<Idle>> {
        self.release_pass_files();
        let Context { node, partition, signals, .. } = self.context;
        let bucket = self.context.bucket();
        let viewed_at = Instant::now();
        let view = partition.view();
        let step = self.planner.next(&view, viewed_at);
        *signals.backlog_since.lock() = self.planner.backlog_since();
        if self.outage.is_some() {
            // A small request tests whether the outage is over far more cheaply than a fragment
            // upload would.
            let _permit = node.small_requests.acquire().await;
            bucket.store.check_owner(bucket.owner).await?;
        }
        if signals.needs_root_check.swap(false, SeqCst) {
            self.ask_for_root_check();
        }
        // A partition that has never had anything to publish sends the store no request.
        let uses_bucket = self.belongs_in_bucket(view.root.version())
            || !matches!(step, Step::Wait { .. })
            || !self.flushes.is_empty();
        if uses_bucket && self.root_check_at.is_none_or(|due| due <= viewed_at) {
            self.check_root().await?;
        }
        // A root precedes the first fragment, so fragments without a root always mean that the root
        // was lost.
        if self.bucket_lacks_root && matches!(step, Step::Upload(_)) {
            self.publish_root(&view.root).await?;
        }
        // The tail is uploaded only once a root is known to be published, and must not wait for a
        // fragment's turn. A failure comes again below, and is reported there.
        if matches!(step, Step::Upload(_)) && signals.settled.borrow().is_none() {
            self.publish().await.ok();
        }
        let root_check_at = self.root_check_at.filter(|_| uses_bucket);
        let mut wait = match step {
            Step::Wait { until, backlog_bytes } => {
                Some(Idle { until: earliest(until, root_check_at), backlog_bytes })
            }
            _ => None,
        };
        // A failed edit does not prevent publishing, and an earlier failure to publish does not
        // prevent this edit. A root can't be published if its key already holds a damaged or
        // different root. An edit makes a new version, which has a key of its own.
        let mut edited = self.edit(step, &view).await;
        if edited.is_ok() {
            match self.compact().await {
                Ok(CompactionTurn::Progressed) => wait = None,
                Ok(CompactionTurn::IdleUntil(next_look)) => {
                    if let Some(idle) = &mut wait {
                        idle.until = earliest(idle.until, next_look);
                    }
                }
                Err(error) => edited = Err(error),
            }
        }
        let published = self.publish().await;
        self.answer_flushes(&view);
        edited.and(published)?;
        if self.outage.is_some() {
            self.outage = None;
            // A write that seemed to fail may have landed.
            signals.has_orphans.notify_one();
        }
        // An idle turn may have sent the store no request. A turn shows that uploads work only if
        // it took a step, or if it succeeded where the previous turn failed.
        let took_a_step = wait.is_none();
        if took_a_step || signals.last_error.lock().is_some() {
            node.outage.note_success();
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
            Step::Commit(change) => Ok(change),
            Step::Upload(fragments) => return self.upload(fragments, view).await,
            Step::Unfold(index_entry) => {
                context.objects.children(&index_entry).await.map(|all| Change::Unfold(all.to_vec()))
            }
            Step::Fold(children) => {
                let _permit = node.small_requests.acquire().await;
                context.fold(self.allocate_name(), &children).await.map(Change::Fold)
            }
            Step::Merge(range) => {
                let run = &entries[range];
                let size_bytes = run.iter().map(|entry| entry.size_bytes).sum();
                let _upload = node.uploads.acquire(size_bytes).await;
                let merged = context.merge(self.allocate_name(), run).await;
                merged.map(|one| Change::Replace(vec![one]))
            }
        };
        match change {
            // The open transactions are used only if an edit moves the root's end. Of these edits
            // only a trim can do so, when it drops every record in the bucket. A transaction that is
            // still open then has no records there, and its next batch makes it known again.
            Ok(change) => self.commit(&view.root, change, OpenTransactions::default()).await,
            Err(error) if error.is_loss() => {
                self.planner.block_maintenance(view.root.version());
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn allocate_name(&mut self) -> ObjectName {
        self.names_allocated += 1;
        self.context.name(self.names_allocated - 1)
    }

    /// Returns only once the edit is known to be applied or superseded, so none of this uploader's
    /// objects is in doubt afterwards.
    async fn commit(&mut self, root: &Root, change: Change, open: OpenTransactions) -> Result<()> {
        let Context { node, partition, objects, signals, .. } = self.context;
        let dropped = root.dropped_by(&change);
        // What lies under a dropped index node is found by listing, and never held in memory. The
        // children of an unfolded index node are known.
        let unfolded_level = match &change {
            Change::Unfold(children) => children.first().map(|child| child.name.level + 1),
            _ => None,
        };
        let drops_subtree =
            dropped.iter().any(|it| it.is_index_node() && Some(it.name.level) != unfolded_level);
        let edit = root.edit(change);
        let mut expected = root.clone();
        expected.apply(&edit).map_err(|error| Error::damaged(&objects.keys.roots(), error))?;
        let mut backoff = BACKOFF;
        let committed = loop {
            if let Err(error) = partition.commit(edit.clone(), open.clone()).await {
                tracing::debug!(partition = %objects.keys.partition, "an edit is in doubt: {error}");
            }
            let committed = partition.view().root;
            if committed.version() != root.version() {
                break committed;
            }
            sleep(backoff.next_random_delay(&node.random)).await;
        };
        let applied = *committed == expected;
        let has_room = self.garbage.len() + dropped.len() <= GARBAGE_KEYS_MAX;
        if applied && has_room {
            self.garbage.extend(dropped.iter().map(|entry| objects.key(entry)));
        }
        if !applied || !has_room || drops_subtree {
            signals.has_orphans.notify_one();
        }
        signals.wake();
        Ok(())
    }

    fn failed(&mut self, error: Error) {
        let Context { node, signals, .. } = self.context;
        if matches!(error, Error::Misconfigured(_) | Error::Fenced(_) | Error::RolledBack(_)) {
            self.refuse_flushes(&error);
        }
        let previous = signals.last_error.lock().replace(error.clone());
        let repeated = previous.as_ref() == Some(&error);
        if !error.is_loss() && !matches!(error, Error::RolledBack(_)) {
            if self.outage.is_none() {
                self.outage = Some(node.outage.join(&error));
            }
        } else if !repeated {
            tracing::error!("{error}");
        }
    }
}

fn earliest(left: Option<Instant>, right: Option<Instant>) -> Option<Instant> {
    left.into_iter().chain(right).min()
}
