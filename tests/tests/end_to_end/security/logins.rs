//! Who can log in, how long a login lasts, and what the audit log records.

use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use esker_access::sasl::Mechanism;
use esker_client::{Connection, Credentials, Error, Login, text};
use esker_tests::{Esker, Issuer, assert_has, eventually, files_under, http};
use futures::future::join_all;
use kafka_protocol::messages::{MetadataRequest, SaslAuthenticateRequest};
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{PASSWORD, audit_log, create_user, password_login, user, with_sasl};
use crate::program::Program;

fn bearer(token: String) -> Credentials {
    let source = move || Box::pin(std::future::ready(Ok(token.clone().into()))) as _;
    Credentials { tls: None, login: Some(Login::Token(Arc::new(source))) }
}

async fn login_error(node: &Esker, credentials: Credentials) -> String {
    match Connection::open_with(&node.bootstrap(), credentials).await {
        Err(Error::Login { cause, .. }) => cause,
        other => panic!("{:?}", other.err()),
    }
}

async fn is_served(connection: &Connection) -> bool {
    connection.call(&MetadataRequest::default()).await.is_ok()
}

#[tokio::test]
async fn a_failed_login_does_not_reveal_whether_the_user_exists_and_guesses_are_throttled() {
    let mut node = with_sasl(Esker::new()).flag("--log", "debug").start().await;
    for mechanism in [Mechanism::Plain, Mechanism::ScramSha256, Mechanism::ScramSha512] {
        let wrong = login_error(&node, password_login(mechanism, "admin", "guess-1")).await;
        assert_eq!(wrong, "Authentication failed: the user or the password is wrong");
        assert_eq!(login_error(&node, password_login(mechanism, PASSWORD, "guess-1")).await, wrong);
    }
    assert_has(&login_error(&node, bearer("x".into())).await, "does not offer OAUTHBEARER");
    // The node allows four attempts at once and then four a second. The time below is a lower
    // bound, so a slow machine can't fail the check.
    let began = Instant::now();
    join_all(
        (0..16).map(|_| login_error(&node, password_login(Mechanism::Plain, "admin", "guess-2"))),
    )
    .await;
    assert!(began.elapsed() > Duration::from_secs(2));

    create_user(&node, "ann", "viewer").await;
    let mut denied = node.command(&["topic", "create", "a", "--bootstrap", &node.bootstrap()]);
    assert!(!denied.env("ESKER_SASL_USER", "ann").output().unwrap().status.success());
    node.run(&["tier", "flush"]).await;
    let audit = audit_log(&node);
    for (event, principal, detail) in [
        ("failed-login", "User:admin", "PLAIN, port"),
        ("failed-login", "User:ANONYMOUS", "the user or the password is wrong"),
        ("login", "User:ann", "SCRAM-SHA-512"),
        ("change", "Node:", "FirstAdmin \"admin\": done"),
        ("change", "User:admin", "(\"ann\", Sha512 with 4096 iterations)"),
        ("change", "User:admin", "allow User:ann from * to describe prefixed topic shop."),
        ("permit", "User:admin", "TierFlush: alter cluster"),
        ("denial", "User:ann", "CreateTopics: create topic a"),
    ] {
        let mut lines =
            audit.iter().filter(|it| it["event"] == event && it["principal"] == principal);
        assert!(
            lines.any(|it| it["detail"].as_str().unwrap().contains(detail)),
            "{detail}: {audit:#?}"
        );
    }

    let help = node.command(&["serve", "--help"]).output().unwrap().stdout;
    let stored = files_under(&node.data_directory()).into_iter();
    let stored =
        stored.map(|(name, _)| fs::read(node.data_directory().join(name)).unwrap_or_default());
    for bytes in stored.chain([node.log().into_bytes(), help]) {
        let text = String::from_utf8_lossy(&bytes);
        assert!(!text.contains(PASSWORD) && !text.contains("guess-"));
    }
    node.assert_no_crash();
}

#[tokio::test]
async fn only_the_handshake_is_allowed_before_login_and_a_deleted_user_is_disconnected() {
    let mut node = with_sasl(Esker::new()).start().await;
    let unauthenticated = || async { Connection::open(&node.bootstrap()).await.unwrap() };
    assert!(!is_served(&unauthenticated().await).await);
    let (early, plain) = (unauthenticated().await, format!("\0admin\0{PASSWORD}"));
    let answer =
        early.call(&SaslAuthenticateRequest::default().with_auth_bytes(plain.into())).await;
    assert_eq!((answer.unwrap().error_code, is_served(&early).await), (34, false));
    let mut large = TcpStream::connect(node.bootstrap()).await.unwrap();
    large.write_u32(16 * 1024 + 1).await.unwrap();
    assert_eq!(large.read(&mut [0]).await.unwrap(), 0);
    let error_without_login = esker_client::Client::connect(&node.bootstrap()).await.err().unwrap();
    assert_has(
        &error_without_login.to_string(),
        "asks for a login, by SCRAM-SHA-512, SCRAM-SHA-256, PLAIN",
    );

    // The oldest clients send the mechanism's messages with no Kafka header.
    let mut old = TcpStream::connect(node.bootstrap()).await.unwrap();
    let handshake =
        kafka_protocol::messages::SaslHandshakeRequest::default().with_mechanism(text("PLAIN"));
    old.write_all(&esker_protocol::encode_request(&handshake, 0, 0, "").unwrap()).await.unwrap();
    let mut answer = vec![0; old.read_u32().await.unwrap() as usize];
    old.read_exact(&mut answer).await.unwrap();
    let plain = format!("\0admin\0{PASSWORD}");
    old.write_all(&[&(plain.len() as u32).to_be_bytes(), plain.as_bytes()].concat()).await.unwrap();
    assert_eq!(old.read_u32().await.unwrap(), 0);

    create_user(&node, "ann", "viewer").await;
    let open = || async { Connection::open_with(&node.bootstrap(), user("ann")).await.unwrap() };
    let (first, second, switching_user) = (open().await, open().await, open().await);
    switching_user.log_in(&user("ann").login.unwrap()).await.unwrap();
    let changed = switching_user.log_in(&user("admin").login.unwrap()).await.unwrap_err();
    assert_has(&changed.to_string(), "can't change its user");
    assert!(is_served(&first).await && !is_served(&switching_user).await);
    assert_has(&node.run(&["user", "delete", "ann"]).await, "5 ACLs");
    assert!(!is_served(&first).await);
    create_user(&node, "ann", "viewer").await;
    assert!(!is_served(&second).await && is_served(&open().await).await);
    node.assert_quiet();
}

#[tokio::test]
async fn a_token_must_be_signed_currently_valid_and_for_this_audience() {
    let (issuer, forger, next) = tokio::join!(Issuer::new("a"), Issuer::new("a"), Issuer::new("b"));
    let (keys, serving) = tokio::sync::watch::channel(issuer.key_set());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/keys", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            _ = stream.read(&mut [0; 4096]).await;
            let answer = format!("HTTP/1.0 200 OK\r\n\r\n{}", *serving.borrow());
            _ = stream.write_all(answer.as_bytes()).await;
        }
    });
    let node = with_sasl(Esker::new()).flag("--oauth-jwks", &url).flag("--oauth-issuer", "tests");
    let mut node = node.flag("--oauth-audience", "esker").start().await;

    let valid_claims = Issuer::claims("ann", 3600);
    let strict =
        with_sasl(Esker::new()).flag("--oauth-jwks", &url).flag("--oauth-audience", "esker");
    let strict = strict.flag("--sasl-mechanisms", "SCRAM-SHA-512").start().await;
    for (node, status) in [(&node, 200), (&strict, 401)] {
        let header = [("Authorization", &*format!("Bearer {}", issuer.sign(&valid_claims)))];
        let answer = http::get_with(&node.http_address(), "/v1/topics", &header).await.unwrap();
        assert_eq!(answer.status, status);
    }
    let token_with_claim = |name: &str, value| {
        let mut claims = valid_claims.clone();
        claims[name] = value;
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        issuer.sign(&claims)
    };
    let encode_part = |value: serde_json::Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let hmac_key = jsonwebtoken::EncodingKey::from_secret(issuer.key_set().as_bytes()).unwrap();
    for (token, cause) in [
        (issuer.sign(&Issuer::claims("ann", -1)), "has expired"),
        (
            format!(
                "{}.{}.",
                encode_part(json!({"alg": "none"})),
                encode_part(valid_claims.clone())
            ),
            "not a signed",
        ),
        (
            jsonwebtoken::encode(&Default::default(), &valid_claims, &hmac_key).unwrap(),
            "none of the issuer's keys",
        ),
        (forger.sign(&valid_claims), "none of the issuer's keys"),
        (token_with_claim("aud", json!("other")), "another audience"),
        (token_with_claim("iss", json!("other")), "another issuer"),
        (token_with_claim("nbf", valid_claims["exp"].clone()), "not valid yet"),
        (token_with_claim("aud", json!(null)), "lacks"),
        (token_with_claim("exp", json!(null)), "lacks"),
        (token_with_claim("sub", json!(null)), "lacks"),
    ] {
        assert_has(&login_error(&node, bearer(token.clone())).await, cause);
        let header = [("Authorization", &*format!("Bearer {token}"))];
        let answer = http::get_with(&node.http_address(), "/v1/topics", &header).await.unwrap();
        assert_eq!(answer.status, 401);
        assert_has(&answer.body, cause);
    }

    let open = async |token| Connection::open_with(&node.bootstrap(), bearer(token)).await;
    let (expiring, renewed) = (
        open(token_with_claim("aud", json!(["x", "esker"]))).await.unwrap(),
        open(issuer.sign(&valid_claims)).await.unwrap(),
    );
    let short_lived_login = bearer(issuer.sign(&Issuer::claims("ann", 8))).login.unwrap();
    for connection in [&expiring, &renewed] {
        assert!(
            connection.log_in(&short_lived_login).await.unwrap().unwrap() <= Duration::from_secs(8)
        );
    }
    renewed.log_in(&bearer(issuer.sign(&valid_claims)).login.unwrap()).await.unwrap();
    keys.send(next.key_set()).unwrap();
    eventually("the token has expired", async || !is_served(&expiring).await).await;
    assert!(is_served(&renewed).await);
    eventually("the new key is known", async || open(next.sign(&valid_claims)).await.is_ok()).await;
    assert_has(
        &login_error(&node, bearer(issuer.sign(&valid_claims))).await,
        "none of the issuer's keys",
    );
    node.assert_quiet();
}

#[tokio::test]
async fn the_clients_of_a_listener_are_told_only_its_addresses() {
    let store = TempDir::new().unwrap();
    let url = format!("file://{}", store.path().display());
    let configure = |node: Esker| node.flag("--object-store", &url).secure("SASL_PLAINTEXT");
    let nodes = Esker::start_cluster(3, configure).await;
    create_user(&nodes[0], "ann", "editor").await;
    let client =
        esker_client::Client::connect_with(&nodes[1].secure_address(), user("ann")).await.unwrap();
    let brokers = client.metadata(None).await.unwrap().brokers.into_values();
    assert!(brokers.eq(nodes.iter().map(Esker::secure_address)));
    let coordinator = client.retry(|| client.coordinator("shop.g")).await.unwrap();
    assert!(nodes.iter().any(|node| node.secure_address() == coordinator.address()));

    let produce = ["open", "0", "none", "all", "a=b"];
    let mut kcat = Program::Kcat.command("produce", &nodes[2].bootstrap(), &produce);
    esker_tests::Process::run(&mut kcat, "key\tvalue\n").await;
    assert!(client.metadata(None).await.unwrap().topics.is_empty());
}
