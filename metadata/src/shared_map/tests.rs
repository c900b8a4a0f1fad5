use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};

use esker_types::envelope::{pack, unpack};

use super::{LEFT, Link, RIGHT, SharedMap};

/// Checks the balance of every node, and returns the height.
fn checked_height(link: &Link<u8, u8>) -> u8 {
    let Some(node) = link else { return 0 };
    let (left, right) =
        (checked_height(&node.children[LEFT]), checked_height(&node.children[RIGHT]));
    assert!(left.abs_diff(right) < 2);
    assert_eq!(node.height, 1 + left.max(right));
    node.height
}

#[test]
fn it_acts_as_a_b_tree_map_and_its_copies_stay_as_they_were() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut map, mut model) = (SharedMap::<u8, u8>::default(), BTreeMap::<u8, u8>::new());
    let mut copies = Vec::new();
    for _ in 0..2000 {
        let (key, value) = (random.u8(..100), random.u8(..4));
        match random.u8(..4) {
            0 => assert_eq!(map.remove(&key), model.remove(&key)),
            1 => {
                let replace = |old: &mut u8| std::mem::replace(old, value);
                assert_eq!(map.get_mut(&key).map(replace), model.get_mut(&key).map(replace));
            }
            _ => assert_eq!(map.insert(key, value), model.insert(key, value)),
        }
        checked_height(&map.root);
        assert_eq!((map.len(), map.get(&key)), (model.len(), model.get(&key)));
        copies.push((map.clone(), model.clone()));

        let (old, old_model) = &copies[random.usize(copies.len().saturating_sub(50)..copies.len())];
        let keys = BTreeSet::from_iter(model.keys().chain(old_model.keys()));
        let all = keys.into_iter().map(|key| (key, old_model.get(key), model.get(key)));
        let expected = Vec::from_iter(all.filter(|(_, old, new)| old != new));
        assert_eq!(Vec::from_iter(map.changes_since(old)), expected);
    }
    for (copy, model) in &copies {
        assert_eq!(Vec::from_iter(copy.iter()), Vec::from_iter(model));
    }
    assert_eq!(pack(&map), pack(&model));
    assert_eq!(unpack::<SharedMap<u8, u8>>(&pack(&model)).unwrap(), map);
}

/// A value that counts how often it is copied or compared.
struct Counted<'a>(&'a Cell<usize>);

impl Clone for Counted<'_> {
    fn clone(&self) -> Self {
        self.0.set(self.0.get() + 1);
        Counted(self.0)
    }
}

impl PartialEq for Counted<'_> {
    fn eq(&self, _: &Self) -> bool {
        self.0.set(self.0.get() + 1);
        true
    }
}

#[test]
fn changing_a_copy_and_comparing_it_touches_few_entries() {
    let (touched, mut map) = (Cell::new(0), SharedMap::default());
    for key in 0..10_000_u32 {
        map.insert(2 * key, Counted(&touched));
    }
    for key in (0..20_000_u32).step_by(333) {
        touched.set(0);
        let mut copy = map.clone();
        if copy.remove(&key).is_none() {
            copy.insert(key, Counted(&touched));
        }
        assert_eq!(Vec::from_iter(copy.changes_since(&map).map(|(key, ..)| *key)), [key]);
        assert!(touched.get() < 300, "key {key} touched {} entries", touched.get());
    }
}
