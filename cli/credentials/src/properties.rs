//! A Kafka client's properties file, with Java's keys or librdkafka's. Keys that are not about
//! connecting are ignored. No message quotes a value, which may be a secret.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use esker_access::sasl::Mechanism;
use esker_host::network::tls::Pem;
use java_properties::PropertiesIter;

use crate::jaas;
use crate::key_store::StoreFile;
use crate::oauth::Grant;
use crate::secrets::token_file;
use crate::settings::{Settings, mechanism, security_protocol};

const PASSWORD: &str = "sasl.password";

struct Properties(BTreeMap<String, String>);

pub fn read(path: &Path) -> Result<Settings> {
    let settings = Properties::read(path).and_then(Properties::settings);
    settings.with_context(|| path.display().to_string())
}

impl Properties {
    fn read(path: &Path) -> Result<Properties> {
        let (bytes, mut all) = (fs::read(path)?, BTreeMap::new());
        let mut escaped = String::new();
        for line in encoding_rs::UTF_8.decode(&bytes).0.split_inclusive(['\r', '\n']) {
            match line.split_once('=') {
                // This key is librdkafka's, whose files have no escapes.
                Some((key, _)) if key.trim() == PASSWORD => escaped += &line.replace('\\', "\\\\"),
                _ => escaped += line,
            }
        }
        let read = PropertiesIter::new_with_encoding(escaped.as_bytes(), encoding_rs::UTF_8)
            .read_into(|key, value| _ = all.insert(key.trim().to_owned(), value.trim().to_owned()));
        read.map_err(|error| match error.line_number() {
            Some(line) => anyhow!("line {line} has a faulty escape: write a backslash twice"),
            None => anyhow!("it can't be read"),
        })?;
        let is_garbled = |(key, value): (&String, &String)| {
            key.contains('\0') || value.contains(char::REPLACEMENT_CHARACTER)
        };
        ensure!(!all.iter().any(is_garbled), "it is not UTF-8 text: save it as that");
        Ok(Properties(all))
    }

    /// The value of the first of `keys` that has one.
    fn get(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().filter_map(|key| self.0.get(*key)).map(String::as_str).find(|it| !it.is_empty())
    }

    fn settings(self) -> Result<Settings> {
        let bootstrap = self.get(&["bootstrap.servers", "metadata.broker.list"]).map(|list| {
            let addresses = list.split(',').map(|it| it.rsplit("://").next().unwrap_or(it));
            addresses.collect::<Vec<_>>().join(",")
        });
        let mut settings = Settings { bootstrap, ..Settings::default() };
        let is_secured = |key: &String| key.starts_with("sasl.") || key.starts_with("ssl.");
        let is_provided =
            |(key, value): &(&String, &String)| is_secured(key) && value.contains("${");
        if let Some((key, _)) = self.get(&["config.providers"]).and(self.0.iter().find(is_provided))
        {
            bail!(
                "{key} is left to config.providers, which Esker does not run: write the value out"
            );
        }
        let is_prefixed = |key: &&String| key.ends_with(".security.protocol");
        let protocol = match self.get(&["security.protocol"]) {
            None if self.0.keys().any(is_secured) => bail!("security.protocol is missing"),
            None if let Some(key) = self.0.keys().find(is_prefixed) => {
                bail!(
                    "security.protocol is missing, and {key} is for another program: drop the prefixes"
                )
            }
            protocol => protocol.unwrap_or("PLAINTEXT"),
        };
        let (has_sasl, has_tls) = security_protocol(protocol)
            .map_err(|rule| anyhow!("security.protocol is unknown: {rule}, with no quotes"))?;
        if has_tls {
            self.add_tls(&mut settings)?;
        }
        if has_sasl {
            self.add_login(&mut settings)?;
        }
        Ok(settings)
    }

    fn add_tls(&self, settings: &mut Settings) -> Result<()> {
        let pem = |files: [&str; 2], inline: [&str; 2]| {
            let inline = inline.into_iter().find_map(|name| {
                Some(Pem::Inline { name: name.to_owned(), text: in_lines(self.get(&[name])?) })
            });
            inline.or_else(|| Some(Pem::File(self.get(&files)?.into())))
        };
        let authorities = pem(
            ["ssl.truststore.location", "ssl.ca.location"],
            ["ssl.truststore.certificates", "ssl.ca.pem"],
        );
        let authorities = match authorities {
            _ if let Some(store) = self.store("truststore") => Some(store.authorities()?),
            // That is librdkafka's word for the system's.
            Some(Pem::File(path)) if &path == "probe" => None,
            Some(Pem::File(path)) if path.is_dir() => {
                bail!(
                    "ssl.ca.location is a directory: name one PEM file, or none for the system's authorities"
                )
            }
            other => other,
        };
        if let Some(store) = self.store("keystore") {
            let identity = store.identity(self.get(&["ssl.key.password"]))?;
            return settings.add_tls(true, authorities, identity.map(Some));
        }
        let certificate = pem(
            ["ssl.keystore.location", "ssl.certificate.location"],
            ["ssl.keystore.certificate.chain", "ssl.certificate.pem"],
        );
        let key =
            pem(["ssl.keystore.location", "ssl.key.location"], ["ssl.keystore.key", "ssl.key.pem"]);
        settings.add_tls(true, authorities, [certificate, key])
    }

    /// The `truststore` or the `keystore`, unless there is none or it is PEM.
    fn store(&self, kind: &'static str) -> Option<StoreFile<'_>> {
        let value = |name: &str| self.get(&[&format!("ssl.{kind}.{name}")]);
        let path = value("location")?;
        let is_pem = match value("type") {
            Some(format) if format.eq_ignore_ascii_case("PEM") => true,
            _ => path.ends_with(".pem") || path.ends_with(".crt"),
        };
        (!is_pem).then(|| StoreFile { kind, path, password: value("password") })
    }

    fn add_login(&self, settings: &mut Settings) -> Result<()> {
        let name = self
            .get(&["sasl.mechanism", "sasl.mechanisms"])
            .context("sasl.mechanism is missing")?;
        let chosen =
            mechanism(name).map_err(|rule| anyhow!("sasl.mechanism is unknown: {rule}"))?;
        let jaas = self.get(&["sasl.jaas.config"]).map(|text| {
            jaas::options(text)
                .filter(|it| !it.is_empty() || chosen == Mechanism::OauthBearer)
                .context(
                    "sasl.jaas.config is not `MODULE required username=\"…\" password=\"…\";`: use \
                 straight quotes, and end each line but its last with a backslash",
                )
        });
        let jaas = jaas.transpose()?.unwrap_or_default();
        let value = |keys: &[&str], option: &str| {
            self.get(keys).map(str::to_owned).or_else(|| jaas.get(option).cloned())
        };
        settings.mechanism = Some(chosen);
        settings.user = value(&["sasl.username"], "username");
        settings.password = value(&[PASSWORD], "password").map(Into::into);
        let url = self.get(&["sasl.oauthbearer.token.endpoint.url"]);
        let Some(url) = url.filter(|_| chosen == Mechanism::OauthBearer) else { return Ok(()) };
        if let Some(path) = url.strip_prefix("file:") {
            settings.token = Some(token_file(path.trim_start_matches("//").into()));
            return Ok(());
        }
        let client = |part: &str, option| {
            let java = format!("sasl.oauthbearer.client.credentials.client.{part}");
            let found = value(&[&java, &format!("sasl.oauthbearer.client.{part}")], option);
            found.with_context(|| format!("{java} is missing"))
        };
        let grant = Grant {
            url: url.to_owned(),
            client_id: client("id", "clientId")?,
            client_secret: client("secret", "clientSecret")?.into(),
            scope: value(&["sasl.oauthbearer.scope"], "scope"),
        };
        settings.token = Some(grant.into_source());
        Ok(())
    }
}

/// Continued lines have lost their ends, which PEM needs around its markers.
fn in_lines(pem: &str) -> String {
    let parts = pem.split("-----").map(|part| {
        match part.starts_with("BEGIN ") || part.starts_with("END ") {
            true => format!("-----{part}-----\n"),
            false => part.split_whitespace().map(|line| format!("{line}\n")).collect(),
        }
    });
    parts.collect()
}
