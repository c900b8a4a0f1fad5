//! How a command secures its connections. Flags override the values in a properties file.
//!
//! No flag takes a secret, because other users can see a command line.

mod flags;
mod jaas;
mod key_store;
mod oauth;
pub mod properties;
mod secrets;
mod settings;

pub use flags::{Flags, SourceFlags};
pub use secrets::{read_secret, secret, secret_from};
pub use settings::{mechanism, security_protocol};
