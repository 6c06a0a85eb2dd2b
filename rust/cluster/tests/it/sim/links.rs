//! The links between ranks: what runners report of them, and how nodes check a failed one.

use std::net::{IpAddr, SocketAddr};

use exo_cluster::{Input, RunnerEvent};
use exo_types::{
    Instance, InterfaceType, LinkPath, LinkStatus, NetworkInterface, NodeInfo, RunnerId,
};

use super::Sim;

fn ip_of(host: usize) -> IpAddr {
    [10, 0, 0, host as u8 + 1].into()
}

pub(super) fn interfaces(host: usize) -> NodeInfo {
    let (name, ip_address) = ("eth0".into(), ip_of(host).to_string());
    let interface = NetworkInterface { name, ip_address, interface_type: InterfaceType::Unknown };
    NodeInfo::NodeNetworkInterfaces { ifaces: vec![interface] }
}

impl Sim {
    /// TCP needs both directions.
    fn ranks_connect(&self, a: usize, b: usize) -> bool {
        let is_lost = |pair| self.cuts.contains(pair) || self.rank_cuts.contains(pair);
        ![(a, b), (b, a)].iter().any(is_lost)
    }

    /// The host of each rank, with that of the next.
    fn hops(&self, instance: &Instance) -> Vec<(usize, usize)> {
        let hosts: Vec<_> = instance.ranks().iter().map(|rank| self.index(rank.node)).collect();
        let hops = hosts.iter().copied().zip(hosts.iter().copied().cycle().skip(1));
        hops.filter(|(near, far)| near != far).collect()
    }

    pub(super) fn is_ring_whole(&self, instance: &Instance) -> bool {
        self.hops(instance).into_iter().all(|(near, far)| self.ranks_connect(near, far))
    }

    /// For a runner that listens. Like a real one, it cannot reach a rank that has yet to.
    pub(super) fn report_link(&mut self, host: usize, id: &RunnerId, instance: &Instance) {
        let hops = self.hops(instance);
        let Some(rank) = hops.iter().position(|&(near, _)| near == host) else { return };
        let (next, far) = ((rank + 1) % hops.len(), hops[rank].1);
        let far_runner = instance.ranks()[next].runner;
        let far_runner = self.hosts[far].process.as_ref().and_then(|it| it.runners.get(far_runner));
        let listens = far_runner.is_some_and(|runner| runner.link != LinkStatus::Closed);
        let status = if listens && self.ranks_connect(host, far) {
            LinkStatus::Up
        } else {
            let address: SocketAddr = instance.hosts_by_node()[&self.hosts[host].id][next].into();
            LinkStatus::Down { rank: next, path: LinkPath::Tcp(address), cause: "cut".into() }
        };
        let runner = self.process(host).runners.get_mut(id).expect("no such runner");
        if std::mem::replace(&mut runner.link, status.clone()) != status {
            self.input(host, Input::Runner(id.clone(), RunnerEvent::Link(status)));
        }
    }

    pub(super) fn recheck_links(&mut self, host: usize) {
        let links = self.state(host).failed_links.iter();
        let works = |sink| self.is_up(sink) && self.ranks_connect(host, sink);
        let restored = links
            .filter(|link| link.source == self.hosts[host].id && works(self.index(&link.sink)))
            .map(|link| (link.sink.clone(), link.path.clone()));
        self.input(host, Input::RestoredLinks(restored.collect()));
    }

    /// At rest, nothing serves over a dead link, and no link that works is avoided.
    pub(super) fn check_links(&self, master: usize) {
        let state = self.state(master);
        for (id, instance) in state.instances.iter().filter(|(_, it)| state.is_serving(it)) {
            assert!(self.is_ring_whole(instance), "{id} stays on a dead link");
        }
        for link in &state.failed_links {
            let works = self.ranks_connect(self.index(&link.source), self.index(&link.sink));
            assert!(!works, "a link that works is avoided: {link:?}");
        }
    }
}
