//! SCRAM (RFC 5802), both sides. As in Kafka, names and passwords are UTF-8 and are not normalised.

use std::fmt;
use std::num::NonZero;
use std::ops::RangeInclusive;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use strum::FromRepr;

use crate::{Secret, gs2, random_word};

/// Kafka's bounds. The first is the default.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16_384;

/// The numbers are those of Kafka's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, FromRepr)]
#[repr(i8)]
pub enum Hash {
    Sha256 = 1,
    Sha512 = 2,
}

impl Hash {
    pub const ALL: [Hash; 2] = [Hash::Sha256, Hash::Sha512];

    pub fn size_bytes(self) -> usize {
        self.hmac().digest_algorithm().output_len()
    }

    /// Derives the salted password with PBKDF2. This is the slow step of a login.
    pub fn salt(self, password: &Secret, salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Hash::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Hash::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let iterations = NonZero::new(iterations).unwrap_or(NonZero::<u32>::MIN);
        let mut salted = vec![0; self.size_bytes()];
        pbkdf2::derive(algorithm, iterations, salt, password.expose().as_bytes(), &mut salted);
        salted
    }

    pub fn sign(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.hmac(), key), message).as_ref().to_vec()
    }

    fn digest(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.hmac().digest_algorithm(), bytes).as_ref().to_vec()
    }

    fn hmac(self) -> hmac::Algorithm {
        match self {
            Hash::Sha256 => hmac::HMAC_SHA256,
            Hash::Sha512 => hmac::HMAC_SHA512,
        }
    }
}

/// All that is kept of a password. It is not enough to log in with.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub hash: Hash,
    pub iterations: u32,
    salt: Bytes,
    stored_key: Bytes,
    server_key: Bytes,
}

impl Credential {
    pub fn new(hash: Hash, password: &Secret) -> Credential {
        let (salt, iterations) = (random_word().into_bytes(), *ITERATIONS.start());
        Credential::of_salted(hash, &hash.salt(password, &salt, iterations), &salt, iterations)
    }

    pub fn of_salted(hash: Hash, salted: &[u8], salt: &[u8], iterations: u32) -> Credential {
        Credential {
            hash,
            iterations,
            salt: Bytes::copy_from_slice(salt),
            stored_key: hash.digest(&hash.sign(salted, b"Client Key")).into(),
            server_key: hash.sign(salted, b"Server Key").into(),
        }
    }

    /// Whether this is the credential of `password`. The check is as slow as a client's side of an
    /// exchange.
    pub fn is_of(&self, password: &Secret) -> bool {
        let salted = self.hash.salt(password, &self.salt, self.iterations);
        self.is_client_key(&self.hash.sign(&salted, b"Client Key"))
    }

    /// A fast digest of this credential and a password, for recognising a pair that was already
    /// verified.
    pub fn fingerprint(&self, key: &str, password: &Secret) -> Vec<u8> {
        Hash::Sha256
            .sign(key.as_bytes(), &[&self.stored_key, password.expose().as_bytes()].concat())
    }

    fn is_client_key(&self, key: &[u8]) -> bool {
        verify_slices_are_equal(&self.hash.digest(key), &self.stored_key).is_ok()
    }

    /// Turns the client's key into its proof, and the proof into the key.
    fn mask(&self, transcript: &str, bytes: &[u8]) -> Vec<u8> {
        let signature = self.hash.sign(&self.stored_key, transcript.as_bytes());
        signature.iter().zip(bytes).map(|(a, b)| a ^ b).collect()
    }

    fn last_message(&self, transcript: &str) -> String {
        let signature = self.hash.sign(&self.server_key, transcript.as_bytes());
        format!("v={}", BASE64_STANDARD.encode(signature))
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?} with {} iterations", self.hash, self.iterations)
    }
}

/// The values of a message's first fields, which must have these names.
fn fields<'a, const N: usize>(message: &'a str, names: [&str; N]) -> Option<[&'a str; N]> {
    let values = message.split(',').zip(names).map(|(field, name)| field.strip_prefix(name));
    values.collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// The server's side, between the client's two messages.
pub struct ServerExchange {
    pub user: String,
    credential: Credential,
    header: String,
    nonce: String,
    transcript: String,
}

impl ServerExchange {
    /// Reads the client's first message, and gives the answer. `nonce` must be fresh.
    pub fn new(
        first: &[u8],
        nonce: &str,
        credential_of: impl FnOnce(&str) -> Credential,
    ) -> Option<(ServerExchange, String)> {
        let first = str::from_utf8(first).ok()?;
        let (acting_as, bare) = gs2::split_header(first)?;
        let [user, client_nonce] = fields(bare, ["n=", "r="])?;
        let user = gs2::unescape(user);
        if acting_as.is_some_and(|other| other != user) {
            return None;
        }
        let (credential, nonce) = (credential_of(&user), format!("{client_nonce}{nonce}"));
        let salt = BASE64_STANDARD.encode(&credential.salt);
        let answer = format!("r={nonce},s={salt},i={}", credential.iterations);
        let header = BASE64_STANDARD.encode(&first[..first.len() - bare.len()]);
        let transcript = format!("{bare},{answer}");
        Some((ServerExchange { user, credential, header, nonce, transcript }, answer))
    }

    pub fn credential(&self) -> &Credential {
        &self.credential
    }

    /// The server's last message, if the client's proves that it knows the password.
    pub fn verify(&self, last: &[u8]) -> Option<String> {
        let (unproven, proof) = str::from_utf8(last).ok()?.rsplit_once(",p=")?;
        let [header, nonce] = fields(unproven, ["c=", "r="])?;
        let transcript = format!("{},{unproven}", self.transcript);
        let key = self.credential.mask(&transcript, &BASE64_STANDARD.decode(proof).ok()?);
        // librdkafka before 2.6.1 repeats its own nonce in front, which Kafka accepts.
        let is_this_exchange = header == self.header && nonce.ends_with(&self.nonce);
        (self.credential.is_client_key(&key) && is_this_exchange)
            .then(|| self.credential.last_message(&transcript))
    }
}

/// The client's side.
pub struct ClientExchange {
    hash: Hash,
    nonce: String,
    bare: String,
}

impl ClientExchange {
    /// Starts an exchange, and returns the client's first message. `nonce` must be fresh.
    pub fn new(hash: Hash, user: &str, nonce: String) -> (ClientExchange, String) {
        let bare = format!("n={},r={nonce}", gs2::escape(user));
        let first = format!("n,,{bare}");
        (ClientExchange { hash, nonce, bare }, first)
    }

    /// The last message, and the answer that only a server with the credential can give.
    pub fn prove(&self, challenge: &[u8], password: &Secret) -> Option<(String, String)> {
        let challenge = str::from_utf8(challenge).ok()?;
        let [nonce, salt, iterations] = fields(challenge, ["r=", "s=", "i="])?;
        let iterations = iterations.parse().ok().filter(|count| ITERATIONS.contains(count))?;
        let salt = BASE64_STANDARD.decode(salt).ok().filter(|_| nonce.starts_with(&self.nonce))?;
        let salted = self.hash.salt(password, &salt, iterations);
        let credential = Credential::of_salted(self.hash, &salted, &salt, iterations);
        let unproven = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{unproven}", self.bare);
        let proof = credential.mask(&transcript, &self.hash.sign(&salted, b"Client Key"));
        let last = format!("{unproven},p={}", BASE64_STANDARD.encode(proof));
        Some((last, credential.last_message(&transcript)))
    }
}
