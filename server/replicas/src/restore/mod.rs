//! Rebuilding a lost cluster from its bucket.
//!
//! A restore first reads all that was published, and watches for signs of life. If either check
//! fails, it has written nothing. Then it claims the prefix, which fences the old cluster, and
//! reads everything again: until the claim, the old cluster could still delete objects that the
//! first reading named.
//!
//! The second reading goes into the file `inheritance`, an `ESIN` envelope around a
//! `RestoreState`. The node's next start founds its logs from the file, and removes it.

pub mod published;
pub mod report;
pub mod run;
pub mod state;
