//! The answers that a shard remembers, so that a request which is sent again acts only once.
//!
//! An answer is stored in the same Raft entry as the edits of its request, so the next leader knows
//! either both or neither. Pulls are not here: a lease names the pull that it was given to.
//!
//! Answers are kept in two generations. A new generation begins after [`GENERATION_MS`], and the
//! oldest is then forgotten. So no time is stored, and no wall clock is read.
//!
//! A second purge or seek would do harm, so operators are refused while their generation is full.
//! A lease can end only once, so a worker's request is safe to repeat, and a full generation of
//! workers' answers ends early.

use std::collections::BTreeMap;

use esker_host::rig::planted;

use super::table::Queues;
use crate::message::queue::{Once, QueueResponse};
use crate::step::Context;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::queue_answers::{Answers, Settled, Source, StoredAnswer};
use esker_coordinator_state::shard::CoordinatorState;

const GENERATION_MS: u64 = 600_000;

/// `None` for the answers to requests that only read.
fn to_stored(answer: &QueueResponse) -> Option<StoredAnswer> {
    match answer {
        QueueResponse::Done => Some(StoredAnswer::Done),
        QueueResponse::Settled(outcomes) => {
            let runs = outcomes.chunk_by(Settled::eq).map(|run| (run[0], run.len()));
            Some(StoredAnswer::Settled(runs.collect()))
        }
        QueueResponse::Redriven(counts) => Some(StoredAnswer::Redriven(*counts)),
        _ => None,
    }
}

fn from_stored(stored: &StoredAnswer) -> QueueResponse {
    match stored {
        StoredAnswer::Done => QueueResponse::Done,
        StoredAnswer::Settled(runs) => {
            let outcomes = runs.iter().flat_map(|&(it, count)| std::iter::repeat_n(it, count));
            QueueResponse::Settled(outcomes.collect())
        }
        StoredAnswer::Redriven(counts) => QueueResponse::Redriven(*counts),
    }
}

impl Queues {
    /// The answer that the request has had before, if any.
    pub(super) fn recall(state: &CoordinatorState, once: Once) -> Option<QueueResponse> {
        if planted("queue-retry-acts-twice") {
            return None;
        }
        let answers = state.queue_answers.get(&once.source)?;
        answers.get(once.request).map(from_stored)
    }

    /// A new leader does not know how old the answers are, so it gives them a whole generation.
    pub(super) fn first_rotations(state: &CoordinatorState, now_ms: u64) -> BTreeMap<Source, u64> {
        state.queue_answers.keys().map(|source| (*source, now_ms + GENERATION_MS)).collect()
    }

    /// Whether the answer can be remembered without forgetting one that must be kept.
    pub(super) fn has_room_for_answer(context: &Context, source: Source) -> bool {
        let size = context.state.queue_answers.get(&source).map_or(0, Answers::recent_size);
        source == Source::Worker || size < context.limits.shard_queue_answers_max
    }

    pub(super) fn remember(&mut self, context: &mut Context, once: Once, answer: &QueueResponse) {
        let Once { request, source } = once;
        let Some(answer) = to_stored(answer) else { return };
        let size = context.state.queue_answers.get(&source).map_or(0, Answers::recent_size);
        if size >= context.limits.shard_queue_answers_max {
            self.rotate_answers(context, source);
        }
        context.record(Change::RememberAnswer { source, request, answer });
        self.rotations.entry(source).or_insert(context.after(GENERATION_MS));
    }

    pub(super) fn expire_answers(&mut self, context: &mut Context) {
        let due = self.rotations.iter().filter(|(_, at_ms)| **at_ms <= context.now.monotonic_ms);
        for source in Vec::from_iter(due.map(|(source, _)| *source)) {
            self.rotate_answers(context, source);
        }
    }

    fn rotate_answers(&mut self, context: &mut Context, source: Source) {
        context.record(Change::RotateAnswers { source });
        if context.state.queue_answers.contains_key(&source) {
            self.rotations.insert(source, context.after(GENERATION_MS));
        } else {
            self.rotations.remove(&source);
        }
    }
}
