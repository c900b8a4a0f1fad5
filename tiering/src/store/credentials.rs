//! AWS credentials, renewed while the server runs.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use async_trait::async_trait;
use aws_config::Region;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use esker_host::{Clock, SystemClock};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use crate::Error;
use crate::error::Result;

/// Credentials are renewed this long before they expire, and this often if they do not.
const RENEWAL_MS: i64 = 5 * 60 * 1000;
/// A source that fails, or has nothing fresher yet, is asked again after this long.
const RENEWAL_RETRY_MS: i64 = 10 * 1000;
const NONE: &str = "there are no AWS credentials: set AWS_ACCESS_KEY_ID and \
                    AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role";

/// Builds the chain anew each time, because one chain reads the credentials file only once.
#[derive(Debug)]
struct StandardChain(Region);

impl ProvideCredentials for StandardChain {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async {
            let config = aws_config::from_env().region(self.0.clone()).load().await;
            let chain = config.credentials_provider();
            chain.ok_or_else(CredentialsError::not_loaded_no_source)?.provide_credentials().await
        })
    }
}

#[derive(Debug)]
pub struct Credentials {
    source: SharedCredentialsProvider,
    cached: Mutex<Option<Cached>>,
}

#[derive(Debug)]
struct Cached {
    credential: Arc<AwsCredential>,
    renew_ms: i64,
    expiry_ms: i64,
}

impl Credentials {
    /// From the standard chain of sources.
    pub fn standard(region: Region) -> Credentials {
        Credentials::from(StandardChain(region))
    }

    fn from(source: impl ProvideCredentials + 'static) -> Credentials {
        Credentials { source: SharedCredentialsProvider::new(source), cached: Mutex::default() }
    }

    async fn at(&self, now_ms: i64) -> Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        let Some(valid) = cached.as_mut().filter(|cached| now_ms < cached.expiry_ms) else {
            return Ok(cached.insert(self.load(now_ms).await?).credential.clone());
        };
        let credential = valid.credential.clone();
        if now_ms < valid.renew_ms {
            return Ok(credential);
        }
        // A source that hangs holds up this request, and not the others.
        valid.renew_ms = now_ms + RENEWAL_RETRY_MS;
        drop(cached);
        let Ok(renewed) = self.load(now_ms).await else { return Ok(credential) };
        Ok(self.cached.lock().await.insert(renewed).credential.clone())
    }

    async fn load(&self, now_ms: i64) -> Result<Cached> {
        let loaded = self.source.provide_credentials().await.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            let sentence = format!("AWS credentials failed to load ({cause}): check their source");
            match error {
                CredentialsError::CredentialsNotLoaded(_) => Error::Misconfigured(NONE.into()),
                CredentialsError::InvalidConfiguration(_) => Error::Misconfigured(sentence),
                _ => Error::Unavailable(sentence),
            }
        })?;
        let expiry = loaded.expiry().map(|at| at.duration_since(UNIX_EPOCH).unwrap_or_default());
        let expiry_ms = expiry.and_then(|since| i64::try_from(since.as_millis()).ok());
        let renew_ms = expiry_ms.map_or(now_ms + RENEWAL_MS, |expiry_ms| expiry_ms - RENEWAL_MS);
        Ok(Cached {
            credential: Arc::new(AwsCredential {
                key_id: loaded.access_key_id().into(),
                secret_key: loaded.secret_access_key().into(),
                token: loaded.session_token().map(String::from),
            }),
            renew_ms: renew_ms.max(now_ms + RENEWAL_RETRY_MS),
            expiry_ms: expiry_ms.unwrap_or(i64::MAX),
        })
    }
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let credential = self.at(SystemClock.now_ms()).await;
        credential
            .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use aws_credential_types::credential_fn::provide_credentials_fn;
    use futures::FutureExt;
    use tokio::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn are_renewed_early_and_outlast_a_source_that_fails_or_hangs() {
        let (answer, answers) = mpsc::unbounded_channel();
        let answers = Arc::new(Mutex::new(answers));
        let credentials = Credentials::from(provide_credentials_fn(move || {
            let answers = answers.clone();
            async move { answers.lock().await.recv().await.unwrap() }
        }));
        let grant = |id: &str, minutes: u64| {
            let expiry = Some(UNIX_EPOCH + Duration::from_secs(minutes * 60));
            answer.send(Ok(aws_credential_types::Credentials::new(id, "", None, expiry, "test")))
        };
        let fail = || answer.send(Err(CredentialsError::provider_error("it is down")));
        let at = async |minutes: i64| Ok(credentials.at(minutes * 60_000).await?.key_id.clone());
        let granted = |id: &str| Some(Result::Ok(id.to_owned()));

        grant("first", 60).unwrap();
        assert_eq!(at(0).now_or_never(), granted("first"));
        assert_eq!(at(54).now_or_never(), granted("first"));
        fail().unwrap();
        assert_eq!(at(55).now_or_never(), granted("first"));
        let mut renewing = Box::pin(at(56));
        assert_eq!((&mut renewing).now_or_never(), None);
        assert_eq!(at(56).now_or_never(), granted("first"));
        grant("second", 120).unwrap();
        assert_eq!(renewing.now_or_never(), granted("second"));
        assert_eq!(at(61).now_or_never(), granted("second"));
        fail().unwrap();
        assert!(matches!(at(120).now_or_never(), Some(Err(Error::Unavailable(_)))));
    }
}
