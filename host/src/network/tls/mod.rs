//! TLS over the operating system's TCP, with certificates that can be replaced while it runs.

mod credentials;
mod handshake;
mod listener;
mod stream;

pub use credentials::{Files, Pem};
pub use handshake::Tls;
pub use listener::TlsListener;
pub use stream::{Stream, subject};
