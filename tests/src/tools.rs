//! Where the programs are: Esker itself, and what `tests/install` installs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::Port;

/// For a JVM that lives briefly and shares its cores: small, and quick to start.
pub const SMALL_JVM: &[&str] = &["-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"];

pub(crate) const ACCESS_KEY: &str = "esker-test";
pub(crate) const SECRET_KEY: &str = "esker-test-secret";
/// The access key and the secret key of the harness's own S3 servers.
pub const S3_KEYS: (&str, &str) = (ACCESS_KEY, SECRET_KEY);

/// A file of the repository's `tests` folder.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A file or directory under `target/tools`.
pub fn installed(path: &str) -> PathBuf {
    let installed = source("../target/tools").join(path);
    installed.canonicalize().unwrap_or_else(|_| panic!("{path} is missing: run tests/install"))
}

/// Runs a main class from Apache Kafka's jars, or the Java client program.
pub fn java(jvm_options: &[impl AsRef<str>], class: &str) -> Command {
    java_on(&[installed("kafka").join("*"), installed("clients/java")], jvm_options, class)
}

/// Runs a Connect worker that has MirrorMaker 2's connectors.
pub fn mirror_maker() -> Command {
    let class = "org.apache.kafka.connect.cli.ConnectStandalone";
    java_on(&[installed("mirror_maker").join("*")], SMALL_JVM, class)
}

/// Runs a main class from any class path, with warnings logged to stderr.
pub fn java_on(class_path: &[PathBuf], jvm_options: &[impl AsRef<str>], class: &str) -> Command {
    let mut command = Command::new("java");
    command.args(jvm_options.iter().map(AsRef::as_ref));
    command
        .arg(format!("-Dlog4j2.configurationFile={}", source("tools/log4j2.properties").display()));
    command.arg("-cp").arg(env::join_paths(class_path).unwrap()).arg(class);
    command
}

/// Runs `ESKER_BINARY`, or else the `esker` that was built in the same profile as this program.
///
/// It inherits no setting of Esker's or of AWS's, and may not ask an instance metadata service.
pub fn esker() -> Command {
    let binary = env::var_os("ESKER_BINARY").map(PathBuf::from).unwrap_or_else(|| {
        let this_program = env::current_exe().unwrap();
        let profile = this_program.ancestors().skip(1).find(|folder| !folder.ends_with("deps"));
        profile.unwrap().join("esker")
    });
    assert!(binary.is_file(), "{} is missing: run `cargo build`", binary.display());

    let mut command = Command::new(binary);
    for (name, _) in env::vars_os() {
        let prefixes = ["ESKER_", "AWS_", "RUST_LOG"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    // The canary's topic and requests would break the tests that count topics or requests.
    command.env("ESKER_CANARY_INTERVAL", "0s");
    command.env("AWS_EC2_METADATA_DISABLED", "true").env("NO_PROXY", "127.0.0.1");
    command.env("AWS_CONFIG_FILE", "/dev/null").env("AWS_SHARED_CREDENTIALS_FILE", "/dev/null");
    command.env("AWS_ACCESS_KEY_ID", ACCESS_KEY);
    command.env("AWS_SECRET_ACCESS_KEY", SECRET_KEY);
    command.env("AWS_ENDPOINT_URL", unused_endpoint());
    command
}

/// An endpoint of our own where nothing listens, for a child process that is given no MinIO.
fn unused_endpoint() -> String {
    static UNUSED: LazyLock<Port> = LazyLock::new(Port::reserve);
    format!("http://{}", *UNUSED)
}
