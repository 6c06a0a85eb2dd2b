//! The addresses and ports at which the ranks of an instance meet.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use exo_types::{Backend, Host, Instance, InstanceKind, InstanceMeta, NodeId, State};

use super::links::{Sink, rdma_interfaces};
use super::pool::Pool;
use super::{PlacementError, Refusal};

/// Each is outside its system's ephemeral range, so that no outgoing connection holds a rank's
/// port. Linux draws those from 32768 to 60999, and macOS from 49152 up.
const FIRST_LINUX_PORT: u16 = 61_000;
const FIRST_MAC_PORT: u16 = 44_000;
const PORT_PAIRS: u16 = (65_534 - FIRST_LINUX_PORT) / 2;

/// SplitMix64: the ids and ports that follow from a seed.
pub(super) struct Draws(u64);

impl Draws {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn narrow(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn wide(&mut self) -> u128 {
        u128::from(self.narrow()) << 64 | u128::from(self.narrow())
    }
}

/// The first of each pair of ports on which the instance listens.
pub(super) fn listening_ports(instance: &Instance) -> Vec<u16> {
    let ranks = instance.ranks();
    let own_port = |node: &NodeId, rank: usize| instance.hosts_by_node().get(node)?.get(rank);
    let hosts = ranks.iter().filter_map(|rank| own_port(rank.node, rank.shard.device_rank));
    let mut ports: Vec<u16> = hosts.map(|host| host.port).collect();
    if let InstanceKind::Jaccl { jaccl_coordinators, .. } = &instance.kind {
        let own = ranks.first().and_then(|rank| jaccl_coordinators.get(rank.node));
        ports.extend(own.and_then(|own| own.parse().ok()).map(|own: SocketAddr| own.port()));
    }
    ports
}

/// Nodes may share a host, so a port is taken wherever in the cluster it is used. That includes
/// a placement that is being replaced, whose runners may not have exited yet.
pub(super) fn taken_ports(state: &State) -> BTreeSet<u16> {
    let firsts = state.instances.values().flat_map(|instance| listening_ports(instance));
    // The nodes keep trying a failed link's port, and MLX would take them for a rank.
    let checked =
        state.failed_links.iter().filter_map(|link| Some(link.path.tcp_address()?.port()));
    firsts.flat_map(|port| [port, port.wrapping_add(1)]).chain(checked).collect()
}

/// The first of a pair of ports for each of `listeners`.
fn free_ports(
    state: &State,
    listeners: &[&NodeId],
    draws: &mut Draws,
) -> Result<Vec<u16>, PlacementError> {
    let mut taken = taken_ports(state);
    let offset = (draws.narrow() % u64::from(PORT_PAIRS)) as u16;
    let mut ports = Vec::new();
    for node in listeners {
        let backends = state.node_backends.get(*node);
        let is_mac = backends.is_some_and(|backends| backends.contains(&Backend::MlxMetal));
        let first = if is_mac { FIRST_MAC_PORT } else { FIRST_LINUX_PORT };
        let mut pairs = (0..PORT_PAIRS).map(|pair| first + 2 * ((offset + pair) % PORT_PAIRS));
        let is_free = |port: &u16| !taken.contains(port) && !taken.contains(&(port + 1));
        let Some(port) = pairs.find(is_free) else {
            let message = format!("every port from {first} up is in use; delete an instance");
            return Err(Refusal::Network.because(message));
        };
        taken.insert(port);
        ports.push(port);
    }
    Ok(ports)
}

pub(super) fn are_neighbours(a: usize, b: usize, count: usize) -> bool {
    a != b && ((a + 1) % count == b || (b + 1) % count == a)
}

/// `ranks` are members of the pool that form a ring. A lone rank never uses JACCL.
pub(super) fn wire(
    pool: &Pool<'_>,
    ranks: &[usize],
    draws: &mut Draws,
) -> Result<InstanceKind, PlacementError> {
    let count = ranks.len();
    let nodes: Vec<&NodeId> = ranks.iter().map(|&member| pool.id(member)).collect();
    // The last is for JACCL's coordinator, which the first rank runs.
    let ports = free_ports(pool.state, &[&nodes[..], &nodes[..1]].concat(), draws)?;
    let host = |viewer: usize, rank: usize| {
        let route = |source: usize, sink: usize| {
            pool.route(ranks[source], ranks[sink]).filter(|_| are_neighbours(source, sink, count))
        };
        let ip: Option<IpAddr> = if viewer != rank {
            route(viewer, rank).map(|route| route.ip)
        } else if (0..count).filter_map(|other| route(other, rank)).any(|way| way.ip.is_ipv6()) {
            Some(Ipv6Addr::UNSPECIFIED.into())
        } else {
            Some(Ipv4Addr::UNSPECIFIED.into())
        };
        ip.map_or(Host::PLACEHOLDER, |ip| Host { ip, port: ports[rank] })
    };
    let view = |viewer: usize| (0..count).map(|rank| host(viewer, rank)).collect();
    let hosts_by_node: BTreeMap<_, _> = (0..count).map(|i| (nodes[i].clone(), view(i))).collect();
    if pool.meta == InstanceMeta::MlxRing || count == 1 {
        return Ok(InstanceKind::Ring { hosts_by_node, ephemeral_port: ports[0] });
    }

    let devices_of = |source: &&NodeId| {
        let towards = |sink| rdma_interfaces(pool.state, source, sink).next().cloned();
        nodes.iter().map(|sink| towards(sink).filter(|_| source != sink)).collect()
    };
    let first = Sink::new(pool.state, nodes[0]);
    let coordinator = |&node: &&NodeId| {
        let ip = first.coordinator_ip(node).filter(|_| node != nodes[0]);
        let address = SocketAddr::new(ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), ports[count]);
        (node.clone(), address.to_string())
    };
    Ok(InstanceKind::Jaccl {
        jaccl_devices: nodes.iter().map(devices_of).collect(),
        jaccl_coordinators: nodes.iter().map(coordinator).collect(),
        hosts_by_node,
    })
}
