//! A published root, an edit of the root, and an index node that the root may name.

use esker_manifest::{AppendTimes, Change, Edit, Entry, ObjectName, Retention, Root, index_node};
use esker_types::Offset;
use esker_types::envelope::{pack, unpack};

use crate::forge;

pub fn run(input: &[u8]) -> bool {
    let [root, edit, object] = &forge::parts(input)[..] else { return false };
    let Some(mut root) = unpack::<Root>(root).ok().filter(Root::is_sound) else { return false };
    use_root(&root, object);
    let Ok(edit) = unpack::<Edit>(edit) else { return false };
    let (before, dropped) = (root.clone(), root.dropped_by(&edit.change));
    if root.apply(&edit).is_err() {
        assert_eq!(root, before);
        return false;
    }
    assert!(
        root.start_offset() >= before.start_offset() && root.end_offset() >= before.end_offset()
    );
    assert!(dropped.iter().all(|entry| !root.entries().contains(entry)));
    assert_eq!(unpack(&pack(&root)).as_ref(), Ok(&root));
    use_root(&root, object);
    true
}

fn use_root(root: &Root, object: &[u8]) {
    let (start, end) = (root.start_offset(), root.end_offset());
    let (mut walk, mut reached) = (root.walk(start), start);
    while let Some(entry) = walk.next() {
        assert!((entry.base_offset()..entry.next_offset).contains(&reached));
        match index_node::decode(&entry, object) {
            Ok(children) => walk.descend(children),
            Err(_) => reached = entry.next_offset,
        }
    }
    assert_eq!(reached, end);
    if let Some(folded) = root.foldable(2) {
        index_node::summarize(ObjectName::default(), &root.entries()[folded]);
    }
    let retention = Retention { age_ms: Some(5), size_bytes: Some(root.size_bytes() / 2) };
    let expiry = retention.expire(root.spans(&[], 0), start..end, &AppendTimes::default(), 30);
    assert!((start..=end).contains(&expiry.log_start));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let fragment = |number: i64| Entry {
        name: ObjectName { base_offset: Offset(10 * number), ..ObjectName::default() },
        next_offset: Offset(10 * number + 10),
        size_bytes: 100,
        largest_timestamp_ms: 10 * number,
        ..Entry::default()
    };
    let children = vec![fragment(1), fragment(2)];
    let folded = index_node::summarize(ObjectName::default(), &children).expect("they tile");
    let merged = Entry { next_offset: Offset(30), ..fragment(1) };
    let changes = (0..4).map(|number| Change::Append(fragment(number))).chain([
        Change::Fold(folded),
        Change::Trim(Offset(15)),
        Change::Unfold(children.clone()),
        Change::Replace(vec![merged]),
    ]);
    let mut root = Root::default();
    let seed = |change| {
        let edit = root.edit(change);
        let seed = forge::join([pack(&root), pack(&edit), index_node::encode(&children)]);
        root.apply(&edit).expect("each change fits the last");
        seed
    };
    changes.map(seed).collect()
}
