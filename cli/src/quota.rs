//! `esker quota`

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Subcommand;
use esker_access::quota::{Entity, Flow, Scope};
use serde_json::json;

use crate::bootstrap::Bootstrap;
use crate::output::{Format, table};

const DEFAULT: &str = "*";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// List the quotas, in bytes a second on each node
    List,
    /// Set or lift quotas, in bytes a second on each node
    #[command(group = clap::ArgGroup::new("whose").required(true).multiple(true))]
    Set {
        /// A user, or * for every user that has no quota of its own
        #[arg(long, group = "whose", value_name = "NAME")]
        user: Option<String>,
        /// A client id, or * for every client id that has no quota of its own
        #[arg(long, group = "whose", value_name = "ID")]
        client_id: Option<String>,
        /// The produce quota: a size such as 10MiB, or none
        #[arg(long, value_name = "SIZE")]
        produce: Option<Rate>,
        /// The consume quota
        #[arg(long, value_name = "SIZE")]
        consume: Option<Rate>,
        /// The quota for consuming from the bucket
        #[arg(long, value_name = "SIZE")]
        bucket: Option<Rate>,
    },
}

#[derive(Clone, Copy)]
struct Rate(Option<u64>);

impl std::str::FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Rate, String> {
        let size = || text.trim_end_matches("/s").parse().map(|size: ByteSize| size.0);
        (text != "none").then(size).transpose().map(Rate)
    }
}

fn scope(name: Option<String>) -> Scope {
    name.map_or(
        Scope::Unnamed,
        |name| if name == DEFAULT { Scope::Default } else { Scope::Named(name) },
    )
}

fn name(scope: &Scope) -> Option<&str> {
    match scope {
        Scope::Named(name) => Some(name),
        Scope::Default => Some(DEFAULT),
        Scope::Unnamed => None,
    }
}

pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let (client, mut changed) = (bootstrap.connect().await?, None);
    if let Command::Set { user, client_id, produce, consume, bucket } = command {
        let rates = [(Flow::Produce, produce), (Flow::Fetch, consume), (Flow::Bucket, bucket)];
        let rates: Vec<_> =
            rates.into_iter().filter_map(|(flow, it)| Some((flow, it?.0))).collect();
        ensure!(!rates.is_empty(), "give --produce, --consume or --bucket");
        let entity = changed.insert(Entity { user: scope(user), client_id: scope(client_id) });
        client.set_quotas(entity, &rates).await?;
    }
    let mut quotas = client.quotas().await?;
    quotas.retain(|entity, _| changed.iter().all(|changed| changed == entity));
    let rows = quotas.iter().map(|(Entity { user, client_id }, rates)| {
        let rate = |flow: Flow| rates.get(&flow.to_string());
        json!({
            "user": name(user),
            "client_id": name(client_id),
            "produce_bytes": rate(Flow::Produce),
            "consume_bytes": rate(Flow::Fetch),
            "bucket_bytes": rate(Flow::Bucket),
        })
    });
    let rows: Vec<_> = rows.collect();
    let fields = ["user", "client_id", "produce_bytes", "consume_bytes", "bucket_bytes"];
    format.print(&rows, table(&fields, &rows))
}
