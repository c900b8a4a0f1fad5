//! What a node observes about itself and its cluster. All of it is in memory, and none of it is
//! acted on.
//!
//! | Module | Job |
//! |---|---|
//! | `group_selection`, `readers`, `trend`, `lag` | whether consumer groups and queues are keeping up |
//! | `canary` | whether the log works, as a client sees it |
//! | `samples`, `vitals` | whether the node is healthy inside |
//! | `health`, `cluster_status`, `findings` | the same for the whole cluster, and what an operator should do |
//! | `retention_preview` | what a change of retention would delete, and who has not read it |
//! | `counters`, `metrics` | the page for Prometheus |

mod canary;
mod cluster_status;
mod counters;
mod findings;
mod group_selection;
mod health;
mod lag;
mod metrics;
mod monitor;
mod readers;
mod retention_preview;
mod samples;
mod start;
mod trend;
mod vitals;

pub use cluster_status::cluster_status;
pub use counters::Metrics;
pub use findings::diagnose;
pub use health::{cluster_health, reader_lag, reader_lags};
pub use lag::Wanted;
pub use metrics::scrape::render_metrics;
pub use monitor::{CanaryConfig, Monitor, MonitorConfig};
pub use retention_preview::preview_retention;
