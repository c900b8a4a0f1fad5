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

#[tokio::test(start_paused = true)]
async fn a_dormant_leader_wakes_for_a_lagging_follower_once_that_has_started_and_a_slot_is_free() {
    let (network, voters) = (Arc::new(MemoryNetwork::default()), [1, 2, 3].map(id));
    let (first, second) = (start_node(&network, 1).await, start_node(&network, 2).await);
    first.finish_starting();
    second.finish_starting();
    let leader = open_partition(&first, &voters).await;
    let _other = open_partition(&second, &voters).await;
    wait(30).await;
    assert!(leader.leading().is_some() && leader.is_dormant());

    let third = start_node(&network, 3).await;
    wait(5).await;
    assert!(first.is_live(id(3)));
    assert!(leader.is_dormant(), "it woke for a node that has yet to open its logs");

    let slots = &first.backlog.catch_ups;
    let slot_count = slots.available_permits();
    let all_slots = slots.acquire_many(slot_count as u32).await.unwrap();
    third.finish_starting();
    wait(5).await;
    assert!(leader.is_dormant(), "it woke without a slot");

    drop(all_slots);
    wait(1).await;
    assert_eq!((leader.is_dormant(), slots.available_permits()), (false, slot_count - 1));
    // The follower's replica stays offline, which must not hold up the other leaders.
    wait(15).await;
    assert_eq!((leader.is_dormant(), slots.available_permits()), (false, slot_count));

    let follower = open_partition(&third, &voters).await;
    wait(30).await;
    let end = leader.log().end();
    assert_eq!(follower.log().end(), end);
    assert!(leader.is_dormant());
}
