//! The addresses at which one node reaches another, and what sending there costs.

use std::net::IpAddr;

use exo_types::{Edge, InterfaceType, LinkPath, NodeId, State};

use super::label;

/// Addresses are compared on a message of this size, so that both latency and bandwidth count.
const TYPICAL_MESSAGE_BYTES: f64 = 256.0 * 1024.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    /// Seconds, one way.
    latency: f64,
    bytes_per_second: f64,
}

impl Speed {
    pub const RDMA: Self = Self { latency: 10e-6, bytes_per_second: 6e9 };

    /// For a link that is not measured yet. The order is exo's priority of ring addresses.
    fn assumed(interface: InterfaceType) -> Self {
        let (latency, bytes_per_second) = match interface {
            InterfaceType::Thunderbolt => (100e-6, 2e9),
            InterfaceType::MaybeEthernet => (200e-6, 250e6),
            InterfaceType::Ethernet => (250e-6, 110e6),
            InterfaceType::Wifi => (2e-3, 40e6),
            InterfaceType::Unknown => (2.5e-3, 40e6),
        };
        Self { latency, bytes_per_second }
    }

    pub fn seconds(self, bytes: f64) -> f64 {
        self.latency + bytes / self.bytes_per_second
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub ip: IpAddr,
    pub speed: Speed,
    interface: InterfaceType,
}

/// A node as the far end of routes.
pub(super) struct Sink<'a> {
    state: &'a State,
    node: &'a NodeId,
    interfaces: Vec<(IpAddr, InterfaceType)>,
}

impl<'a> Sink<'a> {
    pub fn new(state: &'a State, node: &'a NodeId) -> Self {
        let interfaces = state.node_network.get(node).into_iter().flat_map(|net| &net.interfaces);
        let interfaces = interfaces.filter_map(|each| Some((each.ip()?, each.interface_type)));
        Self { state, node, interfaces: interfaces.collect() }
    }

    /// The fastest IPv4 route, or failing that the fastest IPv6 one.
    pub fn best_route(&self, source: &NodeId) -> Option<Route> {
        let cost = |route: &Route| route.speed.seconds(TYPICAL_MESSAGE_BYTES);
        self.routes(source)
            .min_by(|a, b| a.ip.is_ipv6().cmp(&b.ip.is_ipv6()).then(cost(a).total_cmp(&cost(b))))
    }

    /// JACCL's coordinator only sets the group up, so it stays off the cables that carry RDMA.
    pub fn coordinator_ip(&self, source: &NodeId) -> Option<IpAddr> {
        let priority = |route: &Route| match route.interface {
            InterfaceType::Ethernet => 0,
            InterfaceType::Wifi => 1,
            InterfaceType::Unknown => 2,
            InterfaceType::MaybeEthernet => 3,
            InterfaceType::Thunderbolt => 4,
        };
        let routes = self.routes(source).filter(|route| route.ip.is_ipv4());
        routes.min_by_key(priority).map(|route| route.ip)
    }

    pub fn routes(&self, source: &NodeId) -> impl Iterator<Item = Route> {
        let measurements = self.state.node_links.get(source).map_or(&[][..], Vec::as_slice);
        let ips = self.state.topology.edges(source, self.node).iter().filter_map(Edge::ip);
        // A link-local IPv6 address is useless without its zone, which a host list cannot hold.
        let ips = ips.filter(|ip| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        let failed = failed_paths(self.state, source, self.node).filter_map(LinkPath::ip);
        let failed: Vec<IpAddr> = failed.collect();
        ips.filter(move |ip| !failed.contains(ip)).map(move |ip| {
            let interface = self.interfaces.iter().find(|(own, _)| *own == ip);
            let interface = interface.map_or(InterfaceType::Unknown, |&(_, kind)| kind);
            let mut speed = Speed::assumed(interface);
            if let Some(link) = measurements.iter().find(|l| l.ip == ip && l.sink == *self.node) {
                speed.latency = link.round_trip_us as f64 / 2e6;
                if let Some(measured) = link.bytes_per_second {
                    speed.bytes_per_second = measured.max(1) as f64;
                }
            }
            Route { ip, speed, interface }
        })
    }
}

fn failed_paths<'a>(
    state: &'a State,
    source: &'a NodeId,
    sink: &'a NodeId,
) -> impl Iterator<Item = &'a LinkPath> {
    let links = state.failed_links.iter();
    links.filter(move |link| link.source == *source && link.sink == *sink).map(|link| &link.path)
}

/// Ends a sentence that says how nodes are not connected.
pub(super) fn note_on_failed(state: &State) -> String {
    let links = state.failed_links.iter();
    let links: Vec<_> = links
        .map(|it| {
            let (source, sink) = (label(state, &it.source), label(state, &it.sink));
            format!("node {source} cannot reach node {sink} {}", it.path)
        })
        .collect();
    if links.is_empty() { String::new() } else { format!(" ({})", links.join(", ")) }
}

/// The source's RDMA interfaces that lead to the sink, over cables that JACCL can use.
pub(super) fn rdma_interfaces<'a>(
    state: &'a State,
    source: &'a NodeId,
    sink: &'a NodeId,
) -> impl Iterator<Item = &'a String> {
    let is_failed = move |from, to, interface: &String| {
        let mut paths = failed_paths(state, from, to);
        paths.any(|path| matches!(path, LinkPath::Rdma(failed) if failed == interface))
    };
    state.topology.edges(source, sink).iter().filter_map(move |edge| match edge {
        Edge::Rdma { source_rdma_iface: ours, sink_rdma_iface: theirs } => {
            let is_unusable = state.lacks_ipv4(source, ours) || state.lacks_ipv4(sink, theirs);
            let has_failed = is_failed(source, sink, ours) || is_failed(sink, source, theirs);
            (!is_unusable && !has_failed).then_some(ours)
        }
        Edge::Socket { .. } => None,
    })
}

#[cfg(test)]
mod tests {
    use exo_types::{Connection, FailedLink};

    use super::*;

    #[test]
    fn a_failed_cable_is_avoided_from_both_ends_and_another_is_not() {
        let (a, b): (NodeId, NodeId) = ("a".into(), "b".into());
        let mut state = State::default();
        for (on_a, on_b) in [("rdma_en2", "rdma_en3"), ("rdma_en3", "rdma_en4")] {
            for (source, sink, ours, theirs) in [(&a, &b, on_a, on_b), (&b, &a, on_b, on_a)] {
                let edge =
                    Edge::Rdma { source_rdma_iface: ours.into(), sink_rdma_iface: theirs.into() };
                let (source, sink) = (source.clone(), sink.clone());
                state.topology.add_edge(&Connection { source, sink, edge });
            }
        }
        let (path, cause) = (LinkPath::Rdma("rdma_en2".into()), String::new());
        state.failed_links.push(FailedLink { source: a.clone(), sink: b.clone(), path, cause });
        assert!(rdma_interfaces(&state, &a, &b).eq(["rdma_en3"]));
        assert!(rdma_interfaces(&state, &b, &a).eq(["rdma_en4"]));
    }
}
