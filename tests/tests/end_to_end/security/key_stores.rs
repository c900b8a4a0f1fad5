//! Properties files that name the trust stores and key stores that the JDK's `keytool` makes.

use std::fs;
use std::process::Command;

use esker_tests::{Authority, Esker, Process, assert_has, tools};

const STORE_PASSWORD: &str = "st0re-secret";
const KEY_PASSWORD: &str = "k3y-secret";

async fn keytool(files: &Authority, arguments: &str) {
    let mut command = Command::new("keytool");
    command.args(tools::SMALL_JVM.iter().map(|option| format!("-J{option}")));
    Process::run(command.current_dir(&files.0).arg("-noprompt").args(arguments.split(' ')), "")
        .await;
}

async fn make_stores(files: &Authority) {
    let export = "pkcs12 -export -in user.pem -inkey user.key -certfile ca.pem -name user";
    files.openssl(&format!("{export} -out openssl.p12 -passout pass:{STORE_PASSWORD}")).await;
    let trust = format!("-importcert -file ca.pem -storepass {STORE_PASSWORD} -keystore");
    let import = format!(
        "-importkeystore -srckeystore openssl.p12 -srcalias user -srcstorepass {STORE_PASSWORD} \
         -deststorepass {STORE_PASSWORD} -destkeystore"
    );
    for arguments in [
        format!("{trust} trust.jks -storetype JKS"),
        format!("{trust} trust.p12 -storetype PKCS12"),
        format!("{import} user.jks -deststoretype JKS -destkeypass {KEY_PASSWORD}"),
        // These are the algorithms of Java 8.
        format!("{import} user.p12 -deststoretype PKCS12 -J-Dkeystore.pkcs12.legacy"),
    ] {
        keytool(files, &arguments).await;
    }
    for name in ["trust.jks", "trust.p12"] {
        let whole = fs::read(files.path(name)).unwrap();
        fs::write(files.path(&format!("short-{name}")), &whole[..whole.len() / 2]).unwrap();
    }
    fs::copy(files.path("ca.pem"), files.path("ca.txt")).unwrap();
}

#[tokio::test]
async fn java_stores_are_read_or_get_an_error_that_names_the_cause() {
    let files = Authority::new().await;
    let node = files.serve(Esker::new(), "node").flag("--tls-client-ca", &files.path("ca.pem"));
    let node = node.flag("--super-users", "CN=user");
    let (mut node, ()) = tokio::join!(node.start(), make_stores(&files));

    let store = |kind: &str, name: &str, password: &str| {
        format!("ssl.{kind}.location={name}\nssl.{kind}.password={password}\n")
    };
    let trust = |name: &str, password: &str| {
        let identity = "ssl.certificate.location=user.pem\nssl.key.location=user.key\n";
        store("truststore", name, password) + identity
    };
    let keys = |name: &str, password: &str, key_password: &str| {
        let rest = format!("ssl.key.password={key_password}\nssl.ca.location=ca.pem\n");
        store("keystore", name, password) + &rest
    };
    for (properties, fault) in [
        (trust("trust.jks", STORE_PASSWORD), ""),
        (trust("trust.jks", ""), ""),
        (trust("trust.p12", STORE_PASSWORD) + "ssl.truststore.type=JKS", ""),
        (keys("user.jks", STORE_PASSWORD, KEY_PASSWORD), ""),
        (keys("user.p12", STORE_PASSWORD, ""), ""),
        (keys("openssl.p12", STORE_PASSWORD, STORE_PASSWORD), ""),
        (trust("trust.jks", "bad-secret"), "trust.jks: ssl.truststore.password is wrong"),
        (trust("trust.p12", "bad-secret"), "trust.p12: ssl.truststore.password is wrong"),
        (trust("trust.p12", ""), "ssl.truststore.password is missing"),
        (trust("absent.p12", ""), "ssl.truststore.location absent.p12: No such file"),
        (trust("short-trust.jks", STORE_PASSWORD), "cut short or damaged"),
        (trust("short-trust.p12", STORE_PASSWORD), "can't be read as a PKCS12 store"),
        (trust("ca.txt", ""), "if it is PEM, set ssl.truststore.type=PEM"),
        (keys("user.jks", "bad-secret", KEY_PASSWORD), "ssl.keystore.password is wrong"),
        (keys("user.jks", STORE_PASSWORD, "bad-secret"), "ssl.key.password is missing or wrong"),
        (keys("user.jks", STORE_PASSWORD, ""), "ssl.key.password is missing or wrong"),
        (keys("trust.jks", STORE_PASSWORD, ""), "it has no private key"),
    ] {
        fs::write(files.path("client"), format!("security.protocol=SSL\n{properties}")).unwrap();
        let mut command = tools::esker();
        command.args(["user", "list", "--command-config", "client", "--bootstrap"]);
        let mut process = Process::spawn(command.arg(node.bootstrap()).current_dir(&files.0));
        assert_eq!(process.wait().await.success(), fault.is_empty(), "{properties}");
        assert_has(&process.stderr(), fault);
        assert!(!process.stderr().contains("secret"));
    }
    node.assert_no_crash();
}
