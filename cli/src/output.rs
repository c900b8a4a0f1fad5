//! Standard output: tables and sentences for people, JSON for scripts.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde_json::Value;

/// The reader of standard output closed the pipe, as `head` does. This is not a failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct PipeClosed;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
}

impl Format {
    pub fn print(self, for_scripts: &impl Serialize, for_people: impl Display) -> Result<()> {
        if self.json { say(serde_json::to_string_pretty(for_scripts)?) } else { say(for_people) }
    }
}

pub fn say(line: impl Display) -> Result<()> {
    write(format!("{line}\n").as_bytes())
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => PipeClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

/// For one who has nothing to write yet, or whose child does the writing.
pub fn ensure_open() -> Result<()> {
    let stdout = io::stdout();
    let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
    poll(&mut polled, Some(&Default::default())).ok();
    ensure!(!polled[0].revents().contains(PollFlags::ERR), PipeClosed);
    Ok(())
}

/// A line on standard error, which a script does not take for a result.
pub fn remark(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// The named fields of some JSON objects, so that people and scripts are shown the same facts.
/// A field's name gives its heading, and says whether it is a size or a duration.
pub fn table(fields: &[&str], rows: &[Value]) -> String {
    let heading = |field: &&str| field.trim_end_matches("_ms").replace('_', " ").to_uppercase();
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(fields.iter().map(heading));
    for row in rows {
        table.add_row(fields.iter().map(|field| match row[field].as_u64() {
            Some(bytes) if field.ends_with("_bytes") => size(bytes),
            Some(ms @ 120_000..) if field.ends_with("_ms") => {
                esker_server::format_duration(ms as i64)
            }
            Some(ms) if field.ends_with("_ms") => format!("{:.1} s", ms as f64 / 1000.0),
            _ => cell(&row[field]),
        }));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.to_owned(),
        // Any client can name a group, and must not thereby drive an operator's terminal.
        Value::String(text) => text.replace(char::is_control, "\u{fffd}"),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// As in "1 record" and "2 records".
pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    pub fn will_ask(&self) -> bool {
        !self.yes && io::stdin().is_terminal()
    }

    /// Like [`Consent::ask`], but a script has to give `--yes`.
    pub fn require(&self, what_will_go: impl Display) -> Result<()> {
        ensure!(self.yes || self.will_ask(), "nothing was changed: give --yes to go on");
        self.ask(what_will_go)
    }

    /// Asks for confirmation if the command is run interactively.
    pub fn ask(&self, what_will_go: impl Display) -> Result<()> {
        if !self.will_ask() {
            return Ok(());
        }
        write!(io::stderr(), "{what_will_go} Go on? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(
            matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"),
            "nothing was changed"
        );
        Ok(())
    }
}

#[test]
fn a_table_shows_units_and_no_control_characters() {
    let row = serde_json::json!({"name": "a\u{1b}b", "local_bytes": 2048, "ids": [1, 2]});
    let expected = "NAME  LOCAL BYTES  IDS  LAG\na\u{fffd}b   2.0 KiB      1,2  -";
    assert_eq!(table(&["name", "local_bytes", "ids", "lag_ms"], &[row]), expected);
}
