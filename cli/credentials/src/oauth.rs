//! Gets tokens from an issuer, by OAuth's grant for client credentials.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use esker_access::Secret;
use esker_client::TokenSource;
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;

const REQUEST_TIME_MAX: Duration = Duration::from_secs(10);

pub struct Grant {
    pub url: String,
    pub client_id: String,
    pub client_secret: Secret,
    pub scope: Option<String>,
}

#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    #[serde(default)]
    expires_in: u32,
}

impl Grant {
    /// A token is used for half its life.
    pub fn into_source(self) -> TokenSource {
        let shared = Arc::new((self, Mutex::new(None::<(Secret, Instant)>)));
        Arc::new(move || {
            let shared = shared.clone();
            Box::pin(async move {
                let (grant, mut last) = (&shared.0, shared.1.lock().await);
                let fresh = match last.take().filter(|(_, until)| Instant::now() < *until) {
                    Some(fresh) => fresh,
                    None => {
                        grant.ask().await.map_err(|it| format!("no token was issued: {it:#}"))?
                    }
                };
                Ok(last.insert(fresh).0.clone())
            })
        })
    }

    async fn ask(&self) -> Result<(Secret, Instant)> {
        let scope = self.scope.as_deref().map(|scope| ("scope", scope));
        let form: Vec<_> =
            [("grant_type", "client_credentials")].into_iter().chain(scope).collect();
        let request = reqwest::Client::builder().timeout(REQUEST_TIME_MAX).build()?.post(&self.url);
        let request = request.basic_auth(&self.client_id, Some(self.client_secret.expose()));
        let response: TokenResponse =
            request.form(&form).send().await?.error_for_status()?.json().await?;
        let life = Duration::from_secs(response.expires_in.into());
        Ok((response.access_token.into(), Instant::now() + life / 2))
    }
}
