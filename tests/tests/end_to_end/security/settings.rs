//! Properties files and password files in the forms that people save them in, and flags that
//! conflict.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use esker_tests::{Authority, Esker, Issuer, Process, assert_has, tools};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use super::{PASSWORD, with_sasl};

#[tokio::test]
async fn a_properties_file_works_or_gets_an_error_that_never_prints_its_secrets() {
    let (files, issuer) = tokio::join!(Authority::new(), Issuer::new("a"));
    let [ca, keys, token, path] =
        ["ca.pem", "keys", "token", "client.properties"].map(|it| files.path(it));
    fs::write(&keys, format!("\u{feff}{}", issuer.key_set())).unwrap();
    let signed = issuer.sign(&Issuer::claims("admin", 3600));
    fs::write(&token, format!("{signed}\r\n")).unwrap();
    let node = files.serve(with_sasl(Esker::new()), "node").flag("--oauth-jwks", &keys);
    let node = node.flag("--oauth-audience", "esker").start().await;
    for (line, input) in [("user create ann", "a\\user\\"), ("acl grant ann admin --all", "")] {
        let mut command = node.command(&Vec::from_iter(line.split(' ')));
        Process::run(command.args(["--tls-ca", &ca, "--bootstrap", &node.bootstrap()]), input)
            .await;
    }
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}/token", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = String::new();
            while !request.contains("grant_type=client_credentials") {
                request.push(stream.read_u8().await.unwrap().into());
            }
            // This is `id:secret` in Base64.
            assert_has(&request, "Basic aWQ6c2VjcmV0");
            let answer = format!("HTTP/1.0 200 OK\r\n\r\n{{\"access_token\":\"{signed}\"}}");
            stream.write_all(answer.as_bytes()).await.unwrap();
        }
    });

    let head = format!(
        "# Production\nbootstrap.servers = SASL_SSL://{}\nsecurity.protocol: sasl_ssl \n",
        node.bootstrap()
    );
    let trust = format!("ssl.truststore.type=PEM\nssl.truststore.location={ca}\n");
    let jaas = format!(
        "sasl.jaas.config=a.ScramLoginModule required \\\n   username=\"admin\" \\\n\tpassword='{PASSWORD}';\n"
    );
    let java = format!("{head}{trust}sasl.mechanism=SCRAM-SHA-256\n{jaas}acks=all");
    let inline = fs::read_to_string(&ca).unwrap().trim().replace('\n', " \\\n  ");
    let oauth =
        format!("{head}{trust}sasl.mechanism=OAUTHBEARER\nsasl.oauthbearer.token.endpoint.url=");
    let utf16 = format!("\u{feff}{java}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin = java.chars().map(|letter| letter as u8).collect();
    let texts = [
        (java.clone(), ""),
        (format!("\u{feff}{}", java.replace('\n', "\r\n")), ""),
        (java.replace(&trust, &format!("ssl.truststore.certificates={inline}\n")), ""),
        (
            format!(
                "{head}ssl.ca.location={ca}\nsasl.mechanisms=PLAIN\nsasl.username=admin\nsasl.password={PASSWORD}"
            ),
            "",
        ),
        (format!("{oauth}file://{token}"), ""),
        (
            format!(
                "{oauth}{endpoint}\nsasl.jaas.config=a.B required clientId=\"id\" clientSecret=\"secret\";"
            ),
            "",
        ),
        (java.replace(" \\\n", " \\ \n"), "end each line but its last with a backslash"),
        (java.replace(" \\\n", "\n"), "end each line but its last with a backslash"),
        (java.replace("\"admin\"", "“admin”"), "straight quotes"),
        (java.replace(&trust, "ssl.truststore.location=a.jks\n"), "a.jks: No such file"),
        (java.replace(&trust, ""), "invalid peer certificate"),
        (java.replace("security.protocol", "#"), "security.protocol is missing"),
        (java.replace("\ns", "\nconsumer.s"), "consumer.security.protocol is for another"),
        (
            format!("config.providers=env\n{}", java.replace(PASSWORD, "${env:P}")),
            "config.providers",
        ),
        (java.replace(&trust, "ssl.ca.location=/\n"), "is a directory"),
        (java.replace(&trust, "ssl.ca.location=probe\n"), "invalid peer certificate"),
        (
            format!(
                "{head}{trust}sasl.mechanism=PLAIN\nsasl.password=a\\user\\\nsasl.username=ann\n"
            ),
            "",
        ),
        (java.replace("SCRAM-SHA-256", "GSSAPI"), "sasl.mechanism is unknown"),
        (format!("{java}\npath=C:\\users\\ann"), "line 11 has a faulty escape"),
    ];
    let texts = texts.into_iter().map(|(text, fault)| (text.into_bytes(), fault));
    for (bytes, fault) in texts.chain([(utf16, ""), (latin, "not UTF-8")]) {
        fs::write(&path, &bytes).unwrap();
        let mut process =
            Process::spawn(tools::esker().args(["user", "list", "--command-config", &path]));
        let succeeded = process.wait().await.success();
        assert_eq!(succeeded, fault.is_empty(), "{}\n{}", bytes.escape_ascii(), process.stderr());
        assert_has(&process.stderr(), fault);
        assert!(!process.stderr().contains("c0rrect"));
    }

    // `esker mirror` takes separate settings for the source and the target.
    fs::write(&path, java).unwrap();
    let mut produce = tools::esker();
    Process::run(produce.args(["produce", "events", "--command-config", &path]), "one\n").await;
    let target = with_sasl(Esker::new()).start().await;
    target
        .run(&["mirror", "--cut-over", "--from", &node.bootstrap(), "--from-command-config", &path])
        .await;
    assert_eq!(target.run(&["consume", "events"]).await, "one\n");
}

#[tokio::test]
async fn a_node_that_would_admit_everyone_or_no_one_by_mistake_does_not_start() {
    let directory = tempfile::TempDir::new().unwrap();
    let path = directory.path().join("password").display().to_string();
    let with_file = |node: Esker| node.flag("--admin-password-file", &path);
    let sasl = || Esker::new().variable("ESKER_SASL", "true");
    for (mut node, password, fault) in [
        (sasl(), "", "nobody may do anything"),
        (with_file(Esker::new()), "x", "would guard nothing: add --sasl"),
        (with_file(sasl()), " \r\n", "password: it is empty"),
        (with_file(sasl()), "one\ntwo\n", "not one line"),
        (with_file(sasl()).flag("--oauth-jwks", &path), "x", "--oauth-audience"),
        (
            with_file(sasl()).flag("--oauth-jwks", &path).flag("--oauth-audience", "a"),
            "x",
            "Key Set",
        ),
        (sasl().flag("--listener", "a=SSL://127.0.0.1:0"), "", "needs cert= and key="),
    ] {
        fs::write(&path, password).unwrap();
        node.spawn();
        assert_eq!(node.process().wait().await.code(), Some(1));
        assert_has(&node.log(), fault);
    }
    fs::write(&path, format!("\u{feff}{PASSWORD}\r\n")).unwrap();
    let node = with_file(sasl()).start().await;
    super::client(&node, "admin").await;
    assert_eq!(fs::metadata(node.data_directory()).unwrap().permissions().mode() & 0o777, 0o700);
}
