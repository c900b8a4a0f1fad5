//! A proxy to a node's Kafka port that drops the answer to one request.

use std::io;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

/// The client's connection, which has yet to be closed.
type Victim = oneshot::Sender<TcpStream>;

pub struct LossyProxy {
    pub address: String,
    victim: oneshot::Receiver<TcpStream>,
    task: JoinHandle<()>,
}

impl LossyProxy {
    /// It drops the answer to the first request that contains `text`.
    pub async fn start(node: String, text: String) -> LossyProxy {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (sender, victim) = oneshot::channel();
        let sender = Arc::new(Mutex::new(Some(sender)));
        let task = tokio::spawn(async move {
            let mut relays = JoinSet::new();
            loop {
                let (client, _) = listener.accept().await.unwrap();
                relays.spawn(relay(client, node.clone(), text.clone(), sender.clone()));
            }
        });
        LossyProxy { address, victim, task }
    }

    /// Returns once the node has answered. The client waits until the result is dropped.
    pub async fn lose_answer(&mut self) -> TcpStream {
        let victim = tokio::time::timeout(esker_tests::PATIENCE, &mut self.victim).await;
        victim.expect("the request never came").unwrap()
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
    victim: Arc<Mutex<Option<Victim>>>,
) -> io::Result<()> {
    let mut node = TcpStream::connect(node).await?;
    loop {
        let request = read_frame(&mut client).await?;
        node.write_all(&request).await?;
        let answer = read_frame(&mut node).await?;
        let is_wanted = String::from_utf8_lossy(&request).contains(&text);
        let victim = victim.lock().unwrap().take_if(|_| is_wanted);
        if let Some(victim) = victim {
            victim.send(client).ok();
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
