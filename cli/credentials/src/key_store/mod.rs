//! Java's trust stores and key stores, converted to PEM in memory.
//!
//! As in Java, a file's content decides whether it is read as JKS or as PKCS12.

mod contents;
mod jks;
mod pkcs12;

use std::fs;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use esker_host::network::tls::Pem;

use contents::{Contents, StoreError};

const JCEKS_MAGIC: [u8; 4] = [0xce; 4];
const DER_SEQUENCE: u8 = 0x30;

pub struct StoreFile<'a> {
    /// `truststore` or `keystore`, as in the names of its properties.
    pub kind: &'static str,
    pub path: &'a str,
    pub password: Option<&'a str>,
}

impl StoreFile<'_> {
    /// As in Java, the certificate of a private key is trusted too.
    pub fn authorities(&self) -> Result<Pem> {
        let Contents { mut trusted, keys } = self.read(None).with_context(|| self.name())?;
        trusted.extend(keys.into_iter().filter_map(|entry| entry.chain.into_iter().next()));
        ensure!(
            !trusted.is_empty(),
            "{}: it has no trusted certificate: add one with `keytool -importcert`",
            self.name()
        );
        Ok(self.pem("CERTIFICATE", &trusted))
    }

    /// The certificate chain and the key. The key's password defaults to the store's.
    pub fn identity(&self, key_password: Option<&str>) -> Result<[Pem; 2]> {
        let name = self.name();
        let key_password = key_password.or(self.password).unwrap_or_default();
        let keys = self.read(Some(key_password)).with_context(|| self.name())?.keys;
        let aliases: Vec<_> = keys.iter().map(|entry| entry.alias.as_str()).collect();
        match keys.as_slice() {
            [] => bail!("{name}: it has no private key with a certificate"),
            [entry] => Ok([
                self.pem("CERTIFICATE", &entry.chain),
                self.pem("PRIVATE KEY", entry.key.as_slice()),
            ]),
            _ => bail!(
                "{name}: it has several private keys, {aliases:?}: copy one to a store of its own \
                 with `keytool -importkeystore -srcalias`"
            ),
        }
    }

    fn read(&self, key_password: Option<&str>) -> Result<Contents> {
        let (bytes, kind) = (fs::read(self.path)?, self.kind);
        let contents = if bytes.starts_with(&jks::MAGIC) {
            jks::read(&bytes, self.password, key_password)
        } else if bytes.first() == Some(&DER_SEQUENCE) {
            pkcs12::read(&bytes, self.password.unwrap_or_default())
        } else if bytes.starts_with(&JCEKS_MAGIC) {
            bail!("it is a JCEKS store: convert it to PKCS12 with `keytool -importkeystore`")
        } else {
            bail!("it is neither a JKS nor a PKCS12 store: if it is PEM, set ssl.{kind}.type=PEM")
        };
        contents.map_err(|error| match error {
            StoreError::Password if self.password.is_none() => {
                anyhow!("ssl.{kind}.password is missing")
            }
            StoreError::Password => anyhow!("ssl.{kind}.password is wrong, or the file is damaged"),
            StoreError::KeyPassword => anyhow!("ssl.key.password is missing or wrong"),
            StoreError::Unreadable(cause) => anyhow!(cause),
        })
    }

    fn name(&self) -> String {
        format!("ssl.{}.location {}", self.kind, self.path)
    }

    fn pem(&self, label: &str, sections: &[Vec<u8>]) -> Pem {
        let sections = sections.iter().map(|der| {
            let encoded = BASE64_STANDARD.encode(der);
            format!("-----BEGIN {label}-----\n{encoded}\n-----END {label}-----\n")
        });
        Pem::Inline { name: self.name(), text: sections.collect() }
    }
}
