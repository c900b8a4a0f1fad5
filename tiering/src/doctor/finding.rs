//! The result of one check.

use serde::Serialize;

use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// Esker runs, but data may be lost, or deleted data may go on taking space.
    Warning,
    /// Esker cannot run.
    Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Finding {
    pub check: &'static str,
    pub verdict: Severity,
    pub detail: String,
    /// What the operator should do. Every warning and every fault has a next step.
    pub next_step: Option<String>,
}

impl Finding {
    pub(super) fn ok(check: &'static str, detail: impl Into<String>) -> Finding {
        Finding { check, verdict: Severity::Ok, detail: detail.into(), next_step: None }
    }

    pub(super) fn warning(check: &'static str, detail: String, next_step: String) -> Finding {
        Finding { check, verdict: Severity::Warning, detail, next_step: Some(next_step) }
    }

    pub(super) fn of(check: &'static str, outcome: Result<String>) -> Finding {
        let error = match outcome {
            Ok(detail) => return Finding::ok(check, detail),
            Err(error) => error,
        };
        let sentence = error.to_string();
        let cause_and_fix = sentence.rsplit_once(": ").filter(|_| !error.is_loss());
        let (detail, fix) = cause_and_fix
            .unwrap_or((&sentence, "check the store's health, and who else writes there"));
        Finding {
            check,
            verdict: Severity::Fault,
            detail: detail.into(),
            next_step: Some(fix.into()),
        }
    }
}
