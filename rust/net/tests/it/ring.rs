use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use exo_net::link::{LinkEvent, RingConfig, RingLink};
use exo_net::{Error, Result};

use crate::support::{PATIENCE, free_tcp_port, pattern};

fn configs(size: usize, key: Option<&str>) -> Vec<RingConfig> {
    let hosts: Vec<_> =
        (0..size).map(|_| SocketAddr::from(([127, 0, 0, 1], free_tcp_port()))).collect();
    let config = |rank| RingConfig {
        group: "model/*#1".to_owned(),
        rank,
        hosts: hosts.clone(),
        cluster_key: key.map(str::to_owned),
        has_mlx_ring: false,
        deadline: PATIENCE,
    };
    (0..size).map(config).collect()
}

/// Each rank sends its number the moment that it is open.
fn open_all(configs: Vec<RingConfig>) -> Vec<Result<(RingLink, Receiver<LinkEvent>)>> {
    let open = |config: RingConfig| {
        let ((sender, events), rank) = (channel(), config.rank);
        let link = RingLink::open(config, move |event| drop(sender.send(event)), drop)?;
        link.send(vec![rank as u8]).map(|()| (link, events))
    };
    let threads: Vec<_> = configs.into_iter().map(|c| thread::spawn(move || open(c))).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).collect()
}

#[test]
fn messages_go_round_in_order_and_a_departure_is_reported() {
    for (size, key) in [(2, None), (3, Some("key"))] {
        let mut ranks: Vec<_> = open_all(configs(size, key)).into_iter().flatten().collect();
        assert_eq!(ranks.len(), size);
        let receive = |events: &Receiver<_>| events.recv_timeout(PATIENCE).unwrap();
        for (rank, (_, events)) in ranks.iter().enumerate() {
            assert_eq!(receive(events), LinkEvent::Message(vec![((rank + size - 1) % size) as u8]));
        }
        let sizes = [100, 40 << 20, 0, 70_000, 8 << 20];
        let (last, _) = ranks.pop().unwrap();
        (0..).zip(sizes).for_each(|(seed, size)| last.send(pattern(size, seed)).unwrap());
        drop(last);
        let (link, events) = &ranks[0];
        for (seed, size) in (0..).zip(sizes) {
            assert!(receive(events) == LinkEvent::Message(pattern(size, seed)), "{size}");
        }
        let lost = format!("the connection with rank {} closed", size - 1);
        assert_eq!(receive(events), LinkEvent::Lost(lost.clone()));
        assert_eq!(link.send(vec![]), Err(Error::Link(lost)));
    }
}

#[test]
fn ranks_with_another_key_or_group_do_not_join() {
    let changes: [fn(&mut RingConfig); 3] = [
        |config| config.cluster_key = Some("other".to_owned()),
        |config| config.cluster_key = None,
        |config| config.group = "other".to_owned(),
    ];
    thread::scope(|scope| {
        for change in changes {
            let mut configs = configs(2, Some("key"));
            configs.iter_mut().for_each(|config| config.deadline = Duration::from_secs(1));
            change(&mut configs[1]);
            scope.spawn(|| {
                for outcome in open_all(configs) {
                    let error = outcome.err().unwrap().to_string();
                    assert!(error.starts_with("cannot reach rank"), "{error}");
                }
            });
        }
    });
}

#[test]
fn a_ring_that_cannot_open_says_why() {
    let config = configs(2, None).remove(0);
    let failure = |config| RingLink::open(config, drop, drop).err().unwrap();
    assert!(matches!(failure(RingConfig { rank: 2, ..config.clone() }), Error::Invalid(_)));
    let _holder = TcpListener::bind(config.hosts[0]).unwrap();
    let port = config.hosts[0].port();
    assert_eq!(failure(config), Error::PortInUse { what: "ring", port });
}
