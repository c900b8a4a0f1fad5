//! Look-up by offset and by time, with the reading of index nodes left to the caller.

use std::sync::Arc;

use esker_types::Offset;

use crate::Entry;

/// Yields entries in order of offset. An index node is passed over whole, unless the caller reads
/// it and calls [`Walk::descend`] before asking for more. It holds one index node for each level at
/// most.
#[derive(Clone, Debug)]
pub struct Walk {
    /// From the root down: a list of entries, and the next of them to consider.
    path: Vec<(Arc<[Entry]>, usize)>,
    floor: Offset,
    timestamp_ms: i64,
}

impl Walk {
    pub(crate) fn new(entries: Arc<[Entry]>, floor: Offset, timestamp_ms: i64) -> Walk {
        let mut walk = Walk { path: Vec::new(), floor, timestamp_ms };
        walk.descend(entries);
        walk
    }

    /// Goes on among the children of the index node that was just yielded.
    pub fn descend(&mut self, children: Arc<[Entry]>) {
        let first = children.partition_point(|child| child.next_offset <= self.floor);
        self.path.push((children, first));
    }
}

impl Iterator for Walk {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        loop {
            let (entries, index) = self.path.last_mut()?;
            let Some(&entry) = entries.get(*index) else {
                self.path.pop();
                continue;
            };
            *index += 1;
            if entry.largest_timestamp_ms >= self.timestamp_ms {
                return Some(entry);
            }
        }
    }
}
