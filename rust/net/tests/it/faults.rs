use exo_net::{Bytes, Error, Event, Loss, NetConfig, Traffic};

use crate::process::{Process, SILENCE_LIMIT, serve_if_child};
use crate::support::*;

const ECHOED: &str = "Ok(b\"hi\")";
const DONE: &str = "Ok(())";

fn down(node: &str, loss: Loss) -> Event {
    Event::PeerDown { node: node.to_owned(), loss }
}

#[test]
fn a_killed_peer_is_lost_at_once_and_its_streams_fail() {
    serve_if_child();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (cluster, mut b) = (Cluster::new(), Process::spawn());
        let mut a = cluster.start("a").await;
        b.start("b", &cluster, "interface=lo");
        a.expect(up("b")).await;
        let mut stream = a.net.open("b", "echo", Traffic::Interactive).await.unwrap();
        b.signal(libc::SIGKILL);
        a.expect(down("b", Loss::Closed)).await;
        assert_eq!(stream.receiver.recv().await, Err(Error::PeerUnreachable("b".to_owned())));
    });
}

#[tokio::test]
async fn a_frozen_peer_holds_up_nobody_and_is_used_again_when_it_thaws() {
    let (cluster, mut frozen, mut c) = (Cluster::new(), Process::spawn(), Process::spawn());
    let mut a =
        Node::start(NetConfig { silence_limit: SILENCE_LIMIT, ..cluster.config("a") }).await;
    frozen.start("b", &cluster, "interface=lo");
    c.start("c", &cluster, "interface=lo");
    eventually(|| a.peers().len() == 2).await;
    frozen.ask_until("peers", "a c");
    let mut stream = a.net.open("b", "sink", Traffic::Bulk).await.unwrap();
    frozen.signal(libc::SIGSTOP);

    // Far more than the sockets on the way can hold.
    let chunk = Bytes::from(vec![0; 1 << 20]);
    (0..48).for_each(|_| a.net.send("b", "t", chunk.clone()).unwrap());
    assert_eq!(a.net.request("c", "echo", "hi".into(), PATIENCE).await.unwrap(), "hi");
    let flood = async {
        loop {
            if let Err(error) = stream.sender.send(chunk.clone()).await {
                return error;
            }
        }
    };
    assert_eq!(within(flood).await, Error::PeerUnreachable("b".to_owned()));
    a.expect(down("b", Loss::Silent)).await;

    frozen.signal(libc::SIGCONT);
    a.expect(up("b")).await;
    frozen.ask_until(
        "echo a",
        "Err(Refused { node: \"a\", reason: \"nothing serves \\\"echo\\\"\" })",
    );
    frozen.ask_until("echo c", ECHOED);
}

#[tokio::test]
async fn other_peers_do_not_wait_for_a_full_connection_to_time_out() {
    let (cluster, mut frozen) = (Cluster::new(), Process::spawn());
    let (a, c) = (cluster.start("a").await, cluster.start("c").await);
    tokio::spawn(c.net.listen("echo").unwrap().answer(|_, request| async { request }));
    frozen.start("b", &cluster, "interface=lo");
    eventually(|| a.peers() == ["b", "c"]).await;
    frozen.signal(libc::SIGSTOP);

    // Far more than the sockets on the way can hold.
    let chunk = Bytes::from(vec![0; 1 << 20]);
    for _ in 0..48 {
        a.net.send("b", "t", chunk.clone()).unwrap();
    }
    assert_eq!(a.net.request("c", "echo", "hi".into(), PATIENCE).await.unwrap(), "hi");
    assert_eq!(a.peers(), ["b", "c"], "the answer waited for the frozen peer to be dropped");
}

/// Lays a cable with this name at both ends, on 10.77.`subnet`.0/24 if one is given.
fn cable(name: &str, subnet: Option<u8>, ends: [&Process; 2]) {
    ends[0].ip(&format!("link add {name} type veth peer name {name} netns {}", ends[1].pid()));
    for (host, end) in (1..).zip(ends) {
        if let Some(subnet) = subnet {
            end.ip(&format!("address add 10.77.{subnet}.{host}/24 dev {name}"));
        }
        end.ip(&format!("link set {name} up"));
    }
}

fn machines<const N: usize>() -> Option<[Process; N]> {
    (0..N).map(|_| Process::isolated()).collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[test]
fn a_bare_cable_plugged_in_later_joins_two_keyed_nodes() {
    let (Some([mut a, mut b]), cluster) = (machines(), Cluster::new()) else { return };
    a.start("a", &cluster, "key=secret");
    b.start("b", &cluster, "key=secret");
    // Without IPv6 there is no such thing as a bare cable.
    let has_ipv6 = std::path::Path::new("/proc/net/if_inet6").exists();
    cable("cable", (!has_ipv6).then_some(1), [&a, &b]);
    a.ask_until("echo b", ECHOED);
    b.ask_until("echo a", ECHOED);
}

#[test]
fn a_split_is_silence_and_heals_with_both_sides_writes() {
    let (Some([mut a, mut b]), cluster) = (machines(), Cluster::new()) else { return };
    cable("cable", Some(1), [&a, &b]);
    a.start("a", &cluster, "");
    b.start("b", &cluster, "");
    assert_eq!(a.ask("put old 0"), DONE);
    b.ask_until("dump", r#"{"old": "0"}"#);
    a.ask_until("paths b", "[10.77.1.2]");

    a.ip("link set cable down");
    assert!(a.expect("PeerDown").contains("Silent") && b.expect("PeerDown").contains("Silent"));
    assert_eq!([a.ask("put both a"), a.ask("put mine a")], [DONE; 2]);
    assert_eq!([b.ask("put both b"), b.ask("delete old")], [DONE; 2]);

    a.ip("link set cable up");
    for node in [&mut a, &mut b] {
        node.ask_until("dump", r#"{"both": "b", "mine": "a"}"#);
    }
    a.ask_until("paths b", "[10.77.1.2]");
}

#[test]
fn a_daisy_chain_is_one_cluster_with_paths_only_between_neighbours() {
    let (Some([mut a, mut b, mut c]), cluster) = (machines(), Cluster::new()) else { return };
    cable("left", Some(1), [&a, &b]);
    cable("right", Some(2), [&b, &c]);
    for (node, id) in [(&mut a, "a"), (&mut b, "b"), (&mut c, "c")] {
        node.start(id, &cluster, "");
    }
    a.ask_until("echo c", ECHOED);
    a.ask_until("paths b", "[10.77.1.2]");
    a.ask_until("paths c", "[]");
    // Closing the ring and then opening it elsewhere leaves the same three nodes.
    cable("back", Some(3), [&a, &c]);
    a.ask_until("paths c", "[10.77.3.2]");
    a.ip("link delete left");
    a.ask_until("paths b", "[]");
    a.ask_until("echo b", ECHOED);
}

#[test]
fn named_interfaces_are_the_only_ones_used_even_as_their_addresses_change() {
    let (Some([mut a, mut b, mut c]), cluster) = (machines(), Cluster::new()) else { return };
    cable("other", Some(2), [&a, &c]);
    c.start("c", &cluster, "");
    a.start("a", &cluster, "interface=lo interface=named");
    assert!(a.expect("Warning").contains("waiting for it"));
    b.start("b", &cluster, "");
    cable("unnamed", Some(3), [&a, &b]);
    cable("named", Some(1), [&a, &b]);
    a.ask_until("paths b", "[10.77.1.2]");
    a.ip("address add 10.77.1.9/24 dev named");
    b.ask_until("paths a", "[10.77.1.1, 10.77.1.9]");
    assert_eq!([a.ask("peers"), c.ask("peers")], ["b", ""]);
}

#[test]
fn loopback_serves_without_ipv6_or_the_multicast_flag() {
    let (Some([mut a]), cluster) = (machines(), Cluster::new()) else { return };
    a.ip("link set lo multicast off");
    a.inside("ip -6 address flush dev lo || true");
    let mut b = Process::beside(&a);
    a.start("a", &cluster, "interface=lo");
    b.start("b", &cluster, "interface=lo");
    a.ask_until("echo b", ECHOED);
    b.ask_until("paths a", "[127.0.0.1]");
}
