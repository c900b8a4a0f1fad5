//! The keys that tokens are signed with. They are reloaded periodically, and when a token names an
//! unknown key. If a reload fails, the previous keys stay in use.

use std::sync::Arc;
use std::time::Duration;

use esker_access::Secret;
use esker_access::token::{Bearer, Expected, Keys, TokenError};
use esker_cluster::{NodeError, Tasks, error_chain};
use esker_types::NodeOption::OauthJwks;
use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

const INTERVAL: Duration = Duration::from_secs(300);
/// Anyone can send a token, so the issuer is not asked more often than this.
const INTERVAL_MIN: Duration = Duration::from_secs(5);
const FETCH_TIME_MAX: Duration = Duration::from_secs(4);
const KEYS_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct Keyring {
    keys: RwLock<Keys>,
    read_at: Mutex<Option<Instant>>,
}

fn is_remote(source: &str) -> bool {
    source.starts_with("https://") || source.starts_with("http://")
}

impl Keyring {
    /// Reads the keys, and keeps reading them. A faulty file is an error, but an issuer that is down is not.
    pub async fn start(self: &Arc<Self>, source: String, tasks: &Tasks) -> Result<(), NodeError> {
        if !is_remote(&source) {
            let keys =
                read(&source).await.map_err(|cause| NodeError(format!("{source}: {cause}")))?;
            *self.keys.write() = keys;
        }
        let keyring = self.clone();
        tasks.spawn_in_background(async move {
            loop {
                keyring.refresh(&source).await;
                sleep(INTERVAL).await;
            }
        });
        Ok(())
    }

    /// `now_ms` is this machine's own time, since a token's issuer knows nothing of the cluster's.
    pub async fn check(
        self: &Arc<Self>,
        token: &Secret,
        (source, expected): &(String, Expected),
        now_ms: impl Fn() -> i64,
    ) -> Result<Bearer, TokenError> {
        let verify = || self.keys.read().verify(token, expected, now_ms());
        match verify() {
            Err(TokenError::UnknownKey) => {
                // The refresh runs in its own task. Otherwise a client could cancel every refresh
                // by disconnecting.
                let (keyring, source) = (self.clone(), source.clone());
                tokio::spawn(async move { keyring.refresh(&source).await }).await.ok();
            }
            verified => return verified,
        }
        verify()
    }

    async fn refresh(&self, source: &str) {
        let mut read_at = self.read_at.lock().await;
        if read_at.is_none_or(|then| then.elapsed() >= INTERVAL_MIN) {
            *read_at = Some(Instant::now());
            match read(source).await {
                Ok(keys) => *self.keys.write() = keys,
                Err(cause) => tracing::warn!("can't read the keys of {OauthJwks}: {cause}"),
            }
        }
    }
}

async fn read(source: &str) -> Result<Keys, String> {
    let json = match is_remote(source) {
        true => fetch(source).await.map_err(|error| error_chain(&error.without_url()))?,
        false => {
            let path = source.strip_prefix("file://").unwrap_or(source);
            tokio::fs::read(path).await.map_err(|error| error.to_string())?
        }
    };
    Keys::parse(&json)
}

/// A response that exceeds the size limit is truncated, and then fails to parse.
async fn fetch(url: &str) -> reqwest::Result<Vec<u8>> {
    let client = reqwest::Client::builder().timeout(FETCH_TIME_MAX).build()?;
    let (mut response, mut json) = (client.get(url).send().await?.error_for_status()?, Vec::new());
    while json.len() < KEYS_BYTES_MAX
        && let Some(chunk) = response.chunk().await?
    {
        json.extend(chunk);
    }
    Ok(json)
}
