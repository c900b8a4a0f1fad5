//! Copies the groups' positions in the mirrored topics.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use esker_client::{Client, OffsetQuery, Positions};
use kafka_protocol::ResponseError;

use super::clusters::Mirror;
use super::topics::{Reported, Topic, report_once};

async fn positions(side: &Client, group: &str, topics: &[Topic]) -> Result<Positions> {
    let mut positions = side.positions(group).await?;
    let names: BTreeSet<_> = topics.iter().map(|topic| &topic.name).collect();
    positions.retain(|(topic, _), _| names.contains(topic));
    Ok(positions)
}

impl Mirror {
    /// Returns the groups that have any. A position beyond the copy's end is held back to that.
    pub(super) async fn copy_groups(
        &self,
        topics: &[Topic],
        reported: &mut Reported,
    ) -> Result<Vec<String>> {
        let (mut ends, mut copied) = (BTreeMap::new(), Vec::new());
        for topic in topics {
            let offsets = topic.offsets(&self.target, OffsetQuery::End).await?;
            ends.extend(offsets.into_iter().map(|(index, end)| ((topic.name.clone(), index), end)));
        }
        for group in self.source.groups().await?.into_keys() {
            let mut wanted = self.source.positions(&group).await?;
            wanted.retain(|place, (offset, _)| {
                ends.get(place).map(|end| *offset = (*offset).min(*end)).is_some()
            });
            if wanted.is_empty() {
                continue;
            }
            let present = self.target.positions(&group).await?;
            wanted.retain(|place, position| present.get(place) != Some(position));
            match self.target.commit_positions(&group, &wanted).await {
                Err(error) if error.code() == Some(ResponseError::UnknownMemberId) => {
                    report_once(
                        reported,
                        format!("Group {group:?} has members here, so it is not copied."),
                    );
                }
                committed => committed?,
            }
            copied.push(group);
        }
        Ok(copied)
    }

    pub(super) async fn check_groups(&self, groups: &[String], topics: &[Topic]) -> Result<()> {
        let states = self.source.groups().await?;
        for group in groups {
            ensure!(
                states.get(group).is_none_or(|state| state == "Empty"),
                "group {group:?} still has members in the source: stop them, and cut over again"
            );
            let (there, here) = (
                positions(&self.source, group, topics).await?,
                positions(&self.target, group, topics).await?,
            );
            ensure!(
                there.iter().all(|(place, position)| here.get(place) == Some(position)),
                "group {group:?} is not where it is in the source: stop its members on both sides, \
                 or move it back within its topics, and cut over again"
            );
        }
        Ok(())
    }
}
