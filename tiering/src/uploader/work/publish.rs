//! Publishes the committed root, and answers the flushes that were waiting for it.

use std::sync::Arc;

use esker_host::rig::planted;
use esker_manifest::Root;

use super::{Flush, GARBAGE_KEYS_MAX, Worker};
use crate::error::Result;
use crate::uploader::context::Context;
use crate::uploader::handle::Settled;
use crate::uploader::partition::View;
use crate::{Error, PublishedRoot};

impl Worker<'_> {
    /// Publishes the committed root, unless the bucket has it or does not need it.
    pub(super) async fn publish(&mut self) -> Result<()> {
        let Context { partition, signals, .. } = self.context;
        let (root, open) = (partition.view().root, partition.open_transactions());
        if Some(root.version()) != self.published_version && self.belongs_in_bucket(root.version())
        {
            self.publish_root(&root).await?;
        }
        let names_allocated = self.names_allocated;
        signals.settled.send_replace(Some(Settled { root, open, names_allocated }));
        Ok(())
    }

    /// Publishes `root`, and then deletes what it has made garbage.
    pub(super) async fn publish_root(&mut self, root: &Arc<Root>) -> Result<()> {
        let Context { node, objects, .. } = self.context;
        let bucket = self.context.bucket();
        let key = |version| bucket.revision(version).key(&objects.keys.roots());
        let _permit = node.small_requests.acquire().await;
        if planted("delete-before-publish") {
            bucket.delete(self.garbage.clone()).await?;
        }
        bucket.publish_root(&key(root.version()), &self.published(root)).await?;
        self.bucket_lacks_root = false;
        if let Some(lost) = self.lost_root.take() {
            bucket.store.counters().rewrote(&lost);
        }
        let replaced = self.published_version.filter(|version| *version != root.version());
        if self.garbage.len() < 2 * GARBAGE_KEYS_MAX {
            self.garbage.extend(replaced.map(key));
        }
        // The delete also checks that this cluster still owns the bucket, before any flush is
        // answered.
        bucket.delete(self.garbage.clone()).await?;
        self.garbage = Vec::new();
        self.published_version = Some(root.version());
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

    pub(super) fn answer_flushes(&mut self, view: &View) {
        if let Some(Settled { root, .. }) = &*self.context.signals.settled.borrow() {
            let is_done = |flush: &mut Flush| {
                flush.until <= root.end_offset()
                    && flush.log_start <= root.start_offset()
                    && flush.recoverable_start <= root.recoverable_start()
                    && (view.undo.keeps_originals || root.originals().is_empty())
            };
            self.flushes.extract_if(.., is_done).for_each(|flush| drop(flush.reply.send(Ok(()))));
        }
        // With uploads off, a flush still waits for the trims that drop fragments.
        let root = self.context.partition.view().root;
        let can_finish = |flush: &Flush| flush.until <= root.end_offset() && root.has_objects();
        if !view.settings.uploads_enabled && !self.flushes.iter().all(can_finish) {
            self.refuse_flushes(&Error::Misconfigured(
                "the topic is not tiered: set remote.storage.enable=true on it".into(),
            ));
        }
    }

    pub(super) fn refuse_flushes(&mut self, error: &Error) {
        self.flushes.drain(..).for_each(|flush| drop(flush.reply.send(Err(error.clone()))));
    }
}
