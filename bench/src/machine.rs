//! What Linux says of the machine and its processes.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use bytesize::{ByteSize, GIB, KIB, MIB};
use esker_host::{Clock, SystemClock};
use esker_tests::files_under;

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

pub fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB as f64
}

pub fn now_ms() -> i64 {
    SystemClock.now_ms()
}

pub fn describe() -> String {
    let cores = std::thread::available_parallelism().unwrap();
    let memory = ByteSize(size_field("/proc/meminfo", "MemTotal"));
    format!("{cores} cores, {memory} of memory, data in `{}`", std::env::temp_dir().display())
}

/// User and system time, of every thread that the process has had.
pub fn cpu_seconds(process: u32) -> f64 {
    cpu_seconds_in(&read(&format!("/proc/{process}/stat")))
}

pub fn thread_cpu_seconds() -> f64 {
    cpu_seconds_in(&read("/proc/thread-self/stat"))
}

fn cpu_seconds_in(stat: &str) -> f64 {
    let (_, after_name) = stat.rsplit_once(')').unwrap();
    let ticks = after_name.split_whitespace().skip(11).take(2);
    let ticks: f64 = ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// The time that the machine's cores have had work, and its host has run something else.
pub fn stolen_seconds() -> f64 {
    let ticks: f64 = read("/proc/stat").split_whitespace().nth(8).unwrap().parse().unwrap();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

/// How much of the page cache the kernel has taken back. A virtual machine's host may ask it to.
pub fn reclaimed_gib() -> f64 {
    let counters = read("/proc/vmstat");
    let pages = counters.lines().find_map(|line| line.strip_prefix("pgsteal_file "));
    gib(pages.unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64)
}

pub fn resident_mib(process: u32) -> f64 {
    mib(size_field(&format!("/proc/{process}/status"), "VmRSS"))
}

/// Resident memory, mapped files aside.
pub fn anonymous_mib(process: u32) -> f64 {
    mib(size_field(&format!("/proc/{process}/status"), "RssAnon"))
}

/// All that the process has read and written, on sockets, pipes and files.
pub fn io_bytes(process: u32) -> u64 {
    ["rchar", "wchar"].map(|name| field(&format!("/proc/{process}/io"), name)).iter().sum()
}

/// What the process has read from the disk, and not from the page cache.
pub fn disk_read_gib(process: u32) -> f64 {
    gib(field(&format!("/proc/{process}/io"), "read_bytes"))
}

/// Has the next read of each file come from the disk, unless a process has those pages mapped.
pub fn drop_from_page_cache(directory: &Path) {
    for (name, _) in files_under(directory) {
        // The server may have removed it since.
        if let Ok(file) = fs::File::open(directory.join(name)) {
            file.sync_data().unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
    }
}

/// All that any process has sent over loopback, packet headers included.
pub fn loopback_bytes() -> u64 {
    field("/proc/net/dev", "lo")
}

pub fn stored_bytes(directory: &Path) -> u64 {
    files_under(directory).iter().map(|(_, size_bytes)| size_bytes).sum()
}

/// Gives a timed run that will store `size` the same start as any other: nothing is left to write
/// back, and the memory that it will fill has just been used. A virtual machine may hand idle
/// memory to its host, and charge whoever touches it next.
pub fn level(size: ByteSize) {
    let mut scratch = tempfile::tempfile().unwrap();
    rustix::fs::syncfs(&scratch).unwrap();
    let block = vec![1; MIB as usize];
    (0..size.0 / MIB * 5 / 4).for_each(|_| scratch.write_all(&block).unwrap());
}

/// Has a process that would be on another machine take only what the others leave of the cores.
/// This thread is spared, since the processes that it starts inherit its priority.
pub fn yield_cores(process: u32) {
    for thread in fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten() {
        let id: u32 = thread.file_name().to_str().unwrap().parse().unwrap();
        if id != std::process::id() {
            // It may have ended since.
            Command::new("chrt").args(["--idle", "--pid", "0", &id.to_string()]).output().unwrap();
        }
    }
}

fn size_field(path: &str, name: &str) -> u64 {
    field(path, name) * KIB
}

/// The first number on the line that starts with `name` and a colon.
fn field(path: &str, name: &str) -> u64 {
    let text = read(path);
    let rest = text.lines().find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'));
    let number = rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok());
    number.unwrap_or_else(|| panic!("{path} has no {name}: has the process died?"))
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
}
