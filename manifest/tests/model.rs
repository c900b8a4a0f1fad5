//! The tree against a flat list of fragments, and the formats against their golden bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use esker_manifest::{
    AppendTimes, Change, EditError, Entry, ObjectName, Retention, Root, Span, index_node,
};
use esker_types::envelope::{pack, unpack};
use esker_types::{Offset, Term};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const FAN_OUT: usize = 3;

fn fragment(id: u64, base: i64, next: i64, size_bytes: u64, timestamp_ms: i64) -> Entry {
    Entry {
        name: ObjectName { level: 0, base_offset: Offset(base), generation: 1, term: Term(2), id },
        next_offset: Offset(next),
        size_bytes,
        index_bytes: 99,
        largest_timestamp_ms: timestamp_ms,
        retention_timestamp_ms: timestamp_ms,
        oldest_open_transaction: None,
    }
}

/// A root, and the objects that a store would hold if it deleted all that edits dropped.
#[derive(Default)]
struct Tree {
    root: Root,
    objects: BTreeMap<ObjectName, Vec<u8>>,
}

impl Tree {
    fn change(&mut self, change: Change) {
        for dropped in self.root.dropped_by(&change) {
            self.delete(dropped, dropped.next_offset <= self.start_after(&change));
        }
        if let Change::Append(new) = &change {
            self.objects.insert(new.name, Vec::new());
        }
        let edit = unpack(&pack(&self.root.edit(change))).unwrap();
        self.root.apply(&edit).unwrap();
        assert!(matches!(self.root.apply(&edit), Err(EditError::Stale { .. })));
    }

    fn start_after(&self, change: &Change) -> Offset {
        if let Change::Trim(start) = change { *start } else { self.root.start_offset() }
    }

    fn delete(&mut self, entry: Entry, with_children: bool) {
        if entry.is_index_node() && with_children {
            self.children(&entry).iter().for_each(|child| self.delete(*child, true));
        }
        self.objects.remove(&entry.name).unwrap();
    }

    fn children(&self, entry: &Entry) -> Arc<[Entry]> {
        index_node::decode(entry, &self.objects[&entry.name]).unwrap()
    }

    fn fold_and_unfold(&mut self, fan_out: usize) {
        loop {
            if let Some(first) = self.root.entries().first().filter(|first| first.is_index_node()) {
                self.change(Change::Unfold(self.children(first).to_vec()));
            } else if let Some(range) = self.root.foldable(fan_out) {
                let children = &self.root.entries()[range];
                let name = ObjectName { id: self.root.version(), ..ObjectName::default() };
                let entry = index_node::summarize(name, children).unwrap();
                self.objects.insert(entry.name, index_node::encode(children));
                self.change(Change::Fold(entry));
            } else {
                return;
            }
        }
    }

    /// The fragments that a walk finds, and how many index nodes it read.
    fn find(&self, floor: i64, timestamp_ms: i64) -> (Vec<Entry>, usize) {
        let mut walk = self.root.walk_by_time(Offset(floor), timestamp_ms);
        let (mut found, mut index_nodes) = (Vec::new(), 0);
        while let Some(entry) = walk.next() {
            if entry.is_index_node() {
                index_nodes += 1;
                walk.descend(self.children(&entry));
            } else {
                found.push(entry);
            }
        }
        (found, index_nodes)
    }
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(64) }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_tree_is_a_flat_list(steps in vec((0..40, 1..9_i64, 0..100_i64), 1..200)) {
        let (mut tree, mut flat) = (Tree::default(), Vec::<Entry>::new());
        for (id, (kind, size, number)) in (0..).zip(steps) {
            let (start, end) = (tree.root.start_offset().0, tree.root.end_offset().0);
            match (kind, tree.root.entries()) {
                (0 | 1, _) => {
                    let start = Offset(start + 1 + (end - start) * number.pow(2) / 8000);
                    tree.change(Change::Trim(start));
                    flat.retain(|entry| entry.next_offset > start);
                }
                (2, &[.., left, right]) if !left.is_index_node() && !right.is_index_node() => {
                    let one = fragment(id, left.base_offset().0, end, size as u64, number);
                    tree.objects.insert(one.name, Vec::new());
                    tree.change(Change::Replace(vec![one]));
                    flat.splice(flat.len() - 2.., [one]);
                }
                _ => {
                    flat.push(fragment(id, end, end + size, size as u64, number));
                    tree.change(Change::Append(flat[flat.len() - 1]));
                }
            }
            tree.fold_and_unfold(FAN_OUT);
            let (all, index_nodes) = tree.find(0, 0);
            prop_assert_eq!(&all, &flat);
            prop_assert_eq!(tree.objects.len(), flat.len() + index_nodes);
            prop_assert_eq!(tree.root.size_bytes(), flat.iter().map(|it| it.size_bytes).sum::<u64>());
            let floor = start + (end - start) * size / 8;
            let wanted = |it: &&Entry| it.next_offset.0 > floor && it.largest_timestamp_ms >= number;
            let expected: Vec<_> = flat.iter().filter(wanted).copied().collect();
            prop_assert_eq!(tree.find(floor, number).0, expected);
        }
        prop_assert_eq!(unpack::<Root>(&pack(&tree.root)).unwrap(), tree.root);
    }

    #[test]
    fn any_edit_leaves_a_sound_root(edits in vec((0..5, vec((0..2_u8, -1..8_i64, -1..4_i64), 0..3)), 1..300)) {
        let mut root = Root::default();
        for (kind, shapes) in edits {
            let entries: Vec<_> = shapes.iter().map(|&(level, base, length)| {
                let base = root.start_offset().0 + base;
                let mut entry = fragment(0, base, base + length, u64::MAX, i64::MAX);
                entry.name.level = level * u8::MAX;
                entry
            }).collect();
            let one = entries.first().copied().unwrap_or_default();
            let change = match kind {
                0 => Change::Fold(one),
                1 => Change::Unfold(entries),
                2 => Change::Replace(entries),
                3 if entries.len() == 2 => Change::Trim(one.base_offset()),
                _ => Change::Append(one),
            };
            let before = root.clone();
            root.dropped_by(&change);
            if root.apply(&root.edit(change)).is_err() {
                prop_assert_eq!(&root, &before);
            }
            prop_assert!(root.is_sound());
            prop_assert!(root.end_offset() >= before.end_offset());
            prop_assert!(root.start_offset() >= before.start_offset());
        }
    }
}

#[test]
fn only_a_trim_lets_the_bucket_skip_offsets() {
    let mut tree = Tree::default();
    tree.change(Change::Append(fragment(0, 0, 10, 1, 1)));
    let later = Change::Append(fragment(1, 20, 30, 1, 1));
    assert_eq!(tree.root.apply(&tree.root.edit(later.clone())), Err(EditError::DoesNotFit));
    tree.change(Change::Trim(Offset(20)));
    tree.change(later);
    assert_eq!((tree.root.start_offset(), tree.root.end_offset()), (Offset(20), Offset(30)));
}

#[test]
fn a_sliding_window_of_any_length_keeps_the_root_small_and_seldom_folds() {
    // The worst window is an index node and its two margins: it folds and unfolds once for each
    // margin.
    let (fan_out, margin) = (64, 8);
    for kept in [10, 63, 72, 78, 79, 80, 81, 143, 400] {
        let mut tree = Tree::default();
        for offset in 0..1000 {
            tree.change(Change::Append(fragment(offset as u64, offset, offset + 1, 1, 1)));
            if offset > kept {
                tree.change(Change::Trim(Offset(offset - kept)));
            }
            tree.fold_and_unfold(fan_out);
            assert!(tree.root.entries().len() <= 3 * (fan_out + margin));
        }
        let restructurings = tree.root.version() - 1000 - (999 - kept as u64);
        assert!(
            restructurings as usize <= 2 * 1000 / margin,
            "{restructurings} folds and unfolds for a window of {kept}"
        );
    }
}

#[test]
fn retention_counts_both_tiers_once_and_stops_at_the_first_piece_that_stays() {
    let mut tree = Tree::default();
    tree.change(Change::Append(fragment(0, 0, 10, 100, 1000)));
    tree.change(Change::Append(fragment(1, 10, 20, 100, 5000)));
    let segment = |base, next, size_bytes, largest_timestamp_ms| Span {
        base_offset: Offset(base),
        next_offset: Offset(next),
        size_bytes,
        largest_timestamp_ms,
    };
    // Half of the second is uploaded, so the log has 300 bytes.
    let segments =
        [segment(5, 15, 100, 5000), segment(15, 25, 100, 2000), segment(25, 30, 50, 3000)];
    let expire = |age_ms, size_bytes, committed_end, now_ms| {
        let (spans, committed) =
            (tree.root.spans(&segments, 100), Offset(3)..Offset(committed_end));
        let retention = Retention { age_ms, size_bytes };
        retention.expire(spans, committed, &AppendTimes::default(), now_ms).log_start.0
    };
    assert_eq!(expire(None, None, 30, i64::MAX), 3);
    assert_eq!([1010, 1011, 5010, 5011].map(|ms| expire(Some(10), None, 30, ms)), [3, 10, 10, 30]);
    assert_eq!(expire(Some(10), None, 28, 5011), 28);
    assert_eq!(expire(Some(i64::MAX), None, 30, 5011), 3);
    assert_eq!([201, 200, 0].map(|bytes| expire(None, Some(bytes), 30, 0)), [3, 10, 30]);
}

#[test]
fn a_batch_with_no_timestamp_or_a_future_one_ages_from_its_append() {
    // One span. Offsets 0 to 4 are appended at time 100, and 5 to 9 at time 500.
    let start = |largest_timestamp_ms, unstamped: Option<i64>, now_ms| {
        let mut appended = AppendTimes::default();
        appended.mark(Offset(0), Offset(5), 100);
        unstamped.into_iter().for_each(|offset| appended.note_unstamped(Offset(offset)));
        appended.mark(Offset(0), Offset(10), 500);
        let (base_offset, next_offset) = (Offset(0), Offset(10));
        let span = Span { base_offset, next_offset, size_bytes: 1, largest_timestamp_ms };
        let retention = Retention { age_ms: Some(50), size_bytes: None };
        retention
            .expire([span].into_iter(), base_offset..next_offset, &appended, now_ms)
            .log_start
            .0
    };
    assert_eq!([150, 151, 550, 551].map(|ms| start(-1, Some(5), ms)), [0, 5, 5, 10]);
    assert_eq!([550, 551].map(|ms| start(100, Some(7), ms)), [7, 10]);
    assert_eq!([200, 201, 600, 601].map(|ms| start(i64::MAX, None, ms)), [0, 5, 5, 10]);
    // The clock that gave the append times was behind, and has been corrected.
    assert_eq!([9050, 9051].map(|ms| start(9000, None, ms)), [0, 10]);
}

#[test]
fn golden_bytes() {
    let entry = Entry { oldest_open_transaction: Some(Offset(6)), ..fragment(3, 0, 7, 8, 9) };
    let stored = [
        &[0][..],
        &0_i64.to_be_bytes(),
        &1_u32.to_be_bytes(),
        &2_u64.to_be_bytes(),
        &3_u64.to_be_bytes(),
        &7_i64.to_be_bytes(),
        &8_u64.to_be_bytes(),
        &99_u32.to_be_bytes(),
        &9_i64.to_be_bytes(),
        &9_i64.to_be_bytes(),
        &6_i64.to_be_bytes(),
    ]
    .concat();
    let object = index_node::encode(&[entry]);
    assert_eq!(object, [b"ESKG\0\x01\0\0\0\x49", &stored[..], b"\x84\xe6\xc3\x3f"].concat());
    let other = index_node::summarize(entry.name, &[fragment(3, 0, 8, 8, 9)]).unwrap();
    assert!(index_node::decode(&other, &object).is_err());

    let mut root = Root::default();
    let edit = root.edit(Change::Append(entry));
    let front = b"\x82\xacfrom_version\0\xa6change\x81\xa6Append\xc4\x49";
    assert_eq!(pack(&edit), [front, &stored[..]].concat());
    root.apply(&edit).unwrap();
    let front = b"\x84\xa7version\x01\xacstart_offset\0\xaaend_offset\x07\xa7entries\x91\xc4\x49";
    assert_eq!(pack(&root), [front, &stored[..]].concat());
}
