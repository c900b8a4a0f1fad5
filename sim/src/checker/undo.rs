//! A topic that is deleted, truncated and compacted by mistake, and must come back whole each time.

use esker_client::Fetched;

pub const TOPIC: &str = "notes";
pub const GROUP: &str = "readers-of-notes";

/// Each record's value is its offset.
#[derive(Clone, Default)]
pub struct Undo {
    pub acknowledged: i64,
    /// Whether the group has had a commit acknowledged.
    pub has_offset: bool,
}

impl Undo {
    /// Returns whether the fetch has a record at each of its offsets.
    pub fn fetched(fetched: &Fetched) -> bool {
        let records = fetched.records().expect("a batch is malformed");
        for (offset, record) in &records {
            let expected = offset.to_string();
            assert_eq!(
                record.value.as_deref(),
                Some(expected.as_bytes()),
                "at {offset} of {TOPIC}"
            );
        }
        records.iter().map(|(offset, _)| *offset).eq(fetched.from..fetched.next)
    }
}
