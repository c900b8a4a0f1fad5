//! The flag that every client command shares.

use anyhow::Result;
use esker_client::Client;

#[derive(clap::Args)]
pub struct Bootstrap {
    /// Any node's Kafka address, or several with commas between
    #[arg(long, global = true, env = "ESKER_BOOTSTRAP", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:9092")]
    bootstrap: String,
}

impl Bootstrap {
    pub async fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.bootstrap).await?)
    }
}
