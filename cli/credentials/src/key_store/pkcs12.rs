//! Reads a PKCS12 store. `keytool` and OpenSSL give its keys the password of the store.

use p12_keystore::error::Error;
use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};

use super::contents::{Contents, KeyEntry, StoreError};

pub fn read(bytes: &[u8], password: &str) -> Result<Contents, StoreError> {
    let store = KeyStore::from_pkcs12(bytes, password, Pkcs12ImportPolicy::Strict);
    let mut contents = Contents::default();
    for (alias, entry) in store.map_err(explain)?.entries() {
        match entry {
            KeyStoreEntry::Certificate(certificate) => {
                contents.trusted.push(certificate.as_der().to_vec())
            }
            KeyStoreEntry::PrivateKeyChain(entry) => contents.keys.push(KeyEntry {
                alias: alias.clone(),
                key: Some(entry.key().as_der().to_vec()),
                chain: entry.certs().iter().map(|it| it.as_der().to_vec()).collect(),
            }),
            KeyStoreEntry::Secret(_) => {}
        }
    }
    Ok(contents)
}

fn explain(error: Error) -> StoreError {
    match error {
        Error::MacError(_) => StoreError::Password,
        Error::Pkcs5Error(_) | Error::UnpadError => StoreError::Unreadable(
            "the store's password does not decrypt its entries: give the store and its key the same \
             password"
                .to_owned(),
        ),
        error => StoreError::Unreadable(format!("it can't be read as a PKCS12 store: {error}")),
    }
}
