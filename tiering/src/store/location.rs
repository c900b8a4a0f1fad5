//! Opens a store from its URL.

use std::path::PathBuf;

use esker_types::NodeOption;
use object_store::path::Path;

use super::{Store, StoreOptions, s3};
use crate::Error;
use crate::error::Result;

enum Location {
    S3 { bucket: String, prefix: Path },
    Directory(PathBuf),
}

impl Location {
    fn parse(location: &str) -> Result<Location> {
        let is_plain = |url: &url::Url| {
            url.query().is_none() && url.fragment().is_none() && url.port().is_none()
        };
        let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        let url = url::Url::parse(location).ok().filter(is_plain);
        let parsed = url.and_then(|url| match (url.scheme(), url.host_str()) {
            ("s3", Some(bucket)) if !bucket.is_empty() && bucket.chars().all(is_in_name) => {
                let prefix = Path::from_url_path(url.path()).ok()?;
                Some(Location::S3 { bucket: bucket.into(), prefix })
            }
            ("file", None) => url.to_file_path().ok().map(Location::Directory),
            _ => None,
        });
        parsed.ok_or_else(|| {
            Error::Misconfigured(format!(
                "{location:?} is not an object store: write s3://bucket/prefix or file:///path"
            ))
        })
    }
}

impl Store {
    /// Opens `s3://bucket/prefix` or `file:///path`. It sends the store no request: the first one,
    /// such as [`Store::owner`], shows whether it works.
    pub async fn open(location: &str, options: &StoreOptions) -> Result<Store> {
        match Location::parse(location)? {
            Location::S3 { bucket, prefix } => s3::open(location, &bucket, prefix, options).await,
            Location::Directory(directory) => {
                options.check_for_directory()?;
                Store::directory(directory)
            }
        }
    }

    /// Like [`Store::open`], for a store that should already hold data. It creates no directory.
    pub async fn open_existing(location: &str) -> Result<Store> {
        if matches!(Location::parse(location)?, Location::Directory(path) if !path.is_dir()) {
            return Err(Error::Misconfigured(format!(
                "{location} is not a directory: give the cluster's {}",
                NodeOption::ObjectStore
            )));
        }
        Store::open(location, &StoreOptions::default()).await
    }
}
