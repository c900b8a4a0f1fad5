//! `esker topic recover`, for partitions that have lost the majority of their replicas.

use anyhow::Result;
use esker_api_types::operator::PartitionRestart;
use esker_client::Client;

use crate::output::{Consent, count, remark};

/// Returns the restarts. There are none if every partition of the topic can still elect a leader.
pub async fn restart_lost_partitions(
    client: &Client,
    name: &str,
    consent: &Consent,
) -> Result<Vec<PartitionRestart>> {
    let metadata = client.metadata(None).await?;
    let partitions =
        metadata.topics.iter().filter(|it| it.name == name).flat_map(|it| &it.partitions);
    let leaderless = Vec::from_iter(partitions.filter(|it| it.leader.is_none()).map(|it| it.index));
    if leaderless.is_empty() {
        return Ok(Vec::new());
    }
    let plans = client.plan_restarts(name, leaderless).await?;
    if plans.is_empty() {
        return Ok(Vec::new());
    }
    // The list only chooses a word, so a failure to get it must not prevent the restart.
    let queues = client.queues().await.unwrap_or_default();
    let queues = Vec::from_iter(queues.into_iter().map(|it| it.queue));
    plans.iter().for_each(|plan| remark(describe(name, plan, &queues)));
    if plans.iter().flat_map(|plan| &plan.rewound_groups).any(|it| !queues.contains(it)) {
        remark("Stop the consumers of these groups first, or they may commit their old positions.");
    }
    consent.require("A restart can't be undone.")?;
    let restarted = client.restart_partitions(name, &plans).await?;
    for PartitionRestart { partition, end, rewound_groups, .. } in &restarted {
        for group in rewound_groups {
            let reader = describe_reader(group, &queues);
            remark(format_args!(
                "{reader} is moved back to offset {end} of partition {partition}."
            ));
        }
    }
    Ok(restarted)
}

pub fn summarize_restarts(name: &str, restarted: &[PartitionRestart]) -> String {
    format!("Restarted {} of {name}.", count(restarted.len(), "partition"))
}

fn describe_reader(name: &str, queues: &[String]) -> String {
    let kind = if queues.iter().any(|it| it == name) { "Queue" } else { "Group" };
    format!("{kind} {name:?}")
}

fn describe(name: &str, plan: &PartitionRestart, queues: &[String]) -> String {
    let PartitionRestart { partition, survivor, end, absent, replicas, rewound_groups } = plan;
    let list = |nodes: &[i32]| Vec::from_iter(nodes.iter().map(i32::to_string)).join(", ");
    let source = match survivor {
        Some(node) => format!("from its replica on node {node}"),
        None if *end > 0 => "from the object store".to_owned(),
        None => "empty".to_owned(),
    };
    let lost = match *end {
        0 => "All records".to_owned(),
        _ => format!("Any records from offset {end} on"),
    };
    let mut text = format!(
        "Partition {partition} of {name} has lost the majority of its replicas.\n  It would \
         restart {source}, with replicas on node(s) {}.\n  {lost} would be lost.",
        list(replicas)
    );
    for group in rewound_groups {
        let reader = describe_reader(group, queues);
        text += &format!("\n  {reader} would be moved back to offset {end}.");
    }
    if !absent.is_empty() {
        text += &format!("\n  If node(s) {} can be started again, do that instead.", list(absent));
    }
    text
}
