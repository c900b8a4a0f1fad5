//! A node's use of the bucket, apart from the records of single partitions.
//!
//! | Module | Job |
//! |---|---|
//! | `claim`, `ownership` | makes sure that the store is this cluster's |
//! | `catalog`, `publish` | the copies of the catalog and of the shards in the bucket |
//! | `catalog_writer`, `publish_catalog` | writes the catalog as a full copy and deltas |
//! | `bucket_check`, `comparison` | notices a replica that knows less than the bucket |
//! | `deleted_topics` | ends the undo periods of deleted topics, and removes their objects |
//! | `follow` | keeps a read-only node's catalog in step with the bucket's |

mod archive;
mod bucket_check;
mod catalog;
mod catalog_writer;
mod claim;
mod comparison;
mod deleted_topics;
mod failures;
mod follow;
mod ownership;
mod publish;
mod publish_catalog;
mod start;

pub use archive::Archive;
pub use bucket_check::BucketCheck;
pub use catalog::{read_catalog, read_public_catalog};
pub use catalog_writer::write_catalog;
pub use claim::{ClaimedStore, claim_store, unused_store};
pub use comparison::{MayServe, TRUST_FILE, compare_with_bucket};
pub use esker_tiering::HistoryEnd;
pub use publish::{
    LATE_WRITE_TIME, PUBLISH_INTERVAL, PublishCatalog, PublishResponse, PublishSource,
    PublishedShard,
};
pub use start::{start_catalog_check, start_catalog_sync, start_ownership_checks};
