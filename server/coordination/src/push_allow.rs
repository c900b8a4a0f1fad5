//! Decides which destinations a webhook may have. Whoever can set up a queue chooses its URL, and
//! must not be able to reach the node's own network that way.
//!
//! Every address that a host resolves to must be in an allowed range, or be public while the host's
//! name is allowed. Link-local addresses, where clouds serve their credentials, are never allowed.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;

/// Never allowed, like link-local addresses: "this network", multicast and above, and two clouds'
/// metadata services.
const NEVER: [&str; 8] = [
    "169.254.0.0/16",
    "fe80::/10",
    "0.0.0.0/8",
    "::/128",
    "224.0.0.0/3",
    "ff00::/8",
    "100.100.100.200/32",
    "fd00:ec2::/32",
];
const PRIVATE: [&str; 7] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
];
/// The public IPv6 range, and then the parts of it that tunnel to IPv4.
const GLOBAL: [&str; 1] = ["2000::/3"];
const TUNNELS: [&str; 2] = ["2001::/32", "2002::/16"];
const TRANSLATED: [&str; 1] = ["64:ff9b::/96"];

/// One entry in the list of allowed webhook destinations.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Range(IpNet),
    /// A host name. With `*.` in front, it matches every name below that domain.
    Name(String),
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Destination, &'static str> {
        let range =
            |text: &str| text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        let form = "give a range, an address or a name, perhaps with a port, as in 10.0.0.0/8 or *.example.com:443";
        let (host, port) = match text.trim().rsplit_once(':') {
            Some((host, port)) if range(text.trim()).is_none() => {
                (host, Some(port.parse().or(Err(form))?))
            }
            _ => (text.trim(), None),
        };
        let name = host.strip_prefix("*.").unwrap_or(host);
        let is_name = !name.is_empty()
            && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        let hosts = range(host.trim_matches(['[', ']'])).map(Hosts::Range);
        Ok(Destination {
            hosts: hosts.or(is_name.then(|| Hosts::Name(host.to_lowercase()))).ok_or(form)?,
            port,
        })
    }
}

fn is_in(ranges: &[&str], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.parse::<IpNet>().is_ok_and(|range| range.contains(&address)))
}

fn is_public(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(_) => !is_in(&PRIVATE, address),
        IpAddr::V6(_) => is_in(&GLOBAL, address) && !is_in(&TUNNELS, address),
    }
}

/// The IPv4 address that an IPv6 one stands for, if any.
fn unwrapped(address: IpAddr) -> IpAddr {
    let inner = |it: Ipv6Addr| Ipv4Addr::from_bits(it.to_bits() as u32).into();
    match address {
        IpAddr::V6(it) if is_in(&TRANSLATED, address) => inner(it),
        _ => address.to_canonical(),
    }
}

/// Whether the host could be allowed, and so is worth resolving. A DNS lookup reveals the name to
/// the domain's owner.
pub fn might_allow(allowed: &[Destination], host: &str, port: u16) -> bool {
    let on_port = allowed.iter().filter(|it| it.port.is_none_or(|only| only == port));
    { on_port }.any(|it| matches!(it.hosts, Hosts::Range(_)) || it.names(host))
}

pub fn allows(allowed: &[Destination], host: &str, port: u16, addresses: &[IpAddr]) -> bool {
    let allows_one = |address: IpAddr| {
        let mut on_port = allowed.iter().filter(|it| it.port.is_none_or(|only| only == port));
        !is_in(&NEVER, address)
            && on_port.any(|it| match &it.hosts {
                Hosts::Range(range) => range.contains(&address),
                Hosts::Name(_) => it.names(host) && is_public(address),
            })
    };
    !addresses.is_empty() && addresses.iter().copied().map(unwrapped).all(allows_one)
}

impl Destination {
    fn names(&self, host: &str) -> bool {
        let Hosts::Name(name) = &self.hosts else { return false };
        name.strip_prefix('*').map_or(host == name, |suffix| host.ends_with(suffix))
    }
}

#[test]
fn a_webhook_reaches_only_what_is_allowed() {
    for (list, host, port, addresses, expected) in [
        ("10.0.0.0/8", "a.internal", 80, "10.1.2.3", true),
        ("10.0.0.0/8", "a.internal", 80, "10.1.2.3 192.168.0.1", false),
        ("10.0.0.0/8", "a.internal", 80, "", false),
        ("10.0.0.0/8", "a.internal", 80, "::ffff:10.1.2.3", true),
        ("127.0.0.1:8080", "localhost", 8080, "127.0.0.1", true),
        ("127.0.0.1:8080", "localhost", 9644, "127.0.0.1", false),
        ("[::1]:8080", "localhost", 8080, "::1", true),
        ("::1", "localhost", 1, "::1", true),
        ("Hooks.Example", "hooks.example", 443, "203.0.113.9 2001:db8::1", true),
        ("hooks.example", "hooks.example", 443, "127.0.0.1", false),
        ("hooks.example", "hooks.example", 443, "::ffff:192.168.1.1", false),
        ("hooks.example", "hooks.example", 443, "64:ff9b::a00:1", false),
        ("hooks.example", "hooks.example", 443, "2002:a00:1::", false),
        ("hooks.example", "hooks.example", 443, "fd12::1", false),
        ("hooks.example", "other.example", 443, "203.0.113.9", false),
        ("*.example.com:443", "a.b.example.com", 443, "203.0.113.9", true),
        ("*.example.com", "badexample.com", 443, "203.0.113.9", false),
        ("0.0.0.0/0 ::/0", "a", 80, "169.254.169.254", false),
        ("0.0.0.0/0 ::/0", "a", 80, "::ffff:169.254.169.254", false),
        ("0.0.0.0/0 ::/0", "a", 80, "fd00:ec2::254", false),
        ("0.0.0.0/0 ::/0", "a", 80, "0.0.0.0", false),
        ("", "a", 80, "203.0.113.9", false),
    ] {
        let allowed: Vec<Destination> =
            list.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let addresses: Vec<_> =
            addresses.split_whitespace().map(|it| it.parse().unwrap()).collect();
        assert_eq!(allows(&allowed, host, port, &addresses), expected, "{list} {addresses:?}");
        assert!(!expected || might_allow(&allowed, host, port));
    }
    let all = [&NEVER[..], &PRIVATE, &GLOBAL, &TUNNELS, &TRANSLATED].concat();
    assert!(all.iter().all(|range| range.parse::<IpNet>().is_ok()));
    assert!(
        ["", "*", "https://a.example", "a.example/x", "a:b"]
            .iter()
            .all(|it| it.parse::<Destination>().is_err())
    );
}
