//! An operator who points `esker restore` at the bucket of a cluster that still runs.

use std::path::Path;
use std::sync::Arc;

use esker_server::RestoreOptions;
use tokio::runtime::Handle;

use super::{RESTORED_NODE, Scenario};
use crate::clock::WallClock;
use crate::rare::Rare;
use crate::timeline::now;
use crate::trace::reach;
use crate::world::machine;

const REFUSAL_MS_MAX: u64 = 30_000;

impl Scenario {
    /// The restore must refuse, though no client is using the cluster, and the cluster must go on.
    pub(super) fn restore_by_mistake(&mut self) {
        let store = self.world.store.connect(RESTORED_NODE);
        let began = now();
        let outcome = self.world.finish("the restore has ended", async move {
            let host = machine(
                RESTORED_NODE,
                Arc::new(WallClock::new(RESTORED_NODE)),
                Arc::default(),
                vec![Handle::current()],
            );
            esker_server::restore(
                Some(store),
                &[],
                Path::new("/data"),
                RestoreOptions::default(),
                &host,
            )
            .await
        });
        let Err(refusal) = outcome else { panic!("a restore has fenced a running cluster") };
        assert!(refusal.to_string().contains("signs of life"), "a restore has failed: {refusal}");
        assert!(now() - began <= REFUSAL_MS_MAX, "a restore took {} ms to refuse", now() - began);
        reach(Rare::RestoreRefused);
        self.flush_logs();
    }
}
