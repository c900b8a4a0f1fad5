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
struct EventQueue {
    events: BTreeMap<(u64, u64), Box<dyn FnOnce()>>,
    count: u64,
    woken: BTreeSet<Host>,
}

thread_local! {
    static NOW: Cell<u64> = const { Cell::new(0) };
    static RUNNING: Cell<Option<Host>> = const { Cell::new(None) };
    static EVENTS: RefCell<EventQueue> = RefCell::default();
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
    EVENTS.with_borrow_mut(|queue| {
        queue.count += 1;
        queue.events.insert((time, queue.count), Box::new(event));
    });
}

/// Schedules `host` to run now.
pub fn wake(host: Host) {
    EVENTS.with_borrow_mut(|queue| queue.woken.insert(host));
}

/// Unlike Tokio's sleep, this one ends at exactly the simulated deadline.
pub async fn sleep(duration_ms: u64) {
    let (host, (ring, rung)) = (running().expect("only a host sleeps"), oneshot::channel());
    at(now() + duration_ms, move || {
        if ring.send(()).is_ok() {
            wake(host);
        }
    });
    rung.await.ok();
}

/// Skips to the next event, or to `limit` if that is sooner. Returns the hosts that were woken.
pub fn advance(limit: u64) -> BTreeSet<Host> {
    let next = EVENTS.with_borrow(|queue| match queue.woken.is_empty() {
        true => queue.events.keys().next().map_or(limit, |it| it.0),
        false => now(),
    });
    NOW.set(next.min(limit).max(now()));
    let pop = |queue: &mut EventQueue| {
        queue.events.first_entry().filter(|first| first.key().0 <= now()).map(|it| it.remove())
    };
    while let Some(event) = EVENTS.with_borrow_mut(pop) {
        event();
    }
    EVENTS.with_borrow_mut(|queue| std::mem::take(&mut queue.woken))
}
