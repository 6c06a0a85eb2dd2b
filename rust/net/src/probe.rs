//! Which of each peer's addresses this node can reach directly, and how fast.
//!
//! A probe is a connection to the peer's gate, which proves who answers. Each round sends a
//! length and that many bytes, and gets one byte back.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::context::{Context, Incarnation};
use crate::gate::{Gate, HandshakeError, Purpose};
use crate::interfaces::{InterfaceAddress, LocalAddress};
use crate::values::{LastValue, LastValues};

/// The last value under which a node lists its addresses. No wildcard matches it.
pub(crate) const ADDRESSES_KEY: &str = "@net/addresses";
const MAX_ADDRESSES: usize = 64;
const PINGS: usize = 5;
const FIRST_BURST_BYTES: u32 = 32 << 10;
const MAX_BURST_BYTES: u32 = 2 << 20;
/// Bursts grow until one takes this long.
const ENOUGH_BURST_TIME: Duration = Duration::from_millis(20);
const PROBE_DEADLINE: Duration = Duration::from_secs(10);
/// Addresses that answer are published without waiting longer than this for those that do not.
const STRAGGLER_WAIT: Duration = Duration::from_millis(500);
const FIRST_RETRY_PERIOD: Duration = Duration::from_secs(1);
const RECHECK_PERIOD: Duration = Duration::from_secs(30);

/// One address at which a peer answers directly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// The peer's address and zenoh port.
    pub address: SocketAddr,
    /// The name of the peer's interface.
    pub interface: String,
    pub round_trip: Duration,
    /// Towards the peer. Short bursts underrate a link that is both fast and distant.
    pub bytes_per_second: u64,
}

pub(crate) type Paths = BTreeMap<String, Vec<Path>>;

#[derive(Serialize, Deserialize)]
pub(crate) struct AddressList {
    pub incarnation: Incarnation,
    pub port: u16,
    pub addresses: Vec<InterfaceAddress>,
}

pub(crate) struct Prober {
    context: Arc<Context>,
    gate: Arc<Gate>,
    local: watch::Receiver<Vec<LocalAddress>>,
    pub paths: watch::Sender<Paths>,
    /// Nothing is probed until someone asks.
    pub wanted: Arc<Notify>,
    /// Bursts go one at a time, or they would measure each other.
    measuring: Semaphore,
}

impl Prober {
    pub fn new(
        context: Arc<Context>,
        gate: Arc<Gate>,
        local: watch::Receiver<Vec<LocalAddress>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            context,
            gate,
            local,
            paths: watch::Sender::default(),
            wanted: Arc::default(),
            measuring: Semaphore::new(1),
        })
    }

    pub async fn run(self: Arc<Self>, values: LastValues) {
        self.wanted.notified().await;
        let Ok(mut lists) = values.watch(ADDRESSES_KEY) else { return };
        let mut tasks: HashMap<String, (DropGuard, tokio::task::JoinHandle<_>)> = HashMap::new();
        while let Some(LastValue { node, value, .. }) = lists.recv().await {
            if let Some((running, task)) = tasks.remove(&node) {
                drop(running);
                let _ = task.await;
            }
            let Some(list) = self.parse_list(&node, value) else {
                self.paths.send_if_modified(|paths| paths.remove(&node).is_some());
                continue;
            };
            let running = CancellationToken::new();
            let follow = self.clone().follow_peer(node.clone(), list);
            let task = tokio::spawn(running.clone().run_until_cancelled_owned(follow));
            tasks.insert(node, (running.drop_guard(), task));
        }
    }

    /// `None` if there is nothing to probe.
    fn parse_list(&self, node: &str, value: Option<String>) -> Option<AddressList> {
        if node == self.context.me.node {
            return None;
        }
        serde_json::from_str(&value?)
            .inspect_err(|error| tracing::debug!("cannot read node {node}'s addresses: {error}"))
            .ok()
    }

    async fn follow_peer(self: Arc<Self>, node: String, mut list: AddressList) {
        list.addresses.truncate(MAX_ADDRESSES);
        let mut known = self.paths.borrow().get(&node).cloned().unwrap_or_default();
        known.retain(|path| list.addresses.iter().any(|a| a.ip == path.address.ip()));
        let (found, mut updates) = watch::channel(known);
        let tried = Semaphore::new(0);
        let probes = join_all(
            list.addresses.iter().map(|target| self.follow_address(&list, target, &found, &tried)),
        );
        let publish = async {
            // Placement should not act on the first address to answer when a better one is
            // about to, nor conclude that there is none before all have failed.
            let count = list.addresses.len() as u32;
            let some_answered = async {
                let _ = updates.wait_for(|paths| !paths.is_empty()).await;
                tokio::time::sleep(STRAGGLER_WAIT).await;
            };
            tokio::select! {
                _ = tried.acquire_many(count) => {}
                () = some_answered => {}
            }
            loop {
                let mut current = updates.borrow_and_update().clone();
                current.sort_by_key(|path| std::cmp::Reverse(path.bytes_per_second));
                self.paths.send_if_modified(|paths| {
                    paths.insert(node.clone(), current.clone()) != Some(current)
                });
                let _ = updates.changed().await;
            }
        };
        tokio::join!(probes, publish);
    }

    /// Measures an address when it starts to answer, and from then on only checks that it does.
    async fn follow_address(
        &self,
        list: &AddressList,
        target: &InterfaceAddress,
        found: &watch::Sender<Vec<Path>>,
        tried: &Semaphore,
    ) {
        let address = SocketAddr::new(target.ip, list.port);
        let mut local = self.local.clone();
        let mut failures = 0;
        let mut is_first = true;
        loop {
            let is_known = found.borrow().iter().any(|path| path.address == address);
            let outcome = if is_known {
                self.connect(list.incarnation, address).await.map(drop)
            } else {
                let measured = self.measure(list.incarnation, address, target).await;
                measured.map(|path| found.send_modify(|paths| paths.push(path)))
            };
            match outcome {
                Ok(()) => failures = 0,
                Err(failure) => {
                    tracing::debug!("no path to {address}: {failure}");
                    failures += 1;
                    // One failure may be a busy moment.
                    if is_known && failures > 1 {
                        found.send_modify(|paths| paths.retain(|path| path.address != address));
                    }
                }
            }
            if std::mem::take(&mut is_first) {
                tried.add_permits(1);
            }
            let period = match failures {
                0 => RECHECK_PERIOD,
                _ => RECHECK_PERIOD.min(FIRST_RETRY_PERIOD * (1 << (failures - 1).min(8))),
            };
            if let Ok(Err(_)) = timeout(period, local.changed()).await {
                return;
            }
        }
    }

    async fn connect(
        &self,
        peer: Incarnation,
        address: SocketAddr,
    ) -> Result<TcpStream, HandshakeError> {
        self.check_route(address)?;
        let (socket, _) = self.gate.dial(address, Purpose::Probe(peer)).await?;
        Ok(socket)
    }

    async fn measure(
        &self,
        peer: Incarnation,
        address: SocketAddr,
        target: &InterfaceAddress,
    ) -> Result<Path, HandshakeError> {
        let mut socket = self.connect(peer, address).await?;
        let _alone = self.measuring.acquire().await.expect("it is never closed");
        let measured = timeout(PROBE_DEADLINE, measure_link(&mut socket)).await;
        let (round_trip, bytes_per_second) = measured.map_err(io::Error::from)??;
        let interface = target.interface.clone();
        Ok(Path { address, interface, round_trip, bytes_per_second })
    }

    /// Fails if the system would reach `address` through an interface that was not named.
    fn check_route(&self, address: SocketAddr) -> io::Result<()> {
        let any: IpAddr = match address {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        // Connecting a UDP socket chooses a route and sends nothing.
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(address)?;
        let source = socket.local_addr()?.ip();
        if self.local.borrow().iter().any(|local| local.address.ip == source) {
            return Ok(());
        }
        Err(io::Error::other("its route is through an interface that this node does not use"))
    }
}

async fn measure_link(socket: &mut TcpStream) -> io::Result<(Duration, u64)> {
    let mut round_trip = Duration::MAX;
    for _ in 0..PINGS {
        round_trip = round_trip.min(time_burst(socket, 0).await?);
    }
    let mut bytes = FIRST_BURST_BYTES;
    let mut best = 0;
    loop {
        let time = time_burst(socket, bytes).await?;
        let sending = time.saturating_sub(round_trip).max(time / 2);
        best = best.max((f64::from(bytes) / sending.as_secs_f64()) as u64);
        if bytes >= MAX_BURST_BYTES || time >= round_trip + ENOUGH_BURST_TIME {
            return Ok((round_trip, best));
        }
        bytes *= 4;
    }
}

async fn time_burst(socket: &mut TcpStream, bytes: u32) -> io::Result<Duration> {
    let mut burst = bytes.to_be_bytes().to_vec();
    burst.resize(burst.len() + bytes as usize, 0);
    let start = Instant::now();
    socket.write_all(&burst).await?;
    socket.read_u8().await?;
    Ok(start.elapsed())
}

/// The other end of a probe.
pub(crate) async fn answer(mut socket: TcpStream) -> io::Result<()> {
    let rounds = async {
        let mut chunk = Vec::with_capacity(256 << 10);
        while let Ok(bytes @ 0..=MAX_BURST_BYTES) = socket.read_u32().await {
            let mut burst = (&mut socket).take(bytes.into());
            while burst.read_buf(&mut chunk).await? > 0 {
                chunk.clear();
            }
            socket.write_u8(0).await?;
        }
        Ok(())
    };
    timeout(PROBE_DEADLINE, rounds).await?
}
