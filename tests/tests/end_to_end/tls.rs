//! TLS on all three ports, with certificates that OpenSSL has made.

use std::fs;
use std::process::Command;

use esker_tests::{Authority, Esker, Process, assert_has, eventually, tools};
use tokio::net::TcpStream;

/// Runs `esker topic list`, and returns its error message, which is empty on success.
async fn list_topics_error(
    node: &Esker,
    trusted: Option<&Authority>,
    client_certificate: Option<String>,
) -> String {
    let mut command = tools::esker();
    command.args(["topic", "list", "--bootstrap", &node.bootstrap()]);
    command.args(trusted.map(|it| format!("--tls-ca={}", it.path("ca.pem"))));
    if let Some(stem) = client_certificate {
        command.arg(format!("--tls-client-cert={stem}.pem"));
        command.arg(format!("--tls-client-key={stem}.key"));
    }
    let mut process = Process::spawn(&mut command);
    assert_eq!(process.wait().await.success(), process.stderr().is_empty());
    process.stderr()
}

#[tokio::test]
async fn stock_clients_are_served_if_they_present_a_certificate() {
    let (ours, foreign) = tokio::join!(Authority::new(), Authority::new());
    ours.issue("former", "DNS:former", 0).await;
    let [ca, certificate, key, both] =
        ["ca.pem", "user.pem", "user.key", "both.pem"].map(|name| ours.path(name));
    let mut node = ours
        .serve(Esker::new(), "node")
        .flag("--tls-client-ca", &ca)
        .flag("--super-users", "CN=user")
        .start()
        .await;
    let mut idle_connections = Vec::new();
    for _ in 0..600 {
        idle_connections.push(TcpStream::connect(node.bootstrap()).await.unwrap());
    }

    // This is enough data to fill the sockets' buffers in both directions.
    let lines: String = (0..20_000).map(|number| format!("{number:0>999}\n")).collect();
    fs::write(ours.path("lines"), &lines).unwrap();
    let mut kcat = Command::new("kcat");
    kcat.args([
        "-P",
        "-b",
        &node.bootstrap(),
        "-t",
        "events",
        "-p",
        "0",
        "-l",
        &ours.path("lines"),
    ]);
    kcat.args(["-Xsecurity.protocol=SSL", &format!("-Xssl.ca.location={ca}")]);
    kcat.args([
        format!("-Xssl.certificate.location={certificate}"),
        format!("-Xssl.key.location={key}"),
    ]);
    let flags = ["--tls-ca", &ca, "--tls-client-cert", &certificate, "--tls-client-key", &key];
    node.run(&[&["topic", "create", "events"], &flags[..]].concat()).await;
    Process::run(&mut kcat, "").await;
    assert!(node.run(&[&["consume", "events"], &flags[..]].concat()).await == lines);

    fs::write(&both, [&key, &certificate].map(|path| fs::read(path).unwrap()).concat()).unwrap();
    let mut java = tools::java(tools::SMALL_JVM, "org.apache.kafka.tools.consumer.ConsoleConsumer");
    java.args(["--bootstrap-server", &node.bootstrap(), "--topic", "events", "--from-beginning"]);
    let properties = format!(
        "security.protocol=SSL ssl.truststore.type=PEM ssl.truststore.location={ca} \
         ssl.keystore.type=PEM ssl.keystore.location={both}"
    );
    java.args(properties.split(' ').flat_map(|property| ["--command-property", property]));
    assert!(Process::run(java.args(["--max-messages", "20000"]), "").await == lines);

    let url = format!("https://{}/ready", node.http_address());
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "--cacert", &ca, &url]);
    assert!(!Process::spawn(&mut curl).wait().await.success());
    assert_eq!(Process::run(curl.args(["--cert", &both]), "").await, "ready\n");

    ours.issue("guest", "DNS:guest", 1).await;
    let [guest, guest_key] = ["guest.pem", "guest.key"].map(|name| ours.path(name));
    let as_guest = [
        "topic",
        "list",
        "--tls-ca",
        &ca,
        "--tls-client-cert",
        &guest,
        "--tls-client-key",
        &guest_key,
    ];
    assert!(!node.run(&as_guest).await.contains("events"));
    node.run(&[&["acl", "grant", "CN=guest", "viewer", "--topic", "events"], &flags[..]].concat())
        .await;
    assert_has(&node.run(&as_guest).await, "events");

    assert_has(&list_topics_error(&node, None, None).await, "--tls-ca");
    assert_has(&list_topics_error(&node, Some(&ours), None).await, "CertificateRequired");
    assert_has(
        &list_topics_error(&node, Some(&ours), Some(foreign.path("user"))).await,
        "fatal alert",
    );
    eventually("the certificate has expired", async || {
        list_topics_error(&node, Some(&ours), Some(ours.path("former")))
            .await
            .contains("CertificateExpired")
    })
    .await;
    assert_has(&node.log(), "a TLS handshake has failed");
    node.assert_no_crash();
}

#[tokio::test]
async fn a_certificate_is_reloaded_without_a_restart_unless_it_is_invalid() {
    let (old, new) = tokio::join!(Authority::new(), Authority::new());
    let mut node = old.serve(Esker::new(), "node").start().await;
    assert_has(&list_topics_error(&node, Some(&new), None).await, "invalid peer certificate");

    fs::copy(new.path("node.pem"), old.path("node.pem")).unwrap();
    eventually("the node logs the mismatched key", async || {
        node.log().contains("node.key: it is not the key")
    })
    .await;
    assert_eq!(list_topics_error(&node, Some(&old), None).await, "");
    fs::copy(new.path("node.key"), old.path("node.key")).unwrap();
    eventually("the node presents the new certificate", async || {
        list_topics_error(&node, Some(&new), None).await.is_empty()
    })
    .await;

    new.issue("node", "DNS:elsewhere", 1).await;
    for file in ["node.pem", "node.key"] {
        fs::copy(new.path(file), old.path(file)).unwrap();
    }
    eventually("the node presents the certificate with the wrong name", async || {
        list_topics_error(&node, Some(&new), None).await.contains("not valid for name")
    })
    .await;
    node.assert_no_crash();
}

#[tokio::test]
async fn an_error_names_an_invalid_key_file_and_never_prints_its_contents() {
    let ours = Authority::new().await;
    let key = fs::read_to_string(ours.path("node.key")).unwrap();
    ours.openssl("pkey -in node.key -aes128 -passout pass:secret -out locked.key").await;
    fs::write(ours.path("marked.key"), format!("\u{feff}{key}")).unwrap();
    fs::write(ours.path("joined.key"), key.replace('\n', " ")).unwrap();
    for (name, cause) in [
        ("locked.key", "password"),
        ("marked.key", "byte-order mark"),
        ("joined.key", "no sound"),
        ("node.pem", "BEGIN PRIVATE KEY"),
        ("user.key", "not the key"),
        ("absent.key", "No such file"),
    ] {
        let node = Esker::new().flag("--tls-cert", &ours.path("node.pem"));
        let mut node = node.flag("--tls-key", &ours.path(name));
        node.spawn();
        assert_eq!(node.process().wait().await.code(), Some(1));
        assert_has(&node.log(), &format!("{name}: "));
        assert_has(&node.log(), cause);
        assert!(!node.log().contains(key.lines().nth(1).unwrap()));
    }
    fs::write(ours.path("node.key"), format!("A note\n{key}").replace('\n', "\r\n")).unwrap();
    let node = ours.serve(Esker::new(), "node").start().await;
    assert_eq!(list_topics_error(&node, Some(&ours), None).await, "");
}

#[tokio::test]
async fn nodes_authenticate_each_other_and_an_untrusted_node_cannot_join() {
    let (ours, foreign) = tokio::join!(Authority::new(), Authority::new());
    let store = format!("file://{}", ours.path("store"));
    let new = || Esker::new().flag("--object-store", &store);
    let mut nodes =
        Esker::start_cluster(3, |node| ours.peer(node.flag("--object-store", &store), &ours)).await;
    let seeds = nodes.iter().map(Esker::peer_address).collect::<Vec<_>>().join(",");
    let mut untrusted_nodes =
        [foreign.peer(new(), &ours).in_cluster(4, &seeds), new().in_cluster(5, &seeds)];
    for (untrusted_node, cause) in
        untrusted_nodes.iter_mut().zip(["invalid peer certificate", "corrupt message"])
    {
        untrusted_node.spawn();
        eventually(cause, async || nodes.iter().any(|node| node.log().contains(cause))).await;
        untrusted_node.process().assert_running();
        assert_eq!(untrusted_node.process().stdout(), "");
        untrusted_node.kill();
    }
    let guest = ours.peer(new(), &ours).in_cluster(6, &seeds).start().await;
    let client = esker_client::Client::connect(&guest.bootstrap()).await.unwrap();
    assert!(client.metadata(None).await.unwrap().brokers.keys().all(|id| ![4, 5].contains(id)));

    let lines: String = (0..5_000).map(|number| format!("{number:0>999}\n")).collect();
    guest.run(&["topic", "create", "events", "--replicas", "3"]).await;
    let produce = ["produce", "events", "--bootstrap", &guest.bootstrap()];
    Process::run(&mut guest.command(&produce), &lines).await;
    nodes.push(guest);
    for index in 0..nodes.len() {
        nodes[index].kill();
        assert!(nodes[(index + 1) % 4].run(&["consume", "events"]).await == lines);
        nodes[index].restart().await;
    }
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}

/// No machine has the address 192.0.2.1, so a node that passes the check then fails to bind it.
#[tokio::test]
async fn a_non_loopback_listener_needs_authentication_or_allow_anonymous() {
    let ours = Authority::new().await;
    let clients = "--tls-cert=node.pem --tls-key=node.key --tls-client-ca=ca.pem";
    let peers = "--peer-tls-cert=node.pem --peer-tls-key=node.key --peer-tls-ca=ca.pem";
    let encrypted = "--tls-cert=node.pem --tls-key=node.key";
    for (flag, sufficient_flags, insufficient_flags) in [
        ("LISTEN", clients, encrypted),
        ("LISTEN", "--sasl", "--listener=a=SASL_PLAINTEXT://127.0.0.1:0"),
        ("LISTENER", "--allow-anonymous", "--sasl"),
        ("HTTP_LISTEN", clients, peers),
        ("PEER_LISTEN", peers, clients),
    ] {
        for (flags, is_open) in
            [(sufficient_flags, false), ("--allow-anonymous", false), (insufficient_flags, true)]
        {
            let mut command = tools::esker();
            command.current_dir(&ours.0).args(["serve", "--object-store=none"]);
            command.envs(["ESKER_LISTEN", "ESKER_HTTP_LISTEN"].map(|name| (name, "127.0.0.1:0")));
            let name = if flag == "LISTENER" { "a=PLAINTEXT://" } else { "" };
            command
                .env(format!("ESKER_{flag}"), format!("{name}192.0.2.1:9092"))
                .args(flags.split(' '));
            let mut process = Process::spawn(&mut command);
            assert_eq!(process.wait().await.code(), Some(1));
            assert_has(&process.stderr(), "192.0.2.1:9092");
            assert_eq!(process.stderr().contains("is open to anyone"), is_open, "{flag} {flags}");
        }
    }
}
