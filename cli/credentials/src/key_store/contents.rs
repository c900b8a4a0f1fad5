//! What a store of either format holds. Certificates are in DER, and keys in PKCS #8.

#[derive(Default)]
pub struct Contents {
    pub trusted: Vec<Vec<u8>>,
    pub keys: Vec<KeyEntry>,
}

pub struct KeyEntry {
    pub alias: String,
    /// `None` if the key was left encrypted.
    pub key: Option<Vec<u8>>,
    /// The key's own certificate comes first.
    pub chain: Vec<Vec<u8>>,
}

pub enum StoreError {
    /// The store's checksum, which depends on its password, does not match.
    Password,
    KeyPassword,
    Unreadable(String),
}
