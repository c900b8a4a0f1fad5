//! The flags that every client command shares.

use anyhow::Result;
use esker_client::Client;

use esker_credentials::Flags;

#[derive(clap::Args)]
pub struct Bootstrap {
    /// Any node's Kafka address, or several with commas between [default: 127.0.0.1:9092]
    #[arg(long, global = true, env = "ESKER_BOOTSTRAP", value_name = "HOST:PORT")]
    bootstrap: Option<String>,
    #[command(flatten)]
    security: Flags,
    #[command(flatten, next_help_heading = None)]
    _rest: Rest,
}

/// Ends the heading of the flags before it.
#[derive(clap::Args)]
struct Rest;

impl Bootstrap {
    pub fn is_given(&self) -> bool {
        self.bootstrap.is_some()
    }

    pub async fn connect(&self) -> Result<Client> {
        let mut settings = self.security.settings()?;
        let address = self.bootstrap.clone().or(settings.bootstrap.take());
        let address = address.as_deref().unwrap_or("127.0.0.1:9092");
        Ok(Client::connect_with(address, settings.credentials()?).await?)
    }
}
