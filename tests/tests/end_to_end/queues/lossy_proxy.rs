//! A proxy to a node's Kafka port that drops the answer to one request.

use std::io;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

/// Hands over the connection of the client whose answer was dropped. The connection is still open.
type ConnectionSender = oneshot::Sender<TcpStream>;

pub struct LossyProxy {
    pub address: String,
    intercepted: oneshot::Receiver<TcpStream>,
    task: JoinHandle<()>,
}

impl LossyProxy {
    /// Starts a proxy that drops the answer to the first request that contains `text`.
    pub async fn start(node: String, text: String) -> LossyProxy {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (sender, intercepted) = oneshot::channel();
        let sender = Arc::new(Mutex::new(Some(sender)));
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                relays.spawn(relay(client, node.clone(), text.clone(), sender.clone()));
            }
        });
        LossyProxy { address, intercepted, task }
    }

    /// Returns the client's connection once the node has answered. The client keeps waiting until
    /// the caller drops that connection.
    pub async fn lose_answer(&mut self) -> TcpStream {
        let intercepted =
            tokio::time::timeout(esker_tests::WAIT_LIMIT, &mut self.intercepted).await;
        intercepted.expect("the request never came").unwrap()
    }
}

impl Drop for LossyProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(
    mut client: TcpStream,
    node: String,
    text: String,
    intercepted: Arc<Mutex<Option<ConnectionSender>>>,
) -> io::Result<()> {
    let mut node = TcpStream::connect(node).await?;
    loop {
        let request = read_frame(&mut client).await?;
        node.write_all(&request).await?;
        let answer = read_frame(&mut node).await?;
        let is_match = String::from_utf8_lossy(&request).contains(&text);
        let intercepted = intercepted.lock().unwrap().take_if(|_| is_match);
        if let Some(intercepted) = intercepted {
            intercepted.send(client).ok();
            return Ok(());
        }
        client.write_all(&answer).await?;
    }
}

async fn read_frame(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let size_bytes = stream.read_u32().await?;
    let mut frame = size_bytes.to_be_bytes().to_vec();
    frame.resize(4 + size_bytes as usize, 0);
    stream.read_exact(&mut frame[4..]).await?;
    Ok(frame)
}
