//! MinIO, with one empty bucket.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::tools::{ACCESS_KEY, SECRET_KEY};
use crate::{Port, Process, eventually, files_under, http, tools};

pub(crate) const BUCKET: &str = "history";
/// A name, and 32 bytes in base64.
const MASTER_KEY: &str = "test:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

#[derive(Debug)]
pub struct Minio {
    pub process: Process,
    port: Port,
    directory: TempDir,
    master_key: Option<&'static str>,
}

impl Minio {
    /// The access key and the secret key, which [`Seaweed`](crate::Seaweed) takes too.
    pub const KEYS: (&str, &str) = (ACCESS_KEY, SECRET_KEY);

    pub async fn start() -> Minio {
        Minio::start_with(None, TempDir::new().unwrap()).await
    }

    /// Starts a MinIO whose writes don't queue on the disk that the nodes use.
    pub async fn start_in_memory() -> Minio {
        Minio::start_with(None, TempDir::new_in("/dev/shm").unwrap()).await
    }

    /// Starts a MinIO that accepts requests for server-side encryption.
    pub async fn start_encrypting() -> Minio {
        Minio::start_with(Some(MASTER_KEY), TempDir::new().unwrap()).await
    }

    async fn start_with(master_key: Option<&'static str>, directory: TempDir) -> Minio {
        let port = Port::reserve();
        fs::create_dir_all(directory.path().join("data").join(BUCKET)).unwrap();
        Minio {
            process: launch(&port, directory.path(), master_key).await,
            port,
            directory,
            master_key,
        }
    }

    /// Starts again with the same objects, once `process` has been stopped.
    pub async fn restart(&mut self) {
        self.process = launch(&self.port, self.directory.path(), self.master_key).await;
    }

    /// For `--object-store`.
    pub fn url(&self) -> String {
        format!("s3://{BUCKET}/esker")
    }

    /// For `AWS_ENDPOINT_URL`. [`tools::esker`] sets the keys.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.port)
    }

    /// The key and size of every object. A size includes a little of MinIO's own bookkeeping.
    pub fn objects(&self) -> Vec<(String, u64)> {
        // MinIO keeps an object as a directory with an `xl.meta` in it.
        let files = files_under(&self.directory.path().join("data").join(BUCKET));
        let keys = files.iter().filter_map(|(path, _)| path.strip_suffix("/xl.meta"));
        keys.map(|key| {
            let parts = files.iter().filter(|(path, _)| Path::new(path).starts_with(key));
            (key.to_owned(), parts.map(|(_, size_bytes)| size_bytes).sum())
        })
        .collect()
    }
}

async fn launch(port: &Port, directory: &Path, master_key: Option<&str>) -> Process {
    let mut command = Command::new(tools::installed("minio/bin/minio"));
    command.env_clear().env("HOME", directory).envs([
        ("MINIO_ROOT_USER", ACCESS_KEY),
        ("MINIO_ROOT_PASSWORD", SECRET_KEY),
        ("MINIO_UPDATE", "off"),
        ("MINIO_BROWSER", "off"),
        ("MINIO_CALLHOME_ENABLE", "off"),
    ]);
    command.envs(master_key.map(|key| ("MINIO_KMS_SECRET_KEY", key)));
    let address = port.to_string();
    command.args(["server", "--quiet", "--address", &address]).arg(directory.join("data"));
    let mut process = Process::spawn(&mut command);
    eventually("MinIO is ready", async || {
        process.assert_running();
        http::get(&address, "/minio/health/cluster").await.is_ok_and(|reply| reply.status == 200)
    })
    .await;
    process
}
