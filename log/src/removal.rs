//! Removing logs.
//!
//! A Raft group can move back to a node that it has left, and a member that has missed both moves
//! still relies on what the first replica acknowledged. So the durable watermark stays for as long
//! as the Raft group exists. The next log of that name opens with the old replica's term, and with
//! the old log's end as its catch-up target.

use std::io;
use std::path::Path;
use std::sync::Arc;

use esker_segment::Damage;

use crate::files::if_exists;
use crate::journal::Journal;
use crate::log::Log;
use crate::watermark::DurableWatermark;

impl Journal {
    /// Removes the closed logs `names` from `directory`. Also removes the durable watermark of
    /// every log, including those removed earlier, whose Raft group no longer `exists`. A failure
    /// on one log does not stop the others.
    pub fn remove_logs(
        self: &Arc<Self>,
        directory: &Path,
        names: &[String],
        exists: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        let (mut retired, mut outcome) = (Vec::new(), Ok(()));
        for name in names {
            match exists(name).then(|| self.retire(&directory.join(name))) {
                Some(Err(error)) => outcome = Err(error),
                _ => retired.push(name),
            }
        }
        let watermarks = DurableWatermark::directory(self);
        if let Some(mut forgotten) = if_exists(self.disk.list(&watermarks))? {
            forgotten.retain(|name| !exists(name));
            forgotten.iter().try_for_each(|name| self.remove(&watermarks.join(name)))?;
            self.disk.sync_directory(&watermarks)?;
        }
        let directory = self.root.join(directory);
        for name in retired {
            outcome = outcome.and(self.disk.remove_directory(&directory.join(name)));
        }
        outcome.and(self.disk.sync_directory(&directory))
    }

    /// Records a log's term and end in its durable watermark. The watermark alone may be too low,
    /// so the log is opened and read.
    fn retire(self: &Arc<Self>, name: &Path) -> io::Result<()> {
        let mut watermark = DurableWatermark::open(self, name)?;
        let durable = watermark.durable.unwrap_or_default();
        if durable.was_removed {
            return watermark.retire(durable.term, durable.catch_up_target);
        }
        match Log::open(self.clone(), name) {
            Ok(log) => {
                let end = Some(log.end()).filter(|end| end.index > 0).map(Into::into);
                watermark.retire(log.vote().unwrap_or_default().term, log.catch_up_target().or(end))
            }
            // The next log of this name then opens as damaged, and its replica asks its peers.
            Err(error) if Damage::within(&error).is_some() => {
                watermark.record_recovery(durable.term, None)
            }
            Err(error) => Err(error),
        }
    }
}
