//! Reads a bucket's own configuration, such as its lifecycle rules.

use std::sync::Arc;

use aws_config::Region;
use futures::TryStreamExt;
use object_store::aws::AwsAuthorizer;
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector};
use object_store::path::Path;
use object_store::{ClientOptions, CredentialProvider};

use super::credentials::Credentials;
use super::limits::REQUEST_TIME_MAX;

/// Large enough for the 1,000 lifecycle rules that S3 allows.
const CONFIGURATION_BYTES_MAX: usize = 4 << 20;

/// The settings needed to ask about the bucket itself, for which `object_store` has no call.
pub struct S3Bucket {
    pub prefix: Path,
    pub(super) url: String,
    pub(super) region: Region,
    pub(super) credentials: Arc<Credentials>,
    pub(super) client: ClientOptions,
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

impl S3Bucket {
    /// The XML of a configuration such as `lifecycle`, or `None` if the bucket has none.
    pub async fn configuration(&self, name: &str) -> Result<Option<String>, Cause> {
        let exchange = async {
            let mut request = HttpRequest::new(HttpRequestBody::empty());
            *request.uri_mut() = format!("{}?{name}=", self.url).parse()?;
            let credential = self.credentials.get_credential().await?;
            AwsAuthorizer::new(&credential, "s3", self.region.as_ref())
                .try_authorize(&mut request, None)?;
            let client = ReqwestConnector::default().connect(&self.client)?;
            let response = client.execute(request).await?;
            match response.status() {
                status if status.is_success() => {}
                status if status == 404 => return Ok(None),
                status => return Err(status.to_string().into()),
            }
            let (mut chunks, mut body) = (response.into_body().bytes_stream(), Vec::new());
            while let Some(chunk) = chunks.try_next().await? {
                body.extend(chunk);
                if body.len() > CONFIGURATION_BYTES_MAX {
                    return Err("the reply is far too long".into());
                }
            }
            Ok(Some(String::from_utf8(body)?))
        };
        tokio::time::timeout(REQUEST_TIME_MAX, exchange).await?
    }
}
