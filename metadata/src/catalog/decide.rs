//! Turning a command into its answer and its edits.

use esker_access::Change;
use esker_types::NodeId;

use super::{Applied, Catalog, Command, Edit, Edits, Identity, Rules, placement};
use crate::settings::Defaults;
use crate::{CatalogError, CatalogErrorKind};

impl Catalog {
    /// Decides a command and applies it at once. A replicated catalog takes a `Proposal` instead.
    pub fn apply(&mut self, command: Command) -> Result<Applied, CatalogError> {
        let (applied, edits) = self.decide(&command, Rules::current())?;
        self.apply_edits(edits);
        Ok(applied)
    }

    /// What [`Catalog::apply`] would answer.
    pub fn check(&self, command: &Command) -> Result<Applied, CatalogError> {
        Ok(self.decide(command, Rules::current())?.0)
    }

    pub(super) fn decide(
        &self,
        command: &Command,
        rules: Rules,
    ) -> Result<(Applied, Edits), CatalogError> {
        let (applied, mut edits) = self.decide_at_any_level(command, rules)?;
        self.check_feature_level(&edits)?;
        placement::add_third_voters(self, &[], &mut edits);
        Ok((applied, edits))
    }

    fn decide_at_any_level(
        &self,
        command: &Command,
        rules: Rules,
    ) -> Result<(Applied, Edits), CatalogError> {
        let edits = match (command, self.identity) {
            (Command::Found { identity, id, node }, _) => self.found(*identity, *id, node)?,
            (_, None) => {
                return Err(CatalogErrorKind::NotFounded.because("The cluster is still forming."));
            }
            (Command::AttachStore, Some(identity)) => self.attach_store(identity),
            (Command::Register { id, node }, _) => self.register(*id, node)?,
            (Command::Drain { node, draining }, _) => self.drain(*node, *draining)?,
            (Command::Remove { node }, _) => self.remove(*node)?,
            (Command::CreateTopic { id, name, layout, settings }, _) => {
                return self.create_topic(*id, name, layout, settings, rules);
            }
            (Command::DeleteTopic(id), _) => self.delete_topic(*id)?,
            (Command::RecoverTopic { id, name }, _) => self.recover_topic(*id, name)?,
            (Command::PurgeTopic(id), _) => self.purge_topic(*id),
            (Command::ExpireDeleted { topics, version, now_ms, expiry_ms }, _) => {
                self.expire_deleted(topics, *version, *now_ms, *expiry_ms)
            }
            (Command::RestartPartition { partition, last_term, restart }, _) => {
                self.restart_partition(*partition, *last_term, restart)?
            }
            (Command::EndRestart { partition, term, ready }, _) => {
                self.end_restart(*partition, *term, ready)
            }
            (Command::ForgetDeleted(id), _) => {
                Vec::from_iter(self.deleted.contains_key(id).then_some(Edit::ForgetDeleted(*id)))
            }
            (Command::AlterSettings { topic, replace, alterations }, _) => {
                self.alter_settings(self.topic(*topic)?, *replace, alterations, rules)?
            }
            (Command::AlterGroupSettings { group, replace, alterations }, _) => {
                self.alter_group_settings(group, *replace, alterations, rules)?
            }
            (Command::AddPartitions { topic, total, assignment }, _) => self.add_partitions(
                self.topic(*topic)?,
                *total,
                assignment.as_deref(),
                rules.limits,
            )?,
            (Command::AllocateProducerIds { count }, _) => return self.producer_ids(*count),
            (Command::Reassign(reassignments), _) => return Ok(self.reassign(reassignments)),
            (Command::Moved(moves), _) => self.end_moves(moves),
            (Command::Avoiding { absent, command }, _) => {
                return self.avoiding(absent, command, rules);
            }
            (Command::Within { limits, command }, _) => {
                return self.decide(command, Rules { limits: *limits, ..rules });
            }
            (Command::Follow { topics, changed, node, access, settings }, _) => {
                self.follow(topics, changed.as_deref(), access, settings, *node)?
            }
            (Command::AlterClusterSettings { replace, alterations }, _) => {
                self.alter_cluster_settings(*replace, alterations)?
            }
            (Command::AlterNodeSettings { node, replace, alterations }, _) => {
                self.alter_node_settings(*node, *replace, alterations)?
            }
            (Command::Access(change), _) => self.change_access(change)?,
        };
        Ok((Applied::Done, edits))
    }

    /// A copy of the catalog in which the `absent` nodes take no new replicas.
    pub fn without(&self, absent: &[NodeId]) -> Catalog {
        let mut catalog = self.clone();
        catalog.nodes.iter_mut().for_each(|(id, node)| node.draining |= absent.contains(id));
        catalog
    }

    fn avoiding(
        &self,
        absent: &[NodeId],
        command: &Command,
        rules: Rules,
    ) -> Result<(Applied, Edits), CatalogError> {
        if matches!(command, Command::Drain { .. } | Command::Reassign(_)) {
            let (applied, mut edits) = self.decide_at_any_level(command, rules)?;
            placement::place_shards(self, absent, &mut edits);
            placement::add_third_voters(self, absent, &mut edits);
            return Ok((applied, edits));
        }
        if !matches!(command, Command::CreateTopic { .. } | Command::AddPartitions { .. }) {
            return Err(CatalogErrorKind::InvalidRequest.because("The command places nothing."));
        }
        let width = |(_, edits): &(Applied, Edits)| match edits.first()? {
            Edit::AddTopic(topic) => Some(topic.partitions.first()?.replicas.len()),
            Edit::Place(_, placement) => Some(placement.replicas.len()),
            _ => None,
        };
        let (anywhere, apart) =
            (self.decide(command, rules)?, self.without(absent).decide(command, rules));
        Ok(apart.ok().filter(|apart| width(apart) == width(&anywhere)).unwrap_or(anywhere))
    }

    fn attach_store(&self, identity: Identity) -> Edits {
        if identity.has_store {
            return Vec::new();
        }
        let now_tiered = self.topics.iter().filter(|topic| {
            let defaults = Defaults { has_store: true, ..self.defaults_for(&topic.name) };
            topic.overrides.resolve(defaults).remote_storage
        });
        let mut edits = vec![Edit::Identify(Identity { has_store: true, ..identity })];
        edits.extend(now_tiered.map(|topic| Edit::Configure {
            topic: topic.id,
            overrides: topic.overrides.clone(),
            tiered_ever: true,
        }));
        edits
    }

    fn change_access(&self, change: &Change) -> Result<Edits, CatalogError> {
        let changed = self.access.changed(change, self.version);
        if changed.map_err(|rule| CatalogErrorKind::Limit.because(rule))? == self.access {
            return Ok(Vec::new());
        }
        Ok(self.access.edits(change, self.version).into_iter().map(Edit::Access).collect())
    }

    fn producer_ids(&self, count: u32) -> Result<(Applied, Edits), CatalogError> {
        let end = self.next_producer_id.checked_add(count.into());
        let end =
            end.ok_or_else(|| CatalogErrorKind::Limit.because("No producer ids are left."))?;
        Ok((Applied::ProducerIds(self.next_producer_id..end), vec![Edit::NextProducerId(end)]))
    }
}
