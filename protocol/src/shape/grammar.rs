//! The terms in which the wire layout of a request is described.

#[derive(Clone, Copy)]
pub enum Shape {
    Fixed(usize),
    /// A string or a byte string, whose length is this wide in versions that are not flexible.
    Prefixed(usize),
    Array(&'static Shape),
    /// An array of structures.
    Rows(&'static [Shape]),
    /// Its fields and then, in flexible versions, its tagged fields.
    Struct(&'static [Shape]),
    Optional(&'static Shape),
    /// A field that is present from this version on.
    Since(i16, &'static Shape),
    /// A field that is present up to and including this version.
    Until(i16, &'static Shape),
    /// A tagged field that the decoder knows.
    Tagged(usize, &'static Shape),
}
