//! The one check: may this visitor do that to this?

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use esker_access::Operation::{Alter, AlterConfigs, Create, Delete};
use esker_access::{Acls, CLUSTER, Operation, ResourceType};
use esker_segment::PartitionId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::ApiKey;
use tokio::time::Instant;

use super::{Event, Visitor};
use crate::api::Problem;
use crate::node::Node;

/// What is being asked, for the audit log.
#[derive(Clone, Copy)]
pub enum Subject {
    Api(ApiKey),
    Named(&'static str),
}

/// Decides by the ACLs as they were when it was made.
#[derive(Clone)]
pub struct Gate {
    pub node: Arc<Node>,
    pub visitor: Arc<Visitor>,
    subject: Subject,
    acls: Arc<Acls>,
    /// The visitor's user has been removed, so nothing is allowed.
    is_closed: bool,
}

impl Gate {
    pub fn new(node: Arc<Node>, visitor: Arc<Visitor>, subject: Subject) -> Gate {
        let acls = node.catalog().access.acls.clone();
        Gate { node, visitor, subject, acls, is_closed: false }
    }

    /// The gate as it is now, if the ACLs have changed or the user has been removed since this one
    /// was made. A request that has waited must pass it too before it hands out records.
    pub fn changed(&self) -> Option<Gate> {
        if !self.node.controls_access {
            return None;
        }
        let acls = self.node.catalog().access.acls.clone();
        let is_closed = self.visitor.is_removed(&self.node);
        (is_closed || !Arc::ptr_eq(&acls, &self.acls)).then(|| Gate {
            acls,
            is_closed,
            ..self.clone()
        })
    }

    /// Shortens a wait for records, so that it ends with the visitor's session or token.
    pub fn limit_wait(&self, wait: Duration) -> Duration {
        self.visitor.expires.map_or(wait, |expires| wait.min(expires - Instant::now()))
    }

    /// For leaving things out of a listing, which is no denial.
    pub fn allows(&self, operation: Operation, kind: ResourceType, name: &str) -> bool {
        let Visitor { actor, is_restricted, .. } = &*self.visitor;
        !self.is_closed && (!is_restricted || self.acls.allows(actor, operation, kind, name))
    }

    pub fn allows_some(&self, operation: Operation, kind: ResourceType) -> bool {
        let Visitor { actor, is_restricted, .. } = &*self.visitor;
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
            self.node.audit(event, &self.visitor.actor, detail);
        };
        if self.allows(operation, kind, name) {
            match operation {
                Create | Alter | AlterConfigs => audit(Event::Permit),
                Delete => audit(Event::Deletion),
                _ => {}
            }
            return Ok(());
        }
        audit(Event::Denial);
        self.node.metrics.denials.inc();
        Err(match kind {
            ResourceType::Topic => ResponseError::TopicAuthorizationFailed,
            ResourceType::Group => ResponseError::GroupAuthorizationFailed,
            ResourceType::TransactionalId => ResponseError::TransactionalIdAuthorizationFailed,
            _ => ResponseError::ClusterAuthorizationFailed,
        })
    }

    /// Like [`Gate::demand`], with a sentence.
    pub fn require(
        &self,
        operation: Operation,
        kind: ResourceType,
        name: &str,
    ) -> Result<(), Problem> {
        self.demand(operation, kind, name).map_err(|error| {
            Problem::new(
                error,
                format!("{} may not {operation} {kind} {name}.", self.visitor.actor.principal),
            )
        })
    }

    pub fn topic(&self, operation: Operation, name: &str) -> Result<(), ResponseError> {
        self.demand(operation, ResourceType::Topic, name)
    }

    /// For what a right to the cluster allows too.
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

    /// How many partitions a topic has. The caller must have a right to it.
    pub fn width(&self, topic: &str) -> Result<usize, Problem> {
        self.partition(topic, 0)?;
        Ok(self.node.catalog().topics.by_name(topic).map_or(1, |topic| topic.partitions.len()))
    }

    /// The caller must have a right to it.
    pub fn partition(&self, name: &str, index: i32) -> Result<PartitionId, Problem> {
        let missing =
            |what| Problem::new(ResponseError::ResourceNotFound, format!("There is no {what}."));
        let catalog = self.node.catalog();
        let topic =
            catalog.topics.by_name(name).ok_or_else(|| missing(format!("topic {name:.255}")))?;
        topic.partition(index).ok_or_else(|| missing(format!("partition {index} in {name}")))?;
        Ok(PartitionId { topic: topic.id, index })
    }

    pub fn readable(&self, topic: &str, index: i32) -> Result<PartitionId, Problem> {
        self.require(Operation::Read, ResourceType::Topic, topic)?;
        self.partition(topic, index)
    }

    /// Cuts a response's set of authorized operations down to the visitor's, if it has one.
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
