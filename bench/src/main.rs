//! Measures Esker, beside Apache Kafka where a row applies. `docs/benchmarks.md` has the method.
//!
//! As in the harness, whatever goes wrong is a panic, because a server that is dropped by one shows
//! the end of its log. A panic ends only its own scenario.

mod acked_records;
mod chart;
mod cluster;
mod floor;
mod load;
mod machine;
mod micro;
mod node;
mod plan;
mod servers;
mod sync_probe;
mod table;
mod tails;
mod tier;
mod topic;
mod trial;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use clap::builder::PossibleValuesParser;
use futures::future::LocalBoxFuture;

use chart::Chart;
use plan::Plan;
use table::Table;

type Run = for<'a> fn(&'a Plan, &'a mut Table) -> LocalBoxFuture<'a, ()>;

const FAMILIES: [&str; 4] = ["node", "cluster", "tier", "tails"];
const SCENARIOS: &[(&str, Run)] = &[
    ("node/requests", |plan, table| Box::pin(node::requests::run(plan, table))),
    ("node/compressed", |plan, table| Box::pin(node::compressed::run(plan, table))),
    ("node/throughput", |plan, table| Box::pin(node::throughput::run(plan, table, 1))),
    ("node/sessions", |plan, table| Box::pin(node::sessions::run(plan, table))),
    ("node/threads", |plan, table| Box::pin(node::threads::run(plan, table))),
    ("node/cold", |plan, table| Box::pin(node::cold::run(plan, table))),
    ("node/large-requests", |plan, table| Box::pin(node::large_requests::run(plan, table))),
    ("node/tools", |plan, table| Box::pin(node::tools::run(plan, table))),
    ("node/scale", |plan, table| Box::pin(node::scale::run(plan, table))),
    ("node/topics", |plan, table| Box::pin(node::topics::run(plan, table))),
    ("node/dormant", |plan, table| Box::pin(cluster::dormant::run(plan, table, 1))),
    ("node/99k", |plan, table| Box::pin(cluster::many_partitions::run(plan, table, 1, 99))),
    ("node/tiering", |plan, table| Box::pin(node::tiering::run(plan, table))),
    ("node/start", |plan, table| Box::pin(node::start::run(plan, table))),
    ("node/recovery", |plan, table| Box::pin(node::recovery::run(plan, table))),
    ("node/files", |plan, table| Box::pin(node::files::run(plan, table))),
    ("node/growth", |plan, table| Box::pin(node::growth::run(plan, table))),
    ("node/compaction", |plan, table| Box::pin(node::compaction::run(plan, table, 1))),
    ("node/many-keys", |plan, table| Box::pin(node::compaction::run(plan, table, 50))),
    ("node/transactions", |plan, table| Box::pin(node::transactions::run(plan, table))),
    ("node/aborts", |plan, table| Box::pin(node::aborts::run(plan, table))),
    ("node/group", |plan, table| Box::pin(node::group::run(plan, table))),
    ("node/shard", |plan, table| Box::pin(cluster::shard::one_node(plan, table))),
    ("node/tls", |plan, table| Box::pin(node::security::tls(plan, table))),
    ("node/acls", |plan, table| Box::pin(node::security::acls(plan, table))),
    ("node/quotas", |plan, table| Box::pin(node::security::quotas(plan, table))),
    ("node/shares", |plan, table| Box::pin(node::queues::shares(plan, table))),
    ("node/backlog", |plan, table| Box::pin(node::queues::backlog(plan, table))),
    ("node/priority", |plan, table| Box::pin(node::queues::priority(plan, table))),
    ("node/ids", |plan, table| Box::pin(node::record_ids::run(plan, table))),
    ("node/watching", |plan, table| Box::pin(node::watching::run(plan, table))),
    ("cluster/mixed", |plan, table| Box::pin(cluster::mixed::run(plan, table))),
    ("cluster/throughput", |plan, table| Box::pin(node::throughput::run(plan, table, 3))),
    ("cluster/latency", |plan, table| Box::pin(cluster::latency::run(plan, table))),
    ("cluster/failover", |plan, table| Box::pin(cluster::failover::run(plan, table))),
    ("cluster/five", |plan, table| Box::pin(cluster::five_nodes::run(plan, table))),
    ("cluster/restart", |plan, table| Box::pin(cluster::restart::run(plan, table))),
    ("cluster/replica", |plan, table| Box::pin(cluster::replica::run(plan, table))),
    ("cluster/full-disk", |plan, table| Box::pin(cluster::full_disk::run(plan, table))),
    ("cluster/shard", |plan, table| Box::pin(cluster::shard::three_nodes(plan, table))),
    ("cluster/idle", |plan, table| Box::pin(cluster::idle::run(plan, table))),
    ("cluster/dormant", |plan, table| Box::pin(cluster::dormant::run(plan, table, 3))),
    ("cluster/6k", |plan, table| Box::pin(cluster::many_partitions::run(plan, table, 3, 6))),
    ("cluster/30k", |plan, table| Box::pin(cluster::many_partitions::run(plan, table, 3, 30))),
    ("cluster/elections", |plan, table| Box::pin(cluster::elections::run(plan, table))),
    ("tier/replay", |plan, table| Box::pin(tier::replay::run(plan, table))),
    ("tier/seek", |plan, table| Box::pin(tier::seek::run(plan, table))),
    ("tier/crowd", |plan, table| Box::pin(tier::crowd::run(plan, table))),
    ("tier/latency", |plan, table| Box::pin(tier::latency::run(plan, table))),
    ("tier/uploads", |plan, table| Box::pin(tier::uploads::run(plan, table))),
    ("tier/restore", |plan, table| Box::pin(tier::restore::run(plan, table))),
    ("tails/loss", |plan, table| Box::pin(tails::loss::run(plan, table))),
    ("tails/requests", |plan, table| Box::pin(tails::requests::run(plan, table))),
    ("tails/produce", |plan, table| Box::pin(tails::produce::run(plan, table))),
    ("tails/restore", |plan, table| Box::pin(tails::restore::run(plan, table))),
    ("micro", |plan, table| Box::pin(async { micro::run(plan, table) })),
];

/// Measures Esker beside Apache Kafka, and prints Markdown tables.
#[derive(Parser)]
#[command(name = "bench/run", bin_name = "bench/run")]
struct Arguments {
    /// Scenarios, or families of them [default: all]
    #[arg(value_name = "SCENARIO", value_parser = names())]
    chosen: Vec<String>,
    /// Where to draw the rows that have a target against Kafka
    #[arg(long, value_name = "FILE", default_value = "target/chart.svg")]
    chart: PathBuf,
    #[command(flatten)]
    plan: Plan,
}

fn names() -> PossibleValuesParser {
    PossibleValuesParser::new(FAMILIES.into_iter().chain(SCENARIOS.iter().map(|(name, _)| *name)))
}

fn main() -> ExitCode {
    let Arguments { chosen, chart, plan } = Arguments::parse();
    println!("# Benchmarks\n\n- Machine: {}\n- Run: {plan}", machine::describe());
    for product in plan.products() {
        println!("- {product:?}: {}", product.settings());
    }
    let is_chosen = |name: &str| {
        chosen.is_empty() || chosen.iter().any(|start| name.starts_with(start.as_str()))
    };
    let (mut failed, mut leads) = (Vec::new(), Vec::new());
    for (name, run) in SCENARIOS.iter().filter(|(name, _)| is_chosen(name)) {
        eprintln!("Running {name}");
        let (mut table, began) = (Table::new(!plan.is_shrunk()), Instant::now());
        let stolen_before = machine::stolen_seconds();
        let reclaimed_before = machine::reclaimed_gib();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| runtime.block_on(run(&plan, &mut table))));
        println!("\n## {name}\n\n{table}");
        let nodes = if name.starts_with("cluster") { cluster::NODES } else { 1 };
        leads.extend(table.leads().map(|lead| (nodes, lead)));
        if let Err(panic) = outcome {
            let cause = panic.downcast_ref::<String>().map(String::as_str);
            let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked");
            println!("**Failed**, so the table is incomplete: {cause}\n");
            failed.push(*name);
        }
        let (took, stolen) = (began.elapsed().as_secs(), machine::stolen_seconds() - stolen_before);
        let reclaimed = machine::reclaimed_gib() - reclaimed_before;
        println!(
            "It took {took} s, in which the hypervisor withheld {stolen:.1} s of CPU, and \
             {reclaimed:.1} GiB was evicted from the page cache."
        );
    }
    if !leads.is_empty() {
        std::fs::write(&chart, Chart(leads).to_string()).expect("the chart can be written");
        eprintln!("The chart is in {}", chart.display());
    }
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("Failed: {}", failed.join(" "));
    ExitCode::FAILURE
}
