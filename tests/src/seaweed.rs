//! SeaweedFS, with one empty bucket: a second S3 implementation to test against.

use std::fs;
use std::process::Command;

use hyper::Request;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tempfile::TempDir;

use crate::minio::BUCKET;
use crate::tools::{ACCESS_KEY, SECRET_KEY};
use crate::{Port, Process, eventually, tools};

#[derive(Debug)]
pub struct Seaweed {
    /// Killed when dropped, because an orderly stop takes half a minute.
    _process: Process,
    s3: Service,
    _others: [Service; 3],
    _directory: TempDir,
}

/// One of the servers in the process.
#[derive(Debug)]
struct Service {
    name: &'static str,
    http_port: Port,
    grpc_port: Port,
}

impl Service {
    fn new(name: &'static str) -> Service {
        Service { name, http_port: Port::reserve(), grpc_port: Port::reserve() }
    }

    fn flags(&self) -> [String; 2] {
        [("port", &self.http_port), ("port.grpc", &self.grpc_port)]
            .map(|(flag, port)| format!("-{}.{flag}={}", self.name, port.address().port()))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // No flag moves this socket. It is missing if the server never got that far.
        let port = self.grpc_port.address().port();
        let _ = fs::remove_file(format!("/tmp/seaweedfs-{}-grpc-{port}.sock", self.name));
    }
}

impl Seaweed {
    pub async fn start() -> Seaweed {
        let directory = TempDir::new().unwrap();
        let [master, volume, filer, s3] = ["master", "volume", "filer", "s3"].map(Service::new);
        let mut command = Command::new(tools::installed("seaweed/bin/weed"));
        command.current_dir(&directory).env_clear().env("HOME", directory.path());
        command.envs([("AWS_ACCESS_KEY_ID", ACCESS_KEY), ("AWS_SECRET_ACCESS_KEY", SECRET_KEY)]);
        command.args(["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]);
        command.args(["-master.telemetry=false", "-master.peers=none"]);
        command.args(["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]);
        command.args(["-s3", "-s3.port.iceberg=0"]);
        command.args(["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]);
        command.args([&master, &volume, &filer, &s3].into_iter().flat_map(Service::flags));
        let mut process = Process::spawn(&mut command);
        // SeaweedFS leaves connections open, so a reply cannot be read as `http::get` does.
        let client = Client::builder(TokioExecutor::new()).build_http();
        eventually("SeaweedFS is ready", async || {
            process.assert_running();
            let health = format!("http://{}/healthz", s3.http_port).parse().unwrap();
            client.get(health).await.is_ok_and(|reply| reply.status().is_success())
        })
        .await;

        // A bucket is a directory of the filer, which asks for no signature.
        let request = Request::post(format!("http://{}/buckets/{BUCKET}/", filer.http_port));
        let made = client.request(request.body(String::new()).unwrap()).await.unwrap();
        assert!(made.status().is_success(), "SeaweedFS made no bucket: {made:?}");
        Seaweed { _process: process, s3, _others: [master, volume, filer], _directory: directory }
    }

    /// For `--object-store`.
    pub fn url(&self) -> String {
        format!("s3://{BUCKET}/esker")
    }

    /// For `AWS_ENDPOINT_URL`. [`tools::esker`] sets the keys.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.s3.http_port)
    }
}
