//! The arguments of `State.synthetic`, written out as the reports that such machines would make.

use std::net::{Ipv4Addr, SocketAddr};

use exo_types::{
    Backend, Connection, Edge, InterfaceType, MemoryUsage, NetworkInterface, NodeCompute, NodeId,
    NodeNetwork, RdmaCtl, State,
};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Kind;
use crate::json::parse;

/// As many as placement considers.
const MAX_NODES: usize = 128;
const GIB: f64 = (1_u64 << 30) as f64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Machine {
    /// In GiB.
    memory: f64,
    #[serde(default)]
    backend: Chip,
    /// In GB a second.
    speed: Option<f64>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Chip {
    #[default]
    Metal,
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Link {
    Wifi,
    Ethernet,
    Thunderbolt,
    Rdma,
}

pub(crate) fn state(nodes: Value, link: &str) -> PyResult<State> {
    let Value::Object(nodes) = nodes else {
        let message = r#"nodes must be a dict from names to GiB, such as {"studio": 96}"#;
        return Err(Kind::InvalidRequest.raise(message));
    };
    if !(1..=MAX_NODES).contains(&nodes.len()) {
        return Err(Kind::InvalidRequest.raise(format!("give from 1 to {MAX_NODES} nodes")));
    }
    let link = parse("link", link.into())?;
    let mut state = State::default();
    for (name, given) in nodes {
        let given = if given.is_object() { given } else { json!({"memory": given}) };
        if !given["memory"].is_number() {
            return Err(
                Kind::InvalidRequest.raise(format!("{name}: memory must be a number of GiB"))
            );
        }
        // Unlike `parse`, this notices a misspelt key.
        let machine: Machine = serde_json::from_value(given)
            .map_err(|cause| Kind::InvalidRequest.raise(format!("{name}: {cause}")))?;
        if machine.memory <= 0.0 || machine.speed.is_some_and(|speed| speed <= 0.0) {
            let message = format!("{name}: memory and speed must be above 0");
            return Err(Kind::InvalidRequest.raise(message));
        }
        add(&mut state, &name.into(), &machine);
    }
    connect(&mut state, link);
    Ok(state)
}

fn add(state: &mut State, node: &NodeId, machine: &Machine) {
    let ram = ((machine.memory * GIB) as u64).into();
    let memory = MemoryUsage { ram_total: ram, ram_available: ram, ..MemoryUsage::default() };
    let backend = match machine.backend {
        Chip::Metal => Backend::MlxMetal,
        Chip::Cuda => Backend::MlxCuda,
        Chip::Cpu => Backend::MlxCpu,
    };
    let bytes_per_second = machine.speed.map(|speed| (speed * 1e9) as u64);
    state.topology.add_node(node);
    state.node_memory.insert(node.clone(), memory);
    state.node_backends.insert(node.clone(), vec![backend]);
    state.node_compute.insert(node.clone(), NodeCompute { bytes_per_second, ..Default::default() });
}

/// Joins every pair.
fn connect(state: &mut State, link: Link) {
    let interface_type = match link {
        Link::Wifi => InterfaceType::Wifi,
        Link::Ethernet => InterfaceType::Ethernet,
        Link::Thunderbolt | Link::Rdma => InterfaceType::Thunderbolt,
    };
    let nodes: Vec<_> = (1..=u8::MAX).zip(state.topology.nodes.clone()).collect();
    for (number, sink) in &nodes {
        // The range is reserved for documentation, so no real node is ever dialled.
        let ip = Ipv4Addr::new(192, 0, 2, *number);
        let (name, ip_address) = ("en0".into(), ip.to_string());
        let interfaces = vec![NetworkInterface { name, ip_address, interface_type }];
        state.node_network.insert(sink.clone(), NodeNetwork { interfaces });
        state.node_rdma_ctl.insert(sink.clone(), RdmaCtl { enabled: link == Link::Rdma });
        for (other, source) in nodes.iter().filter(|(other, _)| other != number) {
            let rdma = (link == Link::Rdma).then(|| Edge::Rdma {
                source_rdma_iface: format!("rdma_en{number}"),
                sink_rdma_iface: format!("rdma_en{other}"),
            });
            for edge in rdma.into_iter().chain([Edge::socket(SocketAddr::from((ip, 52414)))]) {
                let (source, sink) = (source.clone(), sink.clone());
                state.topology.add_edge(&Connection { source, sink, edge });
            }
        }
    }
}
