//! `esker user`

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use esker_access::sasl::Mechanism;
use esker_access::{Filter, Secret, principal_of};
use serde_json::json;

use crate::bootstrap::Bootstrap;
use crate::output::{Consent, Format, count, table};
use esker_credentials::{read_secret, secret};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// List the users who have a password
    List,
    /// Create a user, who has no permissions until `esker acl` grants some
    Create(Password),
    /// Change a password; open connections stay
    Password(Password),
    /// Delete a user; its connections close at their next request
    Delete {
        user: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
struct Password {
    user: String,
    /// A file with the new password [default: standard input]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
}

impl Password {
    fn read(&self) -> Result<Secret> {
        let text = match &self.password_file {
            Some(path) => return read_secret(path),
            None if io::stdin().is_terminal() => {
                let typed = rpassword::prompt_password("New password: ")?;
                ensure!(typed == rpassword::prompt_password("Again: ")?, "the passwords differ");
                typed
            }
            None => io::read_to_string(io::stdin())?,
        };
        secret(&text).context("the password on standard input")
    }
}

pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let client = bootstrap.connect().await?;
    let users = client.users().await?;
    let find = |name: &str| {
        let hint = "`esker user list` shows those there are";
        users.get(name).with_context(|| format!("there is no user {name:?}; {hint}"))
    };
    let (user, sentence) = match command {
        Command::List => {
            let rows = users.iter().map(|(name, hashes)| {
                let mechanisms = hashes.iter().map(|hash| Mechanism::from(*hash).to_string());
                json!({"user": name, "mechanisms": mechanisms.collect::<Vec<_>>()})
            });
            let rows: Vec<_> = rows.collect();
            return format.print(&rows, table(&["user", "mechanisms"], &rows));
        }
        Command::Create(new) => {
            let user = &new.user;
            ensure!(!user.starts_with("User:"), "give the name alone: User: is for ACLs");
            ensure!(find(user).is_err(), "user {user:?} exists; use `esker user password`");
            client.set_password(user, &new.read()?).await?;
            (user.clone(), format!("Created {user}."))
        }
        Command::Password(new) => {
            find(&new.user)?;
            client.set_password(&new.user, &new.read()?).await?;
            (new.user.clone(), format!("Changed the password of {}.", new.user))
        }
        Command::Delete { user, consent } => {
            let (hashes, principal) = (find(&user)?, Some(principal_of(&user)));
            let acls =
                client.acls(&Filter { principal, ..Filter::default() }).await.unwrap_or_default();
            consent.ask(format_args!("This deletes {user}, and ends its connections."))?;
            for hash in hashes {
                client.delete_credential(&user, *hash).await?;
            }
            let left = match acls.len() {
                0 => String::new(),
                some => {
                    format!(" `esker acl remove` removes the {} in its name.", count(some, "ACL"))
                }
            };
            (user.clone(), format!("Deleted {user}.{left}"))
        }
    };
    format.print(&json!({"user": user}), sentence)
}
