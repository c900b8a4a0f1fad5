//! Hooks that let the simulator change production code: to plant a bug that its checker must catch,
//! and to shrink a limit that a short run would never reach.
//!
//! Only a build with debug assertions can be rigged. In any other, [`planted`] is `false` and
//! [`scaled`] is its first argument, as constants.

use std::sync::OnceLock;

pub const CAN_BE_RIGGED: bool = cfg!(debug_assertions);

static RIG: OnceLock<Rig> = OnceLock::new();

/// The simulator's changes to this process.
pub struct Rig {
    pub bug: Option<&'static str>,
    pub shrinks_limits: bool,
}

impl Rig {
    /// Only the first call has an effect.
    pub fn install(self) {
        RIG.get_or_init(|| self);
    }
}

/// Whether this process is the simulator.
#[inline(always)]
pub fn is_simulated() -> bool {
    CAN_BE_RIGGED && RIG.get().is_some()
}

/// Whether the simulator has planted the bug of this name.
#[inline(always)]
pub fn planted(bug: &str) -> bool {
    CAN_BE_RIGGED && RIG.get().is_some_and(|rig| rig.bug == Some(bug))
}

/// Returns `real`, or `small` if the simulator shrinks limits. Use it only for a limit that no
/// guarantee depends on.
#[inline(always)]
pub fn scaled<T>(real: T, small: T) -> T {
    let shrinks = CAN_BE_RIGGED && RIG.get().is_some_and(|rig| rig.shrinks_limits);
    if shrinks { small } else { real }
}
