//! The voters of the catalog and of the shards, as nodes join, drain and leave.

use std::collections::{BTreeMap, BTreeSet};

use esker_metadata::catalog::placement::{catalog_voters, plan_rebalance};
use esker_metadata::catalog::{Catalog, Command, FeatureLevel, Identity, Moved, Node};
use esker_types::envelope::pack;
use esker_types::{ClusterId, NodeId};

fn node(rack: Option<char>, feature_level: FeatureLevel) -> Node {
    Node {
        incarnation: 7,
        host: "h".into(),
        port: 1,
        peer_address: None,
        rack: rack.map(String::from),
        draining: false,
        listeners: [].into(),
        feature_level,
    }
}

fn found(node: Node) -> Command {
    let identity = Identity { cluster: ClusterId::default(), generation: 1, has_store: false };
    Command::Found { identity, id: NodeId(1), node }
}

fn register(id: i32, rack: Option<char>) -> Command {
    Command::Register { id: NodeId(id), node: node(rack, FeatureLevel::LATEST) }
}

fn drain(id: i32) -> Command {
    Command::Drain { node: NodeId(id), draining: true }
}

fn avoiding(absent: i32, command: Command) -> Command {
    Command::Avoiding { absent: vec![NodeId(absent)], command: Box::new(command) }
}

fn end_moves(catalog: &Catalog) -> Command {
    let moved =
        catalog.placements().map(|(unit, it)| Moved { unit, replicas: it.destination().to_vec() });
    Command::Moved(moved.collect())
}

/// Applies a command, and ends the moves that it has begun.
fn carry_out(catalog: &mut Catalog, command: Command) {
    catalog.apply(command).unwrap();
    let moved = end_moves(catalog);
    catalog.apply(moved).unwrap();
}

/// Each character is the rack of one node, from node 1 on. A node of `-` has no rack.
fn cluster(racks: &str) -> Catalog {
    let mut catalog = Catalog::default();
    for (id, rack) in (1..).zip(racks.chars()) {
        let rack = (rack != '-').then_some(rack);
        let command =
            if id == 1 { found(node(rack, FeatureLevel::LATEST)) } else { register(id, rack) };
        carry_out(&mut catalog, command);
    }
    catalog
}

/// The voters of the catalog, and then those of each shard.
fn voter_sets(catalog: &Catalog) -> Vec<Vec<NodeId>> {
    let mut sets = vec![catalog_voters(&catalog.nodes, catalog.feature_level)];
    sets.extend(catalog.shards.iter().map(|shard| shard.replicas.clone()));
    sets
}

fn widths(catalog: &Catalog) -> Vec<usize> {
    voter_sets(catalog).iter().map(|voters| BTreeSet::from_iter(voters).len()).collect()
}

fn shards_on(catalog: &Catalog, id: i32) -> usize {
    catalog.shards.iter().filter(|shard| shard.is_held_by(NodeId(id))).count()
}

fn survives_any_rack(catalog: &Catalog) -> bool {
    voter_sets(catalog).iter().all(|voters| {
        let mut in_rack = BTreeMap::<Option<String>, usize>::new();
        for id in voters {
            *in_rack.entry(catalog.nodes[id].rack.clone()).or_default() += 1;
        }
        in_rack.values().all(|count| 2 * count < voters.len())
    })
}

#[test]
fn voters_grow_and_shrink_with_the_nodes() {
    let mut catalog = cluster("-");
    for (id, width) in [(2, 2), (3, 3), (4, 3), (5, 5), (6, 5)] {
        carry_out(&mut catalog, register(id, None));
        assert_eq!(widths(&catalog), [width; 5], "with node {id}");
    }
    for (id, width) in [(1, 5), (2, 3)] {
        carry_out(&mut catalog, drain(id));
        assert_eq!(widths(&catalog), [width; 5], "without node {id}");
        assert!(!voter_sets(&catalog).concat().contains(&NodeId(id)));
    }
    carry_out(&mut catalog, Command::Remove { node: NodeId(1) });
    carry_out(&mut catalog, Command::Drain { node: NodeId(2), draining: false });
    assert_eq!(widths(&catalog), [5; 5]);
}

#[test]
fn shards_and_their_leaders_spread_over_a_large_cluster() {
    for count in 3..=30 {
        let catalog = cluster(&"-".repeat(count));
        let held = BTreeSet::from_iter(catalog.nodes.keys().map(|id| shards_on(&catalog, id.0)));
        let (least, most) = (*held.first().unwrap(), *held.last().unwrap());
        assert!(most - least <= 1, "{count} nodes hold {held:?} shards");
        let leaders = BTreeSet::from_iter(voter_sets(&catalog).iter().map(|voters| voters[0]));
        assert_eq!(leaders.len(), count.min(5), "{count} nodes have the leaders {leaders:?}");
        assert_eq!(plan_rebalance(&catalog), [], "{count} nodes");
        if count >= 25 {
            let voters = BTreeSet::from_iter(voter_sets(&catalog).concat());
            assert_eq!(voters.len(), 25, "no node should vote twice");
        }
    }
}

#[test]
fn no_rack_of_three_has_a_majority_in_any_order_of_joining() {
    for number in 0..3_usize.pow(6) {
        let digits = (0..6).map(|place| number / 3_usize.pow(place) % 3);
        let racks: String = digits.map(|digit| ['a', 'b', 'c'][digit]).collect();
        let mut sizes = ['a', 'b', 'c'].map(|rack| racks.matches(rack).count());
        sizes.sort_unstable();
        let mut catalog = cluster(&racks);
        // Five voters on these nodes would have three in one rack.
        let width = if sizes == [1, 1, 4] { 3 } else { 5 };
        assert_eq!(widths(&catalog), [width; 5], "{racks}");
        if sizes[0] > 0 {
            assert!(survives_any_rack(&catalog), "{racks}");
        }
        if sizes == [2, 2, 2] {
            carry_out(&mut catalog, drain(1));
            assert!(survives_any_rack(&catalog), "{racks} without node 1");
        }
    }
}

#[test]
fn shards_follow_a_change_of_rack() {
    let mut catalog = cluster("aaabc");
    assert_eq!(widths(&catalog), [3; 5]);
    carry_out(&mut catalog, register(3, Some('b')));
    assert_eq!(widths(&catalog), [5; 5]);
    assert!(survives_any_rack(&catalog));
}

#[test]
fn no_shard_moves_to_a_node_that_may_be_down() {
    let mut catalog = cluster("-----");
    carry_out(&mut catalog, avoiding(2, drain(1)));
    assert_eq!((widths(&catalog), shards_on(&catalog, 2)), (vec![3; 5], 0));

    let before = catalog.shards.clone();
    carry_out(&mut catalog, register(3, None));
    assert_eq!(catalog.shards, before, "a restart should move nothing");

    let mut catalog = cluster(&"-".repeat(10));
    for id in 1..=3 {
        carry_out(&mut catalog, avoiding(10, drain(id)));
    }
    carry_out(&mut catalog, register(11, None));
    assert!(shards_on(&catalog, 10) <= 2 && shards_on(&catalog, 11) >= 2);
    assert_eq!(widths(&catalog), [5; 5]);
}

#[test]
fn a_cluster_of_the_first_release_gets_five_voters_with_its_last_upgraded_node() {
    let mut catalog = Catalog::default();
    let old = || node(None, FeatureLevel::FIRST);
    let joins = (2..=7).map(|id| Command::Register { id: NodeId(id), node: old() });
    for command in [found(old())].into_iter().chain(joins) {
        assert_eq!(catalog.apply_entry(&pack(&command), FeatureLevel::LATEST), Ok(true));
    }
    for id in 1..=6 {
        carry_out(&mut catalog, register(id, None));
        assert_eq!((widths(&catalog), shards_on(&catalog, 4)), (vec![3; 5], 0));
    }
    carry_out(&mut catalog, register(7, None));
    assert_eq!(widths(&catalog), [5; 5]);
    assert!((1..=7).all(|id| (2..=3).contains(&shards_on(&catalog, id))));
}
