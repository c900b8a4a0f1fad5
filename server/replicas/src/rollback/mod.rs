//! Notices a disk that has gone back to an older state, as when a volume's snapshot is put back.
//!
//! | Who knows more | How the node finds out | What it does |
//! |---|---|---|
//! | Its peers | They remember its [`Progress`](esker_replication::Progress) | Each replica asks its peers before it votes, and catches up |
//! | Only the bucket | [`BucketCheck`](esker_archive::BucketCheck) | It goes on from the bucket's end, or exits |

pub mod history;
pub mod record;
