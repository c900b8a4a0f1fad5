//! What can go wrong, sorted by remedy.

use std::fmt::Display;

use esker_types::envelope::FormatError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Each error displays as one sentence, with the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Someone has to change a setting, a key, a permission or the release.
    #[error("{0}")]
    Misconfigured(String),
    /// Try again later.
    #[error("{0}")]
    Unavailable(String),
    /// Try again if there is a newer root, which may not name the object. Otherwise it is lost.
    #[error("the object {key} is missing from the store")]
    Missing { key: String },
    /// Upload it again from a replica, or bring it back from a backup.
    #[error("the object {key} is damaged: {reason}")]
    Damaged { key: String, reason: String },
    /// Another cluster, or a cluster restored from this one, owns the prefix. Stop using the
    /// prefix.
    #[error("{0}")]
    Fenced(String),
    /// The bucket has history that the disks have forgotten. Use newer disks, or restore.
    #[error("{0}")]
    RolledBack(String),
    /// The uploader has ended. Ask the partition's present leader.
    #[error("this node no longer leads the partition")]
    Stopped,
}

impl Error {
    pub(crate) fn damaged(key: &impl Display, reason: impl Display) -> Error {
        Error::Damaged { key: key.to_string(), reason: reason.to_string() }
    }

    /// An object in a newer format is not reported as damaged, because a damaged object may be
    /// replaced or skipped.
    pub(crate) fn unreadable(key: &impl Display, error: FormatError) -> Error {
        match error {
            FormatError::Newer { .. } => Error::Misconfigured(format!("can't read {key}: {error}")),
            error => Error::damaged(key, error),
        }
    }

    /// Whether one object is at fault, and not the store.
    pub fn is_loss(&self) -> bool {
        matches!(self, Error::Missing { .. } | Error::Damaged { .. })
    }
}
