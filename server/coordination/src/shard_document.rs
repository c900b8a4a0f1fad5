//! A shard's document in the bucket. A large one is published whole once in each term, and then as
//! the commands that follow, until those have grown to half its size.
//!
//! The document's changes are the commands, each after its length as a big-endian u32.

use std::sync::Arc;

use esker_archive::LATE_WRITE_TIME;
use esker_tiering::{Bucket, Document, DocumentDraft, Error, PublishedState, StoredDocument};
use esker_types::Term;
use esker_types::envelope::{FormatError, pack, unpack};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::shard::{Replicated, ShardSnapshot};

/// This much is kept even of a shard whose size is not known yet.
const KEPT_BYTES_MIN: usize = 64 << 20;

/// The commands since the last draft of a leader's document.
#[derive(Default)]
pub struct UnpublishedCommands {
    /// `None` if the next draft has to be whole.
    changes: Option<Vec<u8>>,
    /// The size of the last whole draft.
    content_bytes: usize,
}

impl UnpublishedCommands {
    pub(crate) fn record(&mut self, command: &[u8]) {
        let Some(changes) = &mut self.changes else { return };
        if changes.len() + command.len() > KEPT_BYTES_MIN.max(self.content_bytes / 2) {
            self.stop();
        } else {
            changes.extend((command.len() as u32).to_be_bytes());
            changes.extend_from_slice(command);
        }
    }

    pub(crate) fn stop(&mut self) {
        self.changes = None;
    }
}

/// What one leader has published. Any call may be cancelled, and the next goes on from there.
#[derive(Default)]
pub struct DocumentPublisher {
    term: Term,
    stored: Option<StoredDocument>,
    encoding: Option<JoinHandle<DocumentDraft>>,
    draft: Option<DocumentDraft>,
    /// An object that has vanished, and is reported once the document is whole again.
    lost_key: Option<String>,
    /// When to look for older objects that have landed since. `None` once that has been done.
    sweep_at: Option<Instant>,
}

impl DocumentPublisher {
    /// Forgets an earlier term's work. Another leader may have replaced the objects that it names.
    pub(crate) fn enter_term(&mut self, term: Term, state: &Replicated) {
        if self.term != term {
            *self = DocumentPublisher { term, ..DocumentPublisher::default() };
            state.2.lock().stop();
        }
    }

    /// Puts all that `state` has applied in the bucket, and returns the version that is there. The
    /// replica must have led the term that was last entered. `present_term` gives the replica's term.
    pub(crate) async fn publish(
        &mut self,
        bucket: &Bucket,
        name: &str,
        state: &Arc<Replicated>,
        present_term: impl Fn() -> Term,
    ) -> Result<u64, Error> {
        let document = Document::Public(name);
        let wanted_version = state.0.lock().version;
        if let Some(stored) = &self.stored {
            let lost = bucket.lost_object(document, stored).await?;
            if let Some(key) = lost {
                self.start_over(key);
            }
        }
        while self.version() < wanted_version {
            if self.draft.is_none() && self.encoding.is_none() {
                self.begin_draft(state);
                // A deposed leader must not publish its successor's commands. That could put the
                // highest version on top of parts that the successor has deleted.
                let term = present_term();
                if term != self.term {
                    self.enter_term(term, state);
                    return Err(Error::Stopped);
                }
            }
            if let Some(encoding) = &mut self.encoding {
                let encoded = encoding.await;
                self.encoding = None;
                self.draft = encoded.inspect_err(|_| state.2.lock().stop()).ok();
            }
            let draft = self.draft.as_mut().ok_or(Error::Stopped)?;
            let published = bucket.publish_draft(document, draft).await;
            if let Err(Error::Missing { key }) = &published {
                self.start_over(key.clone());
            }
            let stored = published?;
            if !stored.has_parts() {
                state.2.lock().stop();
            }
            self.stored = Some(stored);
            self.draft = None;
            self.sweep_at = Some(Instant::now() + LATE_WRITE_TIME);
        }
        if let Some(key) = self.lost_key.take() {
            bucket.store.counters().rewrote(&key);
        }
        // If the sweep fails, the next call tries again.
        if self.sweep_at.is_some_and(|at| at <= Instant::now())
            && let Some(stored) = &self.stored
            && bucket.remove_late_objects_of(document, stored).await.is_ok()
        {
            self.sweep_at = None;
        }
        Ok(self.version())
    }

    /// Version 0 is an empty shard, and so is a missing document.
    fn version(&self) -> u64 {
        self.stored.as_ref().map_or(0, StoredDocument::version)
    }

    fn start_over(&mut self, lost_key: String) {
        let (term, lost_key) = (self.term, Some(lost_key));
        *self = DocumentPublisher { term, lost_key, ..DocumentPublisher::default() };
    }

    /// Sets `draft` or `encoding`. The shard's commands are kept from that version on.
    fn begin_draft(&mut self, state: &Arc<Replicated>) {
        let (version, changes) = {
            let snapshot = state.0.lock();
            (snapshot.version, state.2.lock().changes.replace(Vec::new()))
        };
        if let (Some(stored), Some(changes)) = (&self.stored, changes) {
            self.draft = stored.extend(version, &changes);
        }
        if self.draft.is_some() {
            return;
        }
        let ShardSnapshot { version, coordinator } = {
            let snapshot = state.0.lock();
            state.2.lock().changes = Some(Vec::new());
            ShardSnapshot::clone(&snapshot)
        };
        let state = state.clone();
        self.encoding = Some(esker_host::spawn_blocking(move || {
            let content = pack(&coordinator);
            state.2.lock().content_bytes = content.len();
            DocumentDraft::whole(version, content.into())
        }));
    }
}

/// The state that a shard's document holds.
pub(crate) fn decode(document: &PublishedState) -> Result<ShardSnapshot, FormatError> {
    let mut snapshot = ShardSnapshot { version: 0, coordinator: unpack(&document.content)? };
    let mut changes = &document.changes[..];
    while !changes.is_empty() {
        let (length, rest) = changes.split_first_chunk::<4>().ok_or(FormatError::Short)?;
        let length = u32::from_be_bytes(*length) as usize;
        let (command, rest) = rest.split_at_checked(length).ok_or(FormatError::Short)?;
        snapshot.apply(command)?;
        changes = rest;
    }
    Ok(ShardSnapshot { version: document.version, ..snapshot })
}

#[cfg(test)]
mod tests;
