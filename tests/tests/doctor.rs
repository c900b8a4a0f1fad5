//! `esker doctor`, on MinIO and on a directory.

use std::process::Command;

use esker_tests::{Minio, Process, StoreProxy, files_under, tools};
use serde_json::Value;

/// Whether `esker doctor` succeeded, and a line for each finding that is not ok.
async fn doctor(mut esker: Command, url: &str, flags: &[&str]) -> (bool, Vec<String>) {
    let mut process =
        Process::spawn(esker.args(["doctor", "--json", "--object-store", url]).args(flags));
    let succeeded = process.wait().await.success();
    let findings: Vec<Value> = serde_json::from_str(&process.stdout()).unwrap();
    let not_ok = findings.iter().filter(|finding| finding["verdict"] != "ok").map(|finding| {
        let fields = ["verdict", "check", "detail", "next_step"];
        fields.map(|field| finding[field].as_str().unwrap()).join("; ")
    });
    (succeeded, not_ok.collect())
}

fn esker_with_endpoint(endpoint: &str) -> Command {
    let mut esker = tools::esker();
    esker.env("AWS_ENDPOINT_URL", endpoint);
    esker
}

/// Each expected finding is a pair: its verdict and check, and some text that it must contain.
#[track_caller]
fn assert_finds((succeeded, not_ok): (bool, Vec<String>), expected: &[(&str, &str)]) {
    assert_eq!(not_ok.len(), expected.len(), "{not_ok:#?}");
    for (line, (start, words)) in not_ok.iter().zip(expected) {
        assert!(line.starts_with(start) && line.contains(words), "{line}");
    }
    assert_eq!(succeeded, !expected.iter().any(|(start, _)| start.starts_with("fault")));
}

#[tokio::test]
async fn doctor_warns_of_bucket_rules_that_delete_data_or_keep_old_versions() {
    let minio = Minio::start().await;
    let run_doctor =
        async || doctor(esker_with_endpoint(&minio.endpoint()), &minio.url(), &[]).await;
    let set_rule = async |prefix: &str, action: &str| {
        let filter = format!("<Filter><Prefix>{prefix}</Prefix></Filter>");
        let rule = format!("<Rule><ID>tidy</ID><Status>Enabled</Status>{filter}{action}</Rule>");
        let xml = format!("<LifecycleConfiguration>{rule}</LifecycleConfiguration>");
        minio.configure("lifecycle", &xml).await;
    };
    assert_finds(run_doctor().await, &[]);
    assert_eq!(minio.objects(), []);

    let expire = "<Expiration><Days>30</Days></Expiration>";
    set_rule("logs/", expire).await;
    assert_finds(run_doctor().await, &[]);
    set_rule("", expire).await;
    let deletes_data = ("warning; lifecycle", r#"the rule "tidy" deletes objects at day 30"#);
    assert_finds(run_doctor().await, &[deletes_data]);

    let enabled = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    minio.configure("versioning", enabled).await;
    assert_finds(
        run_doctor().await,
        &[deletes_data, ("warning; versioning", "NoncurrentVersionExpiration")],
    );
    let cleanup = "<Expiration><ExpiredObjectDeleteMarker>true</ExpiredObjectDeleteMarker></Expiration>\
        <NoncurrentVersionExpiration><NoncurrentDays>1</NoncurrentDays></NoncurrentVersionExpiration>";
    set_rule("esker/", cleanup).await;
    assert_finds(run_doctor().await, &[]);
}

#[tokio::test]
async fn doctor_names_what_is_missing_or_refused() {
    let minio = Minio::start().await;
    let (url, root) = (&minio.url(), || esker_with_endpoint(&minio.endpoint()));
    let unreadable = [
        ("warning; lifecycle", "s3:GetLifecycleConfiguration"),
        ("warning; versioning", "s3:GetBucketVersioning"),
    ];
    let serving = minio.esker_with_policy("### For a cluster").await;
    assert_finds(doctor(serving, url, &[]).await, &[]);
    let reading = minio.esker_with_policy("### For readers").await;
    let refused = ("fault; put", "allow the key s3:PutObject");
    assert_finds(doctor(reading, url, &[]).await, &[refused, unreadable[0], unreadable[1]]);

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
    assert_finds(
        doctor(esker_with_endpoint(&proxy.endpoint()), url, &kms).await,
        &[("fault; put", "--kms-key")],
    );
    let put = proxy.requests().into_iter().find(|request| request.method == "PUT").unwrap();
    assert_eq!(put.header("x-amz-server-side-encryption"), Some("aws:kms"));
    assert_eq!(put.header("x-amz-server-side-encryption-aws-kms-key-id"), Some("key-7"));
    assert_eq!(minio.objects(), []);
}

#[tokio::test]
async fn doctor_passes_a_directory_and_leaves_it_empty() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("file://{}", directory.path().display());
    let table = Process::run(tools::esker().args(["doctor", "--object-store", &url]), "").await;
    assert_eq!(table.lines().filter(|line| line.contains("  ok  ")).count(), 6, "{table}");
    assert_eq!(files_under(directory.path()), []);
}
