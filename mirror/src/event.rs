//! What the mirror tells its caller.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

pub type Listener = Box<dyn Fn(Event)>;

pub enum Event {
    /// A sentence for the operator. A run gives no sentence twice.
    Notice(String),
    /// Given only when it has changed.
    Status(Status),
    /// A cut-over has compared this many more records.
    Compared(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub topics: usize,
    pub groups: usize,
    pub copied_bytes: u64,
    /// The offsets that are yet to be copied.
    pub lag: i64,
}

/// What a cut-over has done.
pub struct Summary {
    pub topics: usize,
    pub groups: usize,
    pub compared_records: u64,
}

pub struct Reporter {
    listener: Listener,
    notices: RefCell<BTreeSet<String>>,
    status: Cell<Option<Status>>,
}

impl Reporter {
    pub fn new(listener: Listener) -> Reporter {
        Reporter { listener, notices: RefCell::default(), status: Cell::default() }
    }

    pub fn notice(&self, sentence: String) {
        if self.notices.borrow_mut().insert(sentence.clone()) {
            (self.listener)(Event::Notice(sentence));
        }
    }

    pub fn status(&self, status: Status) {
        if self.status.replace(Some(status)) != Some(status) {
            (self.listener)(Event::Status(status));
        }
    }

    pub fn compared(&self, records: u64) {
        (self.listener)(Event::Compared(records));
    }
}
