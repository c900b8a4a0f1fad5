//! Names chosen by regular expression. A pattern becomes a DFA of bounded size, so matching costs
//! the length of a name whatever the pattern is.

use std::error::Error;

use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;
use regex_automata::{Anchored, Input, MatchKind};

const SOURCE_BYTES_MAX: usize = 4096;
const AUTOMATON_BYTES_MAX: Option<usize> = Some(1 << 20);

pub struct Pattern(dense::DFA<Vec<u32>>);

impl Pattern {
    /// The error is for the client to show.
    pub fn new(source: &str) -> Result<Self, String> {
        if source.len() > SOURCE_BYTES_MAX {
            return Err(format!("The pattern is longer than {SOURCE_BYTES_MAX} bytes."));
        }
        let config = dense::Config::new()
            .start_kind(StartKind::Anchored)
            .match_kind(MatchKind::All)
            .dfa_size_limit(AUTOMATON_BYTES_MAX)
            .determinize_size_limit(AUTOMATON_BYTES_MAX);
        let built = dense::Builder::new()
            .configure(config)
            // Topic names are ASCII.
            .syntax(syntax::Config::new().unicode(false).utf8(false))
            .thompson(thompson::Config::new().utf8(false).nfa_size_limit(AUTOMATON_BYTES_MAX))
            .build(source);
        built.map(Self).map_err(|error| {
            let causes = std::iter::successors(Some::<&dyn Error>(&error), |it| (*it).source());
            format!("The pattern can't be used: {}", causes.last().unwrap_or(&error))
        })
    }

    pub fn size_bytes(&self) -> usize {
        self.0.memory_usage()
    }

    /// The whole name must match, as in Kafka.
    pub fn matches(&self, name: &str) -> bool {
        let longest = self.0.try_search_fwd(&Input::new(name).anchored(Anchored::Yes));
        matches!(longest, Ok(Some(end)) if end.offset() == name.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        for (source, name, matches) in [
            ("orders", "orders", true),
            ("orders", "orders-eu", false),
            ("orders", "old-orders", false),
            ("a|ab", "ab", true),
            (r"(^orders-\d+$)|(^x)", "orders-12", true),
            ("(?i)ORDERS.*?", "orders-eu", true),
        ] {
            assert_eq!(Pattern::new(source).unwrap().matches(name), matches, "{source} {name}");
        }
    }

    #[test]
    fn a_bad_pattern_is_told_why() {
        for (source, cause) in [
            ("(orders", "unclosed group"),
            ("(?!orders).*", "look-around"),
            (".*a.{30}", "exceeded"),
            ("((a{1000}){1000}){1000}", "exceeded"),
            (&"a".repeat(4097), "longer than 4096"),
        ] {
            let message = Pattern::new(source).err().unwrap();
            assert!(message.contains(cause), "{message}");
        }
    }
}
