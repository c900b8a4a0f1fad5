use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::replica::testing::{MemoryNetwork, id, open_partition, start_node};

async fn wait(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[tokio::test(start_paused = true)]
async fn a_starting_node_waits_for_an_absent_preferred_leader_only_while_it_opens_logs() {
    let (network, voters) = (Arc::new(MemoryNetwork::default()), [3, 1, 2].map(id));
    let (first, second) = (start_node(&network, 1).await, start_node(&network, 2).await);
    let openings = Vec::from_iter((0..64).map(|_| first.backlog.count_opening()));
    let replica = open_partition(&first, &voters).await;
    let _other = open_partition(&second, &voters).await;
    wait(5).await;
    assert!(first.is_live(id(2)));
    assert_eq!(first.leader(replica.group), None);

    let slots = &first.backlog.campaigns;
    let all_slots = slots.acquire_many(slots.available_permits() as u32).await.unwrap();
    drop(openings);
    wait(5).await;
    assert_eq!(first.leader(replica.group), None);

    drop(all_slots);
    // To yield to the node's own campaigns would take 1.5 seconds more.
    wait(1).await;
    assert!(replica.leading().is_some());
}
