//! Simulated time, in milliseconds, and what is due to happen in it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::oneshot;

/// A machine. A node's is its id.
pub type Host = u8;
/// Where all clients run.
pub const CLIENTS: Host = 0;
/// The wall clock's reading at time 0.
pub const EPOCH_MS: i64 = 1_800_000_000_000;

#[derive(Default)]
struct Agenda {
    events: BTreeMap<(u64, u64), Box<dyn FnOnce()>>,
    count: u64,
    stirred: BTreeSet<Host>,
}

thread_local! {
    static NOW: Cell<u64> = const { Cell::new(0) };
    static RUNNING: Cell<Option<Host>> = const { Cell::new(None) };
    static AGENDA: RefCell<Agenda> = RefCell::default();
}

pub fn now() -> u64 {
    NOW.get()
}

/// The host whose code this is called from, if any.
pub fn running() -> Option<Host> {
    RUNNING.get()
}

pub fn run_as<T>(host: Host, work: impl FnOnce() -> T) -> T {
    RUNNING.set(Some(host));
    let outcome = work();
    RUNNING.set(None);
    outcome
}

pub fn at(time: u64, event: impl FnOnce() + 'static) {
    AGENDA.with_borrow_mut(|agenda| {
        agenda.count += 1;
        agenda.events.insert((time, agenda.count), Box::new(event));
    });
}

/// Says that `host` has something to do now.
pub fn stir(host: Host) {
    AGENDA.with_borrow_mut(|agenda| agenda.stirred.insert(host));
}

/// Unlike Tokio's, this ends on time.
pub async fn sleep(duration_ms: u64) {
    let (host, (ring, rung)) = (running().expect("only a host sleeps"), oneshot::channel());
    at(now() + duration_ms, move || {
        if ring.send(()).is_ok() {
            stir(host);
        }
    });
    rung.await.ok();
}

/// Skips to the next event, or to `limit` if that is sooner. Returns the hosts that were stirred.
pub fn advance(limit: u64) -> BTreeSet<Host> {
    let next = AGENDA.with_borrow(|agenda| match agenda.stirred.is_empty() {
        true => agenda.events.keys().next().map_or(limit, |it| it.0),
        false => now(),
    });
    NOW.set(next.min(limit).max(now()));
    let pop = |agenda: &mut Agenda| {
        agenda.events.first_entry().filter(|first| first.key().0 <= now()).map(|it| it.remove())
    };
    while let Some(event) = AGENDA.with_borrow_mut(pop) {
        event();
    }
    AGENDA.with_borrow_mut(|agenda| std::mem::take(&mut agenda.stirred))
}
