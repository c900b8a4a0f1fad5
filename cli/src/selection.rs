//! Which records `consume`, `dump` and `replay` print, and in what form.

use std::io::{self, IsTerminal};

use anyhow::Result;
use esker_api_types::json_line;
use esker_client::{Fetched, Record};
use jiff::Timestamp;

use crate::filter::Filter;
use crate::output::{self, remark};
use crate::position::Position;
use crate::progress::{Progress, Unit};

/// What takes the lines, in place of standard output.
pub type Sink<'a> = Option<&'a mut dyn FnMut(&[u8]) -> Result<()>>;

#[derive(clap::Args)]
pub struct Selection {
    pub topic: String,
    /// The first record to print [default: earliest]
    #[arg(long, value_name = "POS")]
    pub from: Option<Position>,
    /// Stop before this record [default: the end of the log]
    #[arg(long, value_name = "POS")]
    pub until: Option<Position>,
    /// Wait for new records at the end of the log
    #[arg(long, short)]
    pub follow: bool,
    /// Read only this partition; may be repeated
    #[arg(long, value_name = "N")]
    pub partition: Vec<i32>,
    /// Print JSON Lines, with partition, offset, timestamp, key, value and headers
    #[arg(long)]
    pub json: bool,
    /// Print partition, offset, time, key and headers before each value, with tabs between
    #[arg(long, conflicts_with = "json")]
    pub metadata: bool,
    #[command(flatten)]
    pub filter: Filter,
}

/// On one line, with nothing in it that drives a terminal.
fn escaped(bytes: Option<&[u8]>) -> String {
    bytes.map_or("-".to_owned(), |bytes| {
        let text = String::from_utf8_lossy(bytes);
        text.chars()
            .map(
                |it| if it.is_control() { it.escape_default().to_string() } else { it.to_string() },
            )
            .collect()
    })
}

fn with_metadata(partition: i32, offset: i64, record: &Record) -> String {
    let time = Timestamp::from_millisecond(record.timestamp_ms)
        .map_or(record.timestamp_ms.to_string(), |it| format!("{it:.3}"));
    let headers = record
        .headers
        .iter()
        .map(|(name, value)| format!("{}={}", escaped(Some(name)), escaped(value.as_deref())));
    let [key, value] = [&record.key, &record.value].map(|it| escaped(it.as_deref()));
    format!("{partition}\t{offset}\t{time}\t{key}\t{}\t{value}", Vec::from_iter(headers).join(","))
}

impl Selection {
    /// No progress is shown while records are printed to a terminal.
    pub fn progress(&self, offsets: u64, sink: &Sink) -> Option<Progress> {
        (!self.follow && (sink.is_some() || !io::stdout().is_terminal()))
            .then(|| Progress::start("Reading", Unit::Things, Some(offsets)))
    }

    /// Prints the records below `end`, and gives the offset to go on from.
    pub fn print(&self, fetched: &Fetched, end: Option<i64>, sink: &mut Sink) -> Result<i64> {
        let end = end.map_or(fetched.next, |end| fetched.next.min(end)).max(fetched.from);
        let mut lines = Vec::with_capacity(fetched.bytes.len());
        for (offset, record) in fetched.records()?.iter().take_while(|(offset, _)| *offset < end) {
            if !self.filter.passes(record) {
                continue;
            } else if self.metadata {
                lines.extend(with_metadata(fetched.partition, *offset, record).as_bytes());
            } else if self.json {
                json_line::write(&mut lines, fetched.partition, *offset, record)?;
            } else {
                lines.extend_from_slice(record.value.as_deref().unwrap_or_default());
            }
            lines.push(b'\n');
        }
        sink.as_mut().map_or_else(|| output::write(&lines), |write| write(&lines))?;
        Ok(end)
    }
}

/// Says that records left the log before they were read.
pub fn remark_skip(partition: i32, from: i64, start: i64) {
    remark(format_args!("Partition {partition} now starts at {start}: skipping from {from}."));
}
