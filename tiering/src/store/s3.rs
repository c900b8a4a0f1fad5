//! S3 and its look-alikes. Region, endpoint and credentials all come from `aws-config`: left to
//! itself, `object_store` would ask the instance metadata address even when told not to.

mod connector;

use std::sync::Arc;
use std::time::Duration;

use aws_config::Region;
use futures::future::BoxFuture;
use object_store::aws::{AmazonS3Builder, Checksum};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, RetryConfig};

use self::connector::Connector;
use super::clock::StoreClock;
use super::counters::Counters;
use super::credentials::Credentials;
use super::s3_bucket::S3Bucket;
use super::{Store, StoreOptions};
use crate::Error;
use crate::error::Result;

const CONNECT_TIME_MAX: Duration = Duration::from_secs(3);
const IDLE_CONNECTION_TIME_MAX: Duration = Duration::from_secs(15);
/// Enough retries for a stale connection or a stray 503. Callers handle longer outages.
const RETRIES_MAX: usize = 2;

/// The future is boxed so that the loader is not compiled again for each caller.
fn aws_settings() -> BoxFuture<'static, aws_config::SdkConfig> {
    Box::pin(aws_config::load_from_env())
}

pub async fn open(
    location: &str,
    bucket: &str,
    prefix: Path,
    options: &StoreOptions,
) -> Result<Store> {
    options.check_for_s3()?;
    let config = aws_settings().await;
    let region = config.region().cloned().unwrap_or(Region::from_static("us-east-1"));
    let endpoint = std::env::var("AWS_ENDPOINT_URL_S3")
        .ok()
        .or_else(|| config.endpoint_url().map(String::from))
        .unwrap_or_else(|| format!("https://s3.{region}.amazonaws.com"));
    let url = url::Url::parse(&endpoint).ok();
    let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
        return Err(Error::Misconfigured(format!(
            "the endpoint {endpoint:?} is not a URL: set AWS_ENDPOINT_URL to one such as \
             http://127.0.0.1:9000"
        )));
    };
    // Plain HTTP needs no certificates, and they take time and memory to load.
    let plain = url.scheme() == "http";
    let client = ClientOptions::new()
        .with_timeout_disabled()
        .with_connect_timeout(CONNECT_TIME_MAX)
        .with_pool_idle_timeout(IDLE_CONNECTION_TIME_MAX)
        .with_allow_http(plain)
        .with_no_system_certificates(plain);
    let credentials = Arc::new(Credentials::standard(region.clone()));
    let unusable = |error| {
        Error::Misconfigured(format!("S3 cannot be used ({error}): check the AWS settings"))
    };
    let clock = StoreClock::default();
    let counters = Arc::new(Counters::default());
    let mut builder = AmazonS3Builder::new()
        .with_http_connector(Connector { clock: clock.clone(), counters: counters.clone() })
        .with_bucket_name(bucket)
        .with_region(region.as_ref())
        .with_endpoint(url.as_str())
        .with_credentials(credentials.clone())
        .with_client_options(client.clone())
        .with_unsigned_payload(true)
        .with_checksum_algorithm(Checksum::CRC64NVME)
        .with_retry(RetryConfig { max_retries: RETRIES_MAX, ..RetryConfig::default() });
    for (key, value) in
        [("server_side_encryption", &options.encryption), ("sse_kms_key_id", &options.kms_key)]
    {
        if let Some(value) = value {
            builder = builder.with_config(key.parse().map_err(unusable)?, value);
        }
    }
    let objects = PrefixStore::new(builder.build().map_err(unusable)?, prefix.clone());
    let url = format!("{}/{bucket}", url.as_str().trim_end_matches('/'));
    Ok(Store {
        s3: Some(Arc::new(S3Bucket { prefix, url, region, credentials, client })),
        clock,
        counters,
        storage_class: options.storage_class.as_deref().map(Arc::from),
        ..Store::wrap(Arc::new(objects), location)
    })
}
