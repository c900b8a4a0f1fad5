//! Raft groups over local logs, many to a node.
