//! Copies a live Kafka cluster to Esker, and copies back what Esker has taken since.
//!
//! In both directions, the end of the target's partition says where its copy goes on. So a run can
//! be killed at any moment, and the next run neither repeats nor loses a record. A cut-over
//! succeeds only after both sides have been read and compared. Whatever is left out is named.
//!
//! | Module | Job |
//! |---|---|
//! | `forward` | copies batches to Esker at their own offsets, and cuts over |
//! | `back` | produces Esker's committed records to Kafka, and cuts over |
//! | `configuration` | copies ACLs, quotas, and the settings of groups and of the cluster |
//! | `journal`, `offset_map` | where each partition was cut over, and how its offsets differ since |
//! | `compare`, `repair`, `reader` | the check at a cut-over |
//! | `groups`, `topic`, `batches`, `clusters` | what both directions do in the same way |

mod back;
mod batches;
mod clusters;
mod compare;
mod configuration;
mod conflict;
mod event;
mod forward;
mod groups;
mod journal;
mod offset_map;
mod options;
mod reader;
mod repair;
mod topic;

pub use back::copy_back;
pub use conflict::Conflict;
pub use event::{Event, Listener, Status, Summary};
pub use forward::copy_forward;
pub use options::{Options, Part};
