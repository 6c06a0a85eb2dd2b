//! Which node can reach which, and how.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::NodeId;

/// A directed multigraph.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// In order of arrival.
    pub nodes: Vec<NodeId>,
    /// By source, then sink. The methods below keep edges sorted and leave no empty entry.
    pub connections: BTreeMap<NodeId, BTreeMap<NodeId, Vec<Edge>>>,
}

impl Topology {
    pub fn contains(&self, node: &NodeId) -> bool {
        self.nodes.contains(node)
    }

    pub fn edges(&self, source: &NodeId, sink: &NodeId) -> &[Edge] {
        self.connections.get(source).and_then(|sinks| sinks.get(sink)).map_or(&[], Vec::as_slice)
    }

    pub fn add_node(&mut self, node: &NodeId) {
        if !self.contains(node) {
            self.nodes.push(node.clone());
        }
    }

    /// Removes the node and every edge that touches it.
    pub fn remove_node(&mut self, node: &NodeId) {
        self.nodes.retain(|other| other != node);
        self.retain_edges(|source, sink, _| source != node && sink != node);
    }

    /// Adds the edge and its ends. Returns whether it is new.
    pub fn add_edge(&mut self, Connection { source, sink, edge }: &Connection) -> bool {
        self.add_node(source);
        self.add_node(sink);
        let sinks = self.connections.entry(source.clone()).or_default();
        let edges = sinks.entry(sink.clone()).or_default();
        let is_new = !edges.contains(edge);
        if is_new {
            edges.push(edge.clone());
            edges.sort();
        }
        is_new
    }

    /// Returns whether the edge was there.
    pub fn remove_edge(&mut self, Connection { source, sink, edge }: &Connection) -> bool {
        let Some(sinks) = self.connections.get_mut(source) else { return false };
        let Some(edges) = sinks.get_mut(sink) else { return false };
        let Some(index) = edges.iter().position(|other| other == edge) else { return false };
        edges.remove(index);
        if edges.is_empty() {
            sinks.remove(sink);
        }
        if sinks.is_empty() {
            self.connections.remove(source);
        }
        true
    }

    /// Keeps the edges for which `keep(source, sink, edge)` holds.
    pub fn retain_edges(&mut self, mut keep: impl FnMut(&NodeId, &NodeId, &Edge) -> bool) {
        self.connections.retain(|source, sinks| {
            sinks.retain(|sink, edges| {
                edges.retain(|edge| keep(source, sink, edge));
                !edges.is_empty()
            });
            !sinks.is_empty()
        });
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Connection {
    pub source: NodeId,
    pub sink: NodeId,
    pub edge: Edge,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged, try_from = "EdgeFields")]
pub enum Edge {
    Socket { sink_multiaddr: Multiaddr },
    Rdma { source_rdma_iface: String, sink_rdma_iface: String },
}

impl Edge {
    pub fn socket(sink: SocketAddr) -> Self {
        Self::Socket { sink_multiaddr: Multiaddr(sink) }
    }

    /// The sink's address, for a socket edge.
    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Socket { sink_multiaddr } => Some(sink_multiaddr.0.ip()),
            Self::Rdma { .. } => None,
        }
    }

    pub fn is_rdma(&self) -> bool {
        matches!(self, Self::Rdma { .. })
    }
}

#[derive(Deserialize)]
struct EdgeFields {
    sink_multiaddr: Option<Multiaddr>,
    source_rdma_iface: Option<String>,
    sink_rdma_iface: Option<String>,
}

impl TryFrom<EdgeFields> for Edge {
    type Error = &'static str;

    fn try_from(fields: EdgeFields) -> Result<Self, Self::Error> {
        match (fields.sink_multiaddr, fields.source_rdma_iface, fields.sink_rdma_iface) {
            (Some(sink_multiaddr), ..) => Ok(Self::Socket { sink_multiaddr }),
            (None, Some(source_rdma_iface), Some(sink_rdma_iface)) => {
                Ok(Self::Rdma { source_rdma_iface, sink_rdma_iface })
            }
            _ => Err("an edge needs sink_multiaddr, or source_rdma_iface and sink_rdma_iface"),
        }
    }
}

/// Written as `/ip4/IP/tcp/PORT` beside its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Multiaddr(pub SocketAddr);

impl Serialize for Multiaddr {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let (ip, port) = (self.0.ip(), self.0.port());
        let family = if ip.is_ipv4() { "ip4" } else { "ip6" };
        // A map, because these keys are snake_case in both styles.
        let mut map = out.serialize_map(Some(4))?;
        map.serialize_entry("address", &format_args!("/{family}/{ip}/tcp/{port}"))?;
        map.serialize_entry("address_type", family)?;
        map.serialize_entry("ip_address", &ip)?;
        map.serialize_entry("port", &port)?;
        map.end()
    }
}

impl<'de> Deserialize<'de> for Multiaddr {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Fields {
            address: String,
        }

        fn parse(address: &str) -> Option<SocketAddr> {
            let (ip, port) = address.split_once("/tcp/")?;
            let ip = match ip.strip_prefix("/ip4/") {
                Some(ip) => IpAddr::V4(ip.parse().ok()?),
                None => IpAddr::V6(ip.strip_prefix("/ip6/")?.parse().ok()?),
            };
            Some(SocketAddr::new(ip, port.parse().ok()?))
        }

        let Fields { address } = Fields::deserialize(input)?;
        let invalid = || de::Error::custom(format!("{address:?} is not /ip4/IP/tcp/PORT or ip6"));
        parse(&address).map(Self).ok_or_else(invalid)
    }
}

/// What a node measured on its socket edge to one address of a peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkMeasurement {
    pub sink: NodeId,
    pub ip: IpAddr,
    pub round_trip_us: u64,
    /// Unset until a transfer has been timed.
    pub bytes_per_second: Option<u64>,
}
