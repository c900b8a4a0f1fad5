//! Signed JSON Web Tokens, checked against their issuer's public keys.

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{NAME_BYTES_MAX, Secret};

/// The issuer's clock may be this far ahead.
const SKEW_MS: i64 = 30_000;
const KEYS_MAX: usize = 64;

/// What a token must say.
#[derive(Clone, Debug)]
pub struct Expected {
    pub audience: String,
    pub issuer: Option<String>,
    /// The claim that names the user.
    pub user_claim: String,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Bearer {
    pub user: String,
    pub expires_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum TokenError {
    #[strum(to_string = "it is not a signed JSON Web Token")]
    Unsigned,
    #[strum(to_string = "none of the issuer's keys has signed it")]
    UnknownKey,
    #[strum(to_string = "it is for another audience")]
    Audience,
    #[strum(to_string = "it is from another issuer")]
    Issuer,
    #[strum(to_string = "it has expired")]
    Expired,
    #[strum(to_string = "it is not valid yet")]
    Early,
    #[strum(to_string = "it lacks its user, audience, issuer or expiry")]
    Incomplete,
}

/// An issuer's public keys, each with its key id if it has one.
#[derive(Default)]
pub struct Keys(Vec<(Option<String>, DecodingKey)>);

impl Keys {
    /// Reads a JSON Web Key Set. Keys that are shared secrets, or are not for signing, are left out.
    pub fn parse(json: &[u8]) -> Result<Keys, String> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<Value>,
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        // The parser's own message could quote the file, which may be the wrong one.
        let set: Set = serde_json::from_slice(json).map_err(|error| {
            format!("line {} is not that of a JSON Web Key Set, in plain UTF-8", error.line())
        })?;
        let keys = set.keys.into_iter().filter_map(|key| {
            let jwk: Jwk = serde_json::from_value(key).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            let signs = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
            (signs && key.family() != AlgorithmFamily::Hmac).then_some((jwk.common.key_id, key))
        });
        let keys: Vec<_> = keys.take(KEYS_MAX).collect();
        match keys.is_empty() {
            true => Err("it has no public key for RSA, ECDSA or EdDSA signatures".to_owned()),
            false => Ok(Keys(keys)),
        }
    }

    pub fn verify(
        &self,
        token: &Secret,
        expected: &Expected,
        now_ms: i64,
    ) -> Result<Bearer, TokenError> {
        let claims = self.claims(token.expose(), expected)?;
        let time_ms = |name| Some((claims.get(name)?.as_f64()? * 1000.0) as i64);
        let user = claims.get(&expected.user_claim).and_then(Value::as_str);
        let user = user.filter(|user| (1..=NAME_BYTES_MAX).contains(&user.len()));
        match user.zip(time_ms("exp")).ok_or(TokenError::Incomplete)? {
            (_, expires_ms) if expires_ms <= now_ms => Err(TokenError::Expired),
            _ if time_ms("nbf") > Some(now_ms + SKEW_MS) => Err(TokenError::Early),
            (user, expires_ms) => Ok(Bearer { user: user.to_owned(), expires_ms }),
        }
    }

    fn claims(&self, token: &str, expected: &Expected) -> Result<Map<String, Value>, TokenError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| TokenError::Unsigned)?;
        let mut validation = Validation::new(header.alg);
        // The library would read the system's clock.
        validation.validate_exp = false;
        validation.set_audience(&[&expected.audience]);
        validation.set_required_spec_claims(&["aud"]);
        if let Some(issuer) = &expected.issuer {
            validation.set_issuer(&[issuer]);
            validation.required_spec_claims.insert("iss".to_owned());
        }
        let named = self.0.iter().filter(|(id, _)| header.kid.is_none() || *id == header.kid);
        for (_, key) in named.filter(|(_, key)| key.family() == header.alg.family()) {
            match jsonwebtoken::decode(token, key, &validation).map_err(|it| it.into_kind()) {
                Ok(data) => return Ok(data.claims),
                Err(ErrorKind::InvalidAudience) => return Err(TokenError::Audience),
                Err(ErrorKind::InvalidIssuer) => return Err(TokenError::Issuer),
                Err(ErrorKind::MissingRequiredClaim(_)) => return Err(TokenError::Incomplete),
                Err(_) => {}
            }
        }
        Err(TokenError::UnknownKey)
    }
}
