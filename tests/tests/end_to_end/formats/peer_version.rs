//! A node of the first release and a node of this build can't share a cluster, and both report why.
//!
//! The tests imitate the first release by sending the bytes that its binary sends.

use std::collections::BTreeMap;

use esker_replication::Hello;
use esker_tests::{Esker, WAIT_LIMIT, eventually};
use esker_types::NodeId;
use esker_types::envelope::unpack;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

const REFUSAL: &str = "node 7 speaks peer versions 1 to 1, and this node 2 to 2: \
                       stop every node, and then start them all with the new release";

/// Sends the hello of an empty node 7 of the first release. A request and a response have the same
/// bytes.
async fn send_old_hello(stream: &mut TcpStream) {
    let head: &[u8] = b"\x81\xa5Hello\x85\xa7version\x01\xabversion_min\x01\
        \xa2id\xcf\x00\x00\x00\x07\x86\x27\xd7\x83\xa7cluster\xc0\xa7address\xa0";
    let lengths = [8 + head.len() as u32, 0, head.len() as u32].map(u32::to_be_bytes);
    stream.write_all(&[lengths.as_flattened(), head].concat()).await.unwrap();
}

/// The first release refuses a hello whose oldest version is above 1, and names its sender.
async fn assert_first_release_refuses_hello(stream: &mut TcpStream) {
    let mut frame = vec![0; stream.read_u32().await.unwrap() as usize];
    stream.read_exact(&mut frame).await.unwrap();
    let hello = &unpack::<BTreeMap<String, Hello>>(&frame[8..]).unwrap()["Hello"];
    assert_eq!(hello.id.node, NodeId(3));
    assert!(hello.version_min > 1, "{hello:?}");
}

async fn assert_refused(node: &Esker, stream: &mut TcpStream) {
    let mut rest = Vec::new();
    timeout(WAIT_LIMIT, stream.read_to_end(&mut rest)).await.unwrap().unwrap();
    assert_eq!(rest, b"", "the node sent more after its hello");
    eventually("the refusal is logged", async || node.log().contains(REFUSAL)).await;
}

fn node_in(bucket: &TempDir) -> Esker {
    let node = Esker::new().flag("--object-store", &format!("file://{}", bucket.path().display()));
    let address = node.peer_address();
    node.flag("--node-id", "3").flag("--peer-listen", &address)
}

#[tokio::test]
async fn a_connecting_node_of_the_first_release_is_refused_and_named_in_the_log() {
    let bucket = TempDir::new().unwrap();
    let mut node = node_in(&bucket).start().await;
    for _ in 0..3 {
        let mut stream = TcpStream::connect(node.peer_address()).await.unwrap();
        send_old_hello(&mut stream).await;
        assert_first_release_refuses_hello(&mut stream).await;
        assert_refused(&node, &mut stream).await;
    }
    assert_eq!(node.log().matches(REFUSAL).count(), 1, "{}", node.log());
    node.assert_no_crash();
}

#[tokio::test]
async fn a_seed_of_the_first_release_is_refused_and_named_in_the_log() {
    let (bucket, seed) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let node = node_in(&bucket);
    let seeds = format!("{},{}", node.peer_address(), seed.local_addr().unwrap());
    let mut node = node.flag("--seeds", &seeds);
    node.spawn();
    // The node has the lower id, so it would found a cluster if it mistook the seed for an empty
    // node that it can work with.
    for _ in 0..3 {
        let (mut stream, _) = timeout(WAIT_LIMIT, seed.accept()).await.unwrap().unwrap();
        assert_first_release_refuses_hello(&mut stream).await;
        send_old_hello(&mut stream).await;
        assert_refused(&node, &mut stream).await;
    }
    assert_eq!(node.process().stdout(), "", "the node printed its ready line");
    node.assert_no_crash();
}
