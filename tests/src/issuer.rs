//! Signs tokens, as an identity provider does.

use std::fs;
use std::process::Command;

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Process;

pub struct Issuer {
    id: String,
    key: EncodingKey,
}

impl Issuer {
    pub async fn new(key_id: &str) -> Issuer {
        let directory = TempDir::new().unwrap();
        for step in
            ["genrsa -out key.pem 2048", "rsa -in key.pem -traditional -outform DER -out key"]
        {
            Process::run(Command::new("openssl").current_dir(&directory).args(step.split(' ')), "")
                .await;
        }
        let key = EncodingKey::from_rsa_der(&fs::read(directory.path().join("key")).unwrap());
        Issuer { id: key_id.to_owned(), key }
    }

    pub fn key_set(&self) -> String {
        let mut key = Jwk::from_encoding_key(&self.key, Algorithm::RS256).unwrap();
        key.common.key_id = Some(self.id.clone());
        json!({"keys": [key]}).to_string()
    }

    /// Valid claims, for the audience `esker`.
    pub fn claims(user: &str, life_seconds: i64) -> Value {
        let now = jsonwebtoken::get_current_timestamp() as i64;
        json!({"sub": user, "aud": "esker", "iss": "tests", "iat": now - 1, "exp": now + life_seconds})
    }

    pub fn sign(&self, claims: &Value) -> String {
        let mut header = Header::new(Algorithm::RS256);
        header.kid = Some(self.id.clone());
        jsonwebtoken::encode(&header, claims, &self.key).unwrap()
    }
}
