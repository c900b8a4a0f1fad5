//! A requested change to one setting.

use serde::{Deserialize, Serialize};

use super::{PUSH_SECRET, PUSH_URL};
use crate::{CatalogError, CatalogErrorKind};

/// One step of IncrementalAlterConfigs. CreateTopics and AlterConfigs are lists of `Set`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alteration {
    pub name: String,
    pub operation: Operation,
    pub value: Option<String>,
}

/// A webhook's address may be as secret as its key.
impl std::fmt::Debug for Alteration {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let is_secret = [PUSH_SECRET, PUSH_URL].contains(&self.name.as_str());
        let value =
            self.value.as_deref().map_or("", |value| if is_secret { "[hidden]" } else { value });
        write!(formatter, "{:?} {}={value}", self.operation, self.name)
    }
}

impl Alteration {
    pub fn set(name: &str, value: Option<&str>) -> Self {
        Self { name: name.to_owned(), operation: Operation::Set, value: value.map(str::to_owned) }
    }

    pub fn delete(name: &str) -> Self {
        Self { name: name.to_owned(), operation: Operation::Delete, value: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Set,
    Delete,
    Append,
    Subtract,
}

impl TryFrom<i8> for Operation {
    type Error = CatalogError;

    fn try_from(code: i8) -> Result<Self, CatalogError> {
        match code {
            0 => Ok(Self::Set),
            1 => Ok(Self::Delete),
            2 => Ok(Self::Append),
            3 => Ok(Self::Subtract),
            _ => Err(CatalogErrorKind::InvalidRequest
                .because(format!("Unknown config operation {code}."))),
        }
    }
}
