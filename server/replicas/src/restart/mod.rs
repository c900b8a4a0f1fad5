//! Restarts a partition that has lost the majority of its replicas, at an operator's request.
//!
//! | Module | Job |
//! |---|---|
//! | `survey` | finds out whether the majority is lost, and where to go on from |
//! | `logs` | restarts the chosen log, empties the others, and brings the replicas back |

pub mod logs;
pub mod survey;
