//! Finds the aborted transactions that overlap a range of offsets. A transaction is listed in the
//! fragment that holds its marker, which may come long after its records.

use std::ops::Range;
use std::sync::Arc;

use esker_manifest::Root;
use esker_segment::AbortedTransaction;
use esker_types::{Offset, PartitionId};

use super::Reader;
use crate::error::Result;

impl Reader {
    /// The aborted transactions that overlap `offsets`, in the order of their markers. Unless a
    /// transaction crosses the end of a fragment, this reads only the footers that are needed to
    /// read the records anyway.
    pub async fn aborted(
        &self,
        partition: PartitionId,
        root: Arc<Root>,
        offsets: Range<Offset>,
    ) -> Result<Vec<AbortedTransaction>> {
        let objects = self.objects(partition);
        let (mut walk, mut found) = (root.walk(offsets.start), Vec::new());
        while let Some(entry) = objects.next_fragment(&mut walk).await? {
            let fragment = objects.open(entry).await?;
            found.extend(fragment.footer.aborted.iter().filter(|it| it.overlaps(&offsets)));
            if entry.oldest_open_transaction.unwrap_or(entry.next_offset) >= offsets.end {
                break;
            }
        }
        Ok(found)
    }
}
