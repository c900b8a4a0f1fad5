//! Certificates and keys, from PEM files to what rustls takes.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// One side's PEM files.
#[derive(Clone, Debug)]
pub struct Files {
    /// A certificate with its chain, and its key. A side needs these to listen.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// Who must have signed the other side's certificate. A listener without them asks for none.
    pub authorities: Option<PathBuf>,
}

pub(super) struct Credentials {
    pub server: Option<Arc<ServerConfig>>,
    pub client: Arc<ClientConfig>,
}

impl Files {
    /// To tell whether they have changed.
    pub(super) fn contents(&self) -> Vec<Option<Vec<u8>>> {
        let identity = self.identity.iter().flat_map(|(certificate, key)| [certificate, key]);
        identity.chain(&self.authorities).map(|path| fs::read(path).ok()).collect()
    }

    pub(super) fn load(&self) -> io::Result<Credentials> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        if let Some(path) = &self.authorities {
            for authority in certificates(path)? {
                roots.add(authority).map_err(|error| fault(path, error))?;
            }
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
            rustls::Error::InconsistentKeys(_) => {
                fault(key, format!("it is not the key of the first certificate in {certificate:?}"))
            }
            rustls::Error::InvalidCertificate(_) => fault(certificate, error),
            error => fault(key, error),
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

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all =
        all.and_then(|all| if all.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(all) });
    all.map_err(|error| unreadable(path, "CERTIFICATE", error))
}

fn private_key(path: &Path) -> io::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| unreadable(path, "PRIVATE KEY", error))
}

/// The parser's own messages may quote a line of the file, which may be a secret.
fn unreadable(path: &Path, section: &str, error: pem::Error) -> io::Error {
    match error {
        pem::Error::Io(error) => fault(path, error),
        _ => fault(
            path,
            format!(
                "it has no sound \"-----BEGIN {section}-----\" section: save it as PEM, in ASCII, \
                 with no byte-order mark, indentation or password"
            ),
        ),
    }
}

fn fault(path: &Path, cause: impl Display) -> io::Error {
    io::Error::other(format!("{}: {cause}", path.display()))
}
