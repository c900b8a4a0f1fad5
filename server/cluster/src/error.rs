//! Why a node can't start, or can't go on.

use std::io;
use std::path::Path;

use esker_types::NodeOption;
use esker_types::NodeOption::DataDirectory;

/// One sentence, with the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NodeError(pub String);

impl NodeError {
    pub fn disk(directory: &Path, error: io::Error) -> NodeError {
        let directory = directory.display();
        NodeError(match error.kind() {
            io::ErrorKind::Unsupported => format!("can't use {directory}: {error}"),
            _ => format!(
                "can't use {directory} ({error}): repair it, or name another with {DataDirectory}"
            ),
        })
    }

    pub fn listen(option: NodeOption, address: &str, error: io::Error) -> NodeError {
        NodeError(match error.kind() {
            io::ErrorKind::AddrInUse => {
                format!(
                    "{address} is in use: stop what listens there, or name another with {option}"
                )
            }
            _ => format!(
                "can't listen on {address} ({error}): give {option} a host:port of this machine"
            ),
        })
    }
}

/// An error and its causes, in one line.
pub fn error_chain(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl From<esker_tiering::Error> for NodeError {
    fn from(error: esker_tiering::Error) -> NodeError {
        NodeError(error.to_string())
    }
}
