//! Which topic, and which of its partitions, a worker is served from next.
//!
//! A topic that has fewer records on lease than are reserved for it comes first. Next, with a
//! strict order, comes the topic that is listed earliest. Otherwise the choice is the topic that
//! has been served least for its weight.
//!
//! A Kafka worker fetches from each node separately. So where topics have priorities, a fetch
//! returns nothing while the next topic can be served only by another node.

use std::collections::BTreeSet;

use esker_types::{PartitionId, TopicId};

use super::active::ActiveQueue;
use super::leader::{Scheduler, Waiter};
use super::lease::Ready;
use esker_coordinator_state::queue::partitions_of;

/// What a record costs a topic of weight 1.
const STRIDE: u128 = 1 << 32;

impl Scheduler {
    pub fn next_partition<'a>(
        &mut self,
        offers: impl Iterator<Item = &'a PartitionId>,
        ready: &BTreeSet<PartitionId>,
    ) -> Option<PartitionId> {
        let both: Vec<_> = offers.filter(|id| ready.contains(id)).collect();
        // A plain counter could fall into step with the rotation of topics, and always miss some
        // partition.
        self.round = self.round.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        both.get((self.round >> 33).checked_rem(both.len())?).map(|id| **id)
    }

    pub fn forget(&mut self, topic: TopicId) {
        self.served.remove(&topic);
    }

    fn served(&self, topic: TopicId) -> u128 {
        self.served.get(&topic).map_or(self.floor, |served| self.floor.max(*served))
    }
}

impl ActiveQueue<'_> {
    /// Chooses a topic, and how many of the `room` records may come from it.
    pub(super) fn choose(
        &self,
        waiter: &Waiter,
        ready: &Ready,
        room: i64,
    ) -> Option<(TopicId, i64)> {
        let offers = |topic| waiter.offers.range(partitions_of(topic));
        let can_deliver = |topic| offers(topic).any(|id| ready[&topic].contains(id));
        let member = self.queue.members.get(&*waiter.worker);
        let wants = |topic| match member {
            _ if !self.settings.has_priorities() => can_deliver(topic),
            Some(member) => member.assigned.contains_key(&topic),
            None => can_deliver(topic),
        };
        let topics =
            ready.keys().copied().filter(|topic| wants(*topic) && self.room_for(*topic) > 0);
        let topics: Vec<_> = topics.collect();
        let rank = |topic: TopicId| {
            let place = self.settings.topics.iter().position(|it| it == self.name_of(topic));
            self.settings.is_strict.then(|| place.unwrap_or(usize::MAX))
        };
        let precedence = |topic: &TopicId| {
            (
                self.unused_reservation(*topic) == 0,
                rank(*topic),
                self.leader.scheduler.served(*topic),
            )
        };
        let topic =
            topics.iter().copied().min_by_key(precedence).filter(|topic| can_deliver(*topic))?;
        let weights: i64 = topics.iter().map(|topic| self.weight(*topic)).sum();
        let share = match self.unused_reservation(topic) {
            0 if self.settings.is_strict => room,
            0 => (room.saturating_mul(self.weight(topic)) / weights).max(1),
            unused_reservation => unused_reservation.min(room),
        };
        Some((topic, share.min(self.room_for(topic))))
    }

    pub(super) fn charge(&mut self, topic: TopicId, count: i64) {
        let cost = count as u128 * STRIDE / self.weight(topic) as u128;
        let scheduler = &mut self.leader.scheduler;
        scheduler.floor = scheduler.served(topic);
        scheduler.served.insert(topic, scheduler.floor + cost);
    }

    fn name_of(&self, topic: TopicId) -> &str {
        self.catalog.topics.by_id(topic).map_or("", |topic| &topic.name)
    }

    fn weight(&self, topic: TopicId) -> i64 {
        self.settings.weights.get(self.name_of(topic)).copied().unwrap_or(1)
    }

    /// How many of the leases that are reserved for the topic are not in use.
    fn unused_reservation(&self, topic: TopicId) -> i64 {
        let reserved = self.settings.reserved.get(self.name_of(topic));
        reserved.map_or(0, |reserved| (reserved - self.leader.index.by_topic.get(&topic)).max(0))
    }

    /// How many more records the topic may lease: the rest of the queue's limit, less the other
    /// topics' unused reservations.
    fn room_for(&self, topic: TopicId) -> i64 {
        let others =
            self.settings.reserved.keys().filter_map(|name| self.catalog.topics.by_name(name));
        let kept: i64 =
            others.filter(|it| it.id != topic).map(|it| self.unused_reservation(it.id)).sum();
        self.settings.leased_max - self.leader.index.leased - kept
    }
}
