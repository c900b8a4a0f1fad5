//! Chooses, among the settings of a group or of the cluster, those that Esker lacks and accepts.

use anyhow::Result;
use esker_client::Error;
use kafka_protocol::ResponseError::{
    ClusterAuthorizationFailed, GroupAuthorizationFailed, InvalidConfig, InvalidRequest,
};

use crate::event::Reporter;
use crate::topic::Settings;

pub type Changes = Vec<(String, Option<String>)>;

pub fn list(changes: &Changes) -> String {
    let pairs =
        changes.iter().map(|(name, value)| format!("{name}={}", value.as_deref().unwrap_or("")));
    pairs.collect::<Vec<_>>().join(", ")
}

/// Whether the source refuses a request to this user, or to every user.
pub fn is_denied(error: &Error) -> bool {
    matches!(error, Error::Unsupported { .. })
        || matches!(error.code(), Some(ClusterAuthorizationFailed | GroupAuthorizationFailed))
}

/// The group or the cluster whose settings are being copied.
pub struct Owner<'a> {
    pub name: String,
    pub reporter: &'a Reporter,
}

impl Owner<'_> {
    pub fn skip(&self, name: &str, value: &str, reason: &str) {
        let stop = if reason.ends_with('?') { "" } else { "." };
        self.reporter.notice(format!("{}: skipped {name}={value}. {reason}{stop}", self.name));
    }

    /// Whether Esker has neither this value, nor one of its own.
    pub fn lacks(&self, present: &Settings, name: &str, value: &str) -> bool {
        let Some(setting) = present.get(name) else { return true };
        let own = setting.value.as_deref().unwrap_or_default();
        let is_same = own == value || own.parse::<f64>().is_ok_and(|it| value.parse() == Ok(it));
        if setting.overridden && !is_same {
            self.skip(name, value, &format!("It is already set to {own} here"));
        }
        !setting.overridden && !is_same
    }

    /// The most of `wanted` that passes `check` together.
    pub async fn accepted(
        &self,
        wanted: Changes,
        check: impl AsyncFn(&Changes) -> Result<(), Error>,
    ) -> Result<Changes> {
        if wanted.is_empty() || check(&wanted).await.is_ok() {
            return Ok(wanted);
        }
        let (mut accepted, mut pending) = (Changes::new(), wanted);
        // A value may be valid only together with one that comes after it.
        for is_last_pass in [false, true] {
            for (name, value) in std::mem::take(&mut pending) {
                accepted.push((name.clone(), value.clone()));
                match check(&accepted).await {
                    Err(error @ Error::Kafka { code: InvalidConfig | InvalidRequest, .. }) => {
                        pending.extend(accepted.pop());
                        if is_last_pass {
                            self.skip(&name, &value.unwrap_or_default(), &error.to_string());
                        }
                    }
                    checked => checked?,
                }
            }
        }
        Ok(accepted)
    }
}
