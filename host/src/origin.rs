//! Tells a file from a copy of it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use crate::disk::File;

/// The boot of the machine and the device that `file` is on, and when the file was created, in
/// nanoseconds. A copy has another time, and a volume that is put back from a snapshot mostly has
/// another boot or device. `None` where the system does not say, as on a simulated disk.
pub fn origin(file: &dyn File) -> Option<(String, u64)> {
    let metadata = fs::File::from(file.descriptor()?.try_clone_to_owned().ok()?).metadata().ok()?;
    let created = metadata.created().ok()?.duration_since(UNIX_EPOCH).ok()?;
    let created_ns = u64::try_from(created.as_nanos()).ok().filter(|ns| *ns > 0)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some((format!("{}/{}", boot.trim(), metadata.dev()), created_ns))
}
