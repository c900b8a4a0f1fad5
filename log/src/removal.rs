//! Removing logs.
//!
//! A group can come back to a node that it has left, and a member that has missed both moves still
//! counts on what the first replica promised. So the witness stays for as long as the group exists,
//! and the next log there opens with that replica's term, and with its end as a debt.

use std::io;
use std::path::Path;
use std::sync::Arc;

use esker_segment::Damage;

use crate::journal::{Journal, if_kept};
use crate::log::Log;
use crate::witness::Witness;

impl Journal {
    /// Removes the closed logs `names` from `directory`, and the witness of each log, of these or
    /// earlier ones, whose group no longer `exists`. One that fails does not hold up the others.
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
        let witnesses = Witness::directory(self);
        if let Some(mut forgotten) = if_kept(self.disk.list(&witnesses))? {
            forgotten.retain(|name| !exists(name));
            forgotten.iter().try_for_each(|name| self.remove(&witnesses.join(name)))?;
            self.disk.sync_directory(&witnesses)?;
        }
        let directory = self.root.join(directory);
        for name in retired {
            outcome = outcome.and(self.disk.remove_directory(&directory.join(name)));
        }
        outcome.and(self.disk.sync_directory(&directory))
    }

    /// Leaves all that a log has promised with its witness. That may claim too little by itself,
    /// so the log is read.
    fn retire(self: &Arc<Self>, name: &Path) -> io::Result<()> {
        let mut witness = Witness::open(self, name)?;
        let promised = witness.promised.unwrap_or_default();
        if promised.is_retired {
            return witness.retire(promised.term, promised.debt);
        }
        match Log::open(self.clone(), name) {
            Ok(log) => {
                let end = Some(log.end()).filter(|end| end.index > 0).map(Into::into);
                witness.retire(log.vote().unwrap_or_default().term, log.debt().or(end))
            }
            // The next log there is then taken for one that has gone, and asks its peers.
            Err(error) if Damage::within(&error).is_some() => witness.bind(promised.term, None),
            Err(error) => Err(error),
        }
    }
}
