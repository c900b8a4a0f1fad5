//! The interfaces to the machine: clock, randomness, disk, network and threads.
//!
//! The rest of the server takes these as arguments and never reaches for the ambient ones, so that
//! a test can run production code on a disk that loses power. Monotonic time is Tokio's, which a
//! test can pause.

mod backoff;
mod blocking;
mod clock;
pub mod disk;
mod long_work;
pub mod network;
mod random;
pub mod rig;
mod threads;

pub use backoff::{Backoff, jitter};
pub use blocking::{IoMutex, hand_over_if, longest_disk_stall, spawn_blocking};
pub use clock::{Clock, SystemClock, Uptime};
pub use long_work::LongWork;
pub use random::Random;
pub use threads::{Threads, on_behalf_of};
