//! The bucket, read by the layout in `docs/bucket.md`, after every change to it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use esker_manifest::{Entry, ObjectName, group};
use esker_segment::envelope::Format;
use esker_tiering::PublishedRoot;
use futures::{FutureExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::rare::Rare;
use crate::trace::reach;

const ROOT: Format = Format { magic: *b"ESKR", version: 1 };

#[derive(Default)]
pub struct Audit {
    /// The ids of the topics that are never deleted.
    pub lasting: BTreeSet<String>,
    /// By partition folder.
    highest_roots: BTreeMap<String, Option<String>>,
    ever_named: BTreeSet<String>,
}

impl Audit {
    /// At every moment, the highest root of a partition names only objects that are there.
    pub fn changed(&mut self, objects: &InMemory, key: &Path) {
        let Some((topic, folder)) = partition_of(key.as_ref()) else { return };
        let is_there = objects.head(key).now_or_never().is_some_and(|head| head.is_ok());
        let is_data = key.extension().is_some();
        if !self.lasting.contains(topic) || (is_there && is_data) {
            return;
        }
        let (root, named) = published(objects, folder);
        let before = self.highest_roots.insert(folder.to_owned(), root.clone()).flatten();
        assert!(root >= before, "the highest root has been deleted: {before:?}");
        self.ever_named.extend(named);
        if is_data && !self.ever_named.contains(key.as_ref()) {
            reach(Rare::OrphanSwept);
        }
    }

    /// The objects that no reader of the bucket would be led to. `topics` are the ids that exist.
    pub fn orphans(objects: &InMemory, topics: &BTreeSet<String>) -> BTreeSet<String> {
        let mut keys = list(objects, "");
        let folders = keys.iter().filter_map(|key| partition_of(key));
        let folders = folders.filter(|(topic, _)| topics.contains(*topic));
        for folder in folders.map(|(_, folder)| folder.to_owned()).collect::<BTreeSet<_>>() {
            let (root, named) = published(objects, &folder);
            root.iter().chain(&named).for_each(|key| _ = keys.remove(key));
        }
        let documents = keys.iter().filter(|key| key.contains("/state/"));
        let highest = documents.filter_map(|key| Some((key.rsplit_once('/')?.0, key)));
        let highest: BTreeMap<_, _> = highest.collect();
        let is_orphan =
            |key: &&String| !key.starts_with("owners/") && highest.values().all(|it| it != key);
        keys.iter().filter(is_orphan).cloned().collect()
    }
}

/// The topic's id and the partition's folder.
fn partition_of(key: &str) -> Option<(&str, &str)> {
    let topic = key.split_once("/topics/")?.1.split_once('/')?.0;
    Some((topic, key.rsplitn(3, '/').nth(2)?))
}

/// The key of the highest root, and those of all that it names.
fn published(objects: &InMemory, folder: &str) -> (Option<String>, Vec<String>) {
    let Some(key) = list(objects, &format!("{folder}/roots")).pop_last() else {
        return (None, Vec::new());
    };
    let (published, _) =
        ROOT.decode::<PublishedRoot>(&get(objects, &key)).expect("a root is damaged");
    let stored = list(objects, &format!("{folder}/data"));
    let (mut entries, mut named): (Vec<Entry>, _) = (published.root.entries().to_vec(), Vec::new());
    while let Some(entry) = entries.pop() {
        let ObjectName { level, base_offset, generation, term, id } = entry.name;
        let kind = if level == 0 { "fragment".to_owned() } else { format!("group{level}") };
        let name =
            format!("{folder}/data/{:020}-{generation}-{term}-{id:016x}.{kind}", base_offset.0);
        assert!(stored.contains(&name), "the root {key} names {name}, which is missing");
        if entry.is_group() {
            reach(Rare::Folded);
            entries
                .extend(&*group::decode(&entry, &get(objects, &name)).expect("a group is damaged"));
        }
        named.push(name);
    }
    (Some(key), named)
}

fn list(objects: &InMemory, folder: &str) -> BTreeSet<String> {
    let listed = objects.list(Some(&folder.into())).map_ok(|object| String::from(object.location));
    listed.try_collect().now_or_never().and_then(Result::ok).expect("it is memory")
}

fn get(objects: &InMemory, key: &str) -> Bytes {
    let bytes = async { objects.get(&key.into()).await?.bytes().await };
    bytes.now_or_never().and_then(Result::ok).expect("it was listed")
}
