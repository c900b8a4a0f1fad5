//! `esker inspect`: decodes one stored file, with no server.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use esker_api_types::json_line;
use esker_client::Fetched;
use esker_manifest::{Entry, index_node};
use esker_segment::Payload;
use esker_segment::batch::{self, Header};
use esker_tiering::{InspectedFragment, PublishedRoot};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::output::{self, Format, cell, table};

const BATCH: [&str; 8] =
    ["byte", "kind", "offset", "records", "size_bytes", "epoch", "producer", "newest"];
const ENTRY: [&str; 7] = ["kind", "offset", "next_offset", "size_bytes", "term", "id", "newest"];

#[derive(clap::Args)]
pub struct Args {
    /// A segment from a data directory; or a fragment, or a manifest's root or group, from a bucket
    file: PathBuf,
    /// Print its records as JSON Lines, aborted ones included
    #[arg(long)]
    records: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Default)]
struct Contents {
    facts: Value,
    columns: &'static [&'static str],
    rows: Vec<Value>,
    batches: Vec<Bytes>,
    faults: Vec<String>,
}

pub fn run(Args { file, records, format }: Args) -> Result<()> {
    let read = std::fs::read(&file).map_err(Into::into).and_then(|bytes| decode(bytes.into()));
    let Contents { mut facts, columns, rows, batches, faults } =
        read.with_context(|| format!("cannot inspect {}", file.display()))?;
    if records {
        ensure!(columns == BATCH, "a manifest holds no records: inspect one of its fragments");
        for bytes in batches {
            let mut lines = Vec::new();
            for (offset, record) in (Fetched { bytes, ..Fetched::default() }).records()? {
                let mut line = json!(json_line::shown(0, offset, &record));
                // A segment does not know its own.
                line["partition"] = facts["partition"].clone();
                serde_json::to_writer(&mut lines, &line)?;
                lines.push(b'\n');
            }
            output::write(&lines)?;
        }
    } else {
        let lines = facts
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| format!("{}: {}\n", name.replace('_', " "), cell(value)));
        let text = format!("{}\n{}", lines.collect::<String>(), table(columns, &rows));
        (facts["entries"], facts["faults"]) = (json!(rows), json!(faults));
        format.print(&facts, text)?;
    }
    ensure!(
        faults.is_empty(),
        "{} is damaged, or still being written: {}",
        file.display(),
        faults.join("; ")
    );
    Ok(())
}

fn decode(file: Bytes) -> Result<Contents> {
    Ok(match file.first_chunk() {
        Some(b"ESEG") => segment(&file)?,
        Some(b"ESKF") => fragment(&file)?,
        Some(b"ESKR") => {
            let PublishedRoot { root, last_stable_offset, .. } = PublishedRoot::decode(&file)?;
            let facts = json!({"kind": "root", "version": root.version(), "start_offset": root.start_offset(),
                "end_offset": root.end_offset(), "last_stable_offset": last_stable_offset});
            manifest(facts, root.entries())
        }
        Some(b"ESKG") => manifest(json!({"kind": "group"}), &index_node::children(&file)?),
        _ => bail!("it is not a segment, a fragment, or a manifest's root or group"),
    })
}

fn time(ms: i64) -> Option<String> {
    Timestamp::from_millisecond(ms).ok().filter(|_| ms >= 0).map(|time| time.to_string())
}

fn batch_row(byte: u64, it: &Header) -> Value {
    json!({"byte": byte, "kind": if it.is_control() { "control" } else { "batch" }, "offset": it.base_offset,
        "records": it.record_count, "size_bytes": it.size_bytes, "epoch": it.leader_epoch,
        "producer": (it.producer_id >= 0).then_some(it.producer_id), "newest": time(it.max_timestamp_ms)})
}

fn segment(file: &Bytes) -> Result<Contents> {
    let scan = esker_segment::scan(file)?;
    let start = scan.entries.first().map_or(scan.end, |(at, _)| *at).at;
    let facts = json!({"kind": "segment", "created": time(scan.created_ms), "start_offset": start.offset,
        "end_offset": scan.end.at.offset, "start_index": start.index, "end_index": scan.end.at.index});
    let faults =
        Vec::from_iter(scan.fault.map(|fault| format!("at byte {}, {fault}", scan.end.byte)));
    let mut contents = Contents { facts, columns: &BATCH, faults, ..Contents::default() };
    for (at, entry) in scan.entries {
        contents.rows.push(match entry.payload {
            Payload::Batch(bytes) => batch_row(at.byte, &Header::parse(contents.batches.push_mut(bytes))?),
            Payload::Marker(bytes) => json!({"byte": at.byte, "kind": "raft", "size_bytes": bytes.len(), "epoch": entry.term}),
        });
    }
    Ok(contents)
}

fn fragment(file: &Bytes) -> Result<Contents> {
    let InspectedFragment { cluster, partition, base_offset, batches, aborted, faults } =
        InspectedFragment::of(file)?;
    let facts = json!({"kind": "fragment", "cluster": cluster, "topic": partition.topic, "partition": partition.index,
        "base_offset": base_offset, "aborted_transactions": aborted.len()});
    let (mut contents, mut byte) =
        (Contents { facts, columns: &BATCH, faults, ..Contents::default() }, batches.start);
    while byte < batches.end {
        match batch::verify(&file[byte..batches.end]) {
            Ok(header) => {
                contents.rows.push(batch_row(byte as u64, &header));
                byte += contents.batches.push_mut(file.slice(byte..byte + header.size_bytes)).len();
            }
            Err(fault) => {
                contents.faults.push(format!("at byte {byte}, {fault}"));
                break;
            }
        }
    }
    Ok(contents)
}

fn manifest(facts: Value, entries: &[Entry]) -> Contents {
    let rows = entries.iter().map(|it| {
        json!({"kind": if it.is_index_node() { "group" } else { "fragment" }, "offset": it.base_offset(), "next_offset": it.next_offset,
            "size_bytes": it.size_bytes, "term": it.name.term, "id": format!("{:016x}", it.name.id), "newest": time(it.largest_timestamp_ms)})
    });
    Contents { facts, columns: &ENTRY, rows: rows.collect(), ..Contents::default() }
}
