//! The versioned tree of a partition's fragments.
