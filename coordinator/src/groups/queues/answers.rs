//! The answers that a shard remembers, so that a request which is sent again acts only once.
//!
//! An answer is stored in the same Raft entry as the edits of its request, so the next leader knows
//! either both or neither. Pulls are not here: a lease names the pull that it was given to.
//!
//! Answers are kept in two generations. A new generation begins after [`GENERATION_MS`], or when the
//! present one is full, and the oldest is then forgotten. So no time is stored, and no wall clock is read.

use std::collections::BTreeMap;

use esker_host::rig::planted;
use serde::{Deserialize, Serialize};

use super::Queues;
use super::ask::{Answer, Once, Redriven, RequestId, Settled, Source};
use crate::groups::{Change, Ledger, Turn};

const GENERATION_MS: u64 = 600_000;

/// The answers to the requests of one [`Source`].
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

impl StoredAnswer {
    /// `None` for the answers to requests that only read.
    fn of(answer: &Answer) -> Option<StoredAnswer> {
        match answer {
            Answer::Done => Some(StoredAnswer::Done),
            Answer::Settled(outcomes) => {
                let runs = outcomes.chunk_by(Settled::eq).map(|run| (run[0], run.len()));
                Some(StoredAnswer::Settled(runs.collect()))
            }
            Answer::Redriven(counts) => Some(StoredAnswer::Redriven(*counts)),
            _ => None,
        }
    }

    fn answer(&self) -> Answer {
        match self {
            StoredAnswer::Done => Answer::Done,
            StoredAnswer::Settled(runs) => {
                let outcomes = runs.iter().flat_map(|&(it, count)| std::iter::repeat_n(it, count));
                Answer::Settled(outcomes.collect())
            }
            StoredAnswer::Redriven(counts) => Answer::Redriven(*counts),
        }
    }

    fn size(&self) -> usize {
        if let StoredAnswer::Settled(runs) = self { runs.len().max(1) } else { 1 }
    }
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

    pub fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.older.is_empty()
    }
}

/// The answer that the request has had before, if any.
pub(super) fn recall(ledger: &Ledger, once: Once) -> Option<Answer> {
    if planted("queue-retry-acts-twice") {
        return None;
    }
    let answers = ledger.queue_answers.get(&once.source)?;
    let stored = answers.recent.get(&once.request).or_else(|| answers.older.get(&once.request));
    stored.map(StoredAnswer::answer)
}

/// A new leader does not know how old the answers are, so it gives them a whole generation.
pub(super) fn first_rotations(ledger: &Ledger, now_ms: u64) -> BTreeMap<Source, u64> {
    ledger.queue_answers.keys().map(|source| (*source, now_ms + GENERATION_MS)).collect()
}

impl Queues {
    pub(super) fn remember(&mut self, turn: &mut Turn, once: Once, answer: &Answer) {
        let Once { request, source } = once;
        let Some(answer) = StoredAnswer::of(answer) else { return };
        let size = turn.ledger.queue_answers.get(&source).map_or(0, |it| it.recent_size);
        if size >= turn.limits.shard_queue_answers_max {
            self.rotate_answers(turn, source);
        }
        turn.record(Change::RememberAnswer { source, request, answer });
        self.rotations.entry(source).or_insert(turn.after(GENERATION_MS));
    }

    pub(super) fn expire_answers(&mut self, turn: &mut Turn) {
        let due = self.rotations.iter().filter(|(_, at_ms)| **at_ms <= turn.now.monotonic_ms);
        for source in Vec::from_iter(due.map(|(source, _)| *source)) {
            self.rotate_answers(turn, source);
        }
    }

    fn rotate_answers(&mut self, turn: &mut Turn, source: Source) {
        turn.record(Change::RotateAnswers { source });
        if turn.ledger.queue_answers.contains_key(&source) {
            self.rotations.insert(source, turn.after(GENERATION_MS));
        } else {
            self.rotations.remove(&source);
        }
    }
}
