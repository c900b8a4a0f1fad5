//! Connecting to a host by its name, however slow the name server is.
//!
//! Callers give a connection a second or two, and then try again. So a look-up goes on after its
//! caller has given up, and its answer is remembered. Each connection still asks the name server,
//! but takes the remembered answer if a new one does not come at once.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// How long a connection waits for a new answer when it has an old one.
const NEW_ANSWER_WAIT: Duration = Duration::from_millis(100);
/// A name's next address is tried after this long, so that an address that drops packets does not
/// block the others.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
const NAMES_MAX: usize = 1024;

static NAMES: Mutex<BTreeMap<String, Name>> = Mutex::new(BTreeMap::new());

type Answer = Result<Vec<SocketAddr>, String>;

#[derive(Default)]
struct Name {
    /// The last answer that was not a failure.
    known: Option<Vec<SocketAddr>>,
    /// The look-up that is under way. All connections to the name share it.
    pending: Option<watch::Receiver<Option<Answer>>>,
    is_failing: bool,
}

/// Connects to `host:port`.
pub(super) async fn connect(address: &str) -> io::Result<TcpStream> {
    if let Ok(socket) = address.parse::<SocketAddr>() {
        return TcpStream::connect(socket).await;
    }
    let mut untried = resolve(address).await?.into_iter();
    let mut attempts = JoinSet::new();
    let mut failure = io::Error::other("the name has no address");
    loop {
        if let Some(socket) = untried.next() {
            attempts.spawn(TcpStream::connect(socket));
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
            () = sleep(NEXT_ADDRESS_DELAY), if !untried.as_slice().is_empty() => {}
        }
    }
}

async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    let (mut pending, known) = {
        let mut names = NAMES.lock();
        if names.len() >= NAMES_MAX {
            names.retain(|_, name| name.pending.is_some());
        }
        let name = names.entry(address.to_owned()).or_default();
        let pending = name.pending.take().map_or_else(|| start_look_up(address), Ok)?;
        (name.pending.insert(pending).clone(), name.known.clone())
    };
    let answer = async {
        let answer = pending.wait_for(Option::is_some).await.map_err(io::Error::other)?.clone();
        answer.unwrap_or(Ok(Vec::new())).map_err(io::Error::other)
    };
    match known {
        Some(known) => timeout(NEW_ANSWER_WAIT, answer).await.unwrap_or(Ok(known)),
        None => answer.await,
    }
}

/// A look-up can't be cancelled. It has a thread of its own, so that it holds up no disk work.
fn start_look_up(address: &str) -> io::Result<watch::Receiver<Option<Answer>>> {
    let ((sender, pending), address) = (watch::channel(None), address.to_owned());
    std::thread::Builder::new().name("look-up".to_owned()).spawn(move || {
        let answer: Answer =
            address.to_socket_addrs().map(Vec::from_iter).map_err(|error| error.to_string());
        let mut names = NAMES.lock();
        let name = names.entry(address.clone()).or_default();
        let was_failing = name.is_failing;
        name.is_failing = answer.is_err();
        name.known = answer.clone().ok().or(name.known.take());
        name.pending = None;
        drop(names);
        if let (Err(error), false) = (&answer, was_failing) {
            tracing::warn!("can't look up {address}: {error}");
        }
        sender.send_replace(Some(answer));
    })?;
    Ok(pending)
}
