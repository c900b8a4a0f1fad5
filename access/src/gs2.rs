//! The GS2 header and the escaping of names (RFC 5801), which SCRAM and OAUTHBEARER share.

/// Takes off the GS2 header (RFC 5801), which may not ask for channel binding.
pub(crate) fn split_header(message: &str) -> Option<(Option<String>, &str)> {
    let rest = message.strip_prefix("n,").or_else(|| message.strip_prefix("y,"))?;
    match rest.split_once(',')? {
        ("" | "a=", rest) => Some((None, rest)),
        (acting_as, rest) => Some((Some(unescape(acting_as.strip_prefix("a=")?)), rest)),
    }
}

pub(crate) fn escape(name: &str) -> String {
    name.replace('=', "=3D").replace(',', "=2C")
}

pub(crate) fn unescape(name: &str) -> String {
    name.replace("=2C", ",").replace("=3D", "=")
}
