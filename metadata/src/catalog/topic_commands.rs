//! Creating topics, deleting them, growing them and altering their settings.

use esker_types::{NodeId, NodeOption, PartitionId, RaftGroup, TopicId};

use super::{
    Applied, Catalog, Edit, Edits, Layout, Limits, Placement, REPLICAS_MAX, Rules, Topic, placement,
};
use crate::settings::{Alteration, Defaults, Overrides};
use crate::{CatalogError, CatalogErrorKind, topic_name};

impl Catalog {
    pub(super) fn topic(&self, id: TopicId) -> Result<&Topic, CatalogError> {
        let unknown =
            || CatalogErrorKind::UnknownTopic.because(format!("There is no topic with id {id}."));
        Ok(self.topics.by_id(id).ok_or_else(unknown)?)
    }

    pub(super) fn create_topic(
        &self,
        id: TopicId,
        name: &str,
        layout: &Layout,
        settings: &[Alteration],
        Rules { limits, alter_topic, .. }: Rules,
    ) -> Result<(Applied, Edits), CatalogError> {
        let created = |topic: &Topic| Applied::TopicCreated {
            partitions: topic.partitions.len() as i32,
            replication_factor: width(topic) as i16,
        };
        if let Some(topic) = self.topics.by_id(id).filter(|topic| topic.name == name) {
            return Ok((created(topic), Vec::new()));
        }
        self.check_vacant(id, name, limits)?;
        let defaults = self.defaults_for(name);
        let overrides = alter_topic(&Overrides::default(), settings, defaults)?;
        let layout = &with_cluster_defaults(layout, defaults);
        let partitions = match *layout {
            Layout::Assigned(ref assignment) => {
                self.assigned(assignment, assignment.first().map_or(0, Vec::len), limits)?
            }
            Layout::Spread { partitions, replication_factor } => {
                let width = match replication_factor {
                    -1 => placement::default_width(&self.nodes),
                    factor => usize::try_from(factor).unwrap_or(0),
                };
                let count = if partitions == -1 { 1 } else { partitions.try_into().unwrap_or(0) };
                self.spread(&[], count, width, limits)?
            }
        };
        let topic = Topic {
            id,
            name: name.to_owned(),
            tiered_ever: overrides.resolve(defaults).remote_storage,
            overrides,
            default_replication: matches!(layout, Layout::Spread { replication_factor: -1, .. }),
            restored_width: None,
            partitions,
        };
        Ok((created(&topic), vec![Edit::AddTopic(topic)]))
    }

    pub(super) fn delete_topic(&self, id: TopicId) -> Result<Edits, CatalogError> {
        if !self.cluster_overrides.deletes_topics() {
            return Err(CatalogErrorKind::DeletionDisabled
                .because("Topic deletion is disabled, by the setting delete.topic.enable."));
        }
        let has_undo = self.settings(self.topic(id)?).undo_ms > 0;
        Ok(vec![if has_undo { Edit::DeleteRecoverably(id) } else { Edit::DeleteTopic(id) }])
    }

    pub(super) fn alter_settings(
        &self,
        topic: &Topic,
        replace: bool,
        alterations: &[Alteration],
        Rules { alter_topic, .. }: Rules,
    ) -> Result<Edits, CatalogError> {
        let start = if replace { &Overrides::default() } else { &topic.overrides };
        let defaults = self.defaults_for(&topic.name);
        let overrides = alter_topic(start, alterations, defaults)?;
        if overrides == topic.overrides {
            return Ok(Vec::new());
        }
        let tiered_ever = topic.tiered_ever || overrides.resolve(defaults).remote_storage;
        Ok(vec![Edit::Configure { topic: topic.id, overrides, tiered_ever }])
    }

    pub(super) fn add_partitions(
        &self,
        topic: &Topic,
        total: i32,
        assignment: Option<&[Vec<NodeId>]>,
        limits: Limits,
    ) -> Result<Edits, CatalogError> {
        let have = topic.partitions.len() as i32;
        if total <= have {
            return Err(CatalogErrorKind::InvalidPartitions.because(format!(
                "Topic '{}' already has {have} partition(s); {total} would not be an increase.",
                topic.name
            )));
        }
        let count = (total - have) as usize;
        let added = match assignment {
            Some(assignment) if assignment.len() != count => {
                return Err(CatalogErrorKind::InvalidAssignment.because(format!(
                    "Adding {count} partition(s) takes as many assignments, not {}.",
                    assignment.len()
                )));
            }
            Some(assignment) => self.assigned(assignment, width(topic), limits)?,
            None if topic.default_replication => self.spread(
                &topic.partitions,
                count,
                placement::default_width(&self.nodes),
                limits,
            )?,
            None => self.spread(&topic.partitions, count, width(topic), limits)?,
        };
        let unit = |index| RaftGroup::Partition(PartitionId { topic: topic.id, index });
        Ok((have..total).zip(added).map(|(index, new)| Edit::Place(unit(index), new)).collect())
    }

    pub(super) fn check_name_is_free(&self, name: &str) -> Result<(), CatalogError> {
        topic_name::check(name)?;
        if let Some(other) = self.topics.colliding_with(name) {
            return Err(if other.name == name {
                CatalogErrorKind::TopicExists.because(format!("Topic '{name}' already exists."))
            } else {
                CatalogErrorKind::InvalidTopic
                    .because(format!("Topic '{name}' collides with existing topic: {}", other.name))
            });
        }
        Ok(())
    }

    fn check_vacant(
        &self,
        id: TopicId,
        name: &str,
        Limits { topics_max, .. }: Limits,
    ) -> Result<(), CatalogError> {
        self.check_name_is_free(name)?;
        if self.placed_topic(id).is_some() || self.deleted.contains_key(&id) {
            return Err(
                CatalogErrorKind::InvalidRequest.because(format!("Topic id {id} is already used."))
            );
        }
        if self.topics.iter().len() + self.recoverable.iter().len() + self.deleted.len()
            >= topics_max
        {
            return Err(CatalogErrorKind::Limit.because(format!(
                "The cluster has its {topics_max} topics, counting those still being deleted: \
                 {}, or raise {}.",
                self.way_to_make_room(),
                NodeOption::MaxTopics
            )));
        }
        Ok(())
    }

    fn check_room(
        &self,
        partitions: usize,
        Limits { partitions_max, .. }: Limits,
    ) -> Result<(), CatalogError> {
        let used = self.topics.partition_count() + self.recoverable.partition_count();
        let room = partitions_max.saturating_sub(used);
        match partitions {
            0 => Err(CatalogErrorKind::InvalidPartitions
                .because("Number of partitions must be larger than 0, or -1 for the default.")),
            _ if partitions > room => Err(CatalogErrorKind::Limit.because(format!(
                "The cluster has room for {room} more partition(s), not {partitions}: {}, or raise \
                 {} from {partitions_max}.",
                self.way_to_make_room(),
                NodeOption::MaxPartitions
            ))),
            _ => Ok(()),
        }
    }

    fn way_to_make_room(&self) -> &'static str {
        match self.recoverable.is_empty() {
            true => "delete some",
            false => "free the deleted topics with `esker topic purge`, delete some more",
        }
    }

    fn spread(
        &self,
        siblings: &[Placement],
        count: usize,
        width: usize,
        limits: Limits,
    ) -> Result<Vec<Placement>, CatalogError> {
        let open = self.nodes.values().filter(|node| !node.draining).count();
        let fault = if width == 0 {
            "Replication factor must be larger than 0, or -1 for the default.".to_owned()
        } else if width > open {
            format!("Replication factor {width} is larger than the {open} available node(s).")
        } else if width > REPLICAS_MAX {
            format!("Replication factor {width} is larger than the limit of {REPLICAS_MAX}.")
        } else {
            self.check_room(count, limits)?;
            let spread = placement::spread(self, siblings, count, width);
            return Ok(spread.into_iter().map(|replicas| self.founded_on(replicas)).collect());
        };
        Err(CatalogErrorKind::InvalidReplicationFactor.because(fault))
    }

    fn assigned(
        &self,
        lists: &[Vec<NodeId>],
        width: usize,
        limits: Limits,
    ) -> Result<Vec<Placement>, CatalogError> {
        self.check_room(lists.len(), limits)?;
        let place = |replicas: &Vec<NodeId>| {
            self.check_replicas(replicas, None)?;
            if replicas.len() != width {
                return Err(CatalogErrorKind::InvalidAssignment.because(format!(
                    "The assignment has a partition with {} replica(s), and the others have \
                     {width}.",
                    replicas.len()
                )));
            }
            Ok(self.founded_on(replicas.clone()))
        };
        lists.iter().map(place).collect()
    }

    fn founded_on(&self, replicas: Vec<NodeId>) -> Placement {
        let founders = replicas.iter().map(|id| (*id, self.nodes[id].incarnation)).collect();
        Placement { founders, ..Placement::settled(replicas) }
    }
}

/// Replaces each -1 that the cluster has a setting for.
fn with_cluster_defaults(layout: &Layout, defaults: Defaults) -> Layout {
    let mut layout = layout.clone();
    if let (Layout::Spread { partitions, replication_factor }, Some(cluster)) =
        (&mut layout, defaults.cluster)
    {
        if *partitions == -1 {
            *partitions = cluster.default_partitions();
        }
        if *replication_factor == -1 {
            *replication_factor = cluster.default_replication_factor().unwrap_or(-1);
        }
    }
    layout
}

/// As in Kafka, a topic's replication factor is that of its first partition.
pub(super) fn width(topic: &Topic) -> usize {
    topic.partitions.first().map_or(0, |first| first.destination().len())
}
