//! Members of a group, each a real client, come and go.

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

    /// What it has been assigned (true) and has had revoked (false), in order.
    fn moves(&self) -> Vec<(bool, usize)> {
        let output = self.0.stdout();
        let whole_lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let moves = whole_lines.flat_map(|line| {
            let partitions = line.split_whitespace().skip(1);
            partitions.map(|partition| (line.starts_with("assigned"), partition.parse().unwrap()))
        });
        moves.collect()
    }

    fn owned(&self) -> BTreeSet<usize> {
        let mut owned = BTreeSet::new();
        for (assigned, partition) in self.moves() {
            if assigned {
                owned.insert(partition)
            } else {
                owned.remove(&partition)
            };
        }
        owned
    }

    fn revocations(&self) -> usize {
        self.moves().iter().filter(|(assigned, _)| !assigned).count()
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

/// Gives members of the consumer protocol the times that the classic ones choose.
async fn start_hurried() -> Deployment {
    let deployment = start().await;
    let settings = "consumer.session.timeout.ms=6000,consumer.heartbeat.interval.ms=200";
    let arguments = format!("--alter --group {GROUP} --add-config {settings}");
    kafka_tools::run(&deployment, CONFIGS, &arguments).await;
    deployment
}

async fn share_evenly(members: &[&Member]) {
    eventually(&format!("{} members share the partitions", members.len()), async || {
        let shares: Vec<_> = members.iter().map(|member| member.owned()).collect();
        shares.iter().all(|share| share.len() == PARTITIONS / members.len())
            && shares.iter().flatten().collect::<BTreeSet<_>>().len() == PARTITIONS
    })
    .await;
}

#[tokio::test]
async fn an_eager_rebalance_takes_everything_back_first() {
    let deployment = start().await;
    let first = Member::join(&deployment, Program::Java, &["eager"]);
    share_evenly(&[&first]).await;

    let second = Member::join(&deployment, Program::ConfluentKafka, &["eager"]);
    share_evenly(&[&first, &second]).await;
    assert!(first.revocations() >= PARTITIONS);

    let third = Member::join(&deployment, Program::FranzGo, &["eager"]);
    share_evenly(&[&first, &second, &third]).await;

    first.leave().await;
    share_evenly(&[&second, &third]).await;
    second.leave().await;
    third.leave().await;
    assert_eq!(deployment.client().await.groups().await.unwrap()[GROUP], "Empty");
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_cooperative_rebalance_takes_back_only_what_moves() {
    let deployment = start().await;
    for program in [Program::Java, Program::ConfluentKafka, Program::FranzGo] {
        let first = Member::join(&deployment, program, &["cooperative"]);
        share_evenly(&[&first]).await;

        let second = Member::join(&deployment, program, &["cooperative"]);
        share_evenly(&[&first, &second]).await;
        second.leave().await;
        share_evenly(&[&first]).await;
        assert_eq!(first.revocations(), PARTITIONS / 2, "{program:?}");
        first.leave().await;
    }
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_static_member_returns_without_a_rebalance() {
    let deployment = start().await;
    let steady = Member::join(&deployment, Program::Java, &["eager", "steady"]);
    share_evenly(&[&steady]).await;
    let mut restless = Member::join(&deployment, Program::FranzGo, &["eager", "restless"]);
    share_evenly(&[&steady, &restless]).await;
    let (moves, share) = (steady.moves(), restless.owned());

    restless.0.kill();
    let returned = Member::join(&deployment, Program::FranzGo, &["eager", "restless"]);
    share_evenly(&[&steady, &returned]).await;
    assert_eq!((steady.moves(), returned.owned()), (moves, share));
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_silent_member_loses_its_partitions_and_can_join_again() {
    let deployment = start().await;
    let mut sleeper = Member::join(&deployment, Program::FranzGo, &["eager"]);
    let survivor = Member::join(&deployment, Program::ConfluentKafka, &["eager"]);
    share_evenly(&[&sleeper, &survivor]).await;

    sleeper.0.pause();
    share_evenly(&[&survivor]).await;
    let group = deployment.client().await.group(GROUP).await.unwrap().unwrap();
    assert_eq!(group.members.len(), 1);

    sleeper.0.resume();
    share_evenly(&[&sleeper, &survivor]).await;
    deployment.finish_unharmed();
}

#[tokio::test]
async fn the_consumer_protocol_moves_only_what_it_must() {
    let deployment = start_hurried().await;
    let first = Member::join(&deployment, Program::Java, &["consumer"]);
    share_evenly(&[&first]).await;
    let second = Member::join(&deployment, Program::ConfluentKafka, &["consumer"]);
    share_evenly(&[&first, &second]).await;
    let mut third = Member::join(&deployment, Program::FranzGo, &["consumer"]);
    share_evenly(&[&first, &second, &third]).await;
    assert_eq!((first.revocations(), second.revocations(), third.revocations()), (4, 1, 0));

    let tool = async |class, arguments| kafka_tools::run(&deployment, class, arguments).await;
    assert_shows(&tool(GROUPS, "--describe --all-groups --state").await, &["uniform Stable 3"]);
    let settings = tool(CONFIGS, "--describe --entity-type groups").await;
    assert_shows(&settings, &["consumer.session.timeout.ms=6000"]);
    let group = deployment.client().await.group(GROUP).await.unwrap().unwrap();
    assert_eq!(Vec::from_iter(group.members.iter().map(|it| it.assignment[TOPIC].len())), [2; 3]);

    third.0.pause();
    share_evenly(&[&first, &second]).await;
    third.0.resume();
    first.leave().await;
    share_evenly(&[&second, &third]).await;
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_running_group_changes_protocol_and_back() {
    let deployment = start_hurried().await;
    let kind = async || kafka_tools::run(&deployment, GROUPS, "--list --type").await;
    let cooperative = Member::join(&deployment, Program::Java, &["cooperative"]);
    share_evenly(&[&cooperative]).await;

    let modern = Member::join(&deployment, Program::ConfluentKafka, &["consumer"]);
    share_evenly(&[&cooperative, &modern]).await;
    let late = Member::join(&deployment, Program::FranzGo, &["cooperative"]);
    share_evenly(&[&cooperative, &modern, &late]).await;
    assert_eq!(cooperative.revocations(), 4);
    assert_shows(&kind().await, &["workers Consumer"]);

    modern.leave().await;
    share_evenly(&[&cooperative, &late]).await;
    assert_shows(&kind().await, &["workers Classic"]);
    deployment.finish_quietly();
}

#[tokio::test]
async fn a_pattern_finds_a_later_topic_and_a_static_consumer_keeps_its_share() {
    let deployment = start_hurried().await;
    let client = deployment.client().await;
    client.delete_topic(TOPIC).await.unwrap();
    create_topic(&client, "unshared", 1, &[]).await;
    let join = |program, options| Member::subscribe(&deployment, program, "^sh.*", options);
    let steady = join(Program::Java, &["consumer"]);
    let restless = join(Program::ConfluentKafka, &["consumer", "restless"]);
    eventually("both have joined", async || {
        client.group(GROUP).await.unwrap().is_some_and(|group| group.members.len() == 2)
    })
    .await;
    create_topic(&client, TOPIC, PARTITIONS as i32, &[]).await;
    share_evenly(&[&steady, &restless]).await;
    let (moves, share) = (steady.moves(), restless.owned());

    restless.leave().await;
    let returned = join(Program::ConfluentKafka, &["consumer", "restless"]);
    share_evenly(&[&steady, &returned]).await;
    assert_eq!((steady.moves(), returned.owned()), (moves, share));
    deployment.finish_quietly();
}
