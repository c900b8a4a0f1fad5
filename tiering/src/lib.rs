//! Fragments in an object store: upload, remote reads and sweeping.
