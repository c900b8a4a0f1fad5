//! How a group or a queue is keeping up, in sentences.

use esker_api_types::health::{Lag, Outlook, RETENTION_WARNING};
use esker_server::format_duration;

use crate::output::count;

pub fn describe(lag: &Lag) -> String {
    let age = lag.oldest_ms.map(|ms| format!(" and {}", format_duration(ms))).unwrap_or_default();
    let mut text = format!("It is {}{age} behind", count(lag.records, "record"));
    text.extend(lag.in_per_second.zip(lag.out_per_second).map(|(coming, going)| {
        format!(", with {coming:.1} a second coming in and {going:.1} going out")
    }));
    text += &match lag.outlook {
        Outlook::KeepingUp => ". It is keeping up.".to_owned(),
        Outlook::CatchingUp => {
            format!(
                ". It will have caught up in {}.",
                format_duration(lag.catch_up_ms.unwrap_or(0))
            )
        }
        Outlook::Never => ". At these rates it will never catch up.".to_owned(),
        Outlook::Unknown => ". It is too soon to say when it will have caught up.".to_owned(),
    };
    if lag.lost > 0 {
        text +=
            &format!("\nWarning: {} left the log before it read them.", count(lag.lost, "record"));
    }
    if lag.retention_used >= RETENTION_WARNING {
        let when = lag
            .expires_in_ms
            .map(|ms| format!(", in {} at the latest", format_duration(ms)))
            .unwrap_or_default();
        text += &format!("\nWarning: retention will soon delete what it has not read{when}.");
    }
    text
}
