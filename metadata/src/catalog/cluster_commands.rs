//! Altering the settings of the cluster and of its nodes.

use esker_types::NodeId;

use super::{Catalog, Edit, Edits};
use crate::settings::{Alteration, ClusterOverrides, Defaults};
use crate::topic_name::CANARY;
use crate::{CatalogError, CatalogErrorKind};

impl Catalog {
    pub(super) fn alter_cluster_settings(
        &self,
        replace: bool,
        alterations: &[Alteration],
    ) -> Result<Edits, CatalogError> {
        let has_store = self.has_store();
        let start = if replace { &ClusterOverrides::default() } else { &self.cluster_overrides };
        let overrides = start.altered(alterations, has_store)?;
        if overrides == self.cluster_overrides {
            return Ok(Vec::new());
        }
        let defaults = Defaults { has_store, cluster: Some(&overrides) };
        let mut edits = Vec::new();
        for topic in self.topics.iter().filter(|topic| topic.name != CANARY) {
            topic.overrides.check(defaults).map_err(|error| {
                CatalogErrorKind::InvalidSetting
                    .because(format!("In topic {}, {error}", topic.name))
            })?;
            if !topic.tiered_ever && topic.overrides.resolve(defaults).remote_storage {
                let overrides = topic.overrides.clone();
                edits.push(Edit::Configure { topic: topic.id, overrides, tiered_ever: true });
            }
        }
        edits.push(Edit::ConfigureCluster(overrides));
        Ok(edits)
    }

    pub(super) fn alter_node_settings(
        &self,
        node: NodeId,
        replace: bool,
        alterations: &[Alteration],
    ) -> Result<Edits, CatalogError> {
        let old = self.node_overrides.get(&node).cloned().unwrap_or_default();
        let start = if replace { &ClusterOverrides::default() } else { &old };
        let overrides = start.altered_for_node(alterations)?;
        if overrides == old {
            return Ok(Vec::new());
        }
        self.node(node)?;
        Ok(vec![Edit::ConfigureNode(node, overrides)])
    }
}
