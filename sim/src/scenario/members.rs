//! The phases of a run that involve a consumer group's members.

use std::sync::Arc;

use tokio::task::JoinHandle;

use super::Scenario;
use crate::checker::members::MEMBERS;
use crate::clients::{Topics, retry};

pub struct Group {
    topics: Arc<Topics>,
    members: Vec<JoinHandle<()>>,
}

impl Scenario {
    /// It must be called while the cluster has only the topics that last.
    pub(super) fn start_members(&mut self) -> Option<Group> {
        self.world.plan.members?;
        let names = self.cluster.history.lock().topics.keys().cloned().collect();
        let mut client = self.cluster.client(0);
        let prepared = async move { retry!(client.prepare_group(&names)) };
        let topics = Arc::new(self.world.finish("the group has its settings", prepared));
        let members =
            (0..MEMBERS).map(|number| self.cluster.client(0).take_part(number, topics.clone()));
        Some(Group { members: members.map(|member| self.world.spawn(member)).collect(), topics })
    }

    pub(super) fn examine_members(&mut self, group: Option<Group>) {
        let Some(Group { topics, members }) = group else { return };
        self.world.run_until("the group has settled, with an owner for each partition", |_| {
            members.iter().any(JoinHandle::is_finished)
        });
        members.iter().for_each(JoinHandle::abort);
        let mut client = self.cluster.client(0);
        self.world.finish("the group's offsets have been read", async move {
            retry!(client.fetch_group_offsets(&topics));
        });
    }
}
