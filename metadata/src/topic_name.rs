//! Kafka's rules for naming a topic.

use crate::{CatalogError, CatalogErrorKind};

pub const LENGTH_MAX: usize = 249;

pub fn check(name: &str) -> Result<(), CatalogError> {
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let fault = if name.is_empty() {
        "the empty string is not allowed".to_owned()
    } else if name == "." || name == ".." {
        format!("'{name}' is not allowed")
    } else if name.len() > LENGTH_MAX {
        format!("'{name:.40}…' is longer than the limit of {LENGTH_MAX} characters")
    } else if !name.bytes().all(legal) {
        format!("{name:?} has characters other than ASCII alphanumerics, '.', '_' and '-'")
    } else {
        return Ok(());
    };
    Err(CatalogErrorKind::InvalidTopic.because(format!("Topic name is invalid: {fault}.")))
}

/// Where the nodes' canaries write.
pub const CANARY: &str = "__esker_canary";
/// Where `esker mirror` notes what its way back needs.
pub const MIRROR_JOURNAL: &str = "__esker_mirror";

/// Esker's own topics, and Kafka's internal ones, which Esker does not use. No client's request for
/// metadata creates one, and patterns skip them, as they do in Kafka.
pub fn is_internal(name: &str) -> bool {
    [CANARY, MIRROR_JOURNAL, "__consumer_offsets", "__transaction_state", "__share_group_state"]
        .contains(&name)
}

/// Two names collide when this is equal for both: metric systems write '.' as '_'.
pub(crate) fn collision_key(name: &str) -> String {
    name.replace('.', "_")
}
