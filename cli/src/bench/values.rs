//! The records that `esker bench` writes.

use bytes::Bytes;
use esker_segment::batch::{Builder, Compression};

const KINDS: [&str; 4] = ["page_view", "add_to_cart", "search", "checkout"];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Values {
    /// Bytes that no codec can shrink
    Random,
    /// Events that shrink about as much as an application's do
    Json,
}

impl Values {
    /// A batch of `records` values that each have `size_bytes`.
    pub fn batch(self, records: u64, size_bytes: usize, compression: Compression) -> Bytes {
        let mut batch = Builder::new().compression(compression);
        let now_ms = jiff::Timestamp::now().as_millisecond();
        for _ in 0..records {
            let value = match self {
                Values::Random => Vec::from_iter((0..size_bytes).map(|_| fastrand::u8(..))),
                Values::Json => events(size_bytes, now_ms),
            };
            batch.push(now_ms, None, Some(&value), &[]);
        }
        batch.finish()
    }
}

/// A JSON array of as many events as fit, padded with spaces.
fn events(size_bytes: usize, now_ms: i64) -> Vec<u8> {
    let mut events = Vec::new();
    let mut used_bytes = 1;
    loop {
        let event = serde_json::json!({
            "id": format!("{:016x}", fastrand::u64(..)),
            "kind": fastrand::choice(KINDS),
            "time_ms": now_ms - fastrand::i64(0..60_000),
            "user": format!("user-{}", fastrand::u32(..100_000)),
            "page": format!("/catalog/items/{}", fastrand::u32(..10_000)),
            "price_cents": fastrand::u32(..20_000),
            "country": "DE",
        });
        let event = event.to_string();
        used_bytes += event.len() + 1;
        if used_bytes > size_bytes {
            let mut array = format!("[{}]", events.join(",")).into_bytes();
            array.resize(size_bytes, b' ');
            return array;
        }
        events.push(event);
    }
}

#[test]
fn json_values_have_the_size_that_is_asked_for() {
    for (size_bytes, count) in [(2, 0), (190, 1), (400, 2)] {
        let value = events(size_bytes, 1_800_000_000_000);
        let parsed: Vec<serde_json::Value> = serde_json::from_slice(&value).unwrap();
        assert_eq!((value.len(), parsed.len()), (size_bytes, count));
    }
}
