//! Reads passwords and tokens from files and environment variables.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use esker_access::Secret;
use esker_client::TokenSource;

pub fn token_file(path: PathBuf) -> TokenSource {
    Arc::new(move || {
        Box::pin(std::future::ready(read_secret(&path).map_err(|it| format!("{it:#}"))))
    })
}

pub fn secret_from(file: Option<&Path>, variable: &str) -> Result<Option<Secret>> {
    match (file, env::var_os(variable).filter(|value| !value.is_empty())) {
        (Some(path), _) => read_secret(path).map(Some),
        (None, Some(value)) => value
            .to_str()
            .context("it is not UTF-8")
            .and_then(secret)
            .context(variable.to_owned())
            .map(Some),
        (None, None) => Ok(None),
    }
}

pub fn read_secret(path: &Path) -> Result<Secret> {
    let text = fs::read_to_string(path).context("it can't be read as UTF-8 text");
    text.and_then(|text| secret(&text)).with_context(|| path.display().to_string())
}

/// Strips the byte order mark and whitespace that an editor or `echo` adds.
pub fn secret(text: &str) -> Result<Secret> {
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(!text.is_empty(), "it is empty");
    ensure!(!text.contains(char::is_control), "it is not one line of plain UTF-8 text");
    Ok(text.into())
}
