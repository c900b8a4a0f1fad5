//! The value of `--listener`.

use std::path::PathBuf;

use super::address::{address, host_and_port};
use esker_credentials::security_protocol;

const FORM: &str = "write NAME=PROTOCOL://HOST:PORT, as in outside=SASL_SSL://0.0.0.0:9094?advertise=kafka.example:9094";
const NAME_BYTES_MAX: usize = 64;

#[derive(Clone, Default)]
pub struct Listener {
    pub name: String,
    pub has_sasl: bool,
    pub has_tls: bool,
    pub listen: String,
    pub advertise: Option<(String, u16)>,
    /// In place of `--tls-cert`, `--tls-key` and `--tls-client-ca`.
    pub files: [Option<PathBuf>; 3],
}

impl std::str::FromStr for Listener {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Listener, &'static str> {
        let (name, rest) = text.trim().split_once('=').ok_or(FORM)?;
        let (security, rest) = rest.split_once("://").ok_or(FORM)?;
        let (listen, options) = rest.split_once('?').unwrap_or((rest, ""));
        if !(1..=NAME_BYTES_MAX).contains(&name.len()) {
            return Err("a listener's name has 1 to 64 letters");
        }
        let ((has_sasl, has_tls), listen) = (security_protocol(security)?, address(listen)?);
        let name = name.to_lowercase();
        let mut listener = Listener { name, has_sasl, has_tls, listen, ..Listener::default() };
        for option in options.split_terminator('&') {
            match option.split_once('=') {
                Some(("advertise", value)) => listener.advertise = Some(host_and_port(value)?),
                Some(("cert", path)) if has_tls => listener.files[0] = Some(path.into()),
                Some(("key", path)) if has_tls => listener.files[1] = Some(path.into()),
                Some(("client-ca", path)) if has_tls => listener.files[2] = Some(path.into()),
                _ => {
                    return Err(
                        "the options are advertise=, and with SSL cert=, key= and client-ca=",
                    );
                }
            }
        }
        Ok(listener)
    }
}
