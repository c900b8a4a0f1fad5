//! The source and target clusters of a mirror.

use std::cell::RefCell;
use std::time::Duration;

use esker_client::{Client, Consumer};

pub const TURN_INTERVAL: Duration = Duration::from_millis(500);

pub struct Mirror {
    pub source: Client,
    pub target: Client,
    /// Idle consumers, which are kept between turns so that their connections are reused.
    pub consumers: RefCell<Vec<Consumer>>,
}
