//! Decides when a replica without a leader starts an election. It does no I/O: it takes the time
//! and returns a decision.

use std::time::Duration;

use esker_host::Backoff;
use esker_types::Term;
use tokio::time::Instant;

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

pub struct Campaign {
    term: Term,
    /// When `term` was first seen, unless it was found on disk.
    term_since: Option<Instant>,
    leaderless_since: Option<Instant>,
    retry: Option<(Instant, Backoff)>,
}

impl Campaign {
    pub fn new(term: Term) -> Campaign {
        Campaign { term, term_since: None, leaderless_since: None, retry: None }
    }

    /// The Raft group has a leader in `term`, or can't have one now.
    pub fn reset(&mut self, term: Term) {
        *self = Campaign::new(term);
    }

    /// Returns whether to ask for pre-votes now, and when to decide again.
    pub fn decide(&mut self, now: Instant, term: Term, rank: u32) -> (bool, Instant) {
        if term != self.term {
            self.term = term;
            self.term_since = Some(now);
            self.retry = None;
        }
        let leaderless_since = *self.leaderless_since.get_or_insert(now);
        let open = self.term_since.map_or(leaderless_since, |since| since + ELECTION_WAIT);
        let turn = open + if term == Term(0) { FIRST_RANK_DELAY } else { RANK_DELAY } * rank;
        let (due, mut backoff) = self.retry.unwrap_or((turn, BACKOFF));
        if now < due {
            return (false, due);
        }
        let retry_at = now + backoff.next_delay();
        self.retry = Some((retry_at, backoff));
        (true, retry_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_voter_waits_its_turn_and_yields_to_a_new_term() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut campaign = Campaign::new(Term(4));
        assert_eq!(campaign.decide(at(0), Term(4), 1), (false, at(300)));
        assert_eq!(campaign.decide(at(300), Term(4), 1), (true, at(310)));
        assert_eq!(campaign.decide(at(310), Term(4), 1), (true, at(330)));
        assert_eq!(campaign.decide(at(320), Term(5), 1), (false, at(1620)));
        campaign.reset(Term(5));
        assert_eq!(campaign.decide(at(400), Term(5), 0), (true, at(410)));
    }
}
