use std::net::{TcpListener, UdpSocket};
use std::time::{Duration, Instant};

use exo_net::{Event, Events, Net, NetConfig, Warning};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// A namespace and a discovery port that no other test uses.
pub struct Cluster {
    pub namespace: String,
    pub discovery_port: u16,
}

impl Cluster {
    pub fn new() -> Self {
        // RUST_LOG shows what the nodes do.
        zenoh::try_init_log_from_env();
        let namespace = format!("test-{:x}", rand::random::<u64>());
        Self { namespace, discovery_port: free_udp_port() }
    }

    pub fn config(&self, id: &str) -> NetConfig {
        NetConfig {
            port: 0,
            discovery_port: self.discovery_port,
            interfaces: vec!["lo".to_owned()],
            silence_limit: PATIENCE / 2,
            ..NetConfig::new(id, &self.namespace)
        }
    }

    /// For a node that hears no announcements and dials only `peers`.
    pub fn bootstrap_config(&self, id: &str, peers: &[&Node]) -> NetConfig {
        let peers = peers.iter().map(|peer| format!("localhost:{}", peer.net.port()));
        NetConfig {
            discovery_port: free_udp_port(),
            bootstrap_peers: peers.collect(),
            ..self.config(id)
        }
    }

    pub async fn start(&self, id: &str) -> Node {
        Node::start(self.config(id)).await
    }

    pub async fn pair(&self) -> (Node, Node) {
        let (a, b) = (self.start("a").await, self.start("b").await);
        all_up(&[&a, &b]).await;
        (a, b)
    }
}

pub struct Node {
    pub net: Net,
    pub events: Events,
}

impl Node {
    pub async fn start(config: NetConfig) -> Self {
        let (net, events) = Net::start(config).await.unwrap();
        Self { net, events }
    }

    /// The next event that `pick` accepts.
    pub async fn next<T>(&mut self, pick: impl Fn(Event) -> Option<T>) -> T {
        within(async {
            loop {
                if let Some(picked) = pick(self.events.recv().await.unwrap()) {
                    return picked;
                }
            }
        })
        .await
    }

    pub async fn expect(&mut self, wanted: Event) {
        self.next(|event| (event == wanted).then_some(())).await;
    }

    pub async fn warning(&mut self) -> Warning {
        self.next(|event| if let Event::Warning(warning) = event { Some(warning) } else { None })
            .await
    }

    pub fn peers(&self) -> Vec<String> {
        self.net.peers().borrow().iter().cloned().collect()
    }
}

pub fn up(node: &str) -> Event {
    Event::PeerUp { node: node.to_owned() }
}

pub async fn all_up(nodes: &[&Node]) {
    eventually(|| nodes.iter().all(|node| node.peers().len() == nodes.len() - 1)).await;
}

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it did not happen in time")
}

pub async fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it did not happen in time");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn free_udp_port() -> u16 {
    UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Below the range from which the system gives ports to outgoing connections.
pub fn free_tcp_port() -> u16 {
    let candidates = std::iter::repeat_with(|| 10_000 + rand::random::<u16>() % 20_000);
    candidates.take(1000).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

/// Bytes that differ with their position and with `seed`.
pub fn pattern(length: usize, seed: u8) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}
