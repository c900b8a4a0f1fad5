//! Progress on standard error: a bar on a terminal, and a line now and then in a log.

use std::io::{self, IsTerminal};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::output::{remark, size};

/// Quick work shows nothing.
const BAR_DELAY: Duration = Duration::from_millis(500);
const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LINE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Things,
    /// Only the time so far is known.
    None,
}

/// Leaves the screen when it is dropped.
pub struct Progress {
    bar: ProgressBar,
    _drawing: JoinSet<()>,
}

impl Progress {
    pub fn start(doing: &'static str, unit: Unit, total: Option<u64>) -> Progress {
        let template = match (unit, total) {
            (Unit::Bytes, Some(_)) => "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}",
            (Unit::Bytes, None) => "{spinner} {msg}: {bytes}, {bytes_per_sec}",
            (Unit::Things, Some(_)) => "{msg} {wide_bar} {human_pos}/{human_len}, {elapsed}",
            (Unit::Things, None) => "{spinner} {msg}: {human_pos}, {elapsed}",
            (Unit::None, _) => "{spinner} {msg}, {elapsed}",
        };
        let style = ProgressStyle::with_template(template).expect("the templates are fixed");
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
        let bar = bar.with_style(style).with_message(doing);
        let mut drawing = JoinSet::new();
        if io::stderr().is_terminal() {
            drawing.spawn(draw(bar.clone()));
        } else {
            drawing.spawn(log(bar.clone(), unit));
        }
        Progress { bar, _drawing: drawing }
    }

    pub fn advance(&self, amount: u64) {
        self.bar.inc(amount);
    }

    pub fn set(&self, done: u64) {
        self.bar.set_position(done);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

async fn draw(bar: ProgressBar) {
    sleep(BAR_DELAY).await;
    bar.set_draw_target(ProgressDrawTarget::stderr());
    loop {
        bar.tick();
        sleep(BAR_INTERVAL).await;
    }
}

async fn log(bar: ProgressBar, unit: Unit) {
    loop {
        sleep(LINE_INTERVAL).await;
        let amount = |amount: u64| match unit {
            Unit::Bytes => size(amount),
            Unit::Things => amount.to_string(),
            Unit::None => format!("{} s", bar.elapsed().as_secs()),
        };
        let total =
            bar.length().map_or(" so far".to_owned(), |total| format!(" of {}", amount(total)));
        remark(format_args!("{}: {}{total}", bar.message(), amount(bar.position())));
    }
}
