//! A tail object in a bucket, read as a read-only node does and sealed as a restore does. The input is
//! its index and its body.

use std::sync::Arc;
use std::time::Duration;

use esker_partition::BucketHistory;
use esker_segment::batch::{Batches, Compression};
use esker_tiering::{Bucket, Owner, Reader, Section, Store, TailBuilder, TailIndex};
use esker_types::envelope::{Format, pack, unpack};
use esker_types::{ClusterId, Offset, PartitionId, Term, TopicId};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use tokio::runtime::Handle;

use crate::{forge, node};

fn partition() -> PartitionId {
    PartitionId { topic: TopicId::default(), index: 0 }
}

pub fn run(input: &[u8]) -> bool {
    let [index, body] = &forge::parts(input)[..] else { return false };
    let Ok(mut index) = unpack::<TailIndex>(index) else { return false };
    let of_shards = index.shards.iter_mut().map(|it| &mut it.extent);
    for extent in of_shards.chain(index.sections.iter_mut().map(|it| &mut it.extent)) {
        let rest = body.get(extent.position as usize..).unwrap_or_default();
        extent.crc = crc32fast::hash(rest.get(..extent.size_bytes as usize).unwrap_or(rest));
    }
    let index = Format { magic: *b"ESKT", version: 1 }.encode(&index);
    node::runtime().block_on(read(&index, body)).is_some()
}

async fn read(index: &[u8], body: &[u8]) -> Option<()> {
    let (cluster, id, objects) = (ClusterId::default(), partition(), Arc::new(InMemory::new()));
    let key = format!("{cluster}/tails/{:010}-1-{:016x}-{}", 1, 0, index.len());
    objects.put(&key.into(), [index, body].concat().into()).await.ok()?;
    let bucket = Bucket::new(Store::wrap(objects, "memory"), Owner::founder(cluster));
    let reader = Reader::new(bucket.clone(), 1 << 20, Handle::current());
    let (tails, _) = reader.list_tails(Duration::ZERO).await.ok()?;

    for (object, commands) in tails.shard_chain(0, None) {
        if let Ok(bytes) = &bucket.read_extents(&[(object, commands.extent)]).await.ok()?[0] {
            commands.after(commands.base_version, bytes);
        }
    }
    let root = tails.continue_root(id, None)?.published.root;
    for offset in (0..4).map(Offset) {
        let runs = reader.read(id, root.clone(), offset, 100, true).await;
        assert!(runs.iter().flatten().all(|run| Batches(run).all(|batch| batch.is_ok())));
        reader.find_time(id, root.clone(), offset.0, offset).await.ok();
    }
    let mut histories = [BucketHistory::new(id, None, &tails).ok()?];
    let host = node::host(Arc::default());
    BucketHistory::seal_tails(&bucket, &host, &mut histories, &|_| true).await.ok()?;
    reader.verify(id, histories[0].state.root.clone()).await.ok()?.faults.is_empty().then_some(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |codec| {
        let (mut object, mut body) = (TailBuilder::default(), Vec::new());
        for offset in [0, 2] {
            let mut section = Section::at(partition(), Term(1), Offset(offset), false);
            let batch = forge::batch(codec, offset).into();
            let run = section.push(&batch, &mut Default::default(), ClusterId::default());
            object.add_section(section, vec![run.expect("it is a whole batch")]);
            body.extend(batch);
        }
        let commands = ["command".into()];
        object.add_commands(0, 0, &commands);
        body.extend(pack(&commands.to_vec()));
        forge::join([pack(&object.index), body])
    };
    [Compression::None, Compression::Snappy].map(seed).into()
}
