//! The catalog, as its Raft group's state machine.
//!
//! A replica that is opened again starts from an older catalog than the node has acted on. The
//! replica applies entries to a private copy until it has caught up, so the node never sees a
//! version go back.

use std::io;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use esker_metadata::catalog::{Catalog, FeatureLevel, ReadError};
use esker_replication::{Encoder, Installer, LargeState, StateMachine, StoppedLog};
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

    fn read(&self, state: &[u8]) -> io::Result<Catalog> {
        Catalog::decode(state, self.level.supported).map_err(|error| self.level.note(error))
    }

    fn install(&self, catalog: Catalog) {
        let behind = &mut *self.behind.lock();
        *behind = Some(catalog);
        self.catch_up(behind);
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
        pack(&*self.applied())
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        self.install(self.read(state)?);
        Ok(())
    }

    fn large_state(self: Arc<Self>) -> Option<Arc<dyn LargeState>> {
        Some(self)
    }
}

impl LargeState for CatalogMachine {
    fn encoder(&self) -> Encoder {
        let catalog = self.applied();
        Box::new(move || pack(&*catalog))
    }

    fn decode(self: Arc<Self>, state: &[u8]) -> io::Result<Installer> {
        let catalog = self.read(state)?;
        Ok(Box::new(move || self.install(catalog)))
    }
}

#[cfg(test)]
mod tests {
    use esker_types::envelope::unpack;

    use super::*;

    #[test]
    fn a_checkpoint_is_encoded_later_from_the_catalog_as_it_was() {
        let shown = watch::Sender::new(Arc::default());
        let level = Arc::new(LevelCheck::new(NodeId(1), FeatureLevel::LATEST));
        let machine = Arc::new(CatalogMachine::new(shown.clone(), level));
        let large = machine.large_state().expect("the catalog's checkpoints are incremental");
        let encode = large.encoder();

        let install = large.decode(&pack(&Catalog { version: 7, ..Catalog::default() })).unwrap();
        assert_eq!(shown.borrow().version, 0);
        install();
        assert_eq!(shown.borrow().version, 7);
        assert_eq!(unpack::<Catalog>(&encode()), Ok(Catalog::default()));
    }
}
