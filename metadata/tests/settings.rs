use esker_metadata::settings::{Alteration, Defaults, Operation, Overrides, TimestampType};
use esker_metadata::topic_name;

fn set(pairs: &[(&str, &str)]) -> Result<Overrides, String> {
    let list: Vec<_> = pairs.iter().map(|(name, to)| Alteration::set(name, Some(to))).collect();
    Overrides::default().altered(&list, Defaults::built_in(true)).map_err(|error| error.message)
}

#[test]
fn what_is_described_can_be_set_and_changes_nothing() {
    let none = Overrides::default();
    let described: Vec<_> =
        none.describe(Defaults::built_in(true)).map(|it| (it.name, it.in_force().value)).collect();
    assert_eq!(
        set(&described).unwrap().resolve(Defaults::built_in(true)),
        none.resolve(Defaults::built_in(true))
    );
    assert_eq!(none.resolve(Defaults::built_in(true)).local_retention_ms, Some(86_400_000));
    assert!(
        none.resolve(Defaults::built_in(true)).remote_storage
            && !none.resolve(Defaults::built_in(false)).remote_storage
    );
}

#[test]
fn values_are_read_as_kafka_reads_them() {
    let overrides = set(&[
        ("retention.ms", " +5000 "),
        ("local.retention.ms", "-2"),
        ("retention.bytes", "77"),
        ("local.retention.bytes", "-1"),
        ("write.caching", "TRUE"),
        ("cleanup.policy", " delete, delete"),
        ("message.timestamp.type", "LogAppendTime"),
    ]);
    let settings = overrides.as_ref().unwrap().resolve(Defaults::built_in(true));
    assert_eq!((settings.retention_ms, settings.local_retention_ms), (Some(5000), Some(5000)));
    assert_eq!((settings.retention_bytes, settings.local_retention_bytes), (Some(77), None));
    assert!(settings.write_caching);
    assert_eq!(settings.timestamp_type, TimestampType::LogAppendTime);
    assert!(overrides.unwrap().iter().any(|pair| pair == ("retention.ms", "5000")));
}

#[test]
fn local_retention_follows_no_limit_that_the_cleanup_policy_ignores() {
    let local_limits = |policy| {
        let overrides = set(&[
            ("cleanup.policy", policy),
            ("retention.ms", "5000"),
            ("retention.bytes", "77"),
            ("local.retention.ms", "-2"),
        ]);
        let settings = overrides.unwrap().resolve(Defaults::built_in(true));
        (settings.local_retention_ms, settings.local_retention_bytes)
    };
    assert_eq!(local_limits("compact"), (None, None));
    assert_eq!(local_limits("compact,delete"), (Some(5000), Some(77)));
}

#[test]
fn a_refusal_says_what_to_do() {
    for (name, value, advice) in [
        ("retention.sm", "1", "Did you mean retention.ms?"),
        ("message.format.version", "3.0", "always in format 2"),
        ("compression.gzip.level", "0", "from 1 to 9, or -1"),
        ("leader.replication.throttled.replicas", "*,0:1", "partition:broker"),
        ("cleanup.policy", "compact,shred", "it may list compact and delete"),
        ("min.cleanable.dirty.ratio", "inf", "a number from 0 to 1"),
        ("fragment.bytes", "65535", "at least 65536"),
        ("fragment.bytes", "1073741825", "at most 1073741824"),
        ("retention.ms", "7d", "whole number"),
        ("write.caching", "yes", "true or false"),
        ("message.timestamp.type", "createtime", "CreateTime or LogAppendTime"),
    ] {
        let message = set(&[(name, value)]).unwrap_err();
        assert!(message.contains(advice), "{message}");
    }
    assert!(set(&[("segment.ms", "1"), ("segment.ms", "2")]).unwrap_err().contains("twice"));
    assert!(set(&[(&"x".repeat(100_000), "1")]).unwrap_err().len() < 300);
    let many = Vec::from_iter((0..9999).map(|partition| format!("{partition}:1"))).join(",");
    let too_long = set(&[("leader.replication.throttled.replicas", &many)]).unwrap_err();
    assert!(too_long.contains("at most 32767 bytes"), "{too_long}");
    let tiered = [Alteration::set("remote.storage.enable", Some("True"))];
    assert!(
        Overrides::default()
            .altered(&tiered, Defaults::built_in(false))
            .unwrap_err()
            .message
            .contains("store")
    );
}

#[test]
fn settings_alter_one_at_a_time() {
    let start = set(&[("segment.ms", "9")]).unwrap();
    let alter = |operation, name, value| {
        start
            .altered(
                &[Alteration { operation, ..Alteration::set(name, value) }],
                Defaults::built_in(true),
            )
            .ok()
    };
    assert_eq!(alter(Operation::Delete, "segment.ms", None), Some(Overrides::default()));
    let throttle = "leader.replication.throttled.replicas";
    assert_eq!(alter(Operation::Delete, throttle, None).as_ref(), Some(&start));
    let both = set(&[("segment.ms", "9"), ("cleanup.policy", "delete")]).ok();
    assert_eq!(alter(Operation::Append, "cleanup.policy", Some("delete")), both);
    assert_eq!(alter(Operation::Subtract, "cleanup.policy", Some("compact")), both);
    assert_eq!(alter(Operation::Append, "cleanup.policy", Some("shred")), None);
    let kept_for_ever = alter(Operation::Subtract, "cleanup.policy", Some("delete")).unwrap();
    assert_eq!(kept_for_ever.resolve(Defaults::built_in(true)).retention_ms, None);
    assert_eq!(alter(Operation::Append, "segment.ms", Some("1")), None);
    assert_eq!(alter(Operation::Set, "segment.ms", None), None);
    assert_eq!(alter(Operation::Delete, "segment.sm", None).as_ref(), Some(&start));
}

#[test]
fn topic_names_follow_kafka() {
    for name in ["a", "A.b_c-9", "...", &"x".repeat(249)] {
        assert_eq!(topic_name::check(name), Ok(()));
    }
    for name in ["", ".", "..", "a/b", "é", "a b", &"x".repeat(250)] {
        assert!(topic_name::check(name).is_err(), "{name}");
    }
}
