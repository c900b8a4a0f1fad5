//! The one check: may this principal perform this operation on this resource?

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use esker_access::Operation::{Alter, AlterConfigs, Create, Delete};
use esker_access::{Acls, CLUSTER, Operation, ResourceType};
use esker_cluster::{ApiError, TopicRef};
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use tokio::time::Instant;

use crate::audit::AuditEvent;
use crate::principal::Principal;
use crate::security::Security;

/// What is being asked, for the audit log.
#[derive(Clone, Copy)]
pub enum Subject {
    Api(ApiKey),
    Named(&'static str),
}

/// Authorizes a principal against the ACLs as they were when the authorizer was made.
#[derive(Clone)]
pub struct Authorizer {
    pub(crate) security: Arc<Security>,
    pub principal: Arc<Principal>,
    subject: Subject,
    acls: Arc<Acls>,
    /// The principal's user has been removed, so nothing is allowed.
    is_closed: bool,
}

impl Authorizer {
    pub fn new(security: Arc<Security>, principal: Arc<Principal>, subject: Subject) -> Authorizer {
        let acls = security.cluster.catalog().access.acls.clone();
        Authorizer { security, principal, subject, acls, is_closed: false }
    }

    /// Returns a new authorizer if the ACLs have changed or the user has been removed since this
    /// one was made. A request that has waited must pass the new one too before it hands out
    /// records.
    pub fn changed(&self) -> Option<Authorizer> {
        if !self.security.controls_access {
            return None;
        }
        let acls = self.security.cluster.catalog().access.acls.clone();
        let is_closed = self.security.is_removed(&self.principal);
        (is_closed || !Arc::ptr_eq(&acls, &self.acls)).then(|| Authorizer {
            acls,
            is_closed,
            ..self.clone()
        })
    }

    /// Shortens a wait for records, so that it ends with the principal's session or token.
    pub fn limit_wait(&self, wait: Duration) -> Duration {
        self.principal.expires.map_or(wait, |expires| wait.min(expires - Instant::now()))
    }

    /// Checks a right without recording a denial. Listings use this to leave entries out.
    pub fn allows(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        let Principal { actor, is_restricted, .. } = &*self.principal;
        !self.is_closed && (!is_restricted || self.acls.allows(actor, operation, kind, name))
    }

    /// Runs `check` on a topic's name. An unknown id is refused here, since it may be known by the
    /// time that the handler looks.
    pub fn by_name_or_id(
        &self,
        named: TopicRef,
        check: impl Fn(&str) -> Result<(), ResponseError>,
    ) -> Result<(), ResponseError> {
        let cluster = &self.security.cluster;
        match named {
            TopicRef::Name(name) => check(name),
            TopicRef::Id(_) => check(&cluster.topic(&cluster.catalog(), named)?.name),
        }
    }

    pub fn allows_some(&self, operation: Operation, kind: ResourceType) -> bool {
        let Principal { actor, is_restricted, .. } = &*self.principal;
        !self.is_closed && (!is_restricted || self.acls.allows_some(actor, operation, kind))
    }

    pub fn demand(
        &self,
        operation: Operation,
        kind: ResourceType,
        name: &str,
    ) -> Result<(), ResponseError> {
        let audit = |event| {
            let detail = format_args!("{}: {operation} {kind} {name:.255}", self.subject);
            self.security.audit.record(event, &self.principal.actor, detail);
        };
        if self.allows(operation, kind, name) {
            match operation {
                Create | Alter | AlterConfigs => audit(AuditEvent::Permit),
                Delete => audit(AuditEvent::Deletion),
                _ => {}
            }
            return Ok(());
        }
        audit(AuditEvent::Denial);
        self.security.denials.inc();
        Err(match kind {
            ResourceType::Topic => ResponseError::TopicAuthorizationFailed,
            ResourceType::Group => ResponseError::GroupAuthorizationFailed,
            ResourceType::TransactionalId => ResponseError::TransactionalIdAuthorizationFailed,
            _ => ResponseError::ClusterAuthorizationFailed,
        })
    }

    /// Like [`Authorizer::demand`], but the error has a message.
    pub fn require(
        &self,
        operation: Operation,
        kind: ResourceType,
        name: &str,
    ) -> Result<(), ApiError> {
        self.demand(operation, kind, name).map_err(|error| {
            ApiError::new(
                error,
                format!("{} may not {operation} {kind} {name}.", self.principal.actor.principal),
            )
        })
    }

    pub fn topic(&self, operation: Operation, name: &str) -> Result<(), ResponseError> {
        self.demand(operation, ResourceType::Topic, name)
    }

    /// Checks an operation on a topic that a right to the cluster also allows.
    pub fn any_topic(&self, operation: Operation, name: &str) -> Result<(), ResponseError> {
        match self.allows(operation, ResourceType::Cluster, CLUSTER) {
            true => self.cluster(operation),
            false => self.topic(operation, name),
        }
    }

    pub fn group(&self, operation: Operation, name: &str) -> Result<(), ResponseError> {
        self.demand(operation, ResourceType::Group, name)
    }

    pub fn transaction(&self, operation: Operation, id: &str) -> Result<(), ResponseError> {
        self.demand(operation, ResourceType::TransactionalId, id)
    }

    pub fn cluster(&self, operation: Operation) -> Result<(), ResponseError> {
        self.demand(operation, ResourceType::Cluster, CLUSTER)
    }

    pub fn shows(&self, kind: ResourceType, name: &str) -> bool {
        self.allows(Operation::Describe, kind, name)
    }

    /// Returns a topic's number of partitions. The caller must have a right to the topic.
    pub fn width(&self, topic: &str) -> Result<usize, ApiError> {
        self.partition(topic, 0)?;
        Ok(self
            .security
            .cluster
            .catalog()
            .topics
            .by_name(topic)
            .map_or(1, |topic| topic.partitions.len()))
    }

    /// Looks a partition up. The caller must have a right to its topic.
    pub fn partition(&self, name: &str, index: i32) -> Result<PartitionId, ApiError> {
        let missing =
            |what| ApiError::new(ResponseError::ResourceNotFound, format!("There is no {what}."));
        let catalog = self.security.cluster.catalog();
        let topic =
            catalog.topics.by_name(name).ok_or_else(|| missing(format!("topic {name:.255}")))?;
        topic.partition(index).ok_or_else(|| missing(format!("partition {index} in {name}")))?;
        Ok(PartitionId { topic: topic.id, index })
    }

    pub fn readable(&self, topic: &str, index: i32) -> Result<PartitionId, ApiError> {
        self.require(Operation::Read, ResourceType::Topic, topic)?;
        self.partition(topic, index)
    }

    /// If a response has a set of authorized operations, cuts it down to those that the principal
    /// may perform.
    pub fn narrow(&self, operations: &mut i32, kind: ResourceType, name: &str) {
        if *operations != i32::MIN {
            let allowed = kind.operations().iter().filter(|it| self.allows(**it, kind, name));
            *operations = allowed.map(|operation| 1 << *operation as i32).sum();
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Subject::Api(key) => write!(formatter, "{key:?}"),
            Subject::Named(name) => formatter.write_str(name),
        }
    }
}
