//! Members of a group, each a real client, come and go.

use std::collections::BTreeSet;

use esker_tests::{Deployment, Process, eventually};

use crate::log::create_topic;
use crate::program::Program;

const TOPIC: &str = "shared";
const GROUP: &str = "workers";
const PARTITIONS: usize = 6;

struct Member(Process);

impl Member {
    /// `options` are the strategy and, for a static member, its instance id.
    fn join(deployment: &Deployment, program: Program, options: &[&str]) -> Member {
        let mut command = program.command("member", &deployment.bootstrap(), &[TOPIC, GROUP]);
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
