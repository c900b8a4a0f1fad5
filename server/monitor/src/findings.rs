//! Diagnoses a cluster from its figures: what is wrong, and what to do next.

use std::sync::LazyLock;

use bytesize::ByteSize;
use esker_api_types::health::{Canary, Health, Lag, Outlook, RETENTION_WARNING, Vitals};
use esker_cluster::{SKEW_WARNING_MS, describe_skew, format_duration};
use esker_metadata::catalog::placement::racks_prevent_five_voters;
use esker_tiering::Severity::{Fault, Warning};
use esker_tiering::{Finding, Severity};
use esker_types::NodeOption::{
    CanaryConfig, CanaryInterval, DeadLetters, DiskLimit, MaxFeatureLevel, ObjectStore,
};

const SLOW_SYNC_MS: f64 = 100.0;
const SLOW_CANARY_MS: f64 = 1000.0;
const FULL_SOON_MS: i64 = 4 * 3_600_000;
const UPLOAD_OVERDUE_MS: u64 = 60_000;
const FAR_BEHIND_MS: i64 = 600_000;
/// The most symptoms that one check lists. Further symptoms are only counted.
const SYMPTOMS_MAX: usize = 20;

// The next steps that name an option.
static RAISE_FEATURE_LEVEL: LazyLock<String> = LazyLock::new(|| {
    format!("restart each such node with the new release, and without {MaxFeatureLevel}")
});
static GIVE_CANARY_A_LOGIN: LazyLock<String> = LazyLock::new(|| {
    format!("give it one with {CanaryConfig}, or turn it off with {CanaryInterval} 0s")
});
static CHECK_STORE: LazyLock<String> =
    LazyLock::new(|| format!("run `esker doctor {ObjectStore} URL` on that node"));
static MAKE_ROOM: LazyLock<String> = LazyLock::new(|| {
    format!("check the uploads, and then lower some retention, raise {DiskLimit} or add a disk")
});
static REVIEW_DEAD_LETTERS: LazyLock<String> = LazyLock::new(|| {
    format!("see why with `esker queue peek {DeadLetters}`, and then redrive or purge them")
});
static FIND_EXPIRY_RULE: LazyLock<String> = LazyLock::new(|| {
    format!(
        "look for an expiry rule with `esker doctor {ObjectStore} URL`, and run `esker tier verify`"
    )
});

/// A severity, what was observed, and the next step.
type Symptom = (Severity, String, &'static str);

/// Runs every check. Causes come before the faults that follow from them.
pub fn diagnose(health: &Health) -> Vec<Finding> {
    let Health { cluster, vitals, lags, .. } = health;
    let of_nodes = |check: fn(&Vitals) -> Option<Symptom>| {
        let symptoms = vitals.iter().filter_map(|it| {
            check(it)
                .map(|(severity, seen, step)| (severity, format!("node {} {seen}", it.node), step))
        });
        symptoms.collect::<Vec<_>>()
    };
    let sum = |figure: fn(&Vitals) -> u64| vitals.iter().map(figure).sum::<u64>();
    let slowest_sync_ms = vitals.iter().filter_map(|it| it.sync_ms).reduce(f64::max);
    let headroom = ByteSize(vitals.iter().map(|it| it.disk_headroom_bytes).min().unwrap_or(0));
    let (hits, misses) = (sum(|it| it.cache_hits), sum(|it| it.cache_misses));
    let unwatched = (!health.has_coordinators).then(|| {
        (
            Warning,
            "some can't be watched without a leader".to_owned(),
            "look again once there is one",
        )
    });
    let checks = [
        ("nodes", format!("{} of {} answer", vitals.len(), cluster.nodes.len()), nodes(health)),
        ("features", format!("level {}", cluster.feature_level), features(health)),
        (
            "coordinators",
            "the catalog and the shards have leaders, and all their voters".to_owned(),
            coordinators(health),
        ),
        ("partitions", "all have leaders, and all their replicas".to_owned(), partitions(health)),
        ("elections", format!("{} lately", sum(|it| it.elections)), elections(health)),
        ("clocks", "none is off by more than a minute".to_owned(), of_nodes(clock)),
        ("canary", describe_canaries(vitals), of_nodes(|it| canary(it.canary.as_ref()?))),
        ("disk", format!("each node has at least {headroom} left"), of_nodes(disk)),
        (
            "syncs",
            slowest_sync_ms
                .map_or("none lately".to_owned(), |ms| format!("{ms:.1} ms on the slowest node")),
            of_nodes(syncs),
        ),
        (
            "uploads",
            format!("{} is waiting", ByteSize(sum(|it| it.upload_pending_bytes))),
            of_nodes(uploads),
        ),
        (
            "store",
            format!(
                "{} requests lately, and {hits} of {} reads from the cache",
                sum(|it| it.store_requests),
                hits + misses
            ),
            [of_nodes(store), of_nodes(rewritten_objects)].concat(),
        ),
        (
            "readers",
            format!("{} groups and queues that you may see are watched", lags.len()),
            lags.iter().filter_map(reader).chain(unwatched).collect(),
        ),
    ];
    checks
        .into_iter()
        .flat_map(|(check, summary, symptoms)| findings(check, summary, symptoms))
        .collect()
}

/// Lists a check's symptoms with the faults first, or gives its `summary` if it found none.
fn findings(check: &'static str, summary: String, mut symptoms: Vec<Symptom>) -> Vec<Finding> {
    if symptoms.is_empty() {
        return vec![Finding { check, verdict: Severity::Ok, detail: summary, next_step: None }];
    }
    symptoms.sort_by_key(|(severity, ..)| *severity != Fault);
    if let more @ 1.. = symptoms.len().saturating_sub(SYMPTOMS_MAX) {
        symptoms.truncate(SYMPTOMS_MAX);
        symptoms.push((Warning, format!("there are {more} more"), "see to those above first"));
    }
    let findings = symptoms.into_iter().map(|(verdict, detail, step)| Finding {
        check,
        verdict,
        detail,
        next_step: Some(step.to_owned()),
    });
    findings.collect()
}

fn describe_canaries(vitals: &[Vitals]) -> String {
    let canaries = || vitals.iter().filter_map(|it| it.canary.as_ref());
    match canaries().filter_map(|it| it.delay_ms).reduce(f64::max) {
        Some(ms) => format!("a record is read back within {ms:.1} ms"),
        None if canaries().next().is_some() => "it has yet to run".to_owned(),
        None => "it is turned off".to_owned(),
    }
}

fn nodes(Health { cluster, vitals, has_coordinators, .. }: &Health) -> Vec<Symptom> {
    let silent = cluster.nodes.iter().filter(|node| vitals.iter().all(|it| it.node != node.id));
    let silent = silent.map(|it| {
        (
            Fault,
            format!("node {} at {} does not answer", it.id, it.address),
            "start it, or if it is gone for good run `esker cluster remove`",
        )
    });
    let is_mixed = vitals.windows(2).any(|pair| pair[0].version != pair[1].version);
    let open = cluster.nodes.iter().filter(|node| !node.draining);
    let racks = Vec::from_iter(open.map(|node| node.rack.as_deref()));
    let others = [
        (!has_coordinators).then(|| {
            (
                Fault,
                "the catalog or some groups have no leader".to_owned(),
                "start the nodes that are down; if their disks are lost, stop the others, and run \
                 `esker restore --from-disk`",
            )
        }),
        is_mixed.then(|| {
            (Warning, "the nodes run different versions".to_owned(), "finish the upgrade")
        }),
        racks_prevent_five_voters(&racks).then(|| {
            (
                Warning,
                "two of the three racks have one node, so the catalog and the groups have three \
                 voters, and the loss of two nodes can stop them"
                    .to_owned(),
                "add a node to one of those racks",
            )
        }),
    ];
    silent.chain(others.into_iter().flatten()).collect()
}

fn features(Health { cluster, .. }: &Health) -> Vec<Symptom> {
    if cluster.feature_level_held_by.is_empty() {
        return Vec::new();
    }
    let step = RAISE_FEATURE_LEVEL.as_str();
    vec![(Warning, format!("level {}", cluster.describe_feature_level()), step)]
}

fn coordinators(Health { cluster, .. }: &Health) -> Vec<Symptom> {
    let lists = [
        (Fault, &cluster.leaderless_coordinators, "without a leader"),
        (Warning, &cluster.under_replicated_coordinators, "short of a voter"),
    ];
    let step = "start any node that is down, and give it time to catch up";
    let mut symptoms = Vec::new();
    for (severity, names, what) in lists {
        if !names.is_empty() {
            symptoms.push((
                severity,
                format!("{} {what}: {}", names.len(), names.join(", ")),
                step,
            ));
        }
    }
    symptoms
}

fn partitions(Health { cluster, vitals, leaderless_deleted_topics, .. }: &Health) -> Vec<Symptom> {
    let all_answer = cluster.nodes.iter().all(|node| vitals.iter().any(|it| it.node == node.id));
    let (leaderless_step, deleted_step, under_replicated_step) = if all_answer {
        (
            "run `esker topic recover TOPIC`, since every node is up; it says what would be lost, \
             and asks first",
            "run `esker topic recover TOPIC`, since every node is up, or `esker topic purge TOPIC`",
            "give the replicas time to catch up",
        )
    } else {
        (
            "start their nodes, which `esker topic describe` shows; if their disks are lost, run \
             `esker topic recover TOPIC`",
            "start any node that is down; if the disks are lost, run `esker topic recover TOPIC` \
             or `esker topic purge TOPIC`",
            "start any node that is down, and give it time to catch up",
        )
    };
    let under_replicated_step = match all_answer && vitals.iter().any(|it| it.is_full) {
        true => "make room on the full node, whose replicas then catch up",
        false => under_replicated_step,
    };
    let deleted = leaderless_deleted_topics.iter().map(|name| {
        (
            Warning,
            format!(
                "deleted topic {name:?} has a partition without a leader, so the records that it \
                 had not uploaded can't be recovered now"
            ),
            deleted_step,
        )
    });
    let counts = [
        (Fault, cluster.leaderless, "without a leader", leaderless_step),
        (Warning, cluster.under_replicated, "short of a replica", under_replicated_step),
    ];
    counts
        .into_iter()
        .filter(|it| it.1 > 0)
        .map(|(severity, count, what, step)| (severity, format!("{count} {what}"), step))
        .chain(deleted)
        .collect()
}

/// A rolling restart causes two or three elections for each partition.
fn elections(Health { cluster, vitals, .. }: &Health) -> Vec<Symptom> {
    let (count, led) = (
        vitals.iter().map(|it| it.elections).sum::<u64>(),
        cluster.nodes.iter().map(|it| it.leaders).sum::<u64>(),
    );
    let step = "look for a node that restarts, is short of CPU or has a bad link";
    Vec::from_iter(
        (count > 5 * (led + 5))
            .then(|| (Warning, format!("{count} in a few minutes, for {led} partitions"), step)),
    )
}

fn clock(it: &Vitals) -> Option<Symptom> {
    if it.clock_skew_ms.unsigned_abs() <= SKEW_WARNING_MS {
        return None;
    }
    let (compared, step) = match it.other_clocks {
        0 => (
            match it.clock_skew_ms > 0 {
                true => "the time that it has counted itself, so its expiry is held back",
                false => "the time that it has counted itself, and stamps records with that time",
            },
            "set the clock if it is wrong; if it is right, make the file `trust-clock` in the \
             node's data directory",
        ),
        1 => (
            "the only other clock that it hears, so its expiry is held back to the earlier one",
            "set whichever clock is wrong, and keep it set with NTP",
        ),
        _ => (
            "the others, so its expiry is held to their time",
            "set the clock, and keep it set with NTP",
        ),
    };
    let skew = describe_skew(it.clock_skew_ms);
    Some((Warning, format!("has a clock that is {skew} {compared}"), step))
}

fn canary(it: &Canary) -> Option<Symptom> {
    Some(match it {
        Canary { is_locked_out: true, .. } => {
            (Warning, "has a canary with no login".to_owned(), GIVE_CANARY_A_LOGIN.as_str())
        }
        Canary { error: Some(error), .. } => (
            Fault,
            format!("fails its canary: {error}"),
            "clients meet the same; see to the other findings, and read the node's log",
        ),
        Canary { bucket_error: Some(error), .. } => (
            Fault,
            format!("can't read its canary back from the bucket: {error}"),
            CHECK_STORE.as_str(),
        ),
        Canary { delay_ms: Some(ms), .. } if *ms > SLOW_CANARY_MS => (
            Warning,
            format!("takes {ms:.0} ms to pass a record on"),
            "look at the syncs, and at the node's CPU",
        ),
        _ => return None,
    })
}

fn disk(it: &Vitals) -> Option<Symptom> {
    let step = MAKE_ROOM.as_str();
    Some(match it.disk_full_in_ms {
        _ if it.damaged_replicas > 0 => (
            Fault,
            format!("has {} damaged replicas", it.damaged_replicas),
            "read its log for the files; if they are not repaired, replace the disk",
        ),
        _ if it.partitions_without_room > 0 => (
            Fault,
            format!(
                "{}refuses the producers of {} partition(s) where no majority has room",
                if it.is_full { "is full, and " } else { "" },
                it.partitions_without_room
            ),
            step,
        ),
        _ if it.is_full => (
            Fault,
            "is full, so its replicas are out of sync and other nodes lead, wherever a majority \
             has room"
                .to_owned(),
            step,
        ),
        Some(ms @ ..FULL_SOON_MS) => {
            (Warning, format!("will be full in {}", format_duration(ms)), step)
        }
        _ if it.disk_headroom_bytes < it.disk_used_bytes / 9 => {
            (Warning, format!("has only {} left", ByteSize(it.disk_headroom_bytes)), step)
        }
        _ => return None,
    })
}

fn syncs(it: &Vitals) -> Option<Symptom> {
    let ms = it.sync_ms.filter(|ms| *ms > SLOW_SYNC_MS)?;
    Some((
        Warning,
        format!("takes {ms:.0} ms to sync"),
        "see what else uses its disk, or give it a faster one",
    ))
}

fn uploads(it: &Vitals) -> Option<Symptom> {
    let waiting = ByteSize(it.upload_pending_bytes);
    Some(match &it.upload_error {
        Some(error) => (Fault, format!("can't upload {waiting}: {error}"), CHECK_STORE.as_str()),
        None if it.upload_overdue_ms > UPLOAD_OVERDUE_MS => (
            Warning,
            format!("is {} late with {waiting}", format_duration(it.upload_overdue_ms as i64)),
            "`esker tier status` shows where; check the bandwidth to the store",
        ),
        None => return None,
    })
}

fn store(it: &Vitals) -> Option<Symptom> {
    let seen = || format!("has had {} of {} requests fail", it.store_errors, it.store_requests);
    (it.store_errors > 2 + it.store_requests / 20)
        .then(|| (Warning, seen(), "check the store's health and its rate limits"))
}

fn rewritten_objects(it: &Vitals) -> Option<Symptom> {
    Some((
        Warning,
        format!(
            "found {} missing from the store, and wrote it again",
            it.rewritten_object.as_ref()?
        ),
        FIND_EXPIRY_RULE.as_str(),
    ))
}

fn reader(it: &Lag) -> Option<Symptom> {
    let (behind, step) =
        (it.oldest_ms.unwrap_or(0), "start or add consumers, or delete it if it is no longer used");
    let (severity, seen, step) = match it.problems.first() {
        _ if it.lost > 0 => (
            Warning,
            format!("has lost {} records to retention", it.lost),
            "raise the topic's retention, and then start it, move it or delete it",
        ),
        _ if it.retention_used >= RETENTION_WARNING => (
            Warning,
            "is about to lose records to retention".to_owned(),
            "raise the topic's retention now, and then start or add consumers",
        ),
        Some(problem) => (
            Warning,
            format!("is held up: {problem}"),
            "`esker queue describe` and `esker queue peek` show more",
        ),
        None if it.dead > 0 => {
            (Warning, format!("has {} dead letter(s)", it.dead), REVIEW_DEAD_LETTERS.as_str())
        }
        None if it.outlook == Outlook::Never && behind > FAR_BEHIND_MS => (
            Warning,
            format!("is {} behind, and is not catching up", format_duration(behind)),
            step,
        ),
        None => return None,
    };
    Some((severity, format!("{} {:?} {seen}", it.kind.as_ref(), it.name), step))
}

#[test]
fn each_problem_is_diagnosed_independently() {
    let symptoms = |spoil: fn(&mut Health)| {
        let node = esker_api_types::operator::Node { id: 1, ..Default::default() };
        let vitals = Vitals {
            node: 1,
            disk_headroom_bytes: 100,
            canary: Some(Canary::default()),
            ..Vitals::default()
        };
        let mut health = Health {
            vitals: vec![vitals],
            lags: vec![Lag::default()],
            has_coordinators: true,
            ..Health::default()
        };
        health.cluster.nodes.push(node);
        spoil(&mut health);
        let symptoms = diagnose(&health).into_iter().filter(|it| it.verdict != Severity::Ok);
        symptoms
            .map(|it| format!("{:?} {}: {}", it.verdict, it.check, it.detail))
            .collect::<Vec<_>>()
            .join("; ")
    };
    assert_eq!(symptoms(|_| {}), "");
    assert_eq!(symptoms(|it| it.vitals.clear()), "Fault nodes: node 1 at  does not answer");
    let uneven_racks = symptoms(|it| {
        let node = it.cluster.nodes.remove(0);
        for rack in ["a", "a", "a", "b", "c"] {
            let rack = Some(rack.to_owned());
            it.cluster.nodes.push(esker_api_types::operator::Node { rack, ..node.clone() });
        }
    });
    assert!(uneven_racks.starts_with("Warning nodes: two of the three racks"), "{uneven_racks}");
    assert_eq!(symptoms(|it| it.cluster.leaderless = 2), "Fault partitions: 2 without a leader");
    assert_eq!(
        symptoms(|it| it.cluster.leaderless_coordinators = vec!["groups-2".to_owned()]),
        "Fault coordinators: 1 without a leader: groups-2"
    );
    assert_eq!(
        symptoms(|it| it.cluster.under_replicated_coordinators = vec!["catalog".to_owned()]),
        "Warning coordinators: 1 short of a voter: catalog"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].elections = 26),
        "Warning elections: 26 in a few minutes, for 0 partitions"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].disk_full_in_ms = Some(7_501_000)),
        "Warning disk: node 1 will be full in 2h 5m"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].is_full = true),
        "Fault disk: node 1 is full, so its replicas are out of sync and other nodes lead, wherever \
         a majority has room"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].partitions_without_room = 2),
        "Fault disk: node 1 refuses the producers of 2 partition(s) where no majority has room"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].sync_ms = Some(250.0)),
        "Warning syncs: node 1 takes 250 ms to sync"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].upload_overdue_ms = 90_000),
        "Warning uploads: node 1 is 1m 30s late with 0 B"
    );
    assert_eq!(
        symptoms(|it| it.vitals[0].store_errors = 3),
        "Warning store: node 1 has had 3 of 0 requests fail"
    );
    assert!(
        symptoms(|it| it.lags = vec![Lag { lost: 1, ..Lag::default() }; 25])
            .ends_with("there are 5 more")
    );
}
