//! The documents that are stored in parts, read by the layout in `docs/bucket.md`.

use std::collections::BTreeSet;

use esker_tiering::PartList;
use esker_types::envelope::Format;
use futures::{FutureExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::rare::Rare;
use crate::trace::reach;

const LIST: Format = Format { magic: *b"ESKD", version: 2 };

#[derive(Default)]
pub struct PartAudit {
    /// A late write to one of these may list parts that a fault has taken.
    emptied_folders: BTreeSet<String>,
}

impl PartAudit {
    pub fn is_part(key: &str) -> bool {
        key.ends_with(".part")
    }

    /// At every moment, the highest version of a shard's document has all its parts.
    pub fn changed(&self, objects: &InMemory, key: &str) {
        let (folder, _) = key.rsplit_once('/').unwrap_or_default();
        if folder.contains("/state/groups-") && !self.emptied_folders.contains(folder) {
            let (stored, needed) = stored_and_needed(objects, folder);
            let missing = needed.difference(&stored).next();
            assert_eq!(missing, None, "the highest document in {folder} lacks a part");
        }
    }

    /// Deletes the parts in a folder that a fault empties.
    pub fn lose(&mut self, objects: &InMemory, folder: &str) {
        self.emptied_folders.insert(folder.to_owned());
        for key in list(objects, folder).iter().filter(|key| PartAudit::is_part(key)) {
            let deleted = objects.delete(&key.as_str().into()).now_or_never();
            deleted.and_then(Result::ok).expect("it is memory");
        }
    }

    /// A part that is stored and not needed, or needed and not stored.
    pub fn misplaced_part(objects: &InMemory) -> Option<String> {
        let keys = list(objects, "");
        let folders = keys.iter().filter_map(|key| Some(key.rsplit_once('/')?.0));
        let folders = BTreeSet::from_iter(folders.filter(|it| it.contains("/state/groups-")));
        folders.into_iter().find_map(|folder| {
            let (stored, needed) = stored_and_needed(objects, folder);
            stored.symmetric_difference(&needed).next().cloned()
        })
    }
}

/// The keys of the parts in a document's folder, and of those that its highest version lists.
fn stored_and_needed(objects: &InMemory, folder: &str) -> (BTreeSet<String>, BTreeSet<String>) {
    let (stored, versions): (BTreeSet<_>, BTreeSet<_>) =
        list(objects, folder).into_iter().partition(|key| PartAudit::is_part(key));
    let Some(highest) = versions.last() else { return (stored, BTreeSet::new()) };
    let object = async { objects.get(&highest.as_str().into()).await?.bytes().await };
    let object = object.now_or_never().and_then(Result::ok).expect("it was listed");
    if object[4..6] != LIST.version.to_be_bytes() {
        return (stored, BTreeSet::new());
    }
    let (parts, _) = LIST.decode::<PartList>(&object).expect("a list of parts is damaged");
    if parts.changes_bytes > 0 {
        reach(Rare::DocumentExtended);
    }
    let (up_to_generation, _) = highest.rsplit_once('-').expect("a key has a version");
    let needed = parts.content.iter().chain(&parts.changes).map(|part| {
        format!("{up_to_generation}-{:020}-{}-{:08x}.part", part.version, part.number, part.crc)
    });
    (stored, needed.collect())
}

pub(super) fn list(objects: &InMemory, folder: &str) -> BTreeSet<String> {
    let listed = objects.list(Some(&folder.into())).map_ok(|object| String::from(object.location));
    listed.try_collect().now_or_never().and_then(Result::ok).expect("it is memory")
}
