//! The mechanisms, and the one message each of PLAIN (RFC 4616) and OAUTHBEARER (RFC 7628).
//!
//! A client may give an authorization identity, which must be its own user name.

use strum::{Display, EnumString, VariantArray};

use crate::Secret;
use crate::gs2::split_header;
use crate::scram::Hash;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(ascii_case_insensitive)]
pub enum Mechanism {
    #[strum(serialize = "SCRAM-SHA-512")]
    ScramSha512,
    #[strum(serialize = "SCRAM-SHA-256")]
    ScramSha256,
    #[strum(serialize = "PLAIN")]
    Plain,
    #[strum(serialize = "OAUTHBEARER")]
    OauthBearer,
}

impl Mechanism {
    pub const ALL: &[Mechanism] = Mechanism::VARIANTS;

    pub fn hash(self) -> Option<Hash> {
        Hash::ALL.into_iter().find(|hash| Mechanism::from(*hash) == self)
    }
}

impl From<Hash> for Mechanism {
    fn from(hash: Hash) -> Mechanism {
        match hash {
            Hash::Sha256 => Mechanism::ScramSha256,
            Hash::Sha512 => Mechanism::ScramSha512,
        }
    }
}

pub fn write_plain(user: &str, password: &Secret) -> String {
    format!("\0{user}\0{}", password.expose())
}

/// The user and the password.
pub fn read_plain(message: &[u8]) -> Option<(&str, Secret)> {
    let parts: Vec<_> = str::from_utf8(message).ok()?.splitn(4, '\0').collect();
    let [acting_as, user, password] = parts.try_into().ok()?;
    (acting_as.is_empty() || acting_as == user).then(|| (user, password.into()))
}

pub fn write_bearer(token: &Secret) -> String {
    format!("n,,\x01auth=Bearer {}\x01\x01", token.expose())
}

/// The client's authorization identity, if it gave one, and its token.
pub fn read_bearer(message: &[u8]) -> Option<(Option<String>, Secret)> {
    let (acting_as, pairs) = split_header(str::from_utf8(message).ok()?)?;
    let auth = pairs.split('\x01').find_map(|pair| pair.strip_prefix("auth="))?;
    let (scheme, token) = auth.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| (acting_as, token.trim().into()))
}
