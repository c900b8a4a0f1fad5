//! Passwords, and the exchanges that prove them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use esker_access::scram::{ClientExchange, Credential, Hash, ServerExchange};
use esker_access::{Access, Change, sasl};

fn with_user(name: &str, password: &str) -> (Access, Change) {
    let credentials = Hash::ALL.map(|hash| Credential::new(hash, &password.into())).into();
    let change = Change::FirstAdmin { name: name.into(), credentials, decoy_key: "kept".into() };
    (Access::default().changed(&change, 1).unwrap(), change)
}

/// The inputs and the two signatures are those of RFC 7677, section 3.
#[test]
fn both_sides_compute_the_standard_exchange() {
    let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
    let salted = Hash::Sha256.salt(&"pencil".into(), &salt, 4096);
    let credential = |_: &str| Credential::of_salted(Hash::Sha256, &salted, &salt, 4096);
    let (claim, first) = ClientExchange::new(Hash::Sha256, "user", "rOprNGfwEbeRWgbNEkqO".into());
    let nonce = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    let (challenge, answer) = ServerExchange::new(first.as_bytes(), nonce, credential).unwrap();
    let (last, expected) = claim.prove(answer.as_bytes(), &"pencil".into()).unwrap();
    assert!(last.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="), "{last}");
    assert_eq!(expected, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
    assert_eq!(challenge.verify(last.as_bytes()), Some(expected));

    let (replayed, _) = ServerExchange::new(first.as_bytes(), "another", credential).unwrap();
    assert_eq!(replayed.verify(last.as_bytes()), None);
}

#[test]
fn an_unknown_user_gets_the_same_kind_of_challenge_as_a_real_one() {
    let (access, _) = with_user("a,=b", "päss");
    let attempt = |user: &str, password: &str| {
        let (claim, first) = ClientExchange::new(Hash::Sha512, user, "c".into());
        let credential = |name: &str| access.users.credential(name, Some(Hash::Sha512));
        let (challenge, answer) = ServerExchange::new(first.as_bytes(), "s", credential).unwrap();
        let (last, _) = claim.prove(answer.as_bytes(), &password.into()).unwrap();
        (answer, challenge.verify(last.as_bytes()).is_some())
    };
    let (real, stranger) = (attempt("a,=b", "päss"), attempt("eve", "päss"));
    assert_eq!((real.1, stranger.1, attempt("a,=b", "pass").1), (true, false, false));
    assert_eq!(stranger.0.len(), real.0.len());
    assert_eq!(stranger.0, attempt("eve", "").0);
    assert_ne!(stranger.0, attempt("eva", "").0);
}

#[test]
fn nobody_may_act_as_another() {
    assert_eq!(sasl::read_plain(b"ann\0ann\0p"), Some(("ann", "p".into())));
    assert_eq!(sasl::read_plain(b"admin\0ann\0p"), None);
    let credential = |name: &str| Access::default().users.credential(name, None);
    assert!(ServerExchange::new(b"n,a=ann,n=ann,r=x", "y", credential).is_some());
    assert!(ServerExchange::new(b"n,a=admin,n=ann,r=x", "y", credential).is_none());
    assert!(ServerExchange::new(b"p=tls-unique,,n=ann,r=x", "y", credential).is_none());
}

#[test]
fn only_the_first_administrator_is_made_and_nothing_prints_a_secret() {
    let (access, change) = with_user("root", "hunter2");
    assert_eq!(access.changed(&with_user("second", "x").1, 2).unwrap(), access);
    assert_eq!(format!("{change:?}"), "FirstAdmin \"root\"");
    let user = "User { serial: 1, credentials: {Sha256: Sha256 with 4096 iterations, \
                Sha512: Sha512 with 4096 iterations} }";
    assert_eq!(format!("{:?}", access.users), format!("{{\"root\": {user}}}"));
}
