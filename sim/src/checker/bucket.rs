//! The bucket, read by the layout in `docs/bucket.md`, after every change to it.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use esker_manifest::{Entry, ObjectName, index_node};
use esker_metadata::catalog::{Catalog, FeatureLevel};
use esker_tiering::PublishedRoot;
use esker_types::envelope::Format;
use futures::FutureExt;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use object_store::path::Path;
use serde::Deserialize;

use crate::rare::Rare;
use crate::trace::reach;

const ROOT: Format = Format { magic: *b"ESKR", version: 1 };
const FULL_COPY: Format = Format { magic: *b"ESKD", version: 1 };
const DELTA: Format = Format { magic: *b"ESKC", version: 1 };

#[derive(Deserialize)]
struct Delta {
    base: u64,
    changes: Bytes,
}

#[derive(Default)]
pub struct Audit {
    /// The ids of the topics that are never deleted.
    pub lasting: BTreeSet<String>,
    /// By partition folder.
    highest_roots: BTreeMap<String, Option<String>>,
    ever_named: BTreeSet<String>,
    /// The folders that a fault has emptied, each with the highest key that it had.
    lost: BTreeMap<String, String>,
    highest_catalogs: BTreeMap<String, Option<String>>,
}

impl Audit {
    /// At every moment, the highest root of a partition names only objects that are there, and the
    /// highest catalog can be read.
    pub fn changed(&mut self, objects: &InMemory, key: &Path) {
        let (directory, _) = key.as_ref().rsplit_once('/').unwrap_or_default();
        if self
            .lost
            .get(directory)
            .is_some_and(|highest| is_whole_from(objects, directory, highest))
        {
            reach(Rare::Republished);
            self.lost.remove(directory);
        }
        if directory.ends_with("/state/catalog") {
            self.check_catalog(objects, directory);
        }
        // Only a restore names a fragment with no term.
        if key.as_ref().contains("-2-0-") && key.extension() == Some("fragment") {
            reach(Rare::TailsSealed);
        }
        let Some((topic, folder)) = partition_of(key.as_ref()) else { return };
        let is_there = objects.head(key).now_or_never().is_some_and(|head| head.is_ok());
        let is_data = key.extension().is_some();
        let lacks_root = self.lost.contains_key(&format!("{folder}/roots"));
        if !self.lasting.contains(topic) || lacks_root || (is_there && is_data) {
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

    fn check_catalog(&mut self, objects: &InMemory, folder: &str) {
        let highest = list(objects, folder).pop_last();
        let before = self.highest_catalogs.insert(folder.to_owned(), highest.clone()).flatten();
        if self.lost.contains_key(folder) {
            return;
        }
        assert!(highest >= before, "the highest catalog has been deleted: {before:?}");
        let Some(highest) = highest else { return };
        let chain = chain_of(objects, &highest)
            .unwrap_or_else(|base| panic!("the catalog {highest} needs {base}, which is missing"));
        let mut catalog = Catalog::default();
        for key in chain.iter().rev() {
            let object = get(objects, key);
            let read = if let Ok((delta, _)) = DELTA.decode::<Delta>(&object) {
                reach(Rare::CatalogDelta);
                catalog.with_delta(&delta.changes, FeatureLevel::LATEST)
            } else {
                let (content, _) = FULL_COPY.open(&object).expect("a catalog is damaged");
                Catalog::decode(content, FeatureLevel::LATEST)
            };
            catalog =
                read.unwrap_or_else(|error| panic!("the catalog {key} can't be read: {error}"));
            assert!(
                key.ends_with(&format!("-{:020}", catalog.version)),
                "{key} is another version"
            );
        }
    }

    /// The keys of the objects that belong to the cluster or to a topic that is never deleted.
    pub fn lasting_keys(&self, objects: &InMemory) -> BTreeSet<String> {
        let mut keys = list(objects, "");
        keys.retain(|key| match partition_of(key) {
            Some((topic, _)) => self.lasting.contains(topic),
            None => key.starts_with("owners/") || is_document(key),
        });
        keys
    }

    /// A fault is about to empty `folder`. The cluster has to publish as much there again.
    pub fn losing(&mut self, objects: &InMemory, folder: &str) {
        let highest = self.lost.entry(folder.to_owned()).or_default();
        *highest = list(objects, folder).pop_last().unwrap_or_default().max(highest.clone());
    }

    /// A folder that a fault has emptied, and that has not been published again.
    pub fn still_lost(&self) -> Option<String> {
        self.lost.keys().next().cloned()
    }

    /// The objects that nothing in the bucket refers to. `topics` are the ids that exist, or can be
    /// recovered. Every tail object counts, since fragments cover it in the end.
    pub fn orphans(objects: &InMemory, topics: &BTreeSet<String>) -> BTreeSet<String> {
        let mut keys = list(objects, "");
        let folders = keys.iter().filter_map(|key| partition_of(key));
        let folders = folders.filter(|(topic, _)| topics.contains(*topic));
        for folder in folders.map(|(_, folder)| folder.to_owned()).collect::<BTreeSet<_>>() {
            let (root, named) = published(objects, &folder);
            root.iter().chain(&named).for_each(|key| _ = keys.remove(key));
        }
        let documents = keys.iter().filter(|key| is_document(key));
        let highest = documents.filter_map(|key| Some((key.rsplit_once('/')?.0, key)));
        let highest: BTreeMap<_, _> = highest.collect();
        let chains = highest.values().map(|key| chain_of(objects, key).unwrap_or_default());
        let needed = BTreeSet::from_iter(chains.flatten());
        let is_orphan = |key: &&String| !stays(key) && !needed.contains(*key);
        keys.iter().filter(is_orphan).cloned().collect()
    }
}

/// Whether `key` is one of those that a cluster never deletes.
fn stays(key: &str) -> bool {
    key.starts_with("owners/") || key.contains("/heartbeats/") || key == "create-only-check"
}

/// Whether `key` is a copy of the catalog, of its secrets or of a shard.
fn is_document(key: &str) -> bool {
    key.contains("/state/") || key.starts_with("secrets/")
}

/// Whether the folder's highest key is at least `lowest`, and has every base that it needs.
fn is_whole_from(objects: &InMemory, folder: &str, lowest: &str) -> bool {
    let highest = list(objects, folder).pop_last();
    highest.is_some_and(|key| key.as_str() >= lowest && chain_of(objects, &key).is_ok())
}

/// The key of an object and those of its bases, newest first, or else the key of a missing base.
fn chain_of(objects: &InMemory, key: &str) -> Result<Vec<String>, String> {
    let mut chain = vec![key.to_owned()];
    while let Ok((delta, _)) = DELTA.decode::<Delta>(&get(objects, &chain[chain.len() - 1])) {
        let (folder_and_generation, _) = key.rsplit_once('-').expect("a delta's key has a version");
        let base = format!("{folder_and_generation}-{:020}", delta.base);
        if objects.head(&base.as_str().into()).now_or_never().is_none_or(|head| head.is_err()) {
            return Err(base);
        }
        chain.push(base);
    }
    Ok(chain)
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
    let (root, stored) = (published.root, list(objects, &format!("{folder}/data")));
    let (mut entries, mut named): (Vec<Entry>, _) =
        ([root.trimmed(), root.entries(), root.originals()].concat(), Vec::new());
    while let Some(entry) = entries.pop() {
        let ObjectName { level, base_offset, generation, term, id } = entry.name;
        let kind = if level == 0 { "fragment".to_owned() } else { format!("group{level}") };
        let name =
            format!("{folder}/data/{:020}-{generation}-{term}-{id:016x}.{kind}", base_offset.0);
        assert!(stored.contains(&name), "the root {key} names {name}, which is missing");
        if entry.is_index_node() {
            reach(Rare::Folded);
            entries.extend(
                &*index_node::decode(&entry, &get(objects, &name)).expect("a group is damaged"),
            );
        }
        named.push(name);
    }
    (Some(key), named)
}

/// It leaves out the parts of documents, which [`super::PartAudit`] checks.
fn list(objects: &InMemory, folder: &str) -> BTreeSet<String> {
    let mut keys = super::parts::list(objects, folder);
    keys.retain(|key| !super::PartAudit::is_part(key));
    keys
}

fn get(objects: &InMemory, key: &str) -> Bytes {
    let bytes = async { objects.get(&key.into()).await?.bytes().await };
    bytes.now_or_never().and_then(Result::ok).expect("it was listed")
}
