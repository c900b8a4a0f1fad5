//! Remembers the passwords that have been checked.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use esker_access::random_word;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

const HASHING_MAX: usize = 2;

/// Spares the slow hash for a client that sends its password with every request.
pub struct Passwords {
    /// Drawn at the first login, because seeding the generator takes tens of milliseconds.
    pub(crate) key: LazyLock<String>,
    pub(crate) fingerprints: Mutex<BTreeMap<String, Vec<u8>>>,
    pub(crate) hashing: Arc<Semaphore>,
}

impl Default for Passwords {
    fn default() -> Passwords {
        let hashing = Arc::new(Semaphore::new(HASHING_MAX));
        Passwords { key: LazyLock::new(random_word), fingerprints: Mutex::default(), hashing }
    }
}
