//! Faults in a real node's system and libc calls, injected by preloading `shim.c` into its process.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use esker_tests::{Esker, Process};
use tempfile::TempDir;

const SECTOR_BYTES: u64 = 4096;
/// A node that preloads the library can't read a sector that begins with these bytes.
const BAD_SECTOR: &[u8] = b"THIS SECTOR CANNOT BE READ";

/// Makes sectors of a stopped node's file unreadable until they are written again. A read of one
/// fails with EIO, and touching it in a mapping raises SIGBUS.
pub fn make_unreadable(path: &Path, sectors: Range<u64>) {
    let file = fs::File::options().write(true).open(path).unwrap();
    sectors.for_each(|sector| file.write_all_at(BAD_SECTOR, sector * SECTOR_BYTES).unwrap());
}

/// The faults of one node. Each fault is switched on by a file in a directory that the library
/// checks.
pub struct Shim {
    directory: TempDir,
}

impl Shim {
    pub async fn build() -> Shim {
        let shim = Shim { directory: TempDir::new().unwrap() };
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-x", "c", "-", "-ldl", "-o"]).arg(shim.path("shim.so"));
        Process::run(&mut compiler, include_str!("shim.c")).await;
        shim
    }

    pub fn preload(&self, node: Esker) -> Esker {
        node.variable("LD_PRELOAD", self.path("shim.so").to_str().unwrap())
            .variable("SHIM_DIRECTORY", self.directory.path().to_str().unwrap())
    }

    /// Makes every sync of a segment wait. The journal and the state files are synced as usual.
    pub fn hold_segment_syncs(&self) {
        fs::write(self.path("hold-syncs"), "").unwrap();
    }

    /// Never holds the sync of a segment under 256 KiB, such as the catalog's, so that a node can start.
    pub fn spare_small_segments(&self) {
        fs::write(self.path("spare-small-segments"), "").unwrap();
    }

    pub fn is_holding_a_sync(&self) -> bool {
        self.path("sync-is-held").exists()
    }

    pub fn release_segment_syncs(&self) {
        fs::remove_file(self.path("hold-syncs")).unwrap();
    }

    /// Makes the creation of every segment file wait.
    pub fn hold_rolls(&self) {
        fs::write(self.path("hold-rolls"), "").unwrap();
    }

    pub fn is_holding_a_roll(&self) -> bool {
        self.path("roll-is-held").exists()
    }

    pub fn release_rolls(&self) {
        fs::remove_file(self.path("hold-rolls")).unwrap();
    }

    pub fn fail_next_segment_sync(&self) {
        fs::write(self.path("fail-sync"), "").unwrap();
    }

    /// Makes a node that starts read this value for `vm.max_map_count`. The kernel's limit is unchanged.
    pub fn report_max_map_count(&self, count: usize) {
        fs::write(self.path("max-map-count"), count.to_string()).unwrap();
    }

    /// Makes each look-up of a name under `.test` take 2 seconds. All such names resolve to
    /// 127.0.0.1.
    pub fn slow_down_dns(&self) {
        fs::write(self.path("slow-names"), "").unwrap();
    }

    /// Fails the next clock read in one of the node's tasks, which makes Rust's standard library
    /// panic.
    pub fn cause_a_panic(&self) {
        fs::write(self.path("fail-clock"), "").unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}
