//! The same seeded requests, good and bad, go to Esker and to Apache Kafka, at every version that
//! both serve. Their answers may differ only as `intended.rs` says.

mod answer;
mod consumers;
mod groups;
mod intended;
mod probe;
mod records;
mod settings;
mod shares;
mod topics;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};

use esker_client::Connection;
use esker_tests::{Deployment, Shape};

use answer::Mismatch;
use intended::INTENDED;
use probe::{Exchange, Probe, Versions};

const SEED: u64 = 1;

async fn transcript(
    deployment: &Deployment,
    versions: &Versions,
    setting_names: &[String],
) -> Vec<Exchange> {
    let mut probe = Probe::new(deployment, versions, SEED).await;
    topics::script(&mut probe).await;
    settings::script(&mut probe, setting_names).await;
    records::script(&mut probe).await;
    groups::script(&mut probe).await;
    consumers::script(&mut probe).await;
    transactions::script(&mut probe).await;
    shares::script(&mut probe).await;
    probe.finish()
}

async fn served(deployment: &Deployment) -> Versions {
    Connection::open(&deployment.bootstrap()).await.unwrap().versions().clone()
}

#[tokio::test]
async fn esker_answers_as_apache_kafka_does() {
    // Kafka against itself shows that the scripts are deterministic.
    let (shape, intended) = match Shape::chosen() {
        Shape::Kafka => (Shape::Kafka, &[][..]),
        Shape::Node | Shape::Cluster => (Shape::Node, INTENDED),
    };
    let (kafka, esker) = tokio::join!(Deployment::start(Shape::Kafka), Deployment::start(shape));
    let (of_kafka, of_esker) = (served(&kafka).await, served(&esker).await);
    let shared =
        of_esker.iter().filter_map(|(key, ours)| Some((*key, of_kafka.get(key)?.intersect(ours))));
    let shared = shared.collect();
    let names = settings::names(&kafka, &esker).await;
    let (expected, actual) =
        tokio::join!(transcript(&kafka, &shared, &names), transcript(&esker, &shared, &names));
    drop(kafka);
    assert_eq!(expected.len(), actual.len());

    // One fault shows in many rounds, so each is reported once, with its versions.
    let mut faults = BTreeMap::<_, (Mismatch, Vec<i16>)>::new();
    let mut unseen: BTreeSet<_> =
        intended.iter().flat_map(|it| it.fields.iter().map(|field| (it.reason, *field))).collect();
    for (expected, actual) in expected.iter().zip(&actual) {
        for mismatch in expected.answer.mismatches(&actual.answer) {
            let allowed = (intended.iter())
                .find_map(|it| Some((it.reason, it.allowing(&expected.request, &mismatch.path)?)));
            if let Some(allowed) = allowed {
                unseen.remove(&allowed);
            } else {
                let fault = faults.entry((&expected.request, mismatch.field()));
                fault.or_insert((mismatch, Vec::new())).1.push(expected.version);
            }
        }
    }

    let faults = faults.into_iter().map(|((request, _), (first, mut versions))| {
        versions.dedup();
        format!("{request}, at versions {versions:?}\n    {first}\n")
    });
    let stale =
        unseen.iter().map(|(reason, field)| format!("{field} no longer differs: {reason}\n"));
    let report: String = faults.chain(stale).collect();
    assert!(report.is_empty(), "among {} answers:\n{report}", expected.len());
    esker.finish_without_crash();
}
