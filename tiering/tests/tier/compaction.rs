//! What a compaction pass keeps on the disk while the store holds it up.

use std::path::PathBuf;
use std::sync::Arc;

use esker_host::Random;
use esker_host::disk::{Disk, MemoryDisk};
use esker_segment::batch::Builder;
use esker_tiering::{Compaction, Workspace};
use esker_types::Offset;

use crate::faulty_store::{Fault, Operation};
use crate::fixture::{Fixture, sleep_seconds};

const KEYS_MAX: usize = 16;
/// It shares no prefix with another key, so a file has all of it.
const MARKED_KEY: &str = "marked";
/// The offset map is full by then.
const MARKED_OFFSET: i64 = 20;
const END: Offset = Offset(101);
/// Longer than an uploader waits after a failure.
const RETRY_SECONDS: f64 = 10.0;

/// A pass that has merged its keys, and can't store its first fragment.
struct StalledPass {
    fixture: Fixture,
    disk: Arc<MemoryDisk>,
    workspace: Arc<Workspace>,
}

impl StalledPass {
    async fn new() -> StalledPass {
        let (fixture, disk) = (Fixture::new(1 << 20), Arc::new(MemoryDisk::default()));
        let workspace = Workspace::open(disk.clone(), "/keys".into(), Random::seeded(1), KEYS_MAX);
        workspace.set_room(1 << 20);
        let mut builder = Builder::new();
        for offset in 0..END.0 {
            // The last record replaces the one at offset 50.
            let number = if offset == END.0 - 1 { 50 } else { offset };
            let key =
                if offset == MARKED_OFFSET { MARKED_KEY.to_owned() } else { format!("k{number}") };
            builder.push(0, Some(key.as_bytes()), Some(&b"value"[..]), &[]);
        }
        fixture.append_batch(0, builder);
        fixture.flush().await;

        let refuse_puts =
            |it: Operation| if it == Operation::Put { Fault::Refuse } else { Fault::None };
        fixture.faulty.script.set(refuse_puts);
        let rules =
            Compaction { dirty_ppm_min: 0, lag_ms_min: 0, lag_ms_max: i64::MAX, tombstone_ms: 0 };
        fixture.alter(|log| {
            log.workspace = Some(workspace.clone());
            log.settings.compaction = Some(rules);
        });
        sleep_seconds(RETRY_SECONDS).await;
        let pass = StalledPass { fixture, disk, workspace };
        assert!(pass.has_marked_key());
        pass
    }

    fn has_marked_key(&self) -> bool {
        let holds_key = |(path, size_bytes): (PathBuf, u64)| {
            let mut bytes = vec![0; size_bytes as usize];
            self.disk.open(&path).unwrap().read_at(&mut bytes, 0).unwrap();
            bytes.windows(MARKED_KEY.len()).any(|it| it == MARKED_KEY.as_bytes())
        };
        self.disk.files().into_iter().any(holds_key)
    }

    async fn assert_ends_after_the_outage(&self) {
        assert!(self.fixture.log.lock().compacted.is_blank());
        self.fixture.faulty.script.set(|_| Fault::None);
        sleep_seconds(RETRY_SECONDS).await;
        assert_eq!(self.fixture.log.lock().compacted.end(), END);
    }
}

#[tokio::test(start_paused = true)]
async fn a_purged_key_leaves_the_files_of_a_pass_and_does_not_return() {
    let pass = StalledPass::new().await;
    let start = Offset(MARKED_OFFSET + 1);
    pass.fixture.alter(|log| (log.start, log.start_after_purge) = (start, start));
    sleep_seconds(RETRY_SECONDS).await;
    // The next pass takes one step at each retry, and the fragment still has the record.
    for _ in 0..300 {
        assert!(!pass.has_marked_key());
        sleep_seconds(1.0).await;
    }
    pass.assert_ends_after_the_outage().await;
}

#[tokio::test(start_paused = true)]
async fn a_pass_gives_up_its_keys_when_records_need_the_room() {
    let pass = StalledPass::new().await;
    let file_bytes = pass.workspace.file_bytes();
    pass.workspace.set_room(file_bytes as i64);
    sleep_seconds(RETRY_SECONDS).await;
    assert_eq!(pass.workspace.file_bytes(), file_bytes);

    pass.workspace.set_room(file_bytes as i64 / 2);
    sleep_seconds(RETRY_SECONDS).await;
    assert!(pass.workspace.file_bytes() < file_bytes / 10 && !pass.has_marked_key());
    pass.assert_ends_after_the_outage().await;
}
