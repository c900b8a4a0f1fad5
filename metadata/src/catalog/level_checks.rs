//! Checking edits against the cluster's feature level, and raising that level.

use esker_types::{NodeId, NodeOption};

use super::{Catalog, Edit, Edits, FeatureLevel, first_release};
use crate::settings::Overrides;
use crate::{CatalogError, CatalogErrorKind};

impl Edit {
    /// The level that the edit needs and the setting that needs it, if that level is above the
    /// first.
    fn requirement(&self) -> Option<(FeatureLevel, String)> {
        match self {
            Edit::AddTopic(topic) => requirement_of_settings(&topic.overrides),
            Edit::Configure { overrides, .. } => requirement_of_settings(overrides),
            Edit::ConfigureCluster(_) | Edit::ConfigureNode(..) => {
                Some((FeatureLevel::CLUSTER_SETTINGS, "A cluster setting".to_owned()))
            }
            Edit::DeleteRecoverably(_) | Edit::SetDeletionTime(..) | Edit::RecoverTopic(..) => {
                Some((FeatureLevel::UNDO, "Undo".to_owned()))
            }
            Edit::Place(_, placement) if placement.restart.is_some() => {
                Some((FeatureLevel::PARTITION_RESTARTS, "Restarting a partition".to_owned()))
            }
            // These are listed so that a new kind of edit has to be given a level.
            Edit::Identify(_)
            | Edit::RaiseFeatureLevel(_)
            | Edit::PutNode(..)
            | Edit::RemoveNode(_)
            | Edit::DeleteTopic(_)
            | Edit::DropTopic(_)
            | Edit::ForgetDeleted(_)
            | Edit::ConfigureGroup(..)
            | Edit::Place(..)
            | Edit::NextProducerId(_)
            | Edit::ChangeWriter(_)
            | Edit::Access(_)
            | Edit::ReplaceAccess(_) => None,
        }
    }
}

fn requirement_of_settings(overrides: &Overrides) -> Option<(FeatureLevel, String)> {
    let mut given = overrides.iter();
    let (name, value) = given.find(|(name, value)| !first_release::accepts(name, value))?;
    Some((FeatureLevel::ALL_TOPIC_SETTINGS, format!("{name}={value:.100}")))
}

impl Catalog {
    /// The nodes that keep the level below what this release, or another node, supports.
    pub fn nodes_holding_level_back(&self) -> Vec<NodeId> {
        let supported = self.nodes.values().map(|node| node.feature_level);
        let highest = supported.fold(FeatureLevel::LATEST, Ord::max);
        let holds_back = |level: FeatureLevel| level <= self.feature_level && level < highest;
        let nodes = self.nodes.iter().filter(|(_, node)| holds_back(node.feature_level));
        nodes.map(|(id, _)| *id).collect()
    }

    pub(super) fn check_feature_level(&self, edits: &Edits) -> Result<(), CatalogError> {
        if self.feature_level >= FeatureLevel::LATEST {
            return Ok(());
        }
        let mut requirements = edits.iter().filter_map(Edit::requirement);
        let Some((needed, what)) = requirements.find(|(level, _)| *level > self.feature_level)
        else {
            return Ok(());
        };
        let behind = self.nodes.iter().filter(|(_, node)| node.feature_level < needed);
        let behind = Vec::from_iter(behind.map(|(id, _)| id.to_string())).join(", ");
        Err(CatalogErrorKind::InvalidSetting.because(format!(
            "{what} needs feature level {needed}, and the cluster is at level {}: upgrade node(s) \
             {behind}, or start them without {}.",
            self.feature_level,
            NodeOption::MaxFeatureLevel
        )))
    }

    /// The edit that raises the cluster's level, if any, once node `id` supports `level`. A `level`
    /// of `None` means that the node is removed.
    pub(super) fn raise_level(&self, id: NodeId, level: Option<FeatureLevel>) -> Option<Edit> {
        let others = self.nodes.iter().filter(|(other, _)| **other != id);
        let lowest = others.map(|(_, node)| node.feature_level).chain(level).min()?;
        (lowest > self.feature_level).then_some(Edit::RaiseFeatureLevel(lowest))
    }
}
