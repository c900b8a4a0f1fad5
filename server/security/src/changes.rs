//! Changing the catalog for a client.

use std::time::Duration;

use esker_access::{Access, Change};
use esker_cluster::{ApiError, CommandError};
use esker_metadata::catalog::{Applied, Command};
use tokio::time::timeout;

use crate::audit::AuditEvent;
use crate::principal::Principal;
use crate::security::Security;

/// How long the response to a change waits for this node's replicas to reflect the change.
const PLACING_MAX: Duration = Duration::from_secs(20);
const SUMMARY_CHARS_MAX: usize = 4096;

impl Security {
    /// Commits `command`. With `dry_run`, only reports what the result would be.
    pub async fn change_catalog(
        &self,
        by: &Principal,
        command: Command,
        dry_run: bool,
    ) -> Result<Applied, ApiError> {
        self.cluster.check_writable()?;
        self.cluster.protect_offsets_topic(&command)?;
        let (absent, summary) = (self.cluster.absent_nodes(), self.summary(&command));
        let name = summary.split(['{', '(', '[']).next().unwrap_or_default().trim_end();
        let command = match command {
            Command::CreateTopic { .. } | Command::AddPartitions { .. } => {
                let command = match absent.is_empty() {
                    true => command,
                    false => Command::Avoiding { absent, command: Box::new(command) },
                };
                Command::Within {
                    limits: self.cluster.config.catalog_limits,
                    command: Box::new(command),
                }
            }
            Command::Drain { .. } | Command::Reassign(_) if !absent.is_empty() => {
                Command::Avoiding { absent, command: Box::new(command) }
            }
            command => command,
        };
        if dry_run {
            return Ok(self.cluster.catalog().check(&command)?);
        }
        let applied = self.cluster.submit(&command).await;
        // A refused command may hold a secret that was typed in the wrong place.
        let detail = match &applied {
            Err(refused @ CommandError::Refused(_)) => format!("{name}: {:?}", refused.error()),
            Err(unknown) => format!("{summary}: {:?}", unknown.error()),
            Ok(_) => format!("{summary}: done"),
        };
        self.audit.record(AuditEvent::Change, &by.actor, detail);
        let applied = applied?;
        timeout(PLACING_MAX, self.cluster.await_placed(self.cluster.catalog().version)).await.ok();
        Ok(applied)
    }

    /// Returns once every node that answers acts on the change.
    pub async fn change_access(&self, by: &Principal, change: Change) -> Result<(), ApiError> {
        self.change_catalog(by, Command::Access(change), false).await?;
        self.cluster.spread_catalog().await;
        Ok(())
    }

    /// Returns the users and ACLs, including every change that was committed before the call.
    pub async fn latest_access(&self) -> Result<Access, ApiError> {
        self.cluster.catch_up().await?;
        Ok(self.cluster.catalog().access.clone())
    }

    fn summary(&self, command: &Command) -> String {
        let name = |id| {
            self.cluster.catalog().placed_topic(id).map(|it| it.name.clone()).unwrap_or_default()
        };
        let cut = || format!("{command:?}").chars().take(SUMMARY_CHARS_MAX).collect::<String>();
        match command {
            Command::Access(change) => format!("{change:?}"),
            Command::DeleteTopic(topic)
            | Command::RecoverTopic { id: topic, .. }
            | Command::PurgeTopic(topic)
            | Command::AlterSettings { topic, .. }
            | Command::AddPartitions { topic, .. } => format!("{}: {}", name(*topic), cut()),
            Command::RestartPartition { partition, .. } => {
                format!("{}: {}", name(partition.topic), cut())
            }
            _ => cut(),
        }
    }
}
