//! The state that all clones of a node's reader share.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::cache::Cache;
use super::copies::LocalCopies;
use super::cursors::Cursors;
use super::hedge::Hedger;
use super::tails::SharedListing;
use crate::Bucket;

pub struct Shared {
    pub bucket: Bucket,
    pub copies: Option<LocalCopies>,
    pub budget_bytes: u64,
    pub runtime: Handle,
    pub cache: Arc<Cache>,
    pub hedger: Hedger,
    pub cursors: Mutex<Cursors>,
    pub tails: SharedListing,
    pub searches: Arc<Semaphore>,
    pub prefetches: Arc<Semaphore>,
}
