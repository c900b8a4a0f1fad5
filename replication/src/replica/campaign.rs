//! Decides when a replica without a leader starts an election. It does no I/O: it takes the time
//! and returns a decision.

use std::collections::BTreeSet;
use std::time::Duration;

use esker_host::Backoff;
use esker_host::rig::scaled;
use esker_types::Term;
use tokio::time::Instant;

use crate::ReplicaId;

/// Each voter waits this long for each voter that is ranked before it, so that votes are seldom
/// split.
const RANK_DELAY: Duration = Duration::from_millis(300);
/// The wait is longer in the first term, because the members open their logs at different times,
/// and no client is waiting yet.
const FIRST_RANK_DELAY: Duration = Duration::from_secs(2);
/// A new term means that an election is under way. The winner has this long to claim the Raft
/// group.
const ELECTION_WAIT: Duration = Duration::from_secs(1);
/// A refused pre-vote is cheap, and usually means that the others have not yet noticed that the
/// leader is gone.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
/// Turns begin this long after the voters' last backlog. That lets the first voter retry a campaign
/// that found the others' logs not yet open.
const BACKLOG_WAIT: Duration = Duration::from_millis(1500);
/// A backlog delays the turns by no more than this, since the first voter may never campaign.
const BACKLOG_WAIT_MAX: Duration = Duration::from_secs(30);
/// A round of pre-votes that has no result by then is repeated. Raft drops a round silently if the
/// old leader's last append arrives meanwhile.
const PRE_VOTE_TIME_MAX: Duration = Duration::from_millis(200);
const PRE_VOTE_TIME_MAX_WITH_BACKLOG: Duration = Duration::from_secs(1);
/// Votes wait for syncs, and a new term would only put more syncs behind those.
const VOTE_TIME_MAX: Duration = Duration::from_secs(5);

/// The refused votes and pre-votes since the Raft group last had a leader.
#[derive(Default)]
pub struct Refusals {
    /// The voters that have refused this replica's latest attempt.
    pub received_from: BTreeSet<ReplicaId>,
    /// Another voter has had its turn, and may be unable to win.
    pub has_refused_shorter_log: bool,
}

/// What a replica without a leader knows.
#[derive(Clone, Copy)]
pub struct Situation {
    pub term: Term,
    pub has_voted_for_itself: bool,
    /// So many voters have refused the latest attempt that it can't succeed.
    pub is_refused: bool,
    /// How many voters have their turn before this one.
    pub rank: u32,
    /// When a backlog last kept a better candidate from its campaign, as far as is known.
    pub backlog_at: Option<Instant>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Decision {
    WaitUntil(Instant),
    /// Ask for pre-votes as soon as the node has a slot, and then call [`Campaign::begin`].
    Due,
    /// An attempt is under way, and is given up at this time.
    RunningUntil(Instant),
}

pub struct Campaign {
    term: Term,
    /// When `term` was first seen, unless it was found on disk.
    term_since: Option<Instant>,
    leaderless_since: Option<Instant>,
    running_until: Option<Instant>,
    retry: Option<(Instant, Backoff)>,
}

impl Campaign {
    pub fn new(term: Term) -> Campaign {
        Campaign {
            term,
            term_since: None,
            leaderless_since: None,
            running_until: None,
            retry: None,
        }
    }

    /// The Raft group has a leader in `term`, or can't have one now.
    pub fn reset(&mut self, term: Term) {
        *self = Campaign::new(term);
    }

    pub fn decide(&mut self, now: Instant, situation: Situation) -> Decision {
        if situation.term != self.term {
            self.term = situation.term;
            self.term_since = Some(now);
            self.running_until = situation.has_voted_for_itself.then(|| now + VOTE_TIME_MAX);
            self.retry = None;
        }
        let turn = self.turn(now, situation);
        let due = self.retry.map_or(turn, |(retry_at, _)| retry_at);
        match self.running_until {
            Some(until) if now < until && !situation.is_refused => Decision::RunningUntil(until),
            // Even if the next attempt is due, it must wait for a slot behind the other campaigns.
            Some(_) => {
                self.running_until = None;
                Decision::WaitUntil(due)
            }
            None if now < due => Decision::WaitUntil(due),
            None => Decision::Due,
        }
    }

    /// Notes that pre-votes are asked for now. Returns when to decide again.
    pub fn begin(&mut self, now: Instant, has_backlog: bool) -> Instant {
        let mut backoff = self.retry.map_or(BACKOFF, |(_, backoff)| backoff);
        let retry_at = now + backoff.next_delay();
        self.retry = Some((retry_at, backoff));
        let time_max = if has_backlog { PRE_VOTE_TIME_MAX_WITH_BACKLOG } else { PRE_VOTE_TIME_MAX };
        *self.running_until.insert(now + time_max)
    }

    fn turn(&mut self, now: Instant, situation: Situation) -> Instant {
        let leaderless_since = *self.leaderless_since.get_or_insert(now);
        let mut open = self.term_since.map_or(leaderless_since, |since| since + ELECTION_WAIT);
        if let Some(backlog_at) = situation.backlog_at {
            let latest = leaderless_since + scaled(BACKLOG_WAIT_MAX, 2 * BACKLOG_WAIT);
            open = open.max(latest.min(backlog_at + BACKLOG_WAIT));
        }
        open + if self.term == Term(0) { FIRST_RANK_DELAY } else { RANK_DELAY } * situation.rank
    }
}

#[cfg(test)]
mod tests {
    use super::Decision::{Due, RunningUntil, WaitUntil};
    use super::*;

    const FIRST: Situation = Situation {
        term: Term(4),
        has_voted_for_itself: false,
        is_refused: false,
        rank: 0,
        backlog_at: None,
    };
    const SECOND: Situation = Situation { rank: 1, ..FIRST };

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |ms| start + Duration::from_millis(ms)
    }

    #[test]
    fn the_second_voter_waits_its_turn_and_yields_to_a_new_term() {
        let (at, mut campaign) = (clock(), Campaign::new(Term(4)));
        assert_eq!(campaign.decide(at(0), SECOND), WaitUntil(at(300)));
        let refused = Situation { is_refused: true, ..SECOND };
        for (ms, retry_ms) in [(300, 310), (310, 330)] {
            assert_eq!(campaign.decide(at(ms), refused), Due);
            campaign.begin(at(ms), false);
            assert_eq!(campaign.decide(at(ms + 1), refused), WaitUntil(at(retry_ms)));
        }
        let later = Situation { term: Term(5), ..SECOND };
        assert_eq!(campaign.decide(at(320), later), WaitUntil(at(1620)));
        campaign.reset(Term(5));
        assert_eq!(campaign.decide(at(400), Situation { rank: 0, ..later }), Due);
    }

    #[test]
    fn a_slow_election_is_not_repeated_until_it_is_refused() {
        let (at, mut campaign) = (clock(), Campaign::new(Term(4)));
        assert_eq!(campaign.decide(at(0), FIRST), Due);
        // The time counts from when the campaign has a slot.
        assert_eq!(campaign.decide(at(9000), FIRST), Due);
        assert_eq!(campaign.begin(at(9000), true), at(10_000));
        assert_eq!(campaign.decide(at(9500), FIRST), RunningUntil(at(10_000)));

        let candidate = Situation { term: Term(5), has_voted_for_itself: true, ..FIRST };
        assert_eq!(campaign.decide(at(10_000), candidate), RunningUntil(at(15_000)));
        assert_eq!(campaign.decide(at(13_000), candidate), RunningUntil(at(15_000)));
        let refused = Situation { is_refused: true, ..candidate };
        assert_eq!(campaign.decide(at(13_500), refused), WaitUntil(at(11_000)));
        assert_eq!(campaign.decide(at(13_500), refused), Due);
    }

    #[test]
    fn turns_count_from_the_end_of_a_backlog_but_not_for_ever() {
        let (at, mut campaign) = (clock(), Campaign::new(Term(4)));
        let behind = |ms| Situation { backlog_at: Some(at(ms)), ..SECOND };
        assert_eq!(campaign.decide(at(0), behind(0)), WaitUntil(at(1800)));
        assert_eq!(campaign.decide(at(8000), behind(7900)), WaitUntil(at(9700)));
        assert_eq!(campaign.decide(at(9700), behind(7900)), Due);
        assert_eq!(campaign.decide(at(30_000), behind(30_000)), WaitUntil(at(30_300)));
        assert_eq!(campaign.decide(at(30_300), behind(30_300)), Due);
    }
}
