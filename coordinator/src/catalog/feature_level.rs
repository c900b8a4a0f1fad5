//! The feature level, which keeps out of the logs whatever some node could not act on.
//!
//! | Level | Adds |
//! |---|---|
//! | 1 | The topic settings of the first release |
//! | 2 | All other topic settings of Kafka, and their values |
//!
//! Each node registers the highest level that it supports. The cluster's level rises to the lowest
//! of those, and never falls.

use std::fmt;

use esker_segment::NodeId;
use serde::{Deserialize, Serialize};

use super::{Catalog, Edit, Edits, first_release};
use crate::settings::Overrides;
use crate::{Reason, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FeatureLevel(pub u16);

impl FeatureLevel {
    pub const FIRST: FeatureLevel = FeatureLevel(1);
    pub const ALL_TOPIC_SETTINGS: FeatureLevel = FeatureLevel(2);
    /// The highest that this release supports.
    pub const LATEST: FeatureLevel = FeatureLevel::ALL_TOPIC_SETTINGS;

    pub(super) fn is_first(&self) -> bool {
        *self == FeatureLevel::FIRST
    }

    /// Why a node that supports only this level has no place in a cluster at the level `cluster`.
    pub fn refusal(self, node: NodeId, cluster: FeatureLevel) -> Refusal {
        Reason::InvalidRequest.because(format!(
            "Node {node} supports feature levels up to {self}, and the cluster is at level \
             {cluster}: start the node with a release that supports that level, and without \
             --max-feature-level."
        ))
    }
}

/// The first release stored no level.
impl Default for FeatureLevel {
    fn default() -> FeatureLevel {
        FeatureLevel::FIRST
    }
}

impl fmt::Display for FeatureLevel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Edit {
    /// The level that the edit needs, and for what, if that is above the first.
    fn requirement(&self) -> Option<(FeatureLevel, String)> {
        match self {
            Edit::AddTopic(topic) => requirement_of_settings(&topic.overrides),
            Edit::Configure { overrides, .. } => requirement_of_settings(overrides),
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

    pub(super) fn check_feature_level(&self, edits: &Edits) -> Result<(), Refusal> {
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
        Err(Reason::InvalidSetting.because(format!(
            "{what} needs feature level {needed}, and the cluster is at level {}: upgrade node(s) \
             {behind}, or start them without --max-feature-level.",
            self.feature_level
        )))
    }

    /// The rise that follows once node `id` supports `level`, or with `None` has been removed.
    pub(super) fn raise_level(&self, id: NodeId, level: Option<FeatureLevel>) -> Option<Edit> {
        let others = self.nodes.iter().filter(|(other, _)| **other != id);
        let lowest = others.map(|(_, node)| node.feature_level).chain(level).min()?;
        (lowest > self.feature_level).then_some(Edit::RaiseFeatureLevel(lowest))
    }
}
