//! The parts of a node that an operator's commands act on.

use std::sync::Arc;

use esker_archive::Archive;
use esker_cluster::Cluster;
use esker_coordination::Coordinators;
use esker_monitor::Monitor;
use esker_partition::Partitions;
use esker_replicas::Replicas;
use esker_security::Security;
use esker_tails::Tails;

pub struct Admin {
    pub cluster: Arc<Cluster>,
    pub archive: Option<Arc<Archive>>,
    pub partitions: Arc<Partitions>,
    pub coordinators: Arc<Coordinators>,
    pub replicas: Arc<Replicas>,
    pub tails: Arc<Tails>,
    pub security: Arc<Security>,
    pub monitor: Arc<Monitor>,
}
