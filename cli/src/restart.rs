//! `esker topic recover`, for partitions that have lost the majority of their replicas.

use anyhow::Result;
use esker_api_types::operator::PartitionRestart;
use esker_client::Client;
use serde_json::json;

use crate::output::{Consent, Format, count, remark};

/// Returns false, and changes nothing, if every partition of the topic can still elect a leader.
pub async fn restart_lost_partitions(
    client: &Client,
    name: &str,
    consent: &Consent,
    format: Format,
) -> Result<bool> {
    let metadata = client.metadata(None).await?;
    let partitions =
        metadata.topics.iter().filter(|it| it.name == name).flat_map(|it| &it.partitions);
    let leaderless = Vec::from_iter(partitions.filter(|it| it.leader.is_none()).map(|it| it.index));
    if leaderless.is_empty() {
        return Ok(false);
    }
    let plans = client.plan_restarts(name, leaderless).await?;
    if plans.is_empty() {
        return Ok(false);
    }
    plans.iter().for_each(|plan| remark(describe(name, plan)));
    consent.require("A restart can't be undone.")?;
    let restarted = client.restart_partitions(name, &plans).await?;
    for PartitionRestart { partition, end, rewound_groups, .. } in &restarted {
        for group in rewound_groups {
            remark(format_args!(
                "Group {group:?} is moved back to offset {end} of partition {partition}."
            ));
        }
    }
    let summary = format!("Restarted {} of {name}.", count(restarted.len(), "partition"));
    format.print(&json!({"topic": name, "restarted": restarted}), summary)?;
    Ok(true)
}

fn describe(name: &str, plan: &PartitionRestart) -> String {
    let PartitionRestart { partition, survivor, end, absent, replicas, rewound_groups } = plan;
    let list = |nodes: &[i32]| Vec::from_iter(nodes.iter().map(i32::to_string)).join(", ");
    let source = match survivor {
        Some(node) => format!("from its replica on node {node}"),
        None if *end > 0 => "from the object store".to_owned(),
        None => "empty".to_owned(),
    };
    let mut text = format!(
        "Partition {partition} of {name} has lost the majority of its replicas. It would restart \
         {source}, with replicas on node(s) {}. Any records from offset {end} on would be lost.",
        list(replicas)
    );
    for group in rewound_groups {
        text += &format!(" Group {group:?} is beyond that offset, and would be moved back to it.");
    }
    if !absent.is_empty() {
        text += &format!(" If node(s) {} can be started again, do that instead.", list(absent));
    }
    text
}
