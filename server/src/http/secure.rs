//! Lets axum serve over TLS.

use std::io;
use std::time::Duration;

use esker_host::network::tls::{Stream, TlsListener};
use tokio::time::sleep;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Secure(pub TlsListener);

impl axum::serve::Listener for Secure {
    type Io = Stream;
    type Addr = ();

    async fn accept(&mut self) -> (Stream, ()) {
        loop {
            match self.0.next().await {
                Ok(stream) => return (stream, ()),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}
