//! Restarting a partition that has lost the majority of its replicas.
//!
//! It takes two steps. First one replica goes on alone, and all others close their logs. Only then do
//! they become members again, so that no old log is ever mixed with the restarted one.

use esker_types::{NodeId, PartitionId, RaftGroup, Term};

use super::{Catalog, Edit, Edits, Placement, Restart};
use crate::{CatalogError, CatalogErrorKind};

impl Catalog {
    pub(super) fn restart_partition(
        &self,
        partition: PartitionId,
        last_term: Option<Term>,
        restart: &Restart,
    ) -> Result<Edits, CatalogError> {
        let group = RaftGroup::Partition(partition);
        let now = self.placement(group);
        let now =
            now.ok_or_else(|| CatalogErrorKind::UnknownTopic.because("No such partition."))?;
        let present_term = now.restart.as_ref().map(|it| it.term);
        if present_term == Some(restart.term) {
            return Ok(Vec::new());
        }
        let is_present = |&(node, incarnation): &(NodeId, u32)| {
            self.nodes.get(&node).is_some_and(|it| it.incarnation == incarnation)
        };
        let chosen = restart.replica.filter(is_present).filter(|_| present_term == last_term);
        let Some((node, _)) = chosen else {
            let message = "The partition or its nodes have changed meanwhile: look again.";
            return Err(CatalogErrorKind::InvalidRequest.because(message));
        };
        let restart = Some(Box::new(restart.clone()));
        Ok(vec![Edit::Place(group, Placement { restart, ..Placement::settled(vec![node]) })])
    }

    pub(super) fn end_restart(
        &self,
        partition: PartitionId,
        term: Term,
        ready: &[NodeId],
    ) -> Edits {
        let group = RaftGroup::Partition(partition);
        let Some(now) = self.placement(group) else { return Vec::new() };
        let restart = now.restart.as_ref().filter(|it| it.term == term && it.replica.is_some());
        let Some(restart) = restart else { return Vec::new() };
        let mut next = restart.next_replicas.clone();
        next.retain(|node| {
            ready.contains(node) && self.check_replicas(&[*node], Some(now)).is_ok()
        });
        // An operator may have begun another move already.
        let is_unmoved = now.holders().count() == 1 && !next.is_empty();
        let moving = if is_unmoved { now.aimed_at(next) } else { now.clone() };
        let ended = Restart { term, replica: None, next_replicas: Vec::new() };
        vec![Edit::Place(group, Placement { restart: Some(Box::new(ended)), ..moving })]
    }
}
