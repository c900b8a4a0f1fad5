//! Finding damage on this node's disk, and repairing it.
//!
//! | Module | Job |
//! |---|---|
//! | `scrub` | reads every file, slowly, for ever |
//! | `in_place` | writes good entries over those that a read or the scrub has failed on |
//! | `recovery` | brings back a replica whose log does not open |

pub mod in_place;
pub mod recovery;
pub mod scrub;
