//! The range and uniform assignors. They identify each member by its index in a list.

use std::collections::{BTreeMap, BTreeSet};

use esker_access::{Operation, ResourceType};
use esker_metadata::catalog::Catalog;
use esker_types::{PartitionId, TopicId};

use crate::groups::pattern::Pattern;
use crate::topics::ReadableTopics;
use esker_coordinator_state::consumer::{Partitions, Subscription};

/// Balancing one subscriber set can unbalance another that shares its members. Few groups need a
/// third pass.
const PASSES_MAX: usize = 16;
/// Compiling a pattern costs a fixed number of steps, and one more for each
/// `PATTERN_BYTES_PER_STEP` bytes of the result.
const PATTERN_STEPS: usize = 500;
const PATTERN_BYTES_PER_STEP: usize = 16;

/// A set of members, and the topics that exactly those members subscribe to.
pub(crate) struct SubscriberSet {
    /// The members' indexes. The list is sorted, and is never empty.
    members: Vec<usize>,
    topics: Vec<(TopicId, i32)>,
}

impl SubscriberSet {
    pub fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        let of = |&(topic, count)| (0..count).map(move |index| PartitionId { topic, index });
        self.topics.iter().flat_map(of)
    }
}

/// Returns the subscriber sets, smallest first, and roughly how many steps it takes to find and
/// assign them all.
pub(crate) fn subscriber_sets<'a>(
    catalog: &Catalog,
    subscriptions: impl Iterator<Item = &'a Subscription>,
) -> (Vec<SubscriberSet>, usize) {
    // Most members have the same subscription, so each distinct one is looked up only once.
    let (mut by_names, mut by_pattern) = (BTreeMap::new(), BTreeMap::new());
    let mut steps = 0;
    for (member, Subscription { topics, pattern, viewer }) in subscriptions.enumerate() {
        steps += 1 + topics.len();
        by_names.entry(topics).or_insert_with(Vec::new).push(member);
        if let Some(pattern) = pattern {
            let viewers = by_pattern.entry(pattern).or_insert_with(BTreeMap::new);
            viewers.entry(viewer).or_insert_with(Vec::new).push(member);
        }
    }
    steps += by_pattern.len() * (PATTERN_STEPS + catalog.topics.iter().len());
    let named = by_names.into_iter().map(|(names, members)| {
        (Vec::from_iter(names.iter().filter_map(|name| catalog.readable_by_name(name))), members)
    });
    let matched = by_pattern.into_iter().filter_map(|(source, viewers)| {
        let pattern = Pattern::new(source).ok()?;
        let all: Vec<_> = catalog.listed_topics().filter(|it| pattern.matches(&it.name)).collect();
        steps += pattern.size_bytes() / PATTERN_BYTES_PER_STEP + viewers.len() * all.len();
        Some(viewers.into_iter().map(move |(viewer, members)| {
            let acls = &catalog.access.acls;
            let sees = |who, name| acls.allows(who, Operation::Describe, ResourceType::Topic, name);
            let seen = all.iter().filter(|it| viewer.iter().all(|who| sees(who, &it.name)));
            (seen.copied().collect(), members)
        }))
    });

    let (mut member_lists, mut lists_of) = (Vec::new(), BTreeMap::<_, Vec<usize>>::new());
    for (topics, members) in named.chain(matched.flatten()) {
        for topic in topics {
            let topic = (topic.id, topic.partitions.len() as i32);
            lists_of.entry(topic).or_default().push(member_lists.len());
        }
        member_lists.push(members);
    }
    let mut topics_of = BTreeMap::<_, Vec<_>>::new();
    lists_of.into_iter().for_each(|(topic, key)| topics_of.entry(key).or_default().push(topic));
    let subscriber_sets = topics_of.into_iter().map(|(key, topics)| {
        let members: BTreeSet<_> = key.iter().flat_map(|list| &member_lists[*list]).collect();
        SubscriberSet { members: members.into_iter().copied().collect(), topics }
    });
    let mut subscriber_sets: Vec<_> = subscriber_sets.collect();
    subscriber_sets.sort_by_key(|set| set.members.len());
    steps +=
        subscriber_sets.iter().map(|it| it.members.len() + it.partitions().count()).sum::<usize>();
    (subscriber_sets, steps)
}

/// Cuts each topic into ranges, so that a member gets the same partitions of topics of the same
/// size.
pub(crate) fn range(subscriber_sets: &[SubscriberSet], member_count: usize) -> Vec<Partitions> {
    let mut targets = vec![Partitions::new(); member_count];
    for SubscriberSet { members, topics } in subscriber_sets {
        for &(topic, count) in topics {
            let (share, extra) = (count as usize / members.len(), count as usize % members.len());
            let mut partitions = (0..count).map(|index| PartitionId { topic, index });
            for (place, member) in members.iter().take(count as usize).enumerate() {
                let share = share + usize::from(place < extra);
                targets[*member].extend(partitions.by_ref().take(share));
            }
        }
    }
    targets
}

/// The member whose previous target contained a partition.
pub(crate) struct Claim {
    pub member: usize,
    /// The member already owns the partition, so moving it costs a revocation.
    pub is_held: bool,
}

/// Evens out the members' partition counts, and moves as few partitions as that needs.
pub(crate) fn uniform(
    subscriber_sets: &[SubscriberSet],
    member_count: usize,
    claims: &BTreeMap<PartitionId, Claim>,
) -> Vec<Partitions> {
    let mut loads = vec![0; member_count];
    let mut distributions: Vec<_> =
        subscriber_sets.iter().map(|it| Distribution::new(it, claims, &mut loads)).collect();
    for _ in 0..PASSES_MAX {
        let moves: usize = distributions.iter_mut().map(|it| it.level(&mut loads)).sum();
        if moves == 0 {
            break;
        }
    }
    let mut targets = vec![Partitions::new(); member_count];
    for (member, partitions) in distributions.into_iter().flat_map(|it| it.assigned) {
        targets[member].extend(partitions);
    }
    targets
}

/// The partitions of one subscriber set, while they are being distributed among its members.
struct Distribution<'a> {
    members: &'a [usize],
    /// Each member's partitions. Those that are cheapest to take away come last.
    assigned: BTreeMap<usize, Vec<PartitionId>>,
    unclaimed: Vec<PartitionId>,
}

impl<'a> Distribution<'a> {
    fn new(
        set: &'a SubscriberSet,
        claims: &BTreeMap<PartitionId, Claim>,
        loads: &mut [usize],
    ) -> Self {
        let members = &set.members[..];
        let mut distribution = Self { members, assigned: BTreeMap::new(), unclaimed: Vec::new() };
        for partition in set.partitions() {
            match claims.get(&partition).filter(|it| members.binary_search(&it.member).is_ok()) {
                Some(claim) => distribution.give(claim.member, partition, loads),
                None => distribution.unclaimed.push(partition),
            }
        }
        // Sorting by index gives a new member some partitions of each topic, and not all of one
        // topic.
        let attachment = |id: &PartitionId| (!claims[id].is_held, id.index);
        for partitions in distribution.assigned.values_mut() {
            partitions.sort_by_cached_key(attachment);
        }
        distribution
    }

    fn give(&mut self, member: usize, partition: PartitionId, loads: &mut [usize]) {
        self.assigned.entry(member).or_default().push(partition);
        loads[member] += 1;
    }

    /// Gives the least loaded member the unclaimed partitions, and then those that the most loaded
    /// member can spare. Returns how many partitions were given.
    fn level(&mut self, loads: &mut [usize]) -> usize {
        let mut takers: BTreeSet<_> = self.members.iter().map(|&it| (loads[it], it)).collect();
        // A member that takes a partition is never two ahead of the least loaded member, so it need
        // not be added to `givers` again.
        let mut givers: BTreeSet<_> = self.assigned.keys().map(|&it| (loads[it], it)).collect();
        let mut moves = 0;
        while let Some(&(least, taker)) = takers.first() {
            let partition = match self.unclaimed.pop() {
                Some(partition) => partition,
                None => {
                    let busiest = givers.pop_last().filter(|(most, _)| *most > least + 1);
                    let Some((most, giver)) = busiest else { break };
                    let spared = self.assigned.get_mut(&giver).and_then(Vec::pop);
                    let Some(partition) = spared else { continue };
                    loads[giver] = most - 1;
                    takers.remove(&(most, giver));
                    takers.insert((most - 1, giver));
                    givers.insert((most - 1, giver));
                    partition
                }
            };
            self.give(taker, partition, loads);
            takers.remove(&(least, taker));
            takers.insert((least + 1, taker));
            moves += 1;
        }
        moves
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    fn topic(number: usize, partitions: i32) -> (TopicId, i32) {
        (TopicId(uuid::Uuid::from_u128(number as u128)), partitions)
    }

    fn claims(targets: &[Partitions]) -> BTreeMap<PartitionId, Claim> {
        let claims = targets.iter().enumerate().flat_map(|(member, target)| {
            target.iter().map(move |id| (*id, Claim { member, is_held: true }))
        });
        claims.collect()
    }

    #[test]
    fn range_gives_the_same_runs_of_topics_of_one_size() {
        let set = SubscriberSet { members: vec![0, 1, 2], topics: vec![topic(1, 5), topic(2, 5)] };
        let indexes = |target: &Partitions| target.iter().map(|it| it.index).collect::<Vec<_>>();
        let runs: Vec<_> = range(&[set], 3).iter().map(indexes).collect();
        assert_eq!(runs, [vec![0, 1, 0, 1], vec![2, 3, 2, 3], vec![4, 4]]);
    }

    #[test]
    fn uniform_moves_only_a_newcomers_share() {
        let topics = vec![topic(1, 60), topic(2, 60)];
        let mut targets = Vec::new();
        for count in 1..20 {
            let set = SubscriberSet { members: (0..count).collect(), topics: topics.clone() };
            let next = uniform(&[set], count, &claims(&targets));
            assert!(next.iter().zip(&targets).all(|(new, old)| new.is_subset(old)));
            assert!(next.iter().all(|it| (120 / count..=120 / count + 1).contains(&it.len())));
            let newcomer = &next[count - 1];
            assert_eq!(newcomer.len(), 120 / count);
            if count == 2 {
                assert_eq!(newcomer.iter().filter(|it| it.topic == topics[0].0).count(), 30);
            }
            targets = next;
        }
    }

    #[test]
    fn uniform_leaves_no_move_that_would_help_and_then_stays() {
        for seed in 0..300 {
            let mut random = Rng::with_seed(seed);
            let (count, mut targets) = (random.usize(1..12), Vec::new());
            for _ in 0..3 {
                let subscriber_sets: Vec<_> = (0..random.usize(1..6))
                    .map(|number| {
                        let one = random.usize(..count);
                        let members = (0..count).filter(|it| *it == one || random.bool()).collect();
                        SubscriberSet { members, topics: vec![topic(number, random.i32(1..40))] }
                    })
                    .collect();
                targets = uniform(&subscriber_sets, count, &claims(&targets));
                let owners = claims(&targets);
                assert_eq!(owners.len(), targets.iter().map(Partitions::len).sum::<usize>());
                for SubscriberSet { members, topics } in &subscriber_sets {
                    let least = members.iter().map(|it| targets[*it].len()).min().unwrap();
                    for index in 0..topics[0].1 {
                        let owner = owners[&PartitionId { topic: topics[0].0, index }].member;
                        assert!(members.contains(&owner), "seed {seed}");
                        assert!(targets[owner].len() <= least + 1, "seed {seed}");
                    }
                }
                assert_eq!(uniform(&subscriber_sets, count, &owners), targets, "seed {seed}");
            }
        }
    }
}
