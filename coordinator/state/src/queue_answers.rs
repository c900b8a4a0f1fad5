//! The stored answers that let a repeated queue request act only once.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::queue::RequestId;

/// The answers to the requests from one [`Source`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answers {
    recent: BTreeMap<RequestId, StoredAnswer>,
    /// The sum of the sizes of `recent`.
    recent_size: usize,
    older: BTreeMap<RequestId, StoredAnswer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoredAnswer {
    Done,
    /// Each outcome, with the number of consecutive settlements that had it.
    Settled(Vec<(Settled, usize)>),
    Redriven(Redriven),
}

impl Answers {
    pub fn insert(&mut self, request: RequestId, answer: StoredAnswer) {
        self.recent_size += answer.size();
        self.recent.insert(request, answer);
    }

    /// Forgets the older generation, and begins a new one.
    pub fn rotate(&mut self) {
        self.older = std::mem::take(&mut self.recent);
        self.recent_size = 0;
    }

    pub fn get(&self, request: RequestId) -> Option<&StoredAnswer> {
        self.recent.get(&request).or_else(|| self.older.get(&request))
    }

    pub fn recent_size(&self) -> usize {
        self.recent_size
    }

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.older.is_empty()
    }
}

/// The kind of sender. Each has its own table of answers, so that busy workers can't evict the
/// answer to a purge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Source {
    Worker,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Settled {
    Done,
    /// Some offsets were not held, and they are below the lowest unfinished offset.
    Late,
    NotHeld,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Redriven {
    /// The records that were made ready.
    pub redriven: i64,
    pub gone: i64,
    /// How many offsets of the dead-letter topic were read.
    pub read: i64,
}

impl StoredAnswer {
    fn size(&self) -> usize {
        if let StoredAnswer::Settled(runs) = self { runs.len().max(1) } else { 1 }
    }
}
