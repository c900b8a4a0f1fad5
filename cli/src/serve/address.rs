//! Parses the `HOST:PORT` values of flags.

pub fn host_and_port(text: &str) -> Result<(String, u16), &'static str> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or_default();
    let port = port.parse().ok().filter(|_| !host.is_empty() && !host.contains('/'));
    Ok((
        host.trim_matches(['[', ']']).to_owned(),
        port.ok_or("write host:port, such as 127.0.0.1:9092")?,
    ))
}

pub fn address(text: &str) -> Result<String, &'static str> {
    host_and_port(text).map(|_| text.trim().to_owned())
}
