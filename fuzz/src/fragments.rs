//! A fragment in a bucket, read in every way. The input is its entry, its batches and its footer.

use std::sync::Arc;

use bytes::Bytes;
use esker_manifest::{Change, Entry, Root};
use esker_segment::batch::{Batches, Compression};
use esker_tiering::{Bucket, Owner, Reader, Store};
use esker_types::envelope::{Format, pack, unpack};
use esker_types::{ClusterId, Offset, PartitionId, TopicId};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use crate::{forge, node};

const HEADER_BYTES: usize = 58;

pub fn run(input: &[u8]) -> bool {
    let [entry, batches, footer] = &forge::parts(input)[..] else { return false };
    let Ok(entry) = Entry::try_from(Bytes::copy_from_slice(entry)) else { return false };
    let (entry, object) = assemble(entry, batches, footer);
    node::runtime().block_on(read(entry, object)).is_some()
}

/// The entry's sizes count from the true ones, so that the batches and the footer are free to change.
fn assemble(mut entry: Entry, batches: &[u8], footer: &[u8]) -> (Entry, Vec<u8>) {
    let identity = [&[0; 36][..], &entry.base_offset().0.to_be_bytes()].concat();
    let mut object = Vec::new();
    Format { magic: *b"ESKF", version: 1 }.wrap(&[&identity], &mut object);
    object.extend(batches);
    let footer = with_checksums(footer, &identity, &object).unwrap_or_else(|| footer.to_vec());
    Format { magic: *b"ESKI", version: 1 }.wrap(&[&footer], &mut object);
    let index_bytes = (object.len() - HEADER_BYTES - batches.len() + 4) as u32;
    object.extend(index_bytes.to_be_bytes());
    entry.size_bytes = entry.size_bytes.wrapping_add(batches.len() as u64);
    entry.index_bytes = entry.index_bytes.wrapping_add(index_bytes);
    (entry, object)
}

fn with_checksums(footer: &[u8], identity: &[u8], object: &[u8]) -> Option<Vec<u8>> {
    let mut footer: Value = unpack(footer).ok()?;
    *footer.get_mut("identity_crc")? = crc32fast::hash(identity).into();
    for block in footer.get_mut("blocks")?.as_array_mut()? {
        let field = |name| block.get(name)?.as_u64().map(|number| number as usize);
        let rest = object.get(field("position")?..).unwrap_or_default();
        let crc = crc32fast::hash(rest.get(..field("size_bytes")?).unwrap_or(rest));
        *block.get_mut("crc")? = crc.into();
    }
    Some(pack(&footer))
}

async fn read(entry: Entry, object: Vec<u8>) -> Option<()> {
    let (cluster, id) = (ClusterId::default(), PartitionId { topic: TopicId::default(), index: 0 });
    let (name, start) = (entry.name, entry.base_offset());
    let key = format!(
        "{cluster}/topics/{}/0/data/{:020}-{}-{}-{:016x}.fragment",
        id.topic, start.0, name.generation, name.term, name.id
    );
    let objects = Arc::new(InMemory::new());
    objects.put(&key.into(), object.into()).await.ok()?;
    let mut root = Root::default();
    root.apply(&root.edit(Change::Trim(start))).ok();
    root.apply(&root.edit(Change::Append(entry))).ok()?;
    let (root, bucket) =
        (Arc::new(root), Bucket::new(Store::wrap(objects, "memory"), Owner::founder(cluster)));
    let reader = Reader::new(bucket, 1 << 20, Handle::current());
    for step in 0..4 {
        let runs = reader.read(id, root.clone(), start + step, 100 * step as usize, true).await;
        assert!(runs.iter().flatten().all(|run| Batches(run).all(|batch| batch.is_ok())));
        reader.find_time(id, root.clone(), 2 * step, start + step).await.ok();
        reader.largest_timestamp(id, root.clone(), start + step).await.ok();
    }
    reader.verify(id, root).await.ok()?.faults.is_empty().then_some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |codec| {
        let batches = [forge::batch(Compression::None, 0), forge::batch(codec, 2)];
        let block = |position: usize, batch: &[u8], end: i64| {
            json!({"position": position, "size_bytes": batch.len(), "next_offset": end,
                "largest_timestamp_ms": end, "crc": 0})
        };
        let blocks = [
            block(HEADER_BYTES, &batches[0], 2),
            block(HEADER_BYTES + batches[0].len(), &batches[1], 4),
        ];
        let footer = json!({"identity_crc": 0, "blocks": blocks, "aborted": []});
        let entry = Entry { next_offset: Offset(4), largest_timestamp_ms: 4, ..Entry::default() };
        forge::join([Bytes::from(entry).to_vec(), batches.concat(), pack(&footer)])
    };
    [Compression::None, Compression::Snappy].map(seed).into()
}
