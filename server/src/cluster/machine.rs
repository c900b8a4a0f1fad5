//! The catalog, as its Raft group's machine.
//!
//! A replica that is opened again starts from an older catalog than the node has acted on. It works
//! on that one out of sight until it has caught up, so the node never sees a version go back.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_coordinator::Refusal;
use esker_coordinator::catalog::{Applied, Catalog};
use esker_replication::Machine;
use esker_segment::envelope::{pack, unpack};
use parking_lot::Mutex;
use tokio::sync::watch;

/// What a command came to, and the catalog's version after it.
pub type Verdict = (Result<Applied, Refusal>, u64);

pub struct State {
    shown: watch::Sender<Arc<Catalog>>,
    behind: Mutex<Option<Catalog>>,
}

impl State {
    pub fn new(shown: watch::Sender<Arc<Catalog>>) -> State {
        let behind = (shown.borrow().version > 0).then(Catalog::default);
        State { shown, behind: Mutex::new(behind) }
    }

    pub fn is_behind(&self) -> bool {
        self.behind.lock().is_some()
    }

    fn catch_up(&self, behind: &mut Option<Catalog>) {
        let version = self.shown.borrow().version;
        if let Some(catalog) = behind.take_if(|catalog| catalog.version >= version) {
            self.shown.send_replace(Arc::new(catalog));
        }
    }
}

impl Machine for State {
    fn apply_command(&self, command: &[u8]) -> io::Result<Bytes> {
        let (command, mut answer) = (unpack(command).map_err(io::Error::other)?, Vec::new());
        let apply = |catalog: &mut Catalog| {
            let before = catalog.version;
            let verdict: Verdict = (catalog.apply(command), catalog.version);
            answer = pack(&verdict);
            catalog.version != before
        };
        let behind = &mut *self.behind.lock();
        match behind {
            Some(catalog) => apply(catalog),
            None => self.shown.send_if_modified(|catalog| apply(Arc::make_mut(catalog))),
        };
        self.catch_up(behind);
        Ok(answer.into())
    }

    fn encode(&self) -> Vec<u8> {
        self.behind.lock().as_ref().map_or_else(|| pack(&**self.shown.borrow()), pack)
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        let behind = &mut *self.behind.lock();
        *behind = Some(unpack(state).map_err(io::Error::other)?);
        self.catch_up(behind);
        Ok(())
    }
}
