//! What can go wrong, sorted by remedy.

use std::fmt::Display;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Each displays as one sentence, with the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Someone has to change a setting, a key or a permission.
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
    /// Another cluster, or a restored heir of this one, owns the prefix. Stop using it.
    #[error("{0}")]
    Fenced(String),
    /// The uploader has ended. Ask the partition's present leader.
    #[error("this node no longer leads the partition")]
    Stopped,
}

impl Error {
    pub(crate) fn damaged(key: &impl Display, reason: impl Display) -> Error {
        Error::Damaged { key: key.to_string(), reason: reason.to_string() }
    }

    /// Whether one object is at fault, and not the store.
    pub fn is_loss(&self) -> bool {
        matches!(self, Error::Missing { .. } | Error::Damaged { .. })
    }
}
