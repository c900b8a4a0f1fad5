//! Starting and ending moves. The catalog only records the target, and the Raft group's leader
//! carries out the move.

use std::collections::BTreeMap;

use esker_types::NodeId;

use super::{Applied, Catalog, Edit, Edits, Moved, Placement, REPLICAS_MAX, Reassignment};
use crate::{CatalogError, CatalogErrorKind};

impl Catalog {
    pub(super) fn reassign(&self, reassignments: &[Reassignment]) -> (Applied, Edits) {
        let mut changed = BTreeMap::new();
        let mut reassign = |Reassignment { unit, target }: &Reassignment| {
            let now = changed.get(unit).or(self.placement(*unit));
            let now =
                now.ok_or_else(|| CatalogErrorKind::UnknownTopic.because("No such partition."))?;
            let target = match target {
                Some(target) => self.check_replicas(target, Some(now)).map(|()| target)?,
                None if now.target.is_some() => &now.replicas,
                None => {
                    return Err(
                        CatalogErrorKind::NoReassignment.because("The partition is not moving.")
                    );
                }
            };
            if target != now.destination() {
                let aimed = now.aimed_at(target.clone());
                changed.insert(*unit, aimed);
            }
            Ok(())
        };
        let results = reassignments.iter().map(&mut reassign).collect();
        let edits = changed.into_iter().map(|(unit, placement)| Edit::Place(unit, placement));
        (Applied::Reassigned(results), edits.collect())
    }

    pub(super) fn end_moves(&self, moves: &[Moved]) -> Edits {
        let end = |Moved { unit, replicas }: &Moved| {
            let moving = self.placement(*unit).filter(|it| it.target.is_some())?;
            let has_arrived = moving.destination_voters().eq(replicas.iter().copied());
            has_arrived.then(|| Edit::Place(*unit, moving.arrived()))
        };
        moves.iter().filter_map(end).collect()
    }

    /// A draining node may keep a replica that it holds `now`, but gains none.
    pub(super) fn check_replicas(
        &self,
        list: &[NodeId],
        now: Option<&Placement>,
    ) -> Result<(), CatalogError> {
        let refuse = |fault: String| {
            Err(CatalogErrorKind::InvalidAssignment.because(format!("The assignment {fault}.")))
        };
        if !(1..=REPLICAS_MAX).contains(&list.len()) {
            return refuse(format!("needs 1 to {REPLICAS_MAX} replicas, not {}", list.len()));
        }
        for (index, id) in list.iter().enumerate() {
            match self.nodes.get(id) {
                None => return refuse(format!("names node {id}, which is not registered")),
                Some(_) if list[..index].contains(id) => {
                    return refuse(format!("names node {id} more than once"));
                }
                Some(node) if node.draining && !now.is_some_and(|now| now.is_held_by(*id)) => {
                    return refuse(format!("names node {id}, which is draining"));
                }
                Some(_) => {}
            }
        }
        Ok(())
    }
}
