use std::sync::Arc;

use exo_net::{Bytes, Event, NetConfig, PROTOCOL_VERSION, Refusal, Warning};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

fn keyed(config: NetConfig, key: Option<&str>) -> NetConfig {
    NetConfig { cluster_key: key.map(str::to_owned), ..config }
}

async fn refusal(node: &mut Node) -> (String, Refusal) {
    match node.warning().await {
        Warning::Refused { node, reason, .. } => (node, reason),
        other => panic!("{other}"),
    }
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    seen: Arc<Mutex<Vec<u8>>>,
) {
    let mut chunk = Vec::with_capacity(1 << 16);
    while from.read_buf(&mut chunk).await.is_ok_and(|length| length > 0) {
        seen.lock().extend(&chunk);
        let _ = to.write_all(&std::mem::take(&mut chunk)).await;
    }
}

#[tokio::test]
async fn only_a_cluster_key_hides_what_nodes_say() {
    for key in [None, Some("correct horse")] {
        let cluster = Cluster::new();
        let a = Node::start(keyed(cluster.bootstrap_config("a", &[]), key)).await;
        let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let bootstrap_peers = vec![relay.local_addr().unwrap().to_string()];
        let (seen, port) = (Arc::new(Mutex::new(Vec::new())), a.net.port());
        let record = seen.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = relay.accept().await {
                let far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                let (near, far) = (near.into_split(), far.into_split());
                tokio::spawn(copy(near.0, far.1, record.clone()));
                tokio::spawn(copy(far.0, near.1, record.clone()));
            }
        });
        let b = Node::start(keyed(NetConfig { bootstrap_peers, ..cluster.config("b") }, key)).await;
        all_up(&[&a, &b]).await;
        tokio::spawn(a.net.listen("echo").unwrap().answer(|_, request| async { request }));
        let secret = Bytes::from("a private prompt");
        assert_eq!(b.net.request("a", "echo", secret.clone(), PATIENCE).await, Ok(secret.clone()));
        let is_visible = seen.lock().windows(secret.len()).any(|window| window == secret);
        assert_eq!(is_visible, key.is_none());
    }
}

/// zenoh's own TLS crashes under this load.
#[tokio::test(flavor = "multi_thread")]
async fn an_encrypted_connection_carries_bulk_both_ways_at_once() {
    let cluster = Cluster::new();
    let a = Node::start(keyed(cluster.config("a"), Some("key"))).await;
    let b = Node::start(keyed(cluster.config("b"), Some("key"))).await;
    all_up(&[&a, &b]).await;
    tokio::spawn(a.net.listen("echo").unwrap().answer(|_, request| async { request }));
    let request = Bytes::from(pattern(8 << 20, 0));
    let echoes = (0..8).map(|_| b.net.request("a", "echo", request.clone(), PATIENCE));
    for echo in futures::future::join_all(echoes).await {
        assert!(echo.unwrap() == request);
    }
}

#[tokio::test]
async fn both_sides_learn_once_that_their_keys_do_not_match() {
    let cluster = Cluster::new();
    let mut a = Node::start(keyed(cluster.config("a"), Some("one"))).await;
    for (id, key, ours, theirs) in [
        ("b", Some("two"), Refusal::KeyDiffers, Refusal::KeyDiffers),
        ("c", None, Refusal::KeyMissing, Refusal::KeyRequired),
    ] {
        for _ in 0..2 {
            let mut stranger = Node::start(keyed(cluster.config(id), key)).await;
            assert_eq!(refusal(&mut stranger).await, ("a".to_owned(), theirs.clone()));
            assert!(stranger.peers().is_empty());
            stranger.net.shutdown().await;
        }
        assert_eq!(refusal(&mut a).await, (id.to_owned(), ours));
    }
    let _friend = Node::start(keyed(cluster.config("d"), Some("one"))).await;
    assert_eq!(within(a.events.recv()).await, Some(up("d")));
}

#[tokio::test]
async fn another_namespace_is_refused_whether_heard_or_dialled() {
    let (ours, mut theirs) = (Cluster::new(), Cluster::new());
    theirs.discovery_port = ours.discovery_port;
    let mut a = ours.start("a").await;
    for (id, config) in [("b", theirs.config("b")), ("c", theirs.bootstrap_config("c", &[&a]))] {
        let mut stranger = Node::start(config).await;
        let reason = |ours: &Cluster, theirs: &Cluster| Refusal::Namespace {
            ours: ours.namespace.clone(),
            theirs: theirs.namespace.clone(),
        };
        assert_eq!(refusal(&mut a).await, (id.to_owned(), reason(&ours, &theirs)));
        assert_eq!(refusal(&mut stranger).await, ("a".to_owned(), reason(&theirs, &ours)));
        assert!(a.peers().is_empty() && stranger.peers().is_empty());
    }
}

#[tokio::test]
async fn a_newer_protocol_is_named_and_stray_bytes_do_no_harm() {
    let cluster = Cluster::new();
    let mut a = cluster.start("a").await;
    let theirs = PROTOCOL_VERSION + 1;
    let identity = json!({"protocol": theirs, "namespace": cluster.namespace, "node": "new", "incarnation": 1});
    let hello = json!({"exo": identity, "purpose": "unheard of"}).to_string();
    let hello = [b"exo:", &(hello.len() as u16).to_be_bytes()[..], hello.as_bytes()].concat();
    let strays = [&b"GET / HTTP/1.1\r\n\r\n"[..], b"exo:\xff\xff", b"exo:\0\x02{}", &hello[..20]];
    for bytes in strays.into_iter().chain([&pattern(4096, 0)[..], &hello]) {
        let mut socket = TcpStream::connect(("127.0.0.1", a.net.port())).await.unwrap();
        socket.write_all(bytes).await.unwrap();
        let _ = socket.shutdown().await;
        let _ = within(socket.read_to_end(&mut Vec::new())).await;
    }
    assert_eq!(refusal(&mut a).await, ("new".to_owned(), Refusal::Protocol { theirs }));
    let _b = cluster.start("b").await;
    assert!(matches!(within(a.events.recv()).await, Some(Event::PeerUp { .. })));
}
