//! State machines for the cluster catalog and consumer groups.
