use std::net::{TcpListener, UdpSocket};

use exo_net::{Bytes, Error, Event, Loss, Net, NetConfig, Warning};

use crate::support::*;

#[tokio::test]
async fn nodes_find_each_other_and_notice_a_departure() {
    let cluster = Cluster::new();
    let (mut a, mut b) = (cluster.start("a").await, cluster.start("b").await);
    assert_eq!(within(a.events.recv()).await, Some(up("b")));
    assert_eq!(within(b.events.recv()).await, Some(up("a")));
    let port = b.net.port();
    b.net.shutdown().await;
    assert_eq!(b.events.recv().await, None);
    assert_eq!(b.net.broadcast("t", Bytes::new()), Err(Error::Closed));
    let down = Event::PeerDown { node: "b".to_owned(), loss: Loss::Closed };
    assert_eq!(within(a.events.recv()).await, Some(down.clone()));

    let again = Node::start(NetConfig { port, ..cluster.config("b") }).await;
    assert_eq!(within(a.events.recv()).await, Some(up("b")));
    drop(again);
    assert_eq!(within(a.events.recv()).await, Some(down));
}

/// zenoh by itself takes a router that joins for one that has just left.
#[tokio::test]
async fn a_node_that_replaces_another_at_once_is_reached() {
    let cluster = Cluster::new();
    let (a, mut other) = cluster.pair().await;
    for id in ["c", "d", "e", "f", "g"] {
        other.net.shutdown().await;
        other = cluster.start(id).await;
        eventually(|| a.peers() == [id] && other.peers() == ["a"]).await;
    }
}

#[tokio::test]
async fn sixteen_nodes_form_one_cluster() {
    let cluster = Cluster::new();
    let ids: Vec<_> = (0..16).map(|index| format!("node{index}")).collect();
    let mut nodes = futures::future::join_all(ids.iter().map(|id| cluster.start(id))).await;
    all_up(&Vec::from_iter(&nodes)).await;
    for (node, id) in nodes.iter().zip(&ids) {
        node.net.storage().put(id, id.clone()).await.unwrap();
    }
    eventually(|| nodes.iter().all(|node| node.net.storage().dump("").len() == 16)).await;
    drop(nodes.pop());
    all_up(&Vec::from_iter(&nodes)).await;
    for node in &nodes {
        while let Some(event) = node.events.try_recv() {
            let is_expected = match &event {
                Event::PeerDown { node, .. } => node == "node15",
                other => matches!(other, Event::PeerUp { .. }),
            };
            assert!(is_expected, "{event:?}");
        }
    }
}

#[tokio::test]
async fn a_bootstrap_peer_is_dialled_until_it_starts_and_again_after_a_restart() {
    let (cluster, port) = (Cluster::new(), free_tcp_port());
    let own_port = free_tcp_port();
    let bootstrap_peers = vec![format!("localhost:{port}"), format!("127.0.0.1:{own_port}")];
    let config =
        NetConfig { port: own_port, bootstrap_peers, ..cluster.bootstrap_config("a", &[]) };
    let mut a = Node::start(config).await;
    for _ in 0..2 {
        let mut b = Node::start(NetConfig { port, ..cluster.config("b") }).await;
        a.expect(up("b")).await;
        b.expect(up("a")).await;
        b.net.shutdown().await;
    }
}

#[tokio::test]
async fn a_chain_relays_and_its_ends_part_when_the_middle_stops() {
    let cluster = Cluster::new();
    let mut a = Node::start(cluster.bootstrap_config("a", &[])).await;
    let b = Node::start(cluster.bootstrap_config("b", &[&a])).await;
    let c = Node::start(cluster.bootstrap_config("c", &[&b])).await;
    all_up(&[&a, &b, &c]).await;
    tokio::spawn(a.net.listen("echo").unwrap().answer(|_, request| async { request }));
    let request = Bytes::from(pattern(3 << 20, 0));
    assert_eq!(c.net.request("a", "echo", request.clone(), PATIENCE).await, Ok(request));
    b.net.shutdown().await;
    a.expect(Event::PeerDown { node: "c".to_owned(), loss: Loss::Closed }).await;
}

#[tokio::test]
async fn a_copied_id_is_reported_and_the_first_node_keeps_it() {
    let cluster = Cluster::new();
    // The sixteen nodes of another test can hold up the shared threads for seconds. If the first
    // node fell silent meanwhile, the copy would rightly take its place.
    let config = |id| NetConfig { silence_limit: PATIENCE / 3, ..cluster.config(id) };
    let (mut a, mut b) = (Node::start(config("a")).await, Node::start(config("b")).await);
    all_up(&[&a, &b]).await;
    let mut copy = Node::start(config("b")).await;
    for node in [&mut copy, &mut b, &mut a] {
        assert_eq!(node.warning().await, Warning::DuplicateNodeId { node: "b".to_owned() });
    }
    tokio::spawn(b.net.listen("who").unwrap().answer(|_, _| async { "original".into() }));
    assert_eq!(a.net.request("b", "who", Bytes::new(), PATIENCE).await.unwrap(), "original");
    assert_eq!((a.peers(), copy.peers()), (vec!["b".to_owned()], vec![]));
}

#[tokio::test]
async fn a_node_that_cannot_start_says_why() {
    let cluster = Cluster::new();
    let failure = async |config| Net::start(config).await.err().unwrap();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = tcp.local_addr().unwrap().port();
    let error = failure(NetConfig { port, ..cluster.config("a") }).await;
    assert_eq!(error, Error::PortInUse { what: "zenoh", port });

    let udp = UdpSocket::bind("239.255.222.137:0").unwrap();
    let port = udp.local_addr().unwrap().port();
    let error = failure(NetConfig { discovery_port: port, ..cluster.config("a") }).await;
    assert_eq!(error, Error::PortInUse { what: "discovery", port });

    let base = || cluster.config("a");
    for (config, cause) in [
        (cluster.config(""), "node id"),
        (NetConfig { interfaces: vec!["nope0".to_owned()], ..base() }, "\"nope0\""),
        (NetConfig { bootstrap_peers: vec!["studio".to_owned()], ..base() }, "HOST:PORT"),
        (NetConfig { cluster_key: Some(String::new()), ..base() }, "key is empty"),
        (NetConfig { namespace: "n".repeat(256), ..base() }, "namespace"),
    ] {
        let error = failure(config).await.to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn probes_measure_each_address_and_follow_the_peer() {
    let cluster = Cluster::new();
    let a = cluster.start("a").await;
    let b =
        Node::start(NetConfig { interfaces: vec!["lo0".to_owned()], ..cluster.config("b") }).await;
    let mut paths = a.net.paths();
    let addresses = b.net.addresses();
    assert!(addresses.iter().all(|address| address.interface.starts_with("lo")));
    let has_ipv4 = |paths: &Vec<exo_net::Path>| paths.iter().any(|path| path.address.is_ipv4());
    let found = within(paths.wait_for(|paths| paths.get("b").is_some_and(has_ipv4))).await;
    let found = found.unwrap().clone();
    assert_eq!(Vec::from_iter(found.keys()), ["b"]);
    for path in &found["b"] {
        assert!(addresses.iter().any(|address| address.ip == path.address.ip()));
        assert_eq!(path.address.port(), b.net.port());
        assert!(!path.round_trip.is_zero() && path.bytes_per_second > 0, "{path:?}");
    }
    drop(b);
    within(paths.wait_for(|paths| paths.is_empty())).await.unwrap();
}
