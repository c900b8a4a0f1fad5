//! Where the simulator reaches into production code: to plant a bug that its checker must catch,
//! and to shrink a limit that a short run would never meet.
//!
//! Only a build with debug assertions can be rigged. In any other, [`planted`] is `false` and
//! [`scaled`] is its first argument, as constants.

use std::sync::OnceLock;

pub const CAN_BE_RIGGED: bool = cfg!(debug_assertions);

static RIG: OnceLock<Rig> = OnceLock::new();

/// What is done to this process.
pub struct Rig {
    pub bug: Option<&'static str>,
    pub shrinks_limits: bool,
}

impl Rig {
    /// The first one holds.
    pub fn install(self) {
        RIG.get_or_init(|| self);
    }
}

/// Whether to make the mistake of this name.
#[inline(always)]
pub fn planted(bug: &str) -> bool {
    CAN_BE_RIGGED && RIG.get().is_some_and(|rig| rig.bug == Some(bug))
}

/// A limit on which no promise rests.
#[inline(always)]
pub fn scaled<T>(real: T, small: T) -> T {
    let shrinks = CAN_BE_RIGGED && RIG.get().is_some_and(|rig| rig.shrinks_limits);
    if shrinks { small } else { real }
}
