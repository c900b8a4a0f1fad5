//! ACLs and quotas.

use std::time::Duration;

use esker_access::Operation::*;
use esker_access::quota::{Entity, Flow, Meter, Scope};
use esker_access::*;
use fastrand::Rng;

const OPERATIONS: [Operation; 6] = [All, Read, Write, Describe, DescribeConfigs, AlterConfigs];

fn actor(user: &str, address: &str) -> Actor {
    Actor { principal: principal_of(user), address: address.parse().unwrap() }
}

fn name(rng: &mut Rng) -> String {
    (0..rng.usize(1..5)).map(|_| rng.choice(['a', 'b', 'é', 'è', '*']).unwrap()).collect()
}

fn binding(rng: &mut Rng) -> Binding {
    Binding {
        principal: principal_of(rng.choice(["ann", "bob", "*"]).unwrap()),
        pattern: Pattern {
            resource_type: rng.choice([ResourceType::Topic, ResourceType::Group]).unwrap(),
            pattern_type: rng.choice([PatternType::Literal, PatternType::Prefixed]).unwrap(),
            name: name(rng),
        },
        entry: Entry {
            host: rng.choice(["*", "*", "10.0.0.1", "10.0.0.0/8", "11.0.0.0/8"]).unwrap().into(),
            operation: rng.choice(OPERATIONS).unwrap(),
            permission: if rng.u8(..5) == 0 { Permission::Deny } else { Permission::Allow },
        },
    }
}

/// Kafka's rule, read off a plain list, for ann at 10.0.0.1.
fn allows(all: &[Binding], operation: Operation, topic: &str) -> bool {
    let has = |permission, operations: &[Operation]| {
        all.iter().any(|Binding { principal, pattern, entry }| {
            let fits = match pattern.pattern_type {
                PatternType::Literal => pattern.name == topic || pattern.name == "*",
                PatternType::Prefixed => topic.starts_with(&pattern.name),
            };
            fits && pattern.resource_type == ResourceType::Topic
                && principal != "User:bob"
                && entry.host != "11.0.0.0/8"
                && entry.permission == permission
                && operations.contains(&entry.operation)
        })
    };
    let enough = match operation {
        Describe => vec![All, Describe, Read, Write],
        DescribeConfigs => vec![All, DescribeConfigs, AlterConfigs],
        other => vec![All, other],
    };
    has(Permission::Allow, &enough) && !has(Permission::Deny, &[All, operation])
}

#[test]
fn the_index_decides_as_a_plain_list_does() {
    let (ann, mut outcomes) = (actor("ann", "10.0.0.1"), [0; 2]);
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let mut all: Vec<_> = (0..rng.usize(1..150)).map(|_| binding(rng)).collect();
        let access = Access::default().changed(&Change::AddAcls(all.clone()), 0).unwrap();
        let gone = all.split_off(rng.usize(..all.len()));
        all.retain(|binding| !gone.contains(binding));
        let acls = access.changed(&Change::RemoveAcls(gone), 1).unwrap().acls;
        assert_eq!(*acls, Acls::from(all.clone()), "seed {seed}");
        for _ in 0..50 {
            let (operation, topic) = (rng.choice(OPERATIONS).unwrap(), name(rng));
            let expected = allows(&all, operation, &topic);
            assert_eq!(acls.allows(&ann, operation, ResourceType::Topic, &topic), expected);
            assert!(!expected || acls.allows_some(&ann, operation, ResourceType::Topic));
            outcomes[usize::from(expected)] += 1;
        }
    }
    assert!(outcomes.iter().all(|count| *count > 1000), "{outcomes:?}");
}

#[test]
fn a_role_over_a_prefix_keeps_a_team_to_its_own() {
    let (ann, kind) = (actor("ann", "::1"), ResourceType::Topic);
    for (role, expected) in [
        (Role::Publisher, &[Write, Describe][..]),
        (Role::Subscriber, &[Read, Describe]),
        (Role::Viewer, &[Describe, DescribeConfigs]),
        (Role::Editor, &[Read, Write, Create, Alter, Describe, DescribeConfigs, AlterConfigs]),
        (Role::Admin, kind.operations()),
    ] {
        let acls = Acls::from(role.bindings(&ann.principal, PatternType::Prefixed, "shop."));
        let allowed = |kind: ResourceType, name| {
            let all = kind.operations().iter().copied();
            all.filter(|it| acls.allows(&ann, *it, kind, name)).collect::<Vec<_>>()
        };
        assert_eq!(allowed(kind, "shop.orders"), expected, "{role}");
        assert_eq!(allowed(kind, "shop"), []);
        assert_eq!(allowed(ResourceType::Cluster, CLUSTER), []);
    }
}

#[test]
fn the_most_specific_quota_applies() {
    let scopes = |name: &str| [Scope::Named(name.into()), Scope::Default, Scope::Unnamed];
    let entities = scopes("ann")
        .into_iter()
        .flat_map(|user| scopes("app").map(|client_id| Entity { user: user.clone(), client_id }));
    let entities: Vec<_> = entities.take(8).collect();
    let all = entities.iter().zip(0..).map(|(it, rate)| (it.clone(), Flow::Fetch, Some(rate)));
    let mut access = Access::default().changed(&Change::Quotas(all.collect()), 0).unwrap();
    for (entity, rate) in entities.into_iter().zip(0..) {
        let found = access.quotas.find(Flow::Fetch, "ann", "app").unwrap();
        assert_eq!(found.bytes_per_second, rate);
        assert_eq!((found.user.is_some(), found.client_id.is_some()), (rate < 6, rate % 3 < 2));
        assert_eq!(access.quotas.find(Flow::Produce, "ann", "app"), None);
        access = access.changed(&Change::Quotas(vec![(entity, Flow::Fetch, None)]), 0).unwrap();
    }
    assert!(access.is_empty());
}

#[test]
fn a_client_that_obeys_throttling_gets_its_rate_plus_one_burst() {
    let (mut meter, mut now, mut taken) = (Meter::default(), Duration::ZERO, 0);
    let mut rng = Rng::with_seed(1);
    while taken < 101_000 {
        let size_bytes = rng.usize(1..3000).min(101_000 - taken);
        now += meter.charge(now, size_bytes, 1000);
        taken += size_bytes;
    }
    assert_eq!(now.as_secs_f64().round(), 100.0);
    assert_eq!(meter.charge(now, 100 << 20, 1000), Duration::from_secs(600));
    assert_eq!(meter.charge(now, 1, 2000), Duration::ZERO);
}
