//! Opening the catalog's log: at a start, and again after its disk has failed it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_log::Journal;
use esker_metadata::catalog::{Catalog, WriterId};
use esker_replication::{DamagedReplica, InitialState, Replica, TargetMembership, Transport};
use esker_segment::Damage;
use esker_types::envelope::pack;
use esker_types::{Offset, RaftGroup, Term};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::catalog_group::machine::{CatalogMachine, LevelCheck};
use crate::catalog_group::proposer::Proposer;
use crate::catalog_group::replica::{CatalogGroup, command_log};
use crate::config::ClusterConfig;
use crate::damage::DamageTracker;
use crate::error::NodeError;
use crate::identity::ClusterMembership;
use crate::seeds::{Waiting, probe};

const GROUP: RaftGroup = RaftGroup::Catalog;
/// A replica that has stopped, or would not open, is tried again after this long.
pub const REOPEN_DELAY: Duration = Duration::from_secs(5);
const RECOVERY_INTERVAL: Duration = Duration::from_millis(250);

struct Opener<'a> {
    transport: &'a Arc<Transport>,
    journal: &'a Arc<Journal>,
    damage_tracker: &'a DamageTracker,
    shown: &'a watch::Sender<Arc<Catalog>>,
    level: &'a Arc<LevelCheck>,
}

impl Opener<'_> {
    async fn open(
        &self,
        initial_state: InitialState,
    ) -> io::Result<(Arc<Replica>, Arc<CatalogMachine>)> {
        let Opener { transport, journal, .. } = self;
        let state = Arc::new(CatalogMachine::new(self.shown.clone(), self.level.clone()));
        let machine = state.clone();
        let target = TargetMembership::default();
        let replica =
            Replica::open(transport, journal, GROUP, machine, command_log(), target, initial_state);
        Ok((replica.await?, state))
    }

    /// Damage that can't be repaired yet is an error of the kind `WouldBlock`.
    async fn open_or_recover(
        &self,
        initial_state: InitialState,
    ) -> io::Result<(Arc<Replica>, Arc<CatalogMachine>)> {
        let damage = match self.open(initial_state).await {
            Err(error) if Damage::within(&error).is_some() => error,
            opened => return opened,
        };
        let recovered = recover_catalog_log(self.transport, self.journal).await;
        // If the node can't start, the caller reports the damage, so it is not logged here too.
        if recovered.is_ok() || self.shown.borrow().version > 0 {
            self.damage_tracker.note_damage(GROUP, &damage);
        }
        recovered.map_err(|why| {
            io::Error::new(io::ErrorKind::WouldBlock, format!("{damage}, and {why}"))
        })?;
        self.open(InitialState::default()).await
    }
}

impl CatalogGroup {
    /// A founder's log begins with `first`, or else empty. A damaged log waits for its peers.
    pub async fn open(
        config: &ClusterConfig,
        transport: &Arc<Transport>,
        journal: &Arc<Journal>,
        damage_tracker: &DamageTracker,
        membership: ClusterMembership,
        first: Option<Catalog>,
        writer: WriterId,
    ) -> Result<CatalogGroup, NodeError> {
        let initial_state = InitialState {
            voters: Vec::from_iter(membership.is_founder.then_some(transport.me())),
            origin: first.map(|catalog| (Term(1), Offset(0), pack(&catalog).into())),
        };
        let (shown, mut waiting) = (watch::Sender::default(), Waiting::new());
        let level = Arc::new(LevelCheck::new(config.node_id, config.feature_level_max));
        let opener = Opener { transport, journal, damage_tracker, shown: &shown, level: &level };
        let (replica, state) = loop {
            let opened = opener.open_or_recover(initial_state.clone()).await;
            level.check()?;
            match opened {
                Ok(opened) => break opened,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Err(NodeError(format!("can't open the catalog: {error}")));
                }
                Err(error) if !config.takes_peers => {
                    return Err(NodeError(format!(
                        "can't open the catalog: {error}: put the files back, or rebuild the node \
                         with `esker restore`"
                    )));
                }
                Err(error) => waiting.pause(&format!("can't open the catalog yet: {error}")).await,
            }
            // The catalog names the peers. Without it, they are known once they dial this node.
            probe(config, transport).await;
            sleep(RECOVERY_INTERVAL).await;
        };
        let open = Arc::new(RwLock::new((replica, state)));
        let proposer = Proposer::start(open.clone(), writer);
        let is_current = watch::Sender::new(false);
        Ok(CatalogGroup { open, proposer, level, shown, is_current })
    }

    /// Waits until a log that was damaged has all that it had before. An older catalog than this
    /// node has acted on would name replicas that it has removed.
    pub(crate) async fn await_repair(
        &self,
        config: &ClusterConfig,
        transport: &Transport,
    ) -> Result<(), NodeError> {
        let (replica, mut waiting) = (self.replica(), Waiting::new());
        while replica.is_recovering() && !replica.has_stopped() {
            probe(config, transport).await;
            waiting.pause("waiting for the catalog's leader to repair this node's copy").await;
        }
        self.level.check()?;
        if replica.is_recovering() {
            let directory = config.data_directory.display();
            return Err(NodeError(format!(
                "can't repair the catalog: check the disk of {directory}"
            )));
        }
        Ok(())
    }
}

/// Opens the catalog's replica again whenever it stops. Meanwhile the node goes on with the catalog
/// that it has. Returns only if this node does not support the cluster's feature level.
pub async fn keep_open(
    group: &CatalogGroup,
    transport: &Arc<Transport>,
    journal: &Arc<Journal>,
    damage_tracker: &DamageTracker,
) -> NodeError {
    let opener =
        Opener { transport, journal, damage_tracker, shown: &group.shown, level: &group.level };
    let mut last_logged = None;
    loop {
        sleep(REOPEN_DELAY).await;
        if let Err(error) = group.level.check() {
            return error;
        }
        let old = group.replica();
        if !old.has_stopped() {
            continue;
        }
        old.close(false).await.ok();
        match opener.open_or_recover(InitialState::default()).await.map_err(|it| it.to_string()) {
            Ok(opened) => {
                *group.open.write() = opened;
                last_logged = None;
                group.replica().set_target_membership(group.target_membership(&group.catalog()));
            }
            Err(error) if last_logged.as_ref() == Some(&error) => {}
            Err(error) => {
                tracing::error!(log = %GROUP, "a replica is offline: {}", last_logged.insert(error))
            }
        }
    }
}

/// Makes a damaged log fit to open. The bucket's catalog may be behind the other logs, so it is not
/// used.
async fn recover_catalog_log(transport: &Arc<Transport>, journal: &Arc<Journal>) -> io::Result<()> {
    let damaged = DamagedReplica::open(transport, journal, RaftGroup::Catalog)?;
    if !transport.takes_peers() && damaged.rely_on_watermark()? {
        return Ok(());
    }
    let term = Term(damaged.term().0 + 1);
    match damaged.last_state().await {
        Some((end, state)) => damaged.restart_empty(term, end, state).await,
        None => damaged.rejoin().await,
    }
}
