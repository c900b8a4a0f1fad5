//! Refusing a peer that has no version of the protocol in common with this node.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use esker_types::NodeId;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::message::{Hello, VERSION, VERSION_MIN};

/// A refused peer dials several times a second, and is named in the log only this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// How many peers are named in one interval.
const WARNED_PEERS_MAX: usize = 256;

#[derive(Default)]
pub struct VersionCheck {
    warned_at: Mutex<BTreeMap<NodeId, Instant>>,
}

impl VersionCheck {
    /// The error is of the kind `Unsupported`. It names the peer, and says how to upgrade.
    pub fn check(&self, peer: &Hello) -> io::Result<()> {
        if peer.version >= VERSION_MIN && peer.version_min <= VERSION {
            return Ok(());
        }
        let step = match peer.version {
            1 => "stop every node, and then start them all with the new release",
            _ => "upgrade one release at a time",
        };
        let message = format!(
            "node {} speaks peer versions {} to {}, and this node {VERSION_MIN} to {VERSION}: {step}",
            peer.id.node, peer.version_min, peer.version
        );
        if self.is_due_a_warning(peer.id.node) {
            tracing::warn!("refused a peer: {message}");
        }
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    fn is_due_a_warning(&self, node: NodeId) -> bool {
        let mut warned_at = self.warned_at.lock();
        warned_at.retain(|_, time| time.elapsed() < WARNING_INTERVAL);
        let is_due = !warned_at.contains_key(&node) && warned_at.len() < WARNED_PEERS_MAX;
        if is_due {
            warned_at.insert(node, Instant::now());
        }
        is_due
    }
}
