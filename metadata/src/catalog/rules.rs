//! The rules that differ between releases.

use super::Limits;
use crate::CatalogError;
use crate::settings::{Alteration, Defaults, GroupOverrides, Overrides};

/// The rules by which commands are decided. An entry of the first release is replayed by that
/// release's rules.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub limits: Limits,
    pub alter_topic: fn(&Overrides, &[Alteration], Defaults) -> Result<Overrides, CatalogError>,
    pub alter_group: fn(GroupOverrides, &[Alteration]) -> Result<GroupOverrides, CatalogError>,
}

impl Rules {
    pub(super) fn current() -> Rules {
        Rules {
            limits: Limits::default(),
            alter_topic: Overrides::altered,
            alter_group: GroupOverrides::altered,
        }
    }
}
