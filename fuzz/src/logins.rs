//! Frames on a listener with SASL, and messages for each of the mechanisms' parsers.

use std::sync::LazyLock;

use esker_access::sasl::{self, Mechanism};
use esker_access::scram::{ClientExchange, Credential, Hash, ServerExchange};
use esker_access::token::{Expected, Keys};
use esker_protocol::message;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use crate::encode::{frames, text};
use crate::{forge, node};

const KEYS: &str =
    r#"{"keys":[{"kty":"OKP","crv":"Ed25519","x":"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE"}]}"#;
/// Its header is `{"alg":"EdDSA"}`.
const TOKEN: &str = "eyJhbGciOiJFZERTQSJ9.e30.AAAA";

static ISSUER: LazyLock<Keys> =
    LazyLock::new(|| Keys::parse(KEYS.as_bytes()).expect("it is sound"));

pub fn run(input: &[u8]) -> bool {
    let parts = forge::parts(input);
    let credential = |_: &str| Credential::of_salted(Hash::Sha256, b"unknown", b"salt", 4096);
    for pair in parts.windows(2) {
        let challenge = ServerExchange::new(&pair[0], "nonce", credential);
        assert!(
            challenge.is_none_or(|(it, _)| it.verify(&pair[1]).is_none()),
            "a guess has passed"
        );
    }
    let expected = Expected { audience: "a".into(), issuer: None, user_claim: "sub".into() };
    for (_, token) in parts.iter().filter_map(|part| sasl::read_bearer(part)) {
        assert!(ISSUER.verify(&token, &expected, 0).is_err(), "a forgery has passed");
    }
    Keys::parse(input).ok();
    node::with(async |node| !node.exchange(node::SASL, &parts).await.is_empty())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for &mechanism in Mechanism::ALL {
        let messages = match (mechanism, mechanism.hash()) {
            (_, Some(hash)) => {
                vec![ClientExchange::new(hash, "u", "n".into()).1, "c=biws,r=nnonce,p=AAAA".into()]
            }
            (Mechanism::Plain, _) => vec![sasl::write_plain("u", &"password".into())],
            _ => vec![sasl::write_bearer(&TOKEN.into())],
        };
        let name = mechanism.to_string();
        let handshakes = frames(message!(SaslHandshakeRequest { mechanism: (name.into()) }));
        let wrapped = messages.iter().map(|it| {
            frames(message!(SaslAuthenticateRequest { auth_bytes: (it.clone().into()) })).remove(2)
        });
        let bare = messages.iter().map(|message| message.as_bytes().to_vec());
        let after =
            frames(message!(kafka_protocol::messages::HeartbeatRequest { group_id: (text("g")) }));
        let exchanges = [bare.collect::<Vec<_>>(), wrapped.collect()];
        for (handshake, exchange) in handshakes.into_iter().zip(exchanges) {
            seeds.push(forge::join([&[handshake], &exchange[..], &after[..1]].concat()));
        }
    }
    seeds
}
