//! The entries of the catalog's log: how a leader makes one, and how every replica applies it.
//!
//! An entry names the version of the catalog that its edits were decided on, and changes no other.
//! That is sound only if a version names one catalog. So a leader decides on a catalog that is
//! committed, and never on the expected outcome of an entry that is still under way.

use std::sync::Arc;

use esker_types::envelope::{FormatError, pack, unpack};
use serde::{Deserialize, Serialize};

use super::{Applied, Catalog, Command, Edit, Edits, FeatureLevel, Rules, WriterId};
use crate::CatalogError;

/// An entry takes no further command once it has this many edits, counting each new partition.
const EDITS_MAX: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Entry {
    version: u64,
    /// The cluster's level after the entry.
    feature_level: FeatureLevel,
    /// The edits of each command that changes something. Each list raises the version by one.
    changes: Vec<Edits>,
}

/// What every release can read of an entry, a delta and a stored catalog, whatever else they hold.
#[derive(Deserialize)]
pub(super) struct Header {
    version: u64,
    #[serde(default)]
    feature_level: FeatureLevel,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("it needs feature level {0}")]
    Unsupported(FeatureLevel),
    /// A leader's catalog is never ahead of its own log, so this replica has missed a change.
    #[error(
        "an entry was decided on version {decided_on} of the catalog, and this one has {version}"
    )]
    Gap { decided_on: u64, version: u64 },
    #[error(transparent)]
    Format(#[from] FormatError),
}

impl Header {
    pub(super) fn check(&self, supported: FeatureLevel) -> Result<(), ReadError> {
        match self.feature_level <= supported {
            true => Ok(()),
            false => Err(ReadError::Unsupported(self.feature_level)),
        }
    }
}

/// The leader's next entry, while it decides the commands that go into it.
pub struct Proposal {
    /// The catalog with all of the entry's changes applied, except perhaps the last. An entry with
    /// a single command therefore never copies the catalog.
    catalog: Arc<Catalog>,
    entry: Entry,
    edit_count: usize,
    /// Set until the entry has recorded that a new process changes the catalog.
    new_writer: Option<WriterId>,
}

impl Proposal {
    pub fn on(committed: Arc<Catalog>) -> Proposal {
        let (version, feature_level) = (committed.version, committed.feature_level);
        let entry = Entry { version, feature_level, changes: Vec::new() };
        Proposal { catalog: committed, entry, edit_count: 0, new_writer: None }
    }

    /// Has the entry record that `writer` decided its changes.
    pub fn by(self, writer: WriterId) -> Proposal {
        let is_new = self.catalog.history.last_writer() != Some(writer);
        Proposal { new_writer: is_new.then_some(writer), ..self }
    }

    /// The result, even an error, is valid only if [`Catalog::apply_entry`] later accepts the
    /// entry.
    pub fn decide(&mut self, command: &Command) -> Result<Applied, CatalogError> {
        if let Some(last) = self.entry.changes.last()
            && self.catalog.version < self.version()
        {
            Arc::make_mut(&mut self.catalog).apply_edits(last.clone());
        }
        let (applied, mut edits) = self.catalog.decide(command, Rules::current())?;
        for edit in &edits {
            self.edit_count += 1;
            match edit {
                Edit::AddTopic(topic) => self.edit_count += topic.partitions.len(),
                Edit::RaiseFeatureLevel(level) => self.entry.feature_level = *level,
                _ => {}
            }
        }
        if !edits.is_empty() {
            edits.extend(self.new_writer.take().map(Edit::ChangeWriter));
            self.entry.changes.push(edits);
        }
        Ok(applied)
    }

    /// The catalog's version after the commands so far.
    pub fn version(&self) -> u64 {
        self.entry.version + self.entry.changes.len() as u64
    }

    pub fn is_full(&self) -> bool {
        self.edit_count >= EDITS_MAX
    }

    pub fn into_entry(self) -> Vec<u8> {
        pack(&self.entry)
    }
}

impl Catalog {
    /// Reads a checkpoint or a snapshot, on a node that supports levels up to `supported`.
    pub fn decode(stored: &[u8], supported: FeatureLevel) -> Result<Catalog, ReadError> {
        unpack::<Header>(stored)?.check(supported)?;
        Ok(unpack(stored)?)
    }

    /// Gives false for an entry that was decided on an earlier version, and so changes nothing.
    pub fn apply_entry(
        &mut self,
        entry: &[u8],
        supported: FeatureLevel,
    ) -> Result<bool, ReadError> {
        let Ok(header) = unpack::<Header>(entry) else {
            self.replay_first_release(&unpack(entry)?);
            return Ok(true);
        };
        if header.version < self.version {
            return Ok(false);
        }
        if header.version > self.version {
            return Err(ReadError::Gap { decided_on: header.version, version: self.version });
        }
        header.check(supported)?;
        let Entry { changes, .. } = unpack(entry)?;
        changes.into_iter().for_each(|edits| self.apply_edits(edits));
        Ok(true)
    }
}
