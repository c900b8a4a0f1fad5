use std::fs;
use std::io::IoSlice;
use std::path::PathBuf;

use rustix::io::Errno;

use super::*;
use crate::disk::system::SystemFile;
use crate::disk::{File, is_gone};

/// A directory whose files share a budget of their own.
struct Files {
    directory: PathBuf,
    cache: &'static DescriptorCache,
}

impl Files {
    fn new(test: &str, budget: usize) -> Files {
        Files::with_mapping_budget(test, budget, 1000)
    }

    fn with_mapping_budget(test: &str, budget: usize, mappings: usize) -> Files {
        let name = format!("esker-descriptors-{}-{test}", std::process::id());
        let directory = std::env::temp_dir().canonicalize().unwrap().join(name);
        fs::create_dir_all(directory.join("inner")).unwrap();
        let cache = DescriptorCache::new(budget, MappingCache::new(mappings));
        Files { directory, cache: Box::leak(Box::new(cache)) }
    }

    /// Makes a file that holds its own name.
    fn create(&self, name: &str) -> SystemFile {
        let path = self.directory.join(name);
        let file = fs::File::create_new(&path).unwrap();
        let file = SystemFile(FileHandle::new(self.cache, file, &path, true).unwrap());
        append(&file, name.as_bytes()).unwrap();
        file
    }

    /// The names of the files that have a descriptor, according to the kernel.
    fn open_names(&self) -> Vec<String> {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let paths = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
        let name = |path: PathBuf| Some(path.strip_prefix(&self.directory).ok()?.to_str()?.into());
        paths.filter_map(name).collect()
    }

    /// How many mappings the files have, according to the kernel.
    fn mapping_count(&self) -> usize {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        maps.matches(&format!("{}/", self.directory.display())).count()
    }

    fn close_all(&self) {
        while self.cache.close_one() {}
        assert!(self.open_names().is_empty());
    }
}

impl Drop for Files {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.directory).ok();
    }
}

fn append(file: &SystemFile, bytes: &[u8]) -> io::Result<()> {
    file.write_at(&mut [IoSlice::new(bytes)], file.size_bytes())
}

/// Gives the file a hook that syncs it. Returns the count of its calls.
fn sync_when_asked(file: &SystemFile) -> Arc<AtomicUsize> {
    let (handle, calls) = (Arc::downgrade(&file.0), Arc::new(AtomicUsize::new(0)));
    let counter = calls.clone();
    file.set_sync_hook(Box::new(move || {
        counter.fetch_add(1, Relaxed);
        handle.upgrade().unwrap().sync().unwrap();
    }));
    calls
}

fn assert_holds(file: &SystemFile, expected: &[u8]) {
    let mut copy = vec![0; expected.len()];
    file.read_at(&mut copy, 0).unwrap();
    assert_eq!(copy, expected);
    assert_eq!(file.map(0..file.size_bytes()).unwrap(), expected);
    let past_the_end = file.read_at(&mut [0], file.size_bytes());
    assert_eq!(past_the_end.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
}

#[test]
fn more_files_than_the_budget_are_written_synced_and_read() {
    let files = Files::new("many", 4);
    let all: Vec<_> = (0..20).map(|number| files.create(&number.to_string())).collect();
    let mapped: Vec<_> = all.iter().map(|file| file.map(0..file.size_bytes()).unwrap()).collect();
    all.iter().for_each(|file| append(file, b"+").unwrap());
    for (number, file) in all.iter().enumerate() {
        file.sync().unwrap();
        assert_holds(file, format!("{number}+").as_bytes());
        assert_eq!(files.open_names().len(), 4);
    }
    drop(all);
    assert!(files.open_names().is_empty());
    assert_eq!(mapped[19], "19");
}

#[test]
fn a_busy_file_and_one_that_is_being_sent_keep_their_descriptors() {
    let files = Files::new("busy", 4);
    let mut idle: Vec<_> = (0..4).map(|number| files.create(&format!("old-{number}"))).collect();
    let (busy, sent) = (files.create("busy"), files.create("sent"));
    let _sending = sent.descriptor().unwrap();
    let first = Arc::downgrade(&busy.descriptor().unwrap());
    for number in 0..50 {
        let file = files.create(&number.to_string());
        file.0.take_was_used();
        idle.push(file);
        append(&busy, b"+").unwrap();
    }
    assert!(first.upgrade().is_some());
    assert!(files.open_names().contains(&"sent".to_owned()));
    assert_eq!(files.open_names().len(), 4);
}

#[test]
fn a_file_that_has_lost_its_name_is_still_read_and_its_successor_is_never_touched() {
    let files = Files::new("names", 8);
    let names = ["removed", "replaced", "renamed", "inner/moved"];
    let all = names.map(|name| files.create(name));
    files.close_all();
    let path = |name| files.directory.join(name);
    fs::remove_file(path("removed")).unwrap();
    fs::remove_file(path("replaced")).unwrap();
    fs::write(path("replaced"), "successor").unwrap();
    fs::rename(path("renamed"), path("elsewhere")).unwrap();
    fs::rename(path("inner"), path("outer")).unwrap();

    for (file, name) in all.iter().zip(names) {
        assert_holds(file, name.as_bytes());
        file.sync().unwrap();
        assert!(file.descriptor().is_none());
        assert_eq!(append(file, b"+").unwrap_err().kind(), io::ErrorKind::Other);
    }
    assert_eq!(fs::read(path("replaced")).unwrap(), b"successor");
    assert!(!path("removed").exists());
}

#[test]
fn a_file_that_has_outgrown_its_mapping_is_mapped_whole_before_it_closes() {
    let files = Files::new("grown", 8);
    let (file, far) = (files.create("grown"), 1 << 30);
    files.close_all();
    file.write_at(&mut [IoSlice::new(b"end")], far).unwrap();
    files.close_all();
    fs::remove_file(files.directory.join("grown")).unwrap();
    file.sync().unwrap();
    assert_eq!(file.map(far..far + 3).unwrap(), "end");
}

#[test]
fn a_file_makes_room_when_the_process_has_no_descriptor_left() {
    let files = Files::new("room", 8);
    let _idle = files.create("idle");
    let open = || if files.open_names().is_empty() { Ok(()) } else { Err(Errno::MFILE.into()) };
    files.cache.with_room(open).unwrap();
}

#[test]
fn dropped_files_leave_the_queue() {
    let files = Files::new("dropped", 1000);
    (0..100).for_each(|number| drop(files.create(&number.to_string())));
    assert_eq!(files.cache.open.load(Relaxed), 0);
    assert!(files.cache.queue.0.lock().len() <= 3);
}

#[test]
fn threads_that_take_descriptors_from_each_other_lose_no_write() {
    let files = Files::new("threads", 2);
    let all: Vec<_> = (0..8).map(|number| files.create(&number.to_string())).collect();
    std::thread::scope(|scope| {
        for position in 1..=4 {
            let all = &all;
            scope.spawn(move || {
                for (round, file) in all.iter().cycle().take(2000).enumerate() {
                    file.write_at(&mut [IoSlice::new(&[(round / 8) as u8])], position).unwrap();
                }
            });
        }
    });
    all.iter().for_each(|file| assert_eq!(file.map(1..5).unwrap(), [249; 4][..]));
    files.close_all();
    assert_eq!(files.cache.open.load(Relaxed), 0);
}

#[test]
fn more_files_than_both_budgets_are_written_and_read() {
    let files = Files::with_mapping_budget("unmapped", 4, 16);
    let create = |number: usize| {
        let file = files.create(&number.to_string());
        sync_when_asked(&file);
        file
    };
    let all: Vec<_> = (0..60).map(create).collect();
    all.iter().for_each(|file| append(file, b"+").unwrap());
    for (number, file) in all.iter().enumerate() {
        assert_holds(file, format!("{number}+").as_bytes());
    }
    // On a slow disk, one wait may end before the syncs do.
    (0..60).for_each(|_| files.cache.mappings.make_room());
    assert!(files.mapping_count() <= 16, "{}", files.mapping_count());
}

#[test]
fn a_file_keeps_its_mapping_until_its_owner_has_synced_it() {
    let files = Files::new("unsynced", 8);
    let [ownerless, failing, owned, unneeded] =
        ["ownerless", "failing", "owned", "unneeded"].map(|name| files.create(name));
    failing.set_sync_hook(Box::new(|| {}));
    let calls = sync_when_asked(&owned);
    unneeded.assume_synced();
    files.close_all();
    assert!(!ownerless.0.unmap() && !failing.0.unmap());
    assert!(owned.0.unmap() && unneeded.0.unmap());
    assert_eq!((files.mapping_count(), calls.load(Relaxed)), (2, 1));

    // The new descriptor would not report an error of the earlier write.
    append(&ownerless, b"+").unwrap();
    assert!(!ownerless.0.unmap());
    ownerless.sync().unwrap();
    assert!(ownerless.0.unmap());

    assert_holds(&owned, b"owned");
    files.close_all();
    assert!(owned.0.unmap());
    assert_eq!(calls.load(Relaxed), 1, "a read has caused a sync");
    append(&owned, b"+").unwrap();
    files.close_all();
    assert!(owned.0.unmap());
    assert_eq!(calls.load(Relaxed), 2);
}

#[test]
fn a_closed_file_is_never_confused_with_its_successor() {
    let files = Files::new("successor", 8);
    let [closed, pinned] = ["closed", "pinned"].map(|name| files.create(name));
    files.close_all();
    for file in [&closed, &pinned] {
        file.sync().unwrap();
        assert!(file.0.unmap());
    }
    // ext4 and XFS mostly give the new file the same inode number.
    let path = files.directory.join("closed");
    fs::remove_file(&path).unwrap();
    fs::write(&path, "successor").unwrap();
    assert!(is_gone(&closed.read_at(&mut [0], 0).unwrap_err()));
    assert!(is_gone(&closed.map(0..1).unwrap_err()));
    assert!(is_gone(&append(&closed, b"+").unwrap_err()));
    closed.sync().unwrap();
    assert_eq!(fs::read(path).unwrap(), b"successor");

    let descriptor = pinned.descriptor().unwrap();
    fs::remove_file(files.directory.join("pinned")).unwrap();
    drop(descriptor);
    files.close_all();
    assert!(!pinned.0.unmap());
    assert_holds(&pinned, b"pinned");
}

#[test]
fn idle_files_give_up_their_descriptors_and_a_copying_read_keeps_none() {
    let files = Files::new("idle", 1000);
    let all: Vec<_> = (0..100).map(|number| files.create(&number.to_string())).collect();
    files.cache.close_idle();
    assert_eq!(files.open_names().len(), 100);
    append(&all[0], b"+").unwrap();
    files.cache.close_idle();
    all.iter().for_each(|file| file.read_at(&mut [0], 0).unwrap());
    assert_eq!(files.open_names().len(), RESERVE);
    assert!(files.open_names().contains(&"0".to_owned()));
}
