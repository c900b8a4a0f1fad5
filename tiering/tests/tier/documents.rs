//! Documents that are stored in parts.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use esker_tiering::{Bucket, Document, DocumentDraft, Error, StoredDocument};
use esker_types::envelope::Format;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::faulty_store::{Fault, FaultyStore, Operation};
use crate::fixture::CLUSTER;
use crate::store::empty_bucket;

const NAME: Document<'static> = Document::Public("groups-0");
const MIB: usize = 1 << 20;

fn filled(byte: u8, size_bytes: usize) -> Bytes {
    vec![byte; size_bytes].into()
}

async fn publish(bucket: &Bucket, mut draft: DocumentDraft) -> StoredDocument {
    bucket.publish_draft(NAME, &mut draft).await.unwrap()
}

async fn keys(faulty: &FaultyStore) -> Vec<Path> {
    faulty.memory.list(None).map_ok(|object| object.location).try_collect().await.unwrap()
}

fn uploaded_bytes(bucket: &Bucket) -> usize {
    bucket.store.counters().put.bytes.load(Relaxed) as usize
}

async fn assert_reads(bucket: &Bucket, version: u64, content: &[u8], changes: &[u8]) {
    let state = bucket.read_state(NAME).await.unwrap().unwrap();
    assert_eq!(state.version, version);
    assert!(state.content[..] == *content && state.changes[..] == *changes, "other bytes are read");
}

#[tokio::test(start_paused = true)]
async fn a_document_beyond_the_limit_of_an_object_is_stored_and_read() {
    let (faulty, bucket) = empty_bucket();
    let content = filled(0, 257 * MIB);
    bucket.publish_state(NAME, 1, &content).await.unwrap();
    assert_reads(&bucket, 1, &content, b"").await;
    bucket.publish_state(NAME, 2, b"small").await.unwrap();
    let [key] = <[Path; 1]>::try_from(keys(&faulty).await).unwrap();

    // The first release wrote such a document as one object.
    let mut object = Vec::new();
    Format { magic: *b"ESKD", version: 1 }.wrap(&[&content[..]], &mut object);
    faulty.memory.put(&key, object.into()).await.unwrap();
    assert_reads(&bucket, 2, &content, b"").await;
}

#[tokio::test(start_paused = true)]
async fn changes_cost_their_own_size_until_they_reach_half_of_the_content() {
    let (faulty, bucket) = empty_bucket();
    let (content, mut changes) = (filled(1, 9 * MIB), Vec::new());
    let mut stored = publish(&bucket, DocumentDraft::whole(1, content.clone())).await;
    for (version, size_bytes) in (2..).zip([10, 10, MIB, 10]) {
        let (change, before) = (filled(version as u8, size_bytes), uploaded_bytes(&bucket));
        stored = publish(&bucket, stored.extend(version, &change).unwrap()).await;
        assert!(uploaded_bytes(&bucket) - before < size_bytes + 1000);
        changes.extend_from_slice(&change);
        assert_reads(&bucket, version, &content, &changes).await;
    }
    assert_eq!(keys(&faulty).await.len(), 4, "two parts of content, one of changes, and the list");

    assert!(stored.extend(6, &filled(6, 4 * MIB)).is_none());
    publish(&bucket, DocumentDraft::whole(6, filled(6, MIB))).await;
    assert_reads(&bucket, 6, &filled(6, MIB), b"").await;
    assert_eq!(keys(&faulty).await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn whichever_request_fails_the_document_can_be_read_and_the_draft_resumes() {
    for (failing, fault) in (0..10).flat_map(|it| [(it, Fault::Refuse), (it, Fault::LoseReply)]) {
        let (faulty, bucket) = empty_bucket();
        let (old, new) = (filled(1, MIB), filled(2, 9 * MIB));
        publish(&bucket, DocumentDraft::whole(1, old.clone())).await;
        let mut requests = 0;
        faulty.script.set(move |_| {
            requests += 1;
            if requests == failing + 1 { fault } else { Fault::None }
        });
        let mut draft = DocumentDraft::whole(2, new.clone());
        bucket.publish_draft(NAME, &mut draft).await.ok();
        faulty.script.set(|_| Fault::None);
        let found = bucket.read_state(NAME).await.unwrap().unwrap();
        assert!(found.content == if found.version == 1 { old } else { new.clone() });

        publish(&bucket, draft).await;
        assert_reads(&bucket, 2, &new, b"").await;
        assert_eq!(keys(&faulty).await.len(), 3, "{fault:?} of request {failing}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_goes_on_from_its_predecessor_whose_late_write_removes_no_part() {
    let (faulty, bucket) = empty_bucket();
    let first = publish(&bucket, DocumentDraft::whole(1, filled(1, MIB))).await;
    let second = publish(&bucket, first.extend(2, b"a").unwrap()).await;
    faulty.script.set(|it| if it == Operation::Put { Fault::Refuse } else { Fault::None });
    let adopted = publish(&bucket, DocumentDraft::whole(2, filled(2, MIB))).await;
    faulty.script.set(|_| Fault::None);
    publish(&bucket, adopted.extend(3, b"b").unwrap()).await;
    assert_reads(&bucket, 3, &filled(1, MIB), b"ab").await;

    publish(&bucket, DocumentDraft::whole(5, filled(5, MIB))).await;
    publish(&bucket, second.extend(4, b"c").unwrap()).await;
    assert_reads(&bucket, 5, &filled(5, MIB), b"").await;
}

#[tokio::test(start_paused = true)]
async fn a_lost_part_is_reported_and_the_same_version_is_published_again() {
    let (faulty, bucket) = empty_bucket();
    let first = publish(&bucket, DocumentDraft::whole(1, filled(1, MIB))).await;
    let stored = publish(&bucket, first.extend(2, b"a").unwrap()).await;
    assert_eq!(bucket.lost_object(NAME, &stored).await, Ok(None));
    let part = keys(&faulty).await.remove(0);
    faulty.memory.delete(&part).await.unwrap();
    assert_eq!(bucket.lost_object(NAME, &stored).await, Ok(Some(part.to_string())));
    assert_eq!(bucket.read_state(NAME).await, Err(Error::Missing { key: part.to_string() }));

    publish(&bucket, DocumentDraft::whole(2, filled(2, MIB))).await;
    assert_reads(&bucket, 2, &filled(2, MIB), b"").await;
}

/// Spelled out from `docs/bucket.md`.
#[tokio::test(start_paused = true)]
async fn golden_bytes() {
    let (faulty, bucket) = empty_bucket();
    let content = filled(1, MIB);
    let first = publish(&bucket, DocumentDraft::whole(1, content.clone())).await;
    publish(&bucket, first.extend(2, b"a").unwrap()).await;
    let (folder, crc) = (format!("{CLUSTER}/state/groups-0"), crc32fast::hash(&content));
    let list = [
        &b"\x85\xa7content\x91\x83\xa7version\x01\xa6number\0\xa3crc\xce"[..],
        &crc.to_be_bytes(),
        b"\xadcontent_bytes\xce\0\x10\0\0\xa7changes\x90",
        b"\xaclast_changes\xc4\x01a\xadchanges_bytes\x01",
    ]
    .concat();
    for (name, magic, version, body) in [
        (format!("0000000001-00000000000000000001-0-{crc:08x}.part"), *b"ESKP", 1, &content[..]),
        ("0000000001-00000000000000000002".to_owned(), *b"ESKD", 2, &list[..]),
    ] {
        let mut golden = Vec::new();
        Format { magic, version }.wrap(&[body], &mut golden);
        let object = faulty.memory.get(&Path::from(format!("{folder}/{name}"))).await.unwrap();
        assert!(object.bytes().await.unwrap() == golden, "{name} has other bytes");
    }
}
