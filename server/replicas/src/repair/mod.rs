//! Finding damage on this node's disk, and making it good.
//!
//! | Module | Job |
//! |---|---|
//! | `scrub` | reads every file, slowly, for ever |
//! | `mend` | writes good entries over those that a read or the scrub has failed on |
//! | `revive` | brings back a replica whose log does not open |

pub mod mend;
pub mod revive;
pub mod scrub;
