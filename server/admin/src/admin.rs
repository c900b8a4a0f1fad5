//! The parts of a node that an operator's commands act on.

use std::sync::Arc;

use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_monitor::Monitor;
use esker_partition::Partitions;
use esker_security::Security;

pub struct Admin {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) archive: Option<Arc<Archive>>,
    pub(crate) partitions: Arc<Partitions>,
    pub(crate) coordinators: Arc<Coordinators>,
    pub(crate) security: Arc<Security>,
    pub(crate) monitor: Arc<Monitor>,
}

impl Admin {
    pub fn new(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        partitions: Arc<Partitions>,
        coordinators: Arc<Coordinators>,
        security: Arc<Security>,
        monitor: Arc<Monitor>,
    ) -> Arc<Admin> {
        Arc::new(Admin { cluster, archive, partitions, coordinators, security, monitor })
    }
}
