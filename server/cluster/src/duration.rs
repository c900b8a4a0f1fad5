//! Durations in messages.

use std::time::Duration;

/// As in "2h 5m".
pub fn format_duration(ms: i64) -> String {
    let whole =
        humantime::format_duration(Duration::from_secs(ms.max(0) as u64 / 1000)).to_string();
    Vec::from_iter(whole.split(' ').take(2)).join(" ")
}
