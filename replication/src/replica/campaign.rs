//! When a replica without a leader tries for the job. It takes the time and returns a decision.

use std::time::Duration;

use esker_segment::Term;
use tokio::time::Instant;

/// Each voter lets those ranked before it try first, so that votes are seldom split.
const TURN: Duration = Duration::from_millis(300);
/// The members of a new group open their logs at different times, and nobody waits on it yet.
const FIRST_TURN: Duration = Duration::from_secs(2);
/// A new term means that somebody is being elected, and is given this long to claim the group.
const ELECTION: Duration = Duration::from_secs(1);
/// A refused pre-vote costs little, and mostly means that the others have yet to miss the leader.
const RETRY_MIN: Duration = Duration::from_millis(10);
const RETRY_MAX: Duration = Duration::from_secs(1);

pub struct Campaign {
    term: Term,
    /// When `term` was first seen, unless it was found on disk.
    term_since: Option<Instant>,
    leaderless_since: Option<Instant>,
    retry: Option<(Instant, Duration)>,
}

impl Campaign {
    pub fn new(term: Term) -> Campaign {
        Campaign { term, term_since: None, leaderless_since: None, retry: None }
    }

    /// The group has a leader in `term`, or can't have one now.
    pub fn rest(&mut self, term: Term) {
        *self = Campaign::new(term);
    }

    /// Returns whether to ask for pre-votes now, and when to decide again.
    pub fn decide(&mut self, now: Instant, term: Term, rank: u32) -> (bool, Instant) {
        if term != self.term {
            (self.term, self.term_since, self.retry) = (term, Some(now), None);
        }
        let leaderless_since = *self.leaderless_since.get_or_insert(now);
        let open = self.term_since.map_or(leaderless_since, |since| since + ELECTION);
        let turn = open + if term == Term(0) { FIRST_TURN } else { TURN } * rank;
        let (due, pause) = self.retry.unwrap_or((turn, RETRY_MIN));
        if now < due {
            return (false, due);
        }
        self.retry = Some((now + pause, (pause * 2).min(RETRY_MAX)));
        (true, now + pause)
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
        campaign.rest(Term(5));
        assert_eq!(campaign.decide(at(400), Term(5), 0), (true, at(410)));
    }
}
