//! Opening the catalog's log: at a start, and again after its disk has failed it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::Catalog;
use esker_log::Journal;
use esker_replication::{Founding, Goal, GroupId, Mesh, Replica};
use esker_segment::envelope::pack;
use esker_segment::{Damage, Offset, Term};
use parking_lot::RwLock;
use tokio::sync::watch;
use tokio::time::sleep;

use super::forming::{Waiting, probe};
use super::machine::{LevelCheck, State};
use super::proposer::Proposer;
use super::{Cluster, command_log};
use crate::identity::Membership;
use crate::node::Node;
use crate::repair::{Repairs, revive_catalog};
use crate::replicas::REOPEN_DELAY;
use crate::{Config, Error};

const GROUP: GroupId = GroupId::Catalog;
const REVIVE_INTERVAL: Duration = Duration::from_millis(250);

struct Opener<'a> {
    mesh: &'a Arc<Mesh>,
    journal: &'a Arc<Journal>,
    repairs: &'a Repairs,
    shown: &'a watch::Sender<Arc<Catalog>>,
    level: &'a Arc<LevelCheck>,
}

impl Opener<'_> {
    async fn open(&self, founding: Founding) -> io::Result<(Arc<Replica>, Arc<State>)> {
        let (Opener { mesh, journal, .. }, state) =
            (self, Arc::new(State::new(self.shown.clone(), self.level.clone())));
        let (machine, goal) = (state.clone(), Goal::default());
        let replica = Replica::open(mesh, journal, GROUP, machine, command_log(), goal, founding);
        Ok((replica.await?, state))
    }

    /// Damage that is left is an error of the kind `WouldBlock`.
    async fn open_or_revive(&self, founding: Founding) -> io::Result<(Arc<Replica>, Arc<State>)> {
        let damage = match self.open(founding).await {
            Err(error) if Damage::within(&error).is_some() => error,
            opened => return opened,
        };
        let revived = revive_catalog(self.mesh, self.journal).await;
        // A node that can't start says so once, in its caller's words.
        if revived.is_ok() || self.shown.borrow().version > 0 {
            self.repairs.note_damage(GROUP, &damage);
        }
        revived.map_err(|why| {
            io::Error::new(io::ErrorKind::WouldBlock, format!("{damage}, and {why}"))
        })?;
        self.open(Founding::default()).await
    }
}

impl Cluster {
    /// A founder's log begins with `first`, or else empty. A damaged log waits for its peers.
    pub async fn open(
        config: &Config,
        mesh: &Arc<Mesh>,
        journal: &Arc<Journal>,
        repairs: &Repairs,
        membership: Membership,
        first: Option<Catalog>,
    ) -> Result<Cluster, Error> {
        let founding = Founding {
            voters: Vec::from_iter(membership.is_founder.then_some(mesh.me())),
            origin: first.map(|catalog| (Term(1), Offset(0), pack(&catalog).into())),
        };
        let (shown, mut waiting) = (watch::Sender::default(), Waiting::new());
        let level = Arc::new(LevelCheck::new(config.node_id, config.limits.feature_level_max));
        let opener = Opener { mesh, journal, repairs, shown: &shown, level: &level };
        let (replica, state) = loop {
            let opened = opener.open_or_revive(founding.clone()).await;
            level.check()?;
            match opened {
                Ok(opened) => break opened,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    return Err(Error(format!("can't open the catalog: {error}")));
                }
                Err(error) if config.peer_listen.is_none() => {
                    return Err(Error(format!(
                        "can't open the catalog: {error}: put the files back, or rebuild the node \
                         with `esker restore`"
                    )));
                }
                Err(error) => waiting.pause(&format!("can't open the catalog yet: {error}")).await,
            }
            // The catalog names the peers. Without it, they are known once they dial this node.
            probe(config, mesh).await;
            sleep(REVIVE_INTERVAL).await;
        };
        // An older catalog than this node has acted on would name replicas that it has removed.
        while replica.is_recovering() && !replica.has_stopped() {
            probe(config, mesh).await;
            waiting.pause("waiting for the catalog's leader to repair this node's copy").await;
        }
        level.check()?;
        if replica.is_recovering() {
            let directory = config.data_directory.display();
            return Err(Error(format!("can't repair the catalog: check the disk of {directory}")));
        }
        let open = Arc::new(RwLock::new((replica, state)));
        let (proposer, is_current) = (Proposer::start(open.clone()), watch::Sender::new(false));
        Ok(Cluster { open, proposer, level, mesh: mesh.clone(), shown, is_current })
    }
}

/// Opens the catalog's replica again whenever it stops. Meanwhile the node goes on with the catalog
/// that it has. The node stops if the cluster's feature level is beyond it.
pub async fn keep_open(node: Arc<Node>) {
    let Node { cluster, mesh, journal, repairs, .. } = &*node;
    let opener = Opener { mesh, journal, repairs, shown: &cluster.shown, level: &cluster.level };
    let mut said = None;
    loop {
        sleep(REOPEN_DELAY).await;
        if let Err(error) = cluster.level.check() {
            return node.fail(error);
        }
        let old = cluster.replica();
        if !old.has_stopped() {
            continue;
        }
        old.close(false).await.ok();
        match opener.open_or_revive(Founding::default()).await.map_err(|it| it.to_string()) {
            Ok(opened) => {
                (*cluster.open.write(), said) = (opened, None);
                cluster.replica().set_goal(cluster.goal(&cluster.catalog()));
            }
            Err(error) if said.as_ref() == Some(&error) => {}
            Err(error) => {
                tracing::error!(log = %GROUP, "a replica is offline: {}", said.insert(error))
            }
        }
    }
}
