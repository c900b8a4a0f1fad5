//! What the proxy remembers of a request.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use hyper::http::request::Parts;

#[derive(Clone, Debug)]
pub struct StoreRequest {
    pub method: String,
    /// With the bucket's name before the key, and the query if there is one.
    pub path: String,
    /// The `Range` header, such as `bytes=0-1023`.
    pub range: Option<String>,
    /// Empty if the request is not signed.
    pub access_key: String,
    /// The names are in lower case.
    pub headers: Vec<(String, String)>,
    pub began: Instant,
    /// When the reply was sent in full, or given up. A held upload also has to reach the store.
    pub ended: Option<Instant>,
    /// The bytes of the reply's body that were sent so far.
    pub response_bytes: u64,
}

impl StoreRequest {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(each, _)| each == name).map(|(_, value)| value.as_str())
    }

    /// Whether this is a request of `method` for a fragment.
    pub fn moves_fragment(&self, method: &str) -> bool {
        self.method == method && self.path.ends_with(".fragment")
    }
}

/// A request that is under way. Dropping this marks its end.
pub struct Recording(pub Arc<Mutex<StoreRequest>>);

impl Recording {
    pub fn begin(head: &Parts) -> Recording {
        let headers = head.headers.iter().map(|(name, value)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
        });
        let header = |name| head.headers.get(name)?.to_str().ok();
        let signature = header("authorization").and_then(|value| value.split_once("Credential="));
        let access_key = signature.and_then(|(_, scope)| scope.split('/').next());
        Recording(Arc::new(Mutex::new(StoreRequest {
            method: head.method.to_string(),
            path: head.uri.to_string(),
            range: header("range").map(str::to_owned),
            access_key: access_key.unwrap_or_default().to_owned(),
            headers: headers.collect(),
            began: Instant::now(),
            ended: None,
            response_bytes: 0,
        })))
    }

    pub fn replied(&self, size_bytes: usize) {
        self.0.lock().unwrap().response_bytes += size_bytes as u64;
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.0.lock().unwrap().ended = Some(Instant::now());
    }
}
