//! Faults are injected into a cluster under load. Service continues, and afterwards the checker
//! finds no violation.

use esker_client::Partition;
use esker_tests::{Esker, Minio};

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::load::{Load, TOPIC};
use crate::stock;

/// Runs `scenario` against a new cluster under load.
pub async fn under_load(scenario: impl AsyncFnOnce(&mut Cluster, &Load)) {
    // More threads than cores interleave in more ways, and one node divides its work differently.
    let minio = Minio::start().await;
    let nodes = ["8", "8", "3"].map(|threads| Esker::new().on(&minio).flag("--threads", threads));
    let mut cluster = Cluster::of(minio, nodes);
    cluster.restart(&INITIAL_NODES).await;
    let load = Load::prepare(&cluster).await;
    load.during(Box::pin(async {
        scenario(&mut cluster, &load).await;
        load.await_eviction(&cluster).await;
    }))
    .await;
    cluster.finish();
}

/// The leader of partition 0. This waits for the preferred leader, so each call after a fault also
/// shows that leadership moves back.
async fn leader(cluster: &Cluster) -> i32 {
    cluster.settled_leaders(TOPIC).await[0]
}

async fn await_deposed(cluster: &Cluster, id: i32) {
    let replaced = |partition: &Partition| {
        partition.leader.is_some_and(|leader| leader != id) && !partition.in_sync.contains(&id)
    };
    cluster
        .await_partitions(
            TOPIC,
            &format!("has dropped node {id} as leader and in-sync replica"),
            replaced,
        )
        .await;
}

async fn kill_and_restart(cluster: &mut Cluster, load: &Load, id: i32) {
    cluster.kill(&[id]);
    await_deposed(cluster, id).await;
    load.await_all_clients().await;
    cluster.restart(&[id]).await;
    load.check(cluster).await;
}

async fn check_service_and_heal(cluster: &Cluster, load: &Load, id: i32) {
    await_deposed(cluster, id).await;
    load.await_service().await;
    cluster.peer_proxy.heal();
    load.check(cluster).await;
}

#[tokio::test]
async fn a_follower_a_leader_and_a_coordinator_are_killed() {
    under_load(async |cluster, load| {
        let leaders = cluster.settled_leaders(TOPIC).await;
        let follower = INITIAL_NODES.into_iter().find(|id| !leaders.contains(id)).unwrap();
        let coordinator = cluster.coordinator(stock::GROUP).await;

        // The coordinator may be the follower or the leader, and then is not killed a second time.
        let mut victims = vec![follower, leaders[0]];
        victims.extend((!victims.contains(&coordinator)).then_some(coordinator));
        for victim in victims {
            assert_eq!(cluster.settled_leaders(TOPIC).await, leaders);
            kill_and_restart(cluster, load, victim).await;
        }
    })
    .await;
}

#[tokio::test]
async fn all_three_are_killed_and_then_a_leader_loses_its_disk() {
    under_load(async |cluster, load| {
        cluster.kill(&INITIAL_NODES);
        cluster.restart(&INITIAL_NODES).await;
        load.check(cluster).await;

        let victim = leader(cluster).await;
        cluster.kill(&[victim]);
        cluster.node(victim).wipe();
        load.await_service().await;
        cluster.restart(&[victim]).await;
        load.check(cluster).await;

        // The wiped node must be a voter again, or this kill would leave no majority.
        kill_and_restart(cluster, load, others(victim)[0]).await;
    })
    .await;
}

#[tokio::test]
async fn a_leader_is_paused_and_then_cut_off() {
    under_load(async |cluster, load| {
        let victim = leader(cluster).await;
        cluster.log_step(format_args!("node {victim} is paused"));
        cluster.node(victim).process().pause();
        await_deposed(cluster, victim).await;
        load.await_service().await;
        cluster.node(victim).process().resume();
        load.check(cluster).await;

        cluster.isolate(leader(cluster).await);
        check_service_and_heal(cluster, load, victim).await;
    })
    .await;
}

#[tokio::test]
async fn a_leader_is_cut_off_in_one_direction() {
    under_load(async |cluster, load| {
        for can_send in [false, true] {
            let victim = leader(cluster).await;
            for other in others(victim) {
                let (from, to) = if can_send { (other, victim) } else { (victim, other) };
                cluster.log_step(format_args!("nothing gets from node {from} to node {to}"));
                cluster.peer_proxy.cut(from, to);
            }
            check_service_and_heal(cluster, load, victim).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_rolling_restart_hands_over_and_fails_no_write() {
    under_load(async |cluster, load| {
        for id in INITIAL_NODES {
            // A partition is briefly leaderless while leadership moves back to its preferred node.
            cluster.settled_leaders(TOPIC).await;
            cluster.log_step(format_args!("SIGTERM to node {id}"));
            // With the exit hidden, only a timeout could start an election, and the metadata check
            // below comes before that timeout.
            cluster.peer_proxy.hide_exit(id);
            assert_eq!(cluster.node(id).terminate().await.code(), Some(0));

            let mut views = Vec::new();
            for other in others(id) {
                views.extend(cluster.client(other).await.topic(TOPIC).await.unwrap().partitions);
            }
            let is_led = |index| {
                views.iter().any(|partition| {
                    partition.index == index && partition.leader.is_some_and(|leader| leader != id)
                })
            };
            assert!(
                views.iter().all(|partition| is_led(partition.index)),
                "{id} did not hand over: {views:?}"
            );

            cluster.peer_proxy.heal();
            load.await_service().await;
            cluster.restart(&[id]).await;
        }
        load.check(cluster).await;
    })
    .await;
}
