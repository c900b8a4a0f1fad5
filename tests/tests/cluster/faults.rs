//! Faults strike a cluster under load. Service goes on, and afterwards the checker finds nothing.

use esker_client::Partition;

use crate::cluster::{Cluster, FOUNDERS, others};
use crate::load::{Load, TOPIC};
use crate::stock;

/// Tells a story of a cluster under load.
pub async fn under_load(story: impl AsyncFnOnce(&mut Cluster, &Load)) {
    let mut cluster = Cluster::start().await;
    let load = Load::prepare(&cluster).await;
    load.during(Box::pin(async {
        story(&mut cluster, &load).await;
        load.await_eviction(&cluster).await;
    }))
    .await;
    cluster.finish();
}

/// Since it waits for the preferred node, each call after a fault shows that leaders return.
async fn leader(cluster: &Cluster) -> i32 {
    cluster.settled_leaders(TOPIC).await[0]
}

async fn await_deposed(cluster: &Cluster, id: i32) {
    let replaced =
        |it: &Partition| it.leader.is_some_and(|it| it != id) && !it.in_sync.contains(&id);
    cluster.await_partitions(TOPIC, &format!("does without node {id}"), replaced).await;
}

async fn kill_and_restart(cluster: &mut Cluster, load: &Load, id: i32) {
    cluster.kill(&[id]);
    await_deposed(cluster, id).await;
    load.await_all_clients().await;
    cluster.restart(&[id]).await;
    load.check(cluster).await;
}

async fn outlast_partition(cluster: &Cluster, load: &Load, id: i32) {
    await_deposed(cluster, id).await;
    load.await_service().await;
    cluster.switchboard.heal();
    load.check(cluster).await;
}

#[tokio::test]
async fn a_follower_a_leader_and_a_coordinator_are_killed() {
    under_load(async |cluster, load| {
        let leaders = cluster.settled_leaders(TOPIC).await;
        let follower = FOUNDERS.into_iter().find(|id| !leaders.contains(id)).unwrap();
        let coordinator = cluster.coordinator(stock::GROUP).await;

        // The coordinator is one of the three, so it may have its turn as either of the others.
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
        cluster.kill(&FOUNDERS);
        cluster.restart(&FOUNDERS).await;
        load.check(cluster).await;

        let victim = leader(cluster).await;
        cluster.kill(&[victim]);
        cluster.node(victim).wipe();
        load.await_service().await;
        cluster.restart(&[victim]).await;
        load.check(cluster).await;

        // It is a voter again, or there would now be no majority.
        kill_and_restart(cluster, load, others(victim)[0]).await;
    })
    .await;
}

#[tokio::test]
async fn a_leader_is_paused_and_then_cut_off() {
    under_load(async |cluster, load| {
        let victim = leader(cluster).await;
        cluster.tell(format_args!("node {victim} is paused"));
        cluster.node(victim).process().pause();
        await_deposed(cluster, victim).await;
        load.await_service().await;
        cluster.node(victim).process().resume();
        load.check(cluster).await;

        cluster.isolate(leader(cluster).await);
        outlast_partition(cluster, load, victim).await;
    })
    .await;
}

#[tokio::test]
async fn a_leader_is_cut_off_one_way() {
    under_load(async |cluster, load| {
        for is_heard in [false, true] {
            let victim = leader(cluster).await;
            for other in others(victim) {
                let (from, to) = if is_heard { (other, victim) } else { (victim, other) };
                cluster.tell(format_args!("nothing gets from node {from} to node {to}"));
                cluster.switchboard.cut(from, to);
            }
            outlast_partition(cluster, load, victim).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_rolling_restart_hands_over_and_fails_no_write() {
    under_load(async |cluster, load| {
        for id in FOUNDERS {
            // A leader that returns to its preferred node leaves a moment without one.
            cluster.settled_leaders(TOPIC).await;
            cluster.tell(format_args!("SIGTERM to node {id}"));
            // So an election could begin only after a silence, and the look below comes sooner.
            cluster.switchboard.hide_exit(id);
            assert_eq!(cluster.node(id).terminate().await.code(), Some(0));

            let mut views = Vec::new();
            for other in others(id) {
                views.extend(cluster.client(other).await.topic(TOPIC).await.unwrap().partitions);
            }
            let is_led = |index| {
                views.iter().any(|it| it.index == index && it.leader.is_some_and(|it| it != id))
            };
            assert!(views.iter().all(|it| is_led(it.index)), "{id} did not hand over: {views:?}");

            cluster.switchboard.heal();
            load.await_service().await;
            cluster.restart(&[id]).await;
        }
        load.check(cluster).await;
    })
    .await;
}
