//! `esker doctor`, on MinIO and on a directory.

use std::process::Command;

use esker_tests::{Minio, Process, StoreProxy, files_under, tools};
use serde_json::Value;

/// Whether it succeeded, and a line for each finding that is not ok.
async fn doctor(mut esker: Command, url: &str, flags: &[&str]) -> (bool, Vec<String>) {
    let mut process =
        Process::spawn(esker.args(["doctor", "--json", "--object-store", url]).args(flags));
    let succeeded = process.wait().await.success();
    let findings: Vec<Value> = serde_json::from_str(&process.stdout()).unwrap();
    let troubles = findings.iter().filter(|finding| finding["verdict"] != "ok").map(|finding| {
        let fields = ["verdict", "check", "detail", "next_step"];
        fields.map(|field| finding[field].as_str().unwrap()).join("; ")
    });
    (succeeded, troubles.collect())
}

fn at(endpoint: &str) -> Command {
    let mut esker = tools::esker();
    esker.env("AWS_ENDPOINT_URL", endpoint);
    esker
}

/// Each expected finding is its verdict and check, and something else that it says.
#[track_caller]
fn assert_finds((succeeded, troubles): (bool, Vec<String>), expected: &[(&str, &str)]) {
    assert_eq!(troubles.len(), expected.len(), "{troubles:#?}");
    for (trouble, (start, words)) in troubles.iter().zip(expected) {
        assert!(trouble.starts_with(start) && trouble.contains(words), "{trouble}");
    }
    assert_eq!(succeeded, !expected.iter().any(|(start, _)| start.starts_with("fault")));
}

#[tokio::test]
async fn it_warns_of_rules_that_eat_or_hoard_data() {
    let minio = Minio::start().await;
    let examine = async || doctor(at(&minio.endpoint()), &minio.url(), &[]).await;
    let set_rule = async |prefix: &str, action: &str| {
        let filter = format!("<Filter><Prefix>{prefix}</Prefix></Filter>");
        let rule = format!("<Rule><ID>tidy</ID><Status>Enabled</Status>{filter}{action}</Rule>");
        let xml = format!("<LifecycleConfiguration>{rule}</LifecycleConfiguration>");
        minio.configure("lifecycle", &xml).await;
    };
    assert_finds(examine().await, &[]);
    assert_eq!(minio.objects(), []);

    let expire = "<Expiration><Days>30</Days></Expiration>";
    set_rule("logs/", expire).await;
    assert_finds(examine().await, &[]);
    set_rule("", expire).await;
    let eats = ("warning; lifecycle", r#"the rule "tidy" deletes objects at day 30"#);
    assert_finds(examine().await, &[eats]);

    let enabled = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    minio.configure("versioning", enabled).await;
    assert_finds(examine().await, &[eats, ("warning; versioning", "NoncurrentVersionExpiration")]);
    let tidy = "<Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration>\
        <NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration>";
    set_rule("esker/", tidy).await;
    assert_finds(examine().await, &[]);
}

#[tokio::test]
async fn it_names_what_is_missing_or_refused() {
    let minio = Minio::start().await;
    let (url, root) = (&minio.url(), || at(&minio.endpoint()));
    let unread = [
        ("warning; lifecycle", "s3:GetLifecycleConfiguration"),
        ("warning; versioning", "s3:GetBucketVersioning"),
    ];
    let serving = minio.esker_with_policy("### For a cluster").await;
    assert_finds(doctor(serving, url, &[]).await, &[]);
    let reading = minio.esker_with_policy("### For readers").await;
    let refused = ("fault; put", "allow the key s3:PutObject");
    assert_finds(doctor(reading, url, &[]).await, &[refused, unread[0], unread[1]]);

    let mut mistyped = root();
    mistyped.env("AWS_SECRET_ACCESS_KEY", "mistyped");
    assert_finds(doctor(mistyped, url, &[]).await, &[("fault; list", "AWS_SECRET_ACCESS_KEY")]);
    let absent = doctor(root(), "s3://absent", &[]).await;
    assert_finds(absent, &[("fault; list", "create the bucket")]);
    assert_finds(doctor(tools::esker(), url, &[]).await, &[("fault; list", "AWS_ENDPOINT_URL")]);

    let class = doctor(root(), url, &["--storage-class", "GLACIER_IR"]).await;
    assert_finds(class, &[("fault; put", "another --storage-class")]);
    let proxy = StoreProxy::start(&minio.endpoint()).await;
    let kms = ["--server-side-encryption", "aws:kms", "--kms-key", "key-7"];
    assert_finds(doctor(at(&proxy.endpoint()), url, &kms).await, &[("fault; put", "--kms-key")]);
    let put = proxy.requests().into_iter().find(|request| request.method == "PUT").unwrap();
    assert_eq!(put.header("x-amz-server-side-encryption"), Some("aws:kms"));
    assert_eq!(put.header("x-amz-server-side-encryption-aws-kms-key-id"), Some("key-7"));
    assert_eq!(minio.objects(), []);
}

#[tokio::test]
async fn it_passes_a_directory_and_leaves_it_empty() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("file://{}", directory.path().display());
    let table = Process::run(tools::esker().args(["doctor", "--object-store", &url]), "").await;
    assert_eq!(table.lines().filter(|line| line.contains("  ok  ")).count(), 6, "{table}");
    assert_eq!(files_under(directory.path()), []);
}
