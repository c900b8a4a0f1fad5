//! The phases of a run that involve an operator's mistakes.

use tokio::task::JoinHandle;

use super::Scenario;
use crate::checker::undo::TOPIC;
use crate::clients::retry;

impl Scenario {
    /// It must be called once the topics that last have been listed.
    pub(super) fn start_mistakes(&mut self) -> Option<JoinHandle<()>> {
        let (topic, mut client) = (self.world.plan.undo_topic()?, self.cluster.client(0));
        self.world.finish("the topic of the mistakes exists", async move {
            retry!(client.create_topic(&topic));
            retry!(client.flush_notes());
        });
        self.cluster.history.lock().topics.remove(TOPIC);
        Some(self.world.spawn(self.cluster.client(0).make_mistakes()))
    }

    /// Leaves one more mistake, for a restore to carry over.
    pub(super) fn examine_undo(&mut self) {
        if self.world.plan.undo_topic().is_none() {
            return;
        }
        let mut client = self.cluster.client(0);
        self.world.finish("every mistake has been taken back", async move {
            while client.take_mistakes_back().await.is_none()
                || client.flush_notes().await.is_none()
            {
                client.back_off().await;
            }
            client.make_mistake().await;
        });
    }
}
