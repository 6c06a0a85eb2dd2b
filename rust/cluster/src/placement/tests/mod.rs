//! Small clusters to place on. Node `i` is called `ni` and has the address 10.0.0.`i`.

mod caches;
mod context;
mod images;
mod properties;
mod rules;
mod supplied;
mod times;
mod topologies;

use std::net::{IpAddr, SocketAddr};

use exo_types::*;

use super::*;

const GIB: u64 = 1 << 30;
const MIB: u64 = 1 << 20;

fn node(index: usize) -> NodeId {
    format!("n{index}").into()
}

fn ip(network: u8, index: usize) -> IpAddr {
    [10, 0, network, index as u8].into()
}

/// Macs with this many bytes available, and no links.
fn nodes(memory: impl IntoIterator<Item = u64>) -> State {
    let mut state = State::default();
    for (index, bytes) in memory.into_iter().enumerate() {
        state.topology.add_node(&node(index));
        let usage = MemoryUsage { ram_available: bytes.into(), ..MemoryUsage::default() };
        state.node_memory.insert(node(index), usage);
        state.node_backends.insert(node(index), vec![Backend::MlxCpu, Backend::MlxMetal]);
    }
    state
}

/// Adds `edge(sink)` each way.
fn link(state: &mut State, a: usize, b: usize, edge: impl Fn(usize) -> Edge) {
    for (source, sink) in [(a, b), (b, a)] {
        let (source, sink, edge) = (node(source), node(sink), edge(sink));
        state.topology.add_edge(&Connection { source, sink, edge });
    }
}

fn socket(network: u8) -> impl Fn(usize) -> Edge {
    move |sink| Edge::socket(SocketAddr::new(ip(network, sink), 52415))
}

fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(|b| (0..b).map(move |a| (a, b)))
}

fn mesh(gibibytes: &[u64]) -> State {
    let mut state = nodes(gibibytes.iter().map(|size| size * GIB));
    pairs(gibibytes.len()).for_each(|(a, b)| link(&mut state, a, b, socket(0)));
    state
}

fn with_rdma(mut state: State) -> State {
    for (a, b) in pairs(state.topology.nodes.len()) {
        link(&mut state, a, b, |sink| Edge::Rdma {
            source_rdma_iface: format!("rdma_en{sink}"),
            sink_rdma_iface: format!("rdma_en{}", a + b - sink),
        });
        state.node_rdma_ctl.extend([a, b].map(|i| (node(i), RdmaCtl { enabled: true })));
    }
    state
}

fn compute(state: &mut State, index: usize) -> &mut NodeCompute {
    state.node_compute.entry(node(index)).or_default()
}

/// 32 layers of 256 MiB, each caching 4 KiB a token: 8 GiB, and 1 GiB for 8192 tokens.
fn profile() -> ModelProfile {
    let (bytes, kv_bytes_per_token) = (256 * MIB, 4096);
    let layer =
        LayerProfile { bytes, active_bytes: bytes, kv_bytes_per_token, ..LayerProfile::default() };
    ModelProfile {
        layers: vec![layer; 32],
        context_length: 131_072,
        tensor_units: 8,
        ..ModelProfile::default()
    }
}

fn card(profile: ModelProfile) -> Arc<ModelCard> {
    let card = ModelCard::new("test/model".parse().unwrap(), 8 * GIB, profile.layers.len(), 4096);
    Arc::new(ModelCard { supports_tensor: true, profile: Some(profile.into()), ..card })
}

fn request(profile: ModelProfile, min_nodes: usize) -> Request {
    let command = PlaceInstance { min_nodes, ..PlaceInstance::new(card(profile)) };
    Request::new(command, "new".into(), 7)
}

fn tensor(instance_meta: InstanceMeta, min_nodes: usize) -> Request {
    let mut request = request(profile(), min_nodes);
    request.command.sharding = Sharding::Tensor;
    request.command.instance_meta = instance_meta;
    request
}

fn place(state: &State, request: &Request) -> Placement {
    Placer::new(state).place(request).unwrap()
}

/// As in `n1:0..20 n0:20..32`, or the refusal.
fn outcome(state: &State, request: &Request) -> String {
    let describe = |rank: &Rank<'_>| format!("{}:{:?}", rank.node, rank.shard.layers());
    match Placer::new(state).place(request) {
        Ok(placed) => placed.instance.ranks().iter().map(describe).collect::<Vec<_>>().join(" "),
        Err(error) => format!("{:?}: {error}", error.refusal),
    }
}

fn create(state: &mut State, instance: &Instance) {
    state.instances.insert(instance.instance_id.clone(), Arc::new(instance.clone()));
}
