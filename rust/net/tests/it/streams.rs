use std::time::Duration;

use exo_net::{Bytes, Error, Stream, Traffic};
use futures::FutureExt;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// The opener's end, then the acceptor's.
async fn connect(from: &Node, to: &Node, traffic: Traffic) -> (Stream, Stream) {
    let mut listener = to.net.listen("service").unwrap();
    let opened = from.net.open(to.net.node_id(), "service", traffic).await.unwrap();
    (opened, within(listener.accept()).await.unwrap())
}

#[tokio::test]
async fn messages_of_any_size_cross_in_order_to_a_peer_and_to_oneself() {
    let (a, b) = Cluster::new().pair().await;
    let sizes = [0, 1, 128 << 10, (128 << 10) + 1, 20 << 20, 0, 7];
    for target in [&b, &a] {
        let (Stream { mut sender, mut receiver, .. }, mut far) =
            connect(&a, target, Traffic::Bulk).await;
        assert_eq!(far.peer, "a");
        tokio::spawn(async move {
            for (seed, size) in (0..).zip(sizes) {
                sender.send(pattern(size, seed).into()).await.unwrap();
            }
            sender.finish();
        });
        for (seed, size) in (0..).zip(sizes) {
            assert!(within(far.receiver.recv()).await == Ok(Some(pattern(size, seed).into())));
        }
        assert_eq!(within(far.receiver.recv()).await, Ok(None));

        far.sender.send("last words".into()).await.unwrap();
        drop(far);
        assert_eq!(within(receiver.recv()).await, Ok(Some("last words".into())));
        assert_eq!(within(receiver.recv()).await, Err(Error::StreamClosed));
    }
}

#[tokio::test]
async fn a_reader_that_does_not_read_holds_up_only_its_own_writer() {
    let (a, b) = Cluster::new().pair().await;
    tokio::spawn(b.net.listen("echo").unwrap().answer(|_, request| async { request }));
    let (mut near, far) = connect(&a, &b, Traffic::Interactive).await;
    let (chunk, mut sent) = (Bytes::from(vec![0; 1 << 20]), 0);
    for _ in 0..50 {
        sent += near.sender.send(chunk.clone()).now_or_never().into_iter().count();
        assert_eq!(a.net.request("b", "echo", "hi".into(), PATIENCE).await.unwrap(), "hi");
    }
    assert!(sent <= 10, "{sent} MiB were taken");
    drop(far);
    assert_eq!(within(near.sender.closed()).await, Error::StreamClosed);
    assert_eq!(near.sender.send(chunk).await, Err(Error::StreamClosed));
}

#[tokio::test]
async fn a_stream_loses_nothing_while_other_nodes_come_and_go() {
    let cluster = Cluster::new();
    let (a, b) = cluster.pair().await;
    let (mut near, mut far) = connect(&a, &b, Traffic::Interactive).await;
    let churn = async {
        for id in ["c", "d", "e"] {
            let passer = cluster.start(id).await;
            eventually(|| passer.peers().len() >= 2).await;
        }
    };
    let talk = async {
        for index in 0u64.. {
            near.sender.send(index.to_string().into()).await.unwrap();
            assert_eq!(within(far.receiver.recv()).await, Ok(Some(index.to_string().into())));
        }
    };
    tokio::select! {
        () = churn => {}
        () = talk => {}
    }
    drop(b);
    assert!(within(near.receiver.recv()).await.is_err());
    assert_eq!(within(far.sender.closed()).await, Error::Closed);
}

/// Forwards one connection to `port`, and cuts it a megabyte in, losing what is in flight.
async fn forward_then_cut(proxy: TcpListener, port: u16) {
    loop {
        let (mut near, _) = proxy.accept().await.unwrap();
        let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
        let (from_near, mut to_near) = near.split();
        let (mut from_far, mut to_far) = far.split();
        let mut from_near = from_near.take(1 << 20);
        tokio::select! {
            _ = tokio::io::copy(&mut from_near, &mut to_far) => {}
            _ = tokio::io::copy(&mut from_far, &mut to_near) => {}
        }
        // A connection that ended sooner was given up in its handshake, and is dialled again.
        if from_near.limit() == 0 {
            return;
        }
    }
}

#[tokio::test]
async fn a_stream_loses_nothing_when_its_route_breaks_and_another_remains() {
    const MESSAGE_BYTES: usize = 100_000;
    let cluster = Cluster::new();
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let relay = Node::start(cluster.bootstrap_config("relay", &[])).await;
    let b = Node::start(cluster.bootstrap_config("b", &[&relay])).await;
    let mut config = cluster.bootstrap_config("a", &[&relay]);
    config.bootstrap_peers.push(proxy.local_addr().unwrap().to_string());
    let a = Node::start(config).await;
    // The proxy does not answer yet, so this is the route through the relay.
    all_up(&[&a, &b, &relay]).await;
    let (mut near, mut far) = connect(&a, &b, Traffic::Bulk).await;

    // The stream moves to the direct route when that appears, and so brings about the cut.
    let direct = tokio::spawn(forward_then_cut(proxy, b.net.port()));
    let write = async move {
        let mut sent = 0;
        while !direct.is_finished() {
            near.sender.send(pattern(MESSAGE_BYTES, sent as u8).into()).await.unwrap();
            sent += 1;
        }
        direct.await.unwrap();
        near.sender.finish();
        sent
    };
    let read = async {
        let mut received = 0;
        while let Some(message) = far.receiver.recv().await.unwrap() {
            assert!(message == pattern(MESSAGE_BYTES, received as u8), "message {received}");
            received += 1;
        }
        received
    };
    let (sent, received): (usize, usize) = within(async { tokio::join!(write, read) }).await;
    assert_eq!(sent, received);
}

#[tokio::test]
async fn a_request_that_cannot_be_answered_says_why() {
    let (a, b) = Cluster::new().pair().await;
    let ask = |node, deadline| a.net.request(node, "slow", Bytes::new(), deadline);
    assert_eq!(ask("c", PATIENCE).await, Err(Error::PeerUnreachable("c".to_owned())));
    let refused = ask("b", PATIENCE).await.unwrap_err().to_string();
    assert_eq!(refused, "node b refused the stream: nothing serves \"slow\"");
    tokio::spawn(b.net.listen("slow").unwrap().answer(|_, _| std::future::pending()));
    assert!(b.net.listen("slow").is_err());
    assert!(matches!(ask("b", Duration::from_millis(50)).await, Err(Error::Timeout(_))));
}
