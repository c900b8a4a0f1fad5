//! What a bucket's administrator does: sets its rules, and hands out keys.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use object_store::ClientOptions;
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsAuthorizer, AwsCredential};
use object_store::client::{HttpConnector, HttpRequest, ReqwestConnector};
use object_store::prefix::PrefixStore;

use crate::tools::{ACCESS_KEY, SECRET_KEY};
use crate::{Minio, tools};

impl Minio {
    /// The objects under [`Minio::url`].
    pub fn prefix_store(&self) -> PrefixStore<AmazonS3> {
        let (bucket, prefix) = self.bucket_and_prefix();
        let builder = AmazonS3Builder::new()
            .with_endpoint(self.endpoint())
            .with_allow_http(true)
            .with_bucket_name(bucket)
            .with_access_key_id(ACCESS_KEY)
            .with_secret_access_key(SECRET_KEY);
        PrefixStore::new(builder.build().unwrap(), prefix)
    }

    /// Sets one of the bucket's configurations, such as `lifecycle`.
    pub async fn configure(&self, name: &str, xml: &str) {
        let path = format!("{}?{name}=", self.bucket_and_prefix().0);
        self.send("s3", "PUT", &path, xml.to_owned()).await;
    }

    /// The `esker` binary, with keys that may do only what an IAM policy allows. The policy is the
    /// first under `heading` in the manual, so that what is documented is what is tested.
    pub async fn esker_with_policy(&self, heading: &str) -> Command {
        let manual = include_str!("../../docs/object-store.md");
        let policy = between(manual.split_once(heading).unwrap().1, "```json", "```");
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("Action", "AssumeRole"), ("Version", "2011-06-15"), ("Policy", policy)])
            .finish();
        let reply = self.send("sts", "POST", "", form).await;
        let field = |name| between(&reply, &format!("<{name}>"), "<");
        let mut command = tools::esker();
        command.envs([
            ("AWS_ENDPOINT_URL", &*self.endpoint()),
            ("AWS_ACCESS_KEY_ID", field("AccessKeyId")),
            ("AWS_SECRET_ACCESS_KEY", field("SecretAccessKey")),
            ("AWS_SESSION_TOKEN", field("SessionToken")),
        ]);
        command
    }

    fn bucket_and_prefix(&self) -> (String, String) {
        let url = url::Url::parse(&self.url()).unwrap();
        (url.host_str().unwrap().into(), url.path().into())
    }

    async fn send(&self, service: &str, method: &str, path: &str, body: String) -> String {
        let digest = BASE64_STANDARD.encode(Md5::digest(&body));
        let mut request = HttpRequest::new(body.into());
        *request.method_mut() = method.parse().unwrap();
        *request.uri_mut() = format!("{}/{path}", self.endpoint()).parse().unwrap();
        let headers = request.headers_mut();
        headers.insert("content-md5", digest.parse().unwrap());
        headers.insert("content-type", "application/x-www-form-urlencoded".parse().unwrap());
        let root =
            AwsCredential { key_id: ACCESS_KEY.into(), secret_key: SECRET_KEY.into(), token: None };
        AwsAuthorizer::new(&root, service, "us-east-1").try_authorize(&mut request, None).unwrap();
        let options = ClientOptions::new().with_allow_http(true);
        let client = ReqwestConnector::default().connect(&options).unwrap();
        let (head, body) = client.execute(request).await.unwrap().into_parts();
        let reply = String::from_utf8(body.bytes().await.unwrap().into()).unwrap();
        assert!(head.status.is_success(), "MinIO refused {method} /{path}: {reply}");
        reply
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).unwrap().1.split_once(end).unwrap().0
}
