//! Logins, ACLs and quotas.

mod clients;
mod key_stores;
mod logins;
mod manual;
mod permissions;
mod quotas;
mod revocation;
mod settings;
mod survival;

use std::fs;

use esker_access::sasl::Mechanism;
use esker_client::{Client, Credentials, Login};
use esker_tests::{Esker, Process};

pub const PASSWORD: &str = "c0rrect-h=rse,ü";

pub fn password_login(mechanism: Mechanism, user: &str, password: &str) -> Credentials {
    let login = Login::Password { mechanism, user: user.into(), password: password.into() };
    Credentials { tls: None, login: Some(login) }
}

pub fn user(name: &str) -> Credentials {
    password_login(Mechanism::ScramSha512, name, PASSWORD)
}

/// Makes the node's main listener require a login, and its client commands log in as `admin`.
pub fn with_sasl(node: Esker) -> Esker {
    node.variable("ESKER_SASL", "true")
        .variable("ESKER_ADMIN_PASSWORD", PASSWORD)
        .variable("ESKER_SASL_USER", "admin")
        .variable("ESKER_SASL_PASSWORD", PASSWORD)
}

pub async fn client(node: &Esker, name: &str) -> Client {
    Client::connect_with(&node.bootstrap(), user(name)).await.unwrap()
}

/// Makes a user, with a role over the names that start with `shop.`.
pub async fn create_user(node: &Esker, name: &str, role: &str) {
    let create = ["user", "create", name, "--bootstrap", &node.bootstrap()];
    Process::run(&mut node.command(&create), &format!("{PASSWORD}\n")).await;
    node.run(&["acl", "grant", name, role, "--prefix", "shop."]).await;
}

fn audit_log(node: &Esker) -> Vec<serde_json::Value> {
    let files = fs::read_dir(node.data_directory().join("audit")).unwrap();
    let text: String =
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
