//! Copies the groups' positions in the mirrored topics.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use esker_client::Positions;
use kafka_protocol::ResponseError;

use crate::clusters::Clusters;
use crate::topic::Topic;

/// Gives the target's offset for an offset in a partition of the source.
pub type Translate<'a> = &'a dyn Fn(&Topic, i32, i64) -> i64;

/// Which of a group's positions are committed in the target.
#[derive(Clone, Copy)]
pub enum Commit {
    Changed,
    /// Those that are further on than the target's, where consumers may still be running.
    Advanced,
    /// An old commit could expire right after a cut-over, so an unchanged position is renewed too.
    All,
}

impl Clusters {
    /// Returns the groups that have positions in `topics`.
    pub async fn copy_groups(
        &self,
        topics: &[Topic],
        translate: Translate<'_>,
        commit: Commit,
    ) -> Result<Vec<String>> {
        let (topics, mut copied) = (by_name(topics), Vec::new());
        for group in self.source.groups().await?.into_keys() {
            let mut wanted = self.translated(&group, &topics, translate).await?;
            if wanted.is_empty() {
                continue;
            }
            let present = self.target.positions(&group).await?;
            wanted.retain(|place, position| match commit {
                Commit::Changed => present.get(place) != Some(position),
                Commit::Advanced => {
                    present.get(place).is_none_or(|(offset, _)| *offset < position.0)
                }
                Commit::All => true,
            });
            match self.target.commit_positions(&group, &wanted).await {
                Err(error) if error.code() == Some(ResponseError::UnknownMemberId) => {
                    let sentence = "has members in the target, so it is not copied";
                    self.reporter.notice(format!("Group {group:?} {sentence}."));
                }
                committed => committed?,
            }
            copied.push(group);
        }
        Ok(copied)
    }

    pub async fn check_groups(
        &self,
        groups: &[String],
        topics: &[Topic],
        translate: Translate<'_>,
    ) -> Result<()> {
        let (topics, states) = (by_name(topics), self.source.groups().await?);
        for group in groups {
            ensure!(
                states.get(group).is_none_or(|state| state == "Empty"),
                "group {group:?} still has members in the source: stop them, and cut over again"
            );
            let wanted = self.translated(group, &topics, translate).await?;
            let present = self.target.positions(group).await?;
            ensure!(
                wanted.iter().all(|(place, position)| present.get(place) == Some(position)),
                "group {group:?} is not where it is in the source: stop its members on both sides, \
                 or move it back within its topics, and cut over again"
            );
        }
        Ok(())
    }

    async fn translated(
        &self,
        group: &str,
        topics: &BTreeMap<&String, &Topic>,
        translate: Translate<'_>,
    ) -> Result<Positions> {
        let mut positions = match self.source.positions(group).await {
            // It is a share group, or has just been deleted.
            Err(error) if error.code() == Some(ResponseError::GroupIdNotFound) => Positions::new(),
            positions => positions?,
        };
        positions.retain(|(name, partition), _| {
            topics.get(name).is_some_and(|topic| (*partition as usize) < topic.partitions.len())
        });
        for ((name, partition), (offset, _)) in &mut positions {
            *offset = translate(topics[name], *partition, *offset);
        }
        Ok(positions)
    }
}

fn by_name(topics: &[Topic]) -> BTreeMap<&String, &Topic> {
    topics.iter().map(|topic| (&topic.name, topic)).collect()
}
