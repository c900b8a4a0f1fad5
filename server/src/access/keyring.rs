//! The keys that tokens are signed with. They are read again now and then, and when a token needs
//! one that is not known. If that fails, the last ones stay.

use std::sync::Arc;
use std::time::Duration;

use esker_access::Secret;
use esker_access::token::{Bearer, Fault, Keys};
use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::node::Node;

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

/// A faulty file stops the node. An issuer that is down does not.
pub async fn start(node: &Arc<Node>) -> Result<(), Error> {
    let Some((source, _)) = node.config.security.tokens.clone() else { return Ok(()) };
    if !is_remote(&source) {
        let keys = read(&source).await.map_err(|cause| Error(format!("{source}: {cause}")))?;
        *node.sentry.keyring.keys.write() = keys;
    }
    let shared = node.clone();
    node.spawn_in_background(async move {
        loop {
            shared.sentry.keyring.refresh(&source).await;
            sleep(INTERVAL).await;
        }
    });
    Ok(())
}

impl Keyring {
    async fn refresh(&self, source: &str) {
        let mut read_at = self.read_at.lock().await;
        if read_at.is_none_or(|then| then.elapsed() >= INTERVAL_MIN) {
            *read_at = Some(Instant::now());
            match read(source).await {
                Ok(keys) => *self.keys.write() = keys,
                Err(cause) => tracing::warn!("can't read the keys of --oauth-jwks: {cause}"),
            }
        }
    }
}

impl Node {
    pub(super) async fn check_token(&self, token: &Secret) -> Result<Bearer, Fault> {
        let (source, expected) = self.config.security.tokens.as_ref().ok_or(Fault::UnknownKey)?;
        let keyring = &self.sentry.keyring;
        let verify = || keyring.keys.read().verify(token, expected, self.clock.own_ms());
        match verify() {
            Err(Fault::UnknownKey) => {
                // Apart from the request, or a client could cancel every refresh by hanging up.
                let (keyring, source) = (keyring.clone(), source.clone());
                tokio::spawn(async move { keyring.refresh(&source).await }).await.ok();
            }
            verdict => return verdict,
        }
        verify()
    }
}

async fn read(source: &str) -> Result<Keys, String> {
    let json = match is_remote(source) {
        true => fetch(source).await.map_err(|error| crate::error::causes(&error.without_url()))?,
        false => {
            let path = source.strip_prefix("file://").unwrap_or(source);
            tokio::fs::read(path).await.map_err(|error| error.to_string())?
        }
    };
    Keys::parse(&json)
}

/// An answer past the limit is cut, and then does not parse.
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
