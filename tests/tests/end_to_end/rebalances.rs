//! Real clients join and leave a consumer group.

use std::collections::BTreeSet;

use esker_tests::{Deployment, Process, eventually};

use crate::kafka_tools::{self, CONFIGS, GROUPS, assert_shows};
use crate::log::create_topic;
use crate::program::Program;

const TOPIC: &str = "shared";
const GROUP: &str = "workers";
const PARTITIONS: usize = 6;

struct Member(Process);

impl Member {
    /// `options` are the strategy and, for a static member, its instance id.
    fn join(deployment: &Deployment, program: Program, options: &[&str]) -> Member {
        Member::subscribe(deployment, program, TOPIC, options)
    }

    fn subscribe(deployment: &Deployment, program: Program, to: &str, options: &[&str]) -> Member {
        let mut command = program.command("member", &deployment.bootstrap(), &[to, GROUP]);
        Member(Process::spawn(command.args(options)))
    }

    /// The partitions that the member has been assigned (true) and has had revoked (false), in
    /// order.
    fn assignment_changes(&self) -> Vec<(bool, usize)> {
        let output = self.0.stdout();
        let whole_lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let assignment_changes = whole_lines.flat_map(|line| {
            let partitions = line.split_whitespace().skip(1);
            partitions.map(|partition| (line.starts_with("assigned"), partition.parse().unwrap()))
        });
        assignment_changes.collect()
    }

    fn owned(&self) -> BTreeSet<usize> {
        let mut owned = BTreeSet::new();
        for (assigned, partition) in self.assignment_changes() {
            if assigned {
                owned.insert(partition)
            } else {
                owned.remove(&partition)
            };
        }
        owned
    }

    fn revocations(&self) -> usize {
        self.assignment_changes().iter().filter(|(assigned, _)| !assigned).count()
    }

    async fn leave(mut self) {
        self.0.finish_input("");
        assert!(self.0.wait().await.success());
    }
}

async fn start() -> Deployment {
    let deployment = Deployment::chosen().await;
    create_topic(&deployment.client().await, TOPIC, PARTITIONS as i32, &[]).await;
    deployment
}

/// Gives members that use the consumer protocol the same short session timeout and heartbeat
/// interval that the classic members set for themselves.
async fn start_with_short_timeouts() -> Deployment {
    let deployment = start().await;
    let settings = "consumer.session.timeout.ms=6000,consumer.heartbeat.interval.ms=200";
    let arguments = format!("--alter --group {GROUP} --add-config {settings}");
    kafka_tools::run(&deployment, CONFIGS, &arguments).await;
    deployment
}

async fn await_even_assignment(members: &[&Member]) {
    eventually(&format!("{} members share the partitions", members.len()), async || {
        let assignments: Vec<_> = members.iter().map(|member| member.owned()).collect();
        assignments.iter().all(|assignment| assignment.len() == PARTITIONS / members.len())
            && assignments.iter().flatten().collect::<BTreeSet<_>>().len() == PARTITIONS
    })
    .await;
}

#[tokio::test]
async fn an_eager_rebalance_revokes_every_partition_first() {
    let deployment = start().await;
    let first = Member::join(&deployment, Program::Java, &["eager"]);
    await_even_assignment(&[&first]).await;

    let second = Member::join(&deployment, Program::ConfluentKafka, &["eager"]);
    await_even_assignment(&[&first, &second]).await;
    assert!(first.revocations() >= PARTITIONS);

    let third = Member::join(&deployment, Program::FranzGo, &["eager"]);
    await_even_assignment(&[&first, &second, &third]).await;

    first.leave().await;
    await_even_assignment(&[&second, &third]).await;
    second.leave().await;
    third.leave().await;
    assert_eq!(deployment.client().await.groups().await.unwrap()[GROUP], "Empty");
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_cooperative_rebalance_revokes_only_the_partitions_that_move() {
    let deployment = start().await;
    for program in [Program::Java, Program::ConfluentKafka, Program::FranzGo] {
        let first = Member::join(&deployment, program, &["cooperative"]);
        await_even_assignment(&[&first]).await;

        let second = Member::join(&deployment, program, &["cooperative"]);
        await_even_assignment(&[&first, &second]).await;
        second.leave().await;
        await_even_assignment(&[&first]).await;
        assert_eq!(first.revocations(), PARTITIONS / 2, "{program:?}");
        first.leave().await;
    }
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_static_member_returns_without_a_rebalance() {
    let deployment = start().await;
    let steady = Member::join(&deployment, Program::Java, &["eager", "steady"]);
    await_even_assignment(&[&steady]).await;
    let mut restarting = Member::join(&deployment, Program::FranzGo, &["eager", "restless"]);
    await_even_assignment(&[&steady, &restarting]).await;
    let (assignment_changes, assignment) = (steady.assignment_changes(), restarting.owned());

    restarting.0.kill();
    let returned = Member::join(&deployment, Program::FranzGo, &["eager", "restless"]);
    await_even_assignment(&[&steady, &returned]).await;
    assert_eq!((steady.assignment_changes(), returned.owned()), (assignment_changes, assignment));
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_silent_member_loses_its_partitions_and_can_join_again() {
    let deployment = start().await;
    let mut paused = Member::join(&deployment, Program::FranzGo, &["eager"]);
    let survivor = Member::join(&deployment, Program::ConfluentKafka, &["eager"]);
    await_even_assignment(&[&paused, &survivor]).await;

    paused.0.pause();
    await_even_assignment(&[&survivor]).await;
    let group = deployment.client().await.group(GROUP).await.unwrap().unwrap();
    assert_eq!(group.members.len(), 1);

    paused.0.resume();
    await_even_assignment(&[&paused, &survivor]).await;
    deployment.finish_without_crash();
}

#[tokio::test]
async fn the_consumer_protocol_moves_only_what_it_must() {
    let deployment = start_with_short_timeouts().await;
    let first = Member::join(&deployment, Program::Java, &["consumer"]);
    await_even_assignment(&[&first]).await;
    let second = Member::join(&deployment, Program::ConfluentKafka, &["consumer"]);
    await_even_assignment(&[&first, &second]).await;
    let mut third = Member::join(&deployment, Program::FranzGo, &["consumer"]);
    await_even_assignment(&[&first, &second, &third]).await;
    assert_eq!((first.revocations(), second.revocations(), third.revocations()), (4, 1, 0));

    let tool = async |class, arguments| kafka_tools::run(&deployment, class, arguments).await;
    assert_shows(&tool(GROUPS, "--describe --all-groups --state").await, &["uniform Stable 3"]);
    let settings = tool(CONFIGS, "--describe --entity-type groups").await;
    assert_shows(&settings, &["consumer.session.timeout.ms=6000"]);
    let group = deployment.client().await.group(GROUP).await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(group.members.iter().map(|it| it.assignment[TOPIC].len())), [2; 3]);

    third.0.pause();
    await_even_assignment(&[&first, &second]).await;
    third.0.resume();
    first.leave().await;
    await_even_assignment(&[&second, &third]).await;
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_running_group_switches_to_the_consumer_protocol_and_back() {
    let deployment = start_with_short_timeouts().await;
    let group_type = async || kafka_tools::run(&deployment, GROUPS, "--list --type").await;
    let cooperative = Member::join(&deployment, Program::Java, &["cooperative"]);
    await_even_assignment(&[&cooperative]).await;

    let consumer_protocol = Member::join(&deployment, Program::ConfluentKafka, &["consumer"]);
    await_even_assignment(&[&cooperative, &consumer_protocol]).await;
    let late = Member::join(&deployment, Program::FranzGo, &["cooperative"]);
    await_even_assignment(&[&cooperative, &consumer_protocol, &late]).await;
    assert_eq!(cooperative.revocations(), 4);
    assert_shows(&group_type().await, &["workers Consumer"]);

    consumer_protocol.leave().await;
    await_even_assignment(&[&cooperative, &late]).await;
    assert_shows(&group_type().await, &["workers Classic"]);
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_pattern_matches_a_new_topic_and_a_static_member_keeps_its_assignment() {
    let deployment = start_with_short_timeouts().await;
    let client = deployment.client().await;
    client.delete_topic(TOPIC).await.unwrap();
    create_topic(&client, "unshared", 1, &[]).await;
    let join = |program, options| Member::subscribe(&deployment, program, "^sh.*", options);
    let steady = join(Program::Java, &["consumer"]);
    let restarting = join(Program::ConfluentKafka, &["consumer", "restless"]);
    eventually("both members have joined", async || {
        client.group(GROUP).await.unwrap().is_some_and(|group| group.members.len() == 2)
    })
    .await;
    create_topic(&client, TOPIC, PARTITIONS as i32, &[]).await;
    await_even_assignment(&[&steady, &restarting]).await;
    let (assignment_changes, assignment) = (steady.assignment_changes(), restarting.owned());

    restarting.leave().await;
    let returned = join(Program::ConfluentKafka, &["consumer", "restless"]);
    await_even_assignment(&[&steady, &returned]).await;
    assert_eq!((steady.assignment_changes(), returned.owned()), (assignment_changes, assignment));
    deployment.finish_quietly();
}
