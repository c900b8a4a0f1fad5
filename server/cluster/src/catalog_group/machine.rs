//! The catalog, as its Raft group's state machine.
//!
//! A replica that is opened again starts from an older catalog than the node has acted on. The
//! replica applies entries to a private copy until it has caught up, so the node never sees a
//! version go back.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use esker_metadata::catalog::{Catalog, FeatureLevel, ReadError};
use esker_replication::{StateMachine, StoppedLog};
use esker_types::NodeId;
use esker_types::envelope::pack;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::error::NodeError;

/// The highest feature level that this node supports, and whether the cluster needs a higher one.
pub struct LevelCheck {
    node: NodeId,
    supported: FeatureLevel,
    needed: OnceLock<FeatureLevel>,
}

impl LevelCheck {
    pub fn new(node: NodeId, supported: FeatureLevel) -> LevelCheck {
        LevelCheck { node, supported, needed: OnceLock::new() }
    }

    /// Fails once the catalog's replica has stopped at a level that this node does not support.
    pub fn check(&self) -> Result<(), NodeError> {
        match self.needed.get() {
            Some(needed) => {
                Err(NodeError(self.supported.unsupported_error(self.node, *needed).message))
            }
            None => Ok(()),
        }
    }

    fn note(&self, error: ReadError) -> io::Error {
        if let ReadError::Unsupported(needed) = error {
            self.needed.get_or_init(|| needed);
        }
        io::Error::other(error)
    }
}

pub struct CatalogMachine {
    shown: watch::Sender<Arc<Catalog>>,
    behind: Mutex<Option<Catalog>>,
    level: Arc<LevelCheck>,
}

impl CatalogMachine {
    pub fn new(shown: watch::Sender<Arc<Catalog>>, level: Arc<LevelCheck>) -> CatalogMachine {
        let behind = (shown.borrow().version > 0).then(Catalog::default);
        CatalogMachine { shown, behind: Mutex::new(behind), level }
    }

    pub fn is_behind(&self) -> bool {
        self.behind.lock().is_some()
    }

    /// The catalog that the next entry applies to.
    pub fn applied(&self) -> Arc<Catalog> {
        self.behind.lock().clone().map_or_else(|| self.shown.borrow().clone(), Arc::new)
    }

    fn catch_up(&self, behind: &mut Option<Catalog>) {
        let version = self.shown.borrow().version;
        if let Some(catalog) = behind.take_if(|catalog| catalog.version >= version) {
            self.shown.send_replace(Arc::new(catalog));
        }
    }
}

/// The catalog at the end of a log whose replica is not running.
pub fn replay_catalog(log: &StoppedLog) -> io::Result<Catalog> {
    // Nothing calls `check`, whose error is the only use of the node's id.
    let level = Arc::new(LevelCheck::new(NodeId::default(), FeatureLevel::LATEST));
    let machine = CatalogMachine::new(watch::Sender::new(Arc::default()), level);
    log.replay(&machine)?;
    Ok(Arc::unwrap_or_clone(machine.applied()))
}

impl StateMachine for CatalogMachine {
    /// Answers whether the entry was decided on this version of the catalog, and so took effect.
    fn apply_command(&self, entry: &[u8]) -> io::Result<Bytes> {
        let mut outcome = Ok(false);
        let mut apply = |catalog: &mut Catalog| {
            let before = catalog.version;
            outcome = catalog.apply_entry(entry, self.level.supported);
            catalog.version != before
        };
        let behind = &mut *self.behind.lock();
        match behind {
            Some(catalog) => apply(catalog),
            None => self.shown.send_if_modified(|catalog| apply(Arc::make_mut(catalog))),
        };
        self.catch_up(behind);
        let took_effect = outcome.map_err(|error| self.level.note(error))?;
        Ok(pack(&took_effect).into())
    }

    fn encode(&self) -> Vec<u8> {
        self.behind.lock().as_ref().map_or_else(|| pack(&**self.shown.borrow()), pack)
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        let catalog = Catalog::decode(state, self.level.supported);
        let behind = &mut *self.behind.lock();
        *behind = Some(catalog.map_err(|error| self.level.note(error))?);
        self.catch_up(behind);
        Ok(())
    }
}
