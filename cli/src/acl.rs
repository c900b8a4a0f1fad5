//! `esker acl`

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use esker_access::{
    Binding, CLUSTER, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType,
    Role, Search, WILDCARD, principal_of,
};
use esker_client::Client;
use ipnet::IpNet;
use serde_json::json;
use strum::VariantNames;

use crate::bootstrap::Bootstrap;
use crate::output::{Consent, Format, count, table};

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
    /// List the ACLs, or those that apply to a user or a resource
    List {
        user: Option<String>,
        #[command(flatten)]
        resource: Resource,
    },
    /// Give a role over the topics, groups and transactional ids of a name or a prefix
    Grant(Grant),
    /// Remove the ACLs of a role, even those that another role shares
    Revoke(Grant),
    /// Allow operations on a resource
    Allow(Rule),
    /// Deny operations on a resource, whatever else allows them
    Deny(Rule),
    /// Remove a user's ACLs, or only those for one resource
    Remove {
        user: String,
        #[command(flatten)]
        resource: Resource,
        /// Remove only the ACLs that deny
        #[arg(long)]
        denials: bool,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("over").required(true))]
struct Grant {
    /// A user's name, a certificate's subject, or * for everybody
    user: String,
    #[arg(value_parser = one_of::<Role>())]
    role: Role,
    /// Apply the role to exactly this name
    #[arg(long, group = "over", value_name = "NAME", value_parser = some_name)]
    topic: Option<String>,
    /// Apply the role to all names with this prefix
    #[arg(long, group = "over", value_parser = some_name)]
    prefix: Option<String>,
    /// Apply the role to every name, and to the cluster
    #[arg(long, group = "over")]
    all: bool,
}

#[derive(clap::Args)]
struct Rule {
    /// A user's name, a certificate's subject, or * for everybody
    user: String,
    #[arg(required = true, value_delimiter = ',', value_parser = one_of::<Operation>())]
    operations: Vec<Operation>,
    #[command(flatten)]
    resource: Resource,
    /// Only from this address or range
    #[arg(long, default_value = WILDCARD, value_parser = host)]
    host: String,
}

#[derive(clap::Args)]
#[group(multiple = false)]
struct Resource {
    /// A topic name, or a prefix followed by *
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// A group or queue name, or a prefix followed by *
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// A transactional id, or a prefix followed by *
    #[arg(long, value_name = "NAME")]
    transactional_id: Option<String>,
    /// The cluster
    #[arg(long)]
    cluster: bool,
}

fn one_of<T: VariantNames + FromStr + Clone + Send + Sync + 'static>()
-> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse().map_err(|_| "it is unknown"))
}

fn host(text: &str) -> Result<String, &'static str> {
    let is_sound =
        text == WILDCARD || text.parse::<IpAddr>().is_ok() || text.parse::<IpNet>().is_ok();
    is_sound.then(|| text.to_owned()).ok_or("give an IP address, or a range such as 10.0.0.0/8")
}

fn some_name(text: &str) -> Result<String, &'static str> {
    let is_all = text.trim_end_matches('*').is_empty();
    (!is_all)
        .then(|| text.to_owned())
        .ok_or("give a name, or use --all, which includes the cluster")
}

fn principal(user: &str) -> String {
    principal_of(user.strip_prefix("User:").unwrap_or(user))
}

fn pattern(resource_type: ResourceType, text: &str) -> Pattern {
    let (pattern_type, name) = match text.strip_suffix('*') {
        Some(prefix) if !prefix.is_empty() => (PatternType::Prefixed, prefix),
        _ => (PatternType::Literal, text),
    };
    Pattern { resource_type, pattern_type, name: name.to_owned() }
}

impl Resource {
    fn pattern(&self) -> Option<Pattern> {
        let named = [
            (ResourceType::Topic, self.topic.as_deref()),
            (ResourceType::Group, self.group.as_deref()),
            (ResourceType::TransactionalId, self.transactional_id.as_deref()),
            (ResourceType::Cluster, self.cluster.then_some(CLUSTER)),
        ];
        named.into_iter().find_map(|(kind, name)| Some(pattern(kind, name?)))
    }

    fn filter(&self, user: Option<&str>, search: fn(PatternType) -> Search) -> Filter {
        let pattern = self.pattern();
        Filter {
            principal: user.map(principal),
            resource_type: pattern.as_ref().map(|it| it.resource_type),
            search: pattern.as_ref().map_or(Search::Any, |it| search(it.pattern_type)),
            name: pattern.map(|it| it.name),
            ..Filter::default()
        }
    }
}

impl Grant {
    fn bindings(&self) -> Vec<Binding> {
        let name = self.prefix.as_ref().map(|prefix| format!("{}*", prefix.trim_end_matches('*')));
        let name = name.as_deref().or(self.topic.as_deref()).unwrap_or(WILDCARD);
        let Pattern { pattern_type, name, .. } = pattern(ResourceType::Topic, name);
        self.role.bindings(&principal(&self.user), pattern_type, &name)
    }
}

impl Rule {
    fn bindings(&self, permission: Permission) -> Result<Vec<Binding>> {
        let hint = "name a resource with --topic, --group, --transactional-id or --cluster";
        let pattern = self.resource.pattern().context(hint)?;
        let bindings = self.operations.iter().map(|&operation| Binding {
            principal: principal(&self.user),
            pattern: pattern.clone(),
            entry: Entry { host: self.host.clone(), operation, permission },
        });
        Ok(bindings.collect())
    }
}

/// Prints the ACLs that were found, added or removed.
pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let client = &bootstrap.connect().await?;
    let add = async |bindings: Vec<_>| client.add_acls(&bindings).await.map(|()| bindings);
    let mut bindings = match command {
        Command::List { user, resource } => {
            client.acls(&resource.filter(user.as_deref(), |_| Search::Match)).await?
        }
        Command::Grant(grant) => add(grant.bindings()).await?,
        Command::Allow(rule) => add(rule.bindings(Permission::Allow)?).await?,
        Command::Deny(rule) => add(rule.bindings(Permission::Deny)?).await?,
        Command::Revoke(grant) => {
            let principal = Some(principal(&grant.user));
            let (mut held, role) =
                (client.acls(&Filter { principal, ..Filter::default() }).await?, grant.bindings());
            held.retain(|binding| role.contains(binding));
            remove(client, held).await?
        }
        Command::Remove { user, resource, denials, consent } => {
            let permission = denials.then_some(Permission::Deny);
            let filter = Filter { permission, ..resource.filter(Some(&user), Search::Exactly) };
            let found = client.acls(&filter).await?;
            if !found.is_empty() {
                consent
                    .ask(format_args!("This removes {} of {user}.", count(found.len(), "ACL")))?;
            }
            remove(client, found).await?
        }
    };
    bindings.sort();
    let rows = bindings.iter().map(|Binding { principal, pattern, entry }| {
        json!({
            "principal": principal,
            "permission": entry.permission.to_string(),
            "operation": entry.operation.to_string(),
            "resource": pattern.resource_type.to_string(),
            "pattern": pattern.pattern_type.to_string(),
            "name": pattern.name,
            "host": entry.host,
        })
    });
    let fields = ["principal", "permission", "operation", "resource", "pattern", "name", "host"];
    let rows: Vec<_> = rows.collect();
    format.print(&rows, table(&fields, &rows))
}

async fn remove(client: &Client, bindings: Vec<Binding>) -> Result<Vec<Binding>> {
    ensure!(!bindings.is_empty(), "there is no such ACL; `esker acl list` shows those there are");
    client.remove_acls(&bindings).await?;
    Ok(bindings)
}
