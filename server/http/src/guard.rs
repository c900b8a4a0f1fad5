//! Keeps web pages from using the operator's browser to reach the node.
//!
//! A page can point a name of its own at this address, so only names that the node was told of are
//! served. An IP address can't be pointed elsewhere, and is always served. A request that a page
//! makes across sites has an Origin other than its Host.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use esker_types::NodeOption::HttpHosts;

use crate::error::HttpError;

pub struct Hosts(Vec<String>);

impl Hosts {
    pub fn new(names: &[String]) -> Hosts {
        Hosts(names.iter().cloned().chain(["localhost".to_owned()]).collect())
    }

    fn allow(&self, host: Option<&[u8]>, origin: Option<&[u8]>) -> bool {
        let is_ours = |host: &[u8]| {
            Authority::try_from(host).is_ok_and(|authority| {
                let name = authority.host();
                name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                    || self.0.iter().any(|own| own.eq_ignore_ascii_case(name))
            })
        };
        let is_same_site = |origin: &[u8]| {
            let site = origin.strip_prefix(b"http://").or_else(|| origin.strip_prefix(b"https://"));
            site.is_some() && site == host
        };
        host.is_none_or(is_ours) && origin.is_none_or(is_same_site)
    }
}

pub async fn check(State(hosts): State<Arc<Hosts>>, request: Request, next: Next) -> Response {
    let [host, origin] =
        [HOST, ORIGIN].map(|name| request.headers().get(name).map(|it| it.as_bytes()));
    match hosts.allow(host, origin) {
        true => next.run(request).await,
        false => {
            let message =
                format!("The request has a foreign Host or Origin: allow a name with {HttpHosts}.");
            HttpError::new(StatusCode::FORBIDDEN, "forbidden", message).into_response()
        }
    }
}
