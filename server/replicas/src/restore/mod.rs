//! Rebuilding a lost cluster from its bucket, and from any disks that are left.
//!
//! A restore first reads all that it needs, and watches for signs of life. If either check fails, it
//! has written nothing. Then it claims the prefix, which fences the old cluster, and reads the bucket
//! again: until the claim, the old cluster could still delete objects that the first reading named.
//!
//! It then uploads the commits that only a disk has, stores which commits are lost, turns the tails
//! into fragments, and copies the other logs that a disk has more of. The result goes into the file
//! `inheritance`, a `RestoreState` in `ESIN` envelopes. The node's next start founds its logs
//! from the file, and removes it.

pub mod disks;
mod ending_commit;
mod log_copies;
pub mod lost_commits;
pub mod plan;
pub mod published;
pub mod report;
pub mod run;
pub mod state;
