//! `esker cluster`

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use esker_api_types::operator::{ClusterStatus, Operation};
use esker_client::{Client, Error};
use serde_json::json;

use crate::bootstrap::Bootstrap;
use crate::cluster_settings;
use crate::output::{Consent, Format, count, table};
use crate::progress::{Progress, Unit};
use crate::topic::{ensure_distinct, key_and_value};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Show the nodes, and the health of the partitions
    Status,
    /// Move every replica off a node
    Drain {
        /// The node's id
        node: i32,
        /// Let the node take replicas again; a rebalance then gives it some
        #[arg(long)]
        cancel: bool,
    },
    /// Take a node out of the cluster for good
    Remove {
        /// The node's id
        node: i32,
        #[command(flatten)]
        consent: Consent,
    },
    /// Even out the replicas over the nodes
    Rebalance,
    /// Change settings of the whole cluster
    Set {
        /// A setting, by its name in a Kafka broker
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = key_and_value)]
        settings: Vec<(String, String)>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Put settings of the whole cluster back to their defaults
    Unset {
        /// A setting's name
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show the settings that were given for the whole cluster
    Settings {
        /// Show the default settings too
        #[arg(long)]
        all: bool,
    },
}

pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let client = bootstrap.connect().await?;
    let (operation, done) = match command {
        Command::Status => {
            let status = client.cluster_status().await?;
            return format.print(&status, describe(&status));
        }
        Command::Drain { node, cancel: true } => {
            client.start_moves(&Operation::Resume { node }).await?;
            return format
                .print(&json!({"moves": 0}), format_args!("Node {node} takes replicas again."));
        }
        Command::Drain { node, .. } => (Operation::Drain { node }, format!("Drained node {node}")),
        Command::Remove { node, consent } => {
            consent.ask(format_args!("This takes node {node} out of the cluster for good."))?;
            return report(
                &client,
                remove(&client, node).await?,
                &format!("Removed node {node}"),
                format,
            )
            .await;
        }
        Command::Rebalance => (Operation::Rebalance, "Rebalanced".to_owned()),
        Command::Set { settings, consent } => {
            let changes = ensure_distinct(settings)?.into_iter().map(|(key, to)| (key, Some(to)));
            let changes = Vec::from_iter(changes);
            return cluster_settings::change(&client, &changes, &consent, format).await;
        }
        Command::Unset { keys, consent } => {
            let changes = Vec::from_iter(keys.into_iter().map(|key| (key, None)));
            return cluster_settings::change(&client, &changes, &consent, format).await;
        }
        Command::Settings { all } => return cluster_settings::show(&client, all, format).await,
    };
    let moves = client.start_moves(&operation).await?;
    report(&client, moves, &done, format).await
}

/// Gives the number of moves. An attempt whose answer was lost may have removed the node, and the
/// next attempt is then refused for naming an unknown node.
async fn remove(client: &Client, node: i32) -> Result<u64> {
    let is_listed = |status: ClusterStatus| status.nodes.iter().any(|it| it.id == node);
    let was_listed = is_listed(client.cluster_status().await?);
    match client.start_moves(&Operation::Remove { node }).await {
        Err(Error::Refused { retry: false, .. })
            if was_listed && !is_listed(client.cluster_status().await?) =>
        {
            Ok(0)
        }
        moves => Ok(moves?),
    }
}

async fn report(client: &Client, moves: u64, done: &str, format: Format) -> Result<()> {
    await_moves(client, moves).await?;
    format.print(&json!({"moves": moves}), format_args!("{done}, in {}.", count(moves, "move")))
}

async fn await_moves(client: &Client, moves: u64) -> Result<()> {
    let progress = Progress::start("Moving partitions", Unit::Things, Some(moves));
    loop {
        match client.cluster_status().await?.moving {
            0 => return Ok(()),
            moving => progress.set(moves.saturating_sub(moving)),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

pub fn describe(status: &ClusterStatus) -> String {
    let ClusterStatus { cluster_id, nodes, leaderless, under_replicated, moving, .. } = status;
    let feature_level = status.describe_feature_level();
    let nodes: Vec<_> = nodes.iter().map(|node| json!(node)).collect();
    let nodes =
        table(&["id", "address", "rack", "live", "draining", "replicas", "leaders"], &nodes);
    let count = |names: &[String], what: &str| match names.len() {
        0 => format!("0 {what}"),
        count => format!("{count} {what} ({})", names.join(", ")),
    };
    let coordinators = [
        count(&status.leaderless_coordinators, "without a leader"),
        count(&status.under_replicated_coordinators, "under-replicated"),
    ]
    .join(", ");
    format!(
        "Cluster {cluster_id}\n\n{nodes}\n\n\
         Feature level: {feature_level}.\n\
         Catalog and shards: {coordinators}.\n\
         Partitions: {leaderless} without a leader, {under_replicated} under-replicated, {moving} moving."
    )
}
