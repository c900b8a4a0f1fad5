//! Certificates and keys, from PEM files to what rustls takes.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, io};

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// Where some PEM is.
#[derive(Clone)]
pub enum Pem {
    File(PathBuf),
    /// The value of the setting of this name.
    Inline {
        name: String,
        text: String,
    },
}

impl Pem {
    fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Pem::File(path) => fs::read(path).map_err(|error| pem_error(self, error)),
            Pem::Inline { text, .. } => Ok(text.clone().into_bytes()),
        }
    }
}

impl Display for Pem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Pem::File(path) => path.display().fmt(formatter),
            Pem::Inline { name, .. } => name.fmt(formatter),
        }
    }
}

/// One side's certificates and key.
#[derive(Clone, Default)]
pub struct Files {
    /// A certificate with its chain, and its key. A side needs these to listen.
    pub identity: Option<(Pem, Pem)>,
    /// The authorities that must have signed the other side's certificate. Without them, a listener
    /// asks for no client certificate, and a client trusts the system's authorities.
    pub authorities: Option<Pem>,
}

pub(super) struct Credentials {
    pub server: Option<Arc<ServerConfig>>,
    pub client: Arc<ClientConfig>,
}

impl Files {
    /// The content of each file, for detecting a change.
    pub(super) fn contents(&self) -> Vec<Option<Vec<u8>>> {
        let identity = self.identity.iter().flat_map(|(certificate, key)| [certificate, key]);
        identity.chain(&self.authorities).map(|pem| pem.read().ok()).collect()
    }

    pub(super) fn load(&self) -> io::Result<Credentials> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        if let Some(source) = &self.authorities {
            for authority in certificates(source)? {
                roots.add(authority).map_err(|error| pem_error(source, error))?;
            }
        }
        if self.authorities.is_none() {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let roots = Arc::new(roots);
        let client = ClientConfig::builder_with_provider(provider.clone());
        let client = client.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let client = client.with_root_certificates(roots.clone());
        let Some((certificate, key)) = &self.identity else {
            return Ok(Credentials { server: None, client: client.with_no_client_auth().into() });
        };

        let identity =
            CertifiedKey::from_der(certificates(certificate)?, private_key(key)?, &provider);
        let identity = identity.map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => pem_error(
                key,
                format!("it is not the key of the first certificate in {certificate}"),
            ),
            rustls::Error::InvalidCertificate(_) => pem_error(certificate, error),
            error => pem_error(key, error),
        })?;
        let identity = Arc::new(SingleCertAndKey::from(identity));
        let verifier = match self.authorities {
            Some(_) => WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build(),
            None => Ok(WebPkiClientVerifier::no_client_auth()),
        };
        let server = ServerConfig::builder_with_provider(provider);
        let server = server.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        let mut server = server
            .with_client_cert_verifier(verifier.map_err(io::Error::other)?)
            .with_cert_resolver(identity.clone());
        // A resumed session would skip the check that a certificate is still in date.
        server.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        let client = client.with_client_cert_resolver(identity);
        Ok(Credentials { server: Some(server.into()), client: client.into() })
    }
}

fn certificates(source: &Pem) -> io::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_slice_iter(&source.read()?).collect::<Result<Vec<_>, _>>();
    let all =
        all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) });
    all.map_err(|_| unreadable(source, "CERTIFICATE"))
}

fn private_key(source: &Pem) -> io::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&source.read()?).map_err(|_| unreadable(source, "PRIVATE KEY"))
}

/// The parser's own messages may quote a line of the file, which may be a secret.
fn unreadable(source: &Pem, section: &str) -> io::Error {
    let cause = format!(
        "it has no sound \"-----BEGIN {section}-----\" section: save it as PEM, in ASCII, with no \
         byte-order mark, indentation or password"
    );
    pem_error(source, cause)
}

fn pem_error(source: &Pem, cause: impl Display) -> io::Error {
    io::Error::other(format!("{source}: {cause}"))
}
