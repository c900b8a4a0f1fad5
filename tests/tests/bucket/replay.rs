//! `esker replay` reads the bucket with no server.

use esker_tests::Process;
use jiff::Timestamp;

use crate::history::assert_same_lines;
use crate::log::{Log, create_topic};
use crate::store::{Store, assert_fails_saying, connect};

#[tokio::test]
async fn replay_prints_published_records_and_never_writes() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let mut log = Log::create(&client, "events", &[]).await;
    for _ in 0..3 {
        log.publish(64).await;
    }
    assert_eq!(client.truncate("events", 0, 5).await, Ok(5));

    create_topic(&client, "orders", 3, &[]).await;
    let orders = r#"{"partition": 0, "key": "a", "value": "first", "headers": {"source": "web"}}
        {"partition": 2, "key": "b", "value": null}
        {"partition": 2, "value_base64": "/wA="}"#;
    let produce = ["produce", "orders", "--json", "--compression", "zstd", "--bootstrap"];
    Process::run(node.command(&produce).arg(node.bootstrap()), orders).await;
    let consumed = node.run(&["consume", "orders", "--json", "--partition", "2"]).await;
    node.run(&["tier", "flush"]).await;
    log.write(8).await;
    log.await_tail(&store).await;
    node.kill();

    let reader = store.with_own_proxy().await;
    let time_of = |offset: usize| {
        Timestamp::from_millisecond(log.entries[offset].timestamp_ms).unwrap().to_string()
    };
    for (flags, offsets) in [
        (&[][..], 5..200),
        (&["--from", "0", "--until", "1000"], 5..200),
        (&["--from", "50", "--until", "130"], 50..130),
        (&["--from", &time_of(70), "--until", &time_of(150)], 70..150),
        (&["--from", "latest"], 0..0),
    ] {
        eprintln!("replay events {flags:?}");
        let printed = reader.replay(&[&["events"], flags].concat()).await;
        assert_same_lines(&printed, &log.lines(offsets));
    }
    assert_eq!(consumed.lines().count(), 2, "{consumed}");
    assert_eq!(reader.replay(&["orders", "--json", "--partition", "2"]).await, consumed);
    assert_eq!(reader.replay(&["orders", "--json"]).await.lines().count(), 3);

    let mut unknown = Process::spawn(reader.command("replay").arg("absent"));
    assert_fails_saying(&mut unknown, "absent").await;
    reader.assert_only_methods(&["GET"]);
}
