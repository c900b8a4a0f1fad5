//! `esker mirror`: copies a live Kafka cluster with its offsets, or copies back to it.

use std::cell::RefCell;

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use esker_client::Client;
use esker_mirror::{Conflict, Event, Options, Part, Summary};
use strum::VariantNames;

use crate::bootstrap::Bootstrap;
use crate::output::{count, remark, say, size};
use crate::progress::{Progress, Unit};
use esker_credentials::SourceFlags;

#[derive(clap::Args)]
pub struct Args {
    /// The cluster to copy: a broker's address, or several with commas between
    #[arg(long, value_name = "BOOTSTRAP")]
    from: String,
    /// Copy only this topic; may be repeated [default: all whose names do not start with __]
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// Catch up, compare both sides, open the topics to writers, and exit
    #[arg(long)]
    cut_over: bool,
    /// Compare only the last N offsets of each partition that is not compacted
    #[arg(long, value_name = "N", requires = "cut_over")]
    verify_last: Option<u32>,
    /// Leave these out of the cut-over, with commas between
    #[arg(long, value_name = "PARTS", value_delimiter = ',', conflicts_with = "back")]
    #[arg(value_parser = PossibleValuesParser::new(Part::VARIANTS).try_map(|it| it.parse::<Part>()))]
    skip: Vec<Part>,
    /// After a cut-over, copy new records and committed offsets back to the cluster in --from
    #[arg(long)]
    back: bool,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    source: SourceFlags,
}

pub async fn run(args: Args) -> Result<()> {
    // Without its cause's type, so that the advice for --bootstrap is not given for --from.
    let kafka = async {
        Ok(Client::connect_with(&args.from, args.source.settings()?.credentials()?).await?)
    };
    let kafka = kafka.await.map_err(|it: anyhow::Error| anyhow!("--from: {it:#}"))?;
    let esker = args.bootstrap.connect().await?;
    let options = Options {
        topics: args.topic,
        cuts_over: args.cut_over,
        verify_last: args.verify_last,
        skipped: args.skip,
    };
    let comparing = RefCell::new(None);
    let listener = Box::new(move |event: Event| show(event, &comparing));
    let summary = match args.back {
        true => esker_mirror::copy_back(kafka, esker, options, listener).await,
        false => esker_mirror::copy_forward(kafka, esker, options, listener).await,
    };
    let Summary { topics, groups, compared_records } = summary.map_err(with_advice)?;
    say(format_args!(
        "Cut over {} and {}, with {} the same on both sides. Point the clients {}.",
        count(topics, "topic"),
        count(groups, "group"),
        count(compared_records, "record"),
        if args.back { format!("back to {}", args.from) } else { "here".to_owned() },
    ))
}

fn show(event: Event, comparing: &RefCell<Option<Progress>>) {
    match event {
        // Any client can name a group, and must not thereby drive an operator's terminal.
        Event::Notice(line) => remark(line.replace(char::is_control, "\u{fffd}")),
        Event::Status(status) => remark(format_args!(
            "Mirroring {} and {}: {} copied, {} behind.",
            count(status.topics, "topic"),
            count(status.groups, "group"),
            size(status.copied_bytes),
            count(status.lag, "offset"),
        )),
        Event::Compared(records) => comparing
            .borrow_mut()
            .get_or_insert_with(|| Progress::start("Comparing", Unit::Things, None))
            .advance(records),
    }
}

fn with_advice(error: anyhow::Error) -> anyhow::Error {
    let advice = match error.downcast_ref() {
        None => return error,
        Some(Conflict::NotEsker { .. } | Conflict::SameCluster) => {
            "give the cluster to copy as --from, and the Esker cluster as --bootstrap, even with \
             --back"
        }
        Some(Conflict::NotAMirror) => {
            "check the direction of --from and --bootstrap, or leave it out with --topic"
        }
        Some(Conflict::SourceHasMore | Conflict::MorePartitions) => "leave it out with --topic",
        Some(Conflict::OtherWrites { .. }) => {
            "leave it out with --topic, or save the records that only Kafka has and then delete it \
             in Kafka"
        }
        Some(Conflict::Acls(_)) => "put that right, or give --skip acls and set the ACLs yourself",
    };
    anyhow!("{error:#}: {advice}")
}
