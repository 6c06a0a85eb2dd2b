//! What a node with some settings would find on the network, learnt with a node's own sockets and
//! greeting but without joining or announcing anything.

use std::collections::BTreeMap;
use std::env::consts::OS;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use serde::Serialize;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use crate::config::NetConfig;
use crate::context::{Context, Identity, RUNTIME, SURVEY_NODE_ID};
use crate::discovery::{self, MAX_DATAGRAM_BYTES};
use crate::error::{Error, Result, explain};
use crate::event::Event;
use crate::gate::{self, HandshakeError, Purpose};
use crate::inbox::inbox;
use crate::interfaces::{self, InterfaceAddress, LocalAddress};
use crate::key::ClusterKey;

/// Nodes announce themselves every second, so this allows for one lost datagram.
const LISTENING_TIME: Duration = Duration::from_millis(2200);
/// For each name lookup, and for each connection with its greeting.
const STEP_DEADLINE: Duration = Duration::from_secs(5);
/// Of the nodes heard on one interface.
const MAX_HEARD: usize = 128;

#[derive(Debug, Serialize)]
pub struct Survey {
    /// What a node would warn of at its start.
    pub warnings: Vec<String>,
    pub peer_port: PeerPort,
    pub stations: Vec<Station>,
    /// One for each node that announced itself.
    pub heard: Vec<Contact>,
    /// One for each bootstrap peer.
    pub named: Vec<Contact>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum PeerPort {
    Free,
    Held { by: Contact },
    Unusable { problem: String },
}

/// Multicast on one interface, in one address family.
#[derive(Debug, Serialize)]
pub struct Station {
    #[serde(flatten)]
    pub address: InterfaceAddress,
    /// Unset if a datagram that was sent to the group came back.
    pub problem: Option<String>,
    /// Whether the problem lies with the discovery port rather than the interface.
    pub port_is_at_fault: bool,
}

/// The result of greeting whatever listens at an address.
#[derive(Debug, Serialize)]
pub struct Contact {
    pub address: String,
    pub node: Option<String>,
    pub outcome: Outcome,
    /// Why it would not join; empty if it would.
    pub reason: String,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Accepted,
    Refused,
    OtherNamespace,
    Unreachable,
}

/// Takes a little over two seconds, and ten at most. The node id and the storage file are unused.
pub async fn survey(config: NetConfig) -> Result<Survey> {
    config.check()?;
    let config = NetConfig { node_id: SURVEY_NODE_ID.into(), ..config };
    RUNTIME.spawn(run(config)).await.map_err(Error::start)?
}

async fn run(config: NetConfig) -> Result<Survey> {
    let (sender, events) = inbox();
    let context = Context::new(config, sender);
    interfaces::check_names(&context)?;
    let warnings = std::iter::from_fn(|| events.try_recv()).filter_map(|event| match event {
        Event::Warning(warning) => Some(warning.to_string()),
        _ => None,
    });
    let warnings = warnings.collect();
    let cluster_key = context.config.cluster_key.clone();
    let stretch = move || cluster_key.as_deref().map(ClusterKey::stretch).transpose();
    let key = tokio::task::spawn_blocking(stretch).await.map_err(Error::start)??;
    let surveyor = Surveyor { config: &context.config, me: &context.me, key };
    let addresses = interfaces::scan(&context.config.interfaces);
    let named = context.config.bootstrap_peers.iter().map(|name| surveyor.greet_by_name(name));
    let (peer_port, (stations, heard), named) = tokio::join!(
        surveyor.peer_port(&addresses),
        surveyor.discover(&addresses),
        join_all(named)
    );
    Ok(Survey { warnings, peer_port, stations, heard, named })
}

struct Surveyor<'a> {
    config: &'a NetConfig,
    me: &'a Identity,
    key: Option<ClusterKey>,
}

/// By node id.
type Heard = BTreeMap<String, (Identity, SocketAddr)>;

impl Surveyor<'_> {
    async fn peer_port(&self, addresses: &[LocalAddress]) -> PeerPort {
        let port = self.config.port;
        let own = addresses.iter().map(|local| local.with_port(port));
        let error = if self.config.interfaces.is_empty() {
            gate::bind_everywhere(port).err()
        } else {
            let mut errors = own.clone().filter_map(|address| gate::bind(address).err());
            errors.find(|error| error.kind() != io::ErrorKind::AddrNotAvailable)
        };
        match error {
            None => PeerPort::Free,
            Some(error) if error.kind() == io::ErrorKind::AddrInUse => {
                PeerPort::Held { by: self.greet_any(own).await }
            }
            Some(error) => PeerPort::Unusable { problem: error.to_string() },
        }
    }

    async fn discover(&self, addresses: &[LocalAddress]) -> (Vec<Station>, Vec<Contact>) {
        let wanted = discovery::multicast_addresses(addresses);
        let listening: Vec<_> = wanted.into_iter().map(|local| self.station(local)).collect();
        let (stations, heard): (Vec<_>, Vec<_>) = join_all(listening).await.into_iter().unzip();
        let mut nodes: BTreeMap<String, (Identity, Vec<SocketAddr>)> = BTreeMap::new();
        for (node, (peer, address)) in heard.into_iter().flatten() {
            nodes.entry(node).or_insert((peer, Vec::new())).1.push(address);
        }
        let greetings = nodes.into_values().map(|(peer, places)| self.greet_heard(peer, places));
        (stations, join_all(greetings).await)
    }

    async fn station(&self, local: &LocalAddress) -> (Station, Heard) {
        let mut heard = Heard::new();
        let error = self.listen(local, &mut heard).await.err();
        let station = Station {
            address: local.address.clone(),
            problem: error.as_ref().map(|error| explain(OS, error)),
            port_is_at_fault: error.as_ref().is_some_and(discovery::is_port_error),
        };
        (station, heard)
    }

    async fn listen(&self, local: &LocalAddress, heard: &mut Heard) -> io::Result<()> {
        let (sender, receiver, group) = discovery::join_group(local, self.config.discovery_port)?;
        // Nodes ignore it, since it is no announcement.
        let echo = format!("exo survey {}", self.me.incarnation).into_bytes();
        // A firewall's refusal to send must not pass for a privileged port.
        let sent = sender.send_to(&echo, &group.into());
        sent.map_err(|error| io::Error::other(format!("cannot send: {}", explain(OS, &error))))?;
        let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
        let mut has_echoed = false;
        let receiving = async {
            while let Ok((length, from)) = receiver.recv_from(&mut datagram).await {
                has_echoed |= datagram[..length] == echo;
                let found = discovery::read_announcement(&datagram[..length], from);
                if let Some((peer, address)) = found
                    && heard.len() < MAX_HEARD
                {
                    heard.insert(peer.node.clone(), (peer, address));
                }
            }
        };
        _ = timeout(LISTENING_TIME, receiving).await;
        if !has_echoed {
            return Err(io::Error::other("a datagram to the discovery group did not come back"));
        }
        Ok(())
    }

    /// Like a node, this does not dial a peer that its announcement rules out.
    async fn greet_heard(&self, peer: Identity, places: Vec<SocketAddr>) -> Contact {
        let node = Some(peer.node.clone());
        match self.me.refusal_of(&peer) {
            Some(reason) => self.contact(places[0], Err(HandshakeError::Refused(peer, reason))),
            None => Contact { node, ..self.greet_any(places).await },
        }
    }

    async fn greet_by_name(&self, name: &str) -> Contact {
        let lookup = timeout(STEP_DEADLINE, lookup_host(name)).await;
        let contact = match lookup.unwrap_or_else(|late| Err(late.into())) {
            Ok(addresses) => self.greet_any(addresses).await,
            Err(error) => self.contact(name, Err(error.into())),
        };
        Contact { address: name.into(), ..contact }
    }

    /// The best outcome at any of the addresses.
    async fn greet_any(&self, addresses: impl IntoIterator<Item = SocketAddr>) -> Contact {
        let greetings: Vec<_> = addresses.into_iter().map(|address| self.greet(address)).collect();
        let best = join_all(greetings).await.into_iter().min_by_key(|contact| contact.outcome);
        best.unwrap_or_else(|| self.contact("", Err(io::Error::other("it has no address").into())))
    }

    async fn greet(&self, address: SocketAddr) -> Contact {
        let greeting = async {
            let mut socket = TcpStream::connect(address).await?;
            // A node hangs up on this purpose once the greeting is over.
            let exchange = gate::exchange(&mut socket, self.me, self.key.as_ref(), Purpose::Answer);
            Ok::<_, HandshakeError>(exchange.await?.0)
        };
        let silence = |_| Err(io::Error::other("it does not answer").into());
        self.contact(address, timeout(STEP_DEADLINE, greeting).await.unwrap_or_else(silence))
    }

    fn contact(
        &self,
        address: impl ToString,
        answer: std::result::Result<Identity, HandshakeError>,
    ) -> Contact {
        let (node, outcome, reason) = match answer {
            Ok(peer) => (Some(peer.node), Outcome::Accepted, String::new()),
            Err(HandshakeError::Refused(peer, reason)) => {
                let is_other_namespace = peer.namespace != self.me.namespace;
                let outcome =
                    if is_other_namespace { Outcome::OtherNamespace } else { Outcome::Refused };
                (Some(peer.node), outcome, reason.to_string())
            }
            Err(HandshakeError::Io(error)) => (None, Outcome::Unreachable, explain(OS, &error)),
            Err(other) => (None, Outcome::Unreachable, other.to_string()),
        };
        Contact { address: address.to_string(), node, outcome, reason }
    }
}
