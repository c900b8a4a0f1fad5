//! Reads a JKS store. Numbers are big-endian. A text follows its length in 2 bytes, and a blob
//! follows its length in 4. The crate `jks` is not used, because it allocates whatever length a
//! damaged file states.
//!
//! | Part | Fields |
//! |---|---|
//! | File | magic, version 2 and the number of entries, in 4 bytes each; the entries; a checksum |
//! | Entry | its kind in 4 bytes; its alias as a text; a time in 8 bytes; a key or a certificate |
//! | Key, kind 1 | an EncryptedPrivateKeyInfo as a blob; a count in 4 bytes; that many certificates |
//! | Certificate, kind 2 | its type as a text; its DER as a blob |

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::contents::{Contents, KeyEntry, StoreError};

pub const MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
const VERSION: usize = 2;
const KIND_KEY: usize = 1;
const KIND_CERTIFICATE: usize = 2;
const SHA1_BYTES: usize = 20;
/// The format puts these words between the password and the content, in the checksum.
const CHECKSUM_SALT: &[u8] = b"Mighty Aphrodite";

/// As in Java, a store is read unchecked if there is no `password`. Keys are decrypted only if
/// there is a `key_password`.
pub fn read(
    bytes: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Contents, StoreError> {
    let damaged = || StoreError::Unreadable("it is a JKS store, but cut short or damaged".into());
    let (body, checksum) = bytes.split_last_chunk::<SHA1_BYTES>().ok_or_else(damaged)?;
    let mut contents = Reader(body).contents().ok_or_else(damaged)?;
    if password.is_some_and(|password| sha1(&[&utf16(password), CHECKSUM_SALT, body]) != checksum) {
        return Err(StoreError::Password);
    }
    for entry in &mut contents.keys {
        let encrypted = entry.key.take();
        if let (Some(encrypted), Some(password)) = (encrypted, key_password) {
            let encrypted = Reader(&encrypted).encrypted_data().ok_or_else(damaged)?;
            entry.key = Some(decrypt(encrypted, password).ok_or(StoreError::KeyPassword)?);
        }
    }
    Ok(contents)
}

/// The data is a salt, the key under a stream of chained hashes, and a hash of the plain key.
fn decrypt(data: &[u8], password: &str) -> Option<Vec<u8>> {
    let password = utf16(password);
    let (salt, rest) = data.split_first_chunk::<SHA1_BYTES>()?;
    let (encrypted, checksum) = rest.split_last_chunk::<SHA1_BYTES>()?;
    let (mut key, mut mask) = (Vec::new(), salt.to_vec());
    for block in encrypted.chunks(SHA1_BYTES) {
        mask = sha1(&[&password, &mask]);
        key.extend(block.iter().zip(&mask).map(|(byte, mask)| byte ^ mask));
    }
    (sha1(&[&password, &key]) == checksum).then_some(key)
}

fn sha1(parts: &[&[u8]]) -> Vec<u8> {
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &parts.concat()).as_ref().to_vec()
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// Each method returns `None` if the bytes are not what it reads.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// The keys are still encrypted.
    fn contents(&mut self) -> Option<Contents> {
        self.take(MAGIC.len())?;
        self.number(4).filter(|version| *version == VERSION)?;
        let mut contents = Contents::default();
        for _ in 0..self.number(4)? {
            let kind = self.number(4)?;
            let alias = String::from_utf8_lossy(self.with_length(2)?).into_owned();
            let _created_ms = self.take(8)?;
            match kind {
                KIND_KEY => contents.keys.push(self.key_entry(alias)?),
                KIND_CERTIFICATE => contents.trusted.push(self.certificate()?),
                _ => return None,
            }
        }
        self.0.is_empty().then_some(contents)
    }

    fn key_entry(&mut self, alias: String) -> Option<KeyEntry> {
        let key = Some(self.with_length(4)?.to_vec());
        let chain = (0..self.number(4)?).map(|_| self.certificate()).collect::<Option<_>>()?;
        Some(KeyEntry { alias, key, chain })
    }

    fn certificate(&mut self) -> Option<Vec<u8>> {
        let _type = self.with_length(2)?;
        Some(self.with_length(4)?.to_vec())
    }

    /// The second field of an EncryptedPrivateKeyInfo. JKS has only one algorithm.
    fn encrypted_data(&mut self) -> Option<&'a [u8]> {
        let mut fields = Reader(self.der_value()?);
        let _algorithm = fields.der_value()?;
        fields.der_value()
    }

    fn der_value(&mut self) -> Option<&'a [u8]> {
        let _tag = self.take(1)?;
        match self.number(1)? {
            length @ ..=0x7f => self.take(length),
            long_form @ 0x81..=0x84 => self.with_length(long_form - 0x80),
            _ => None,
        }
    }

    fn with_length(&mut self, length_bytes: usize) -> Option<&'a [u8]> {
        let length = self.number(length_bytes)?;
        self.take(length)
    }

    fn number(&mut self, size_bytes: usize) -> Option<usize> {
        Some(self.take(size_bytes)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    fn take(&mut self, size_bytes: usize) -> Option<&'a [u8]> {
        self.0.split_off(..size_bytes)
    }
}
