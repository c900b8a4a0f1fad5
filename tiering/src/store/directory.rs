//! A directory as a store.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use object_store::local::LocalFileSystem;
use object_store::path::Path;

use crate::error::Result;
use crate::{Error, Store};

impl Store {
    /// Uses a directory, and makes it if need be. Every write is synced.
    pub fn directory(directory: impl Into<PathBuf>) -> Result<Store> {
        let directory = directory.into();
        let location = directory.display().to_string();
        let open = || -> io::Result<LocalFileSystem> {
            if !directory.is_dir() {
                fs::create_dir_all(&directory)?;
                fs::File::open(directory.join(".."))?.sync_all()?;
            }
            Ok(LocalFileSystem::new_with_prefix(&directory)?)
        };
        let files = open().map_err(|error| {
            Error::Misconfigured(format!(
                "{location} cannot be the object store ({error}): name a directory that Esker may \
                 write to"
            ))
        })?;
        let files = Arc::new(files.with_fsync(true).with_automatic_cleanup(true));
        Ok(Store { directory: Some(Arc::new(directory)), ..Store::wrap(files, &location) })
    }

    /// Removes the staging files that crashes left under `folder`, for the keys that `is_settled`
    /// accepts. A directory store stages each write as `KEY#N`, which no listing shows.
    pub(crate) async fn clear_staging(
        &self,
        folder: &Path,
        is_settled: impl Fn(&Path) -> bool,
    ) -> Result<()> {
        let Some(top) = self.directory.clone() else { return Ok(()) };
        let start = top.join(folder.as_ref());
        let mut staged = self.on_disk(move || staged_under(start)).await?;
        staged.retain(|file| {
            let name = file.strip_prefix(&*top).ok().and_then(|name| name.to_str());
            name.and_then(|name| Path::parse(name.rsplit_once('#')?.0).ok())
                .is_some_and(|key| is_settled(&key))
        });
        self.on_disk(move || {
            for file in staged {
                unless_gone(fs::remove_file(&file))?;
                let mut folders = file.ancestors().skip(1).take_while(|folder| *folder != *top);
                while folders.next().is_some_and(|folder| fs::remove_dir(folder).is_ok()) {}
            }
            Ok(())
        })
        .await
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let outcome = tokio::task::spawn_blocking(work).await;
        outcome.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            Error::Unavailable(format!("{self} could not be tidied ({error}): check its disk"))
        })
    }
}

fn staged_under(start: PathBuf) -> io::Result<Vec<PathBuf>> {
    let (mut folders, mut staged) = (vec![start], Vec::new());
    while let Some(folder) = folders.pop() {
        for file in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
            let file = file?;
            if file.file_type()?.is_dir() {
                folders.push(file.path());
            } else if file.file_name().as_encoded_bytes().contains(&b'#') {
                staged.push(file.path());
            }
        }
    }
    Ok(staged)
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
