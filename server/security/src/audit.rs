//! The audit log, which consists of `tracing` events with a target of their own.
//!
//! Unauthenticated clients can cause some events at will. So within one window, identical events
//! are written once, each kind of event has a limit, and one actor may use only a share of that
//! limit. The next event that is written says how many were suppressed. Changes are always written.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use esker_access::Actor;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::Level;

pub const AUDIT_TARGET: &str = "audit";
const WINDOW: Duration = Duration::from_secs(10);
const WINDOW_EVENTS_MAX: usize = 1000;
const ACTOR_EVENTS_MAX: usize = 50;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AuditEvent {
    Login,
    FailedLogin,
    Denial,
    /// An operation that creates or alters something has passed its check.
    Permit,
    /// An operation that deletes has passed its check. Deleting records or groups leaves no other
    /// trace.
    Deletion,
    Change,
}

#[derive(Default)]
pub struct AuditLog(Mutex<BTreeMap<AuditEvent, Window>>);

#[derive(Default)]
struct Window {
    began: Option<Instant>,
    /// The events written in this window, as an actor and a digest.
    written: BTreeSet<(u64, u64)>,
    omitted: u64,
}

impl Window {
    /// Returns how many events were suppressed before this one, or `None` if this one is suppressed
    /// too.
    fn admit(&mut self, actor: u64, digest: u64) -> Option<u64> {
        if self.began.is_none_or(|began| began.elapsed() >= WINDOW) {
            (self.began, self.written) = (Some(Instant::now()), BTreeSet::new());
        }
        let is_written = self.written.len() < WINDOW_EVENTS_MAX
            && self.written.range((actor, 0)..=(actor, u64::MAX)).count() < ACTOR_EVENTS_MAX
            && self.written.insert((actor, digest));
        self.omitted += u64::from(!is_written);
        is_written.then(|| std::mem::take(&mut self.omitted))
    }
}

impl AuditLog {
    pub fn record(&self, kind: AuditEvent, who: &Actor, detail: impl Display) {
        if !tracing::enabled!(target: AUDIT_TARGET, Level::INFO) {
            return;
        }
        let detail = detail.to_string();
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let (actor, digest) = (hasher.hash_one(who), hasher.hash_one(&detail));
        let omitted = match kind {
            AuditEvent::Change => Some(0),
            _ => self.0.lock().entry(kind).or_default().admit(actor, digest),
        };
        let Some(omitted) = omitted else { return };
        let event = match kind {
            AuditEvent::Login => "login",
            AuditEvent::FailedLogin => "failed-login",
            AuditEvent::Denial => "denial",
            AuditEvent::Permit | AuditEvent::Deletion => "permit",
            AuditEvent::Change => "change",
        };
        let (principal, omitted) = (who.principal.as_str(), (omitted > 0).then_some(omitted));
        tracing::info!(target: AUDIT_TARGET, event, principal, address = %who.address, detail, omitted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_counted_and_not_written() {
        let mut window = Window::default();
        assert_eq!([0, 0, 1].map(|digest| window.admit(0, digest)), [Some(0), None, Some(1)]);
        assert_eq!((2..100).filter_map(|digest| window.admit(0, digest)).count(), 48);
        assert_eq!((1..=5000).filter_map(|actor| window.admit(actor, 0)).count(), 950);
        tokio::time::sleep(WINDOW).await;
        assert_eq!(window.admit(0, 0), Some(4050));
    }
}
