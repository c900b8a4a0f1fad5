//! What happened in a run, line by line, and a checksum of that and of every byte that was sent.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::{self, Write};

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::rare::Rare;
use crate::timeline::{self, CLIENTS};

#[derive(Default)]
struct Trace {
    is_printed: bool,
    checksum: crc32fast::Hasher,
    reached: BTreeSet<Rare>,
    errors: Vec<String>,
}

thread_local!(static TRACE: RefCell<Trace> = RefCell::default());

macro_rules! note {
    ($($words:tt)*) => { $crate::trace::write(format_args!($($words)*)) };
}
pub(crate) use note;

/// `libraries` says which of their logs to print too. Those are no part of the checksum.
pub fn begin(is_printed: bool, libraries: Targets) {
    TRACE.with_borrow_mut(|trace| trace.is_printed = is_printed);
    tracing_subscriber::registry()
        .with(libraries.with_target("esker", Level::DEBUG))
        .with(Logs)
        .init();
}

pub fn write(words: fmt::Arguments) {
    let line = stamped(words);
    absorb(line.as_bytes());
    if TRACE.with_borrow(|trace| trace.is_printed) {
        println!("{line}");
    }
}

pub fn stamped(words: fmt::Arguments) -> String {
    let (seconds, ms) = (timeline::now() / 1000, timeline::now() % 1000);
    match timeline::running() {
        None => format!("{seconds:3}.{ms:03} world   {words}"),
        Some(CLIENTS) => format!("{seconds:3}.{ms:03} client  {words}"),
        Some(node) => format!("{seconds:3}.{ms:03} node {node}  {words}"),
    }
}

pub fn absorb(bytes: &[u8]) {
    TRACE.with_borrow_mut(|trace| {
        trace.checksum.update(&timeline::now().to_be_bytes());
        trace.checksum.update(bytes);
    });
}

pub fn reach(state: Rare) {
    TRACE.with_borrow_mut(|trace| trace.reached.insert(state));
}

/// What has been logged as an error since the last call.
pub fn take_errors() -> Vec<String> {
    TRACE.with_borrow_mut(|trace| std::mem::take(&mut trace.errors))
}

pub fn end() -> (u32, BTreeSet<Rare>) {
    let Trace { checksum, reached, .. } = TRACE.take();
    (checksum.finalize(), reached)
}

struct Logs;

impl<S: Subscriber> Layer<S> for Logs {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, mut words) = (*event.metadata().level(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => words.insert_str(0, &format!("{value:?}")),
            name => _ = write!(words, " {name}={value:?}"),
        });
        if !event.metadata().target().starts_with("esker") {
            return println!("{}", stamped(format_args!("{}: {words}", event.metadata().target())));
        }
        note!("{level} {words}");
        Rare::logged_as(&words).into_iter().for_each(reach);
        if level == Level::ERROR {
            TRACE.with_borrow_mut(|trace| trace.errors.push(words));
        }
    }
}
