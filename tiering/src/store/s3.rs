//! S3 and its look-alikes. Region, endpoint and credentials all come from `aws-config`: left to
//! itself, `object_store` would ask the instance metadata address even when told not to.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use async_trait::async_trait;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use esker_host::{Clock, SystemClock};
use object_store::aws::{AmazonS3Builder, AwsCredential, Checksum};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, CredentialProvider, ObjectStore, RetryConfig};
use tokio::sync::Mutex;

use crate::Error;
use crate::error::Result;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(3);
const IDLE_CONNECTION_TIME_MAX: Duration = Duration::from_secs(15);
/// Enough to ride out a stale connection or a stray 503. Outages are the callers' business.
const RETRIES_MAX: usize = 2;
/// Credentials are renewed this long before they expire, and this often if they do not.
const RENEWAL_MS: i64 = 5 * 60 * 1000;
/// A source that fails, or has nothing fresher yet, is asked again after this long.
const RENEWAL_RETRY_MS: i64 = 10 * 1000;

pub async fn open(bucket: &str, prefix: Path) -> Result<Arc<dyn ObjectStore>> {
    let config = aws_config::load_from_env().await;
    let source = config.credentials_provider().ok_or_else(no_credentials)?;
    let mut options = ClientOptions::new()
        .with_timeout_disabled()
        .with_connect_timeout(CONNECT_TIME_MAX)
        .with_pool_idle_timeout(IDLE_CONNECTION_TIME_MAX);
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_credentials(Arc::new(Credentials { source, cached: Mutex::default() }))
        .with_unsigned_payload(true)
        .with_checksum_algorithm(Checksum::CRC64NVME)
        .with_retry(RetryConfig { max_retries: RETRIES_MAX, ..RetryConfig::default() });
    if let Some(region) = config.region() {
        builder = builder.with_region(region.to_string());
    }
    if let Some(endpoint) = config.endpoint_url() {
        let url = url::Url::parse(endpoint).ok();
        let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
            return Err(Error::Misconfigured(format!(
                "the endpoint {endpoint:?} is not a URL: set AWS_ENDPOINT_URL to one such as \
                 http://127.0.0.1:9000"
            )));
        };
        // Plain HTTP needs no certificates, and they take time and memory to load.
        let plain = url.scheme() == "http";
        options = options.with_allow_http(plain).with_no_system_certificates(plain);
        builder = builder.with_endpoint(url);
    }
    let s3 = builder.with_client_options(options).build().map_err(|error| {
        Error::Misconfigured(format!("S3 cannot be used ({error}): check the AWS settings"))
    })?;
    Ok(Arc::new(PrefixStore::new(s3, prefix)))
}

fn no_credentials() -> Error {
    Error::Misconfigured(
        "there are no AWS credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
         AWS_PROFILE, or give the machine a role"
            .into(),
    )
}

#[derive(Debug)]
struct Credentials {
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
    async fn at(&self, now_ms: i64) -> Result<Arc<AwsCredential>> {
        let mut cached = self.cached.lock().await;
        if let Some(cached) = cached.as_mut().filter(|cached| now_ms < cached.expiry_ms) {
            if now_ms >= cached.renew_ms {
                // Set first, so that a source that hangs holds up one request and not all of them.
                cached.renew_ms = now_ms + RENEWAL_RETRY_MS;
                if let Ok(renewed) = self.load(now_ms).await {
                    *cached = renewed;
                }
            }
            return Ok(cached.credential.clone());
        }
        Ok(cached.insert(self.load(now_ms).await?).credential.clone())
    }

    async fn load(&self, now_ms: i64) -> Result<Cached> {
        let loaded = self.source.provide_credentials().await.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            let sentence = format!("AWS credentials failed to load ({cause}): check their source");
            match error {
                CredentialsError::CredentialsNotLoaded(_) => no_credentials(),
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
