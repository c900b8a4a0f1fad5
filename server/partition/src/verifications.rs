//! What a leader knows, in one term, of each producer's transaction. See `transactions`.

use std::collections::BTreeMap;

use esker_types::Term;

#[derive(Default)]
pub struct Verifications {
    pub(crate) term: Term,
    pub(crate) by_producer: BTreeMap<i64, Verification>,
}

#[derive(Default)]
pub struct Verification {
    /// The epoch and serial that it was last opened for, until that one's marker has committed.
    pub(crate) opened: Option<(i16, u64)>,
    /// The highest serial whose marker has come.
    pub(crate) closed: u64,
    pub(crate) guards: usize,
}

impl Verification {
    pub fn admits(&self, epoch: i16) -> bool {
        self.opened.is_some_and(|(opened, serial)| opened == epoch && serial > self.closed)
    }
}
