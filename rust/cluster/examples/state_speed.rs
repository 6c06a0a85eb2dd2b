//! Times the reducer at 32 nodes and placement on a full mesh of 64.
//!
//!     cargo run --release -p exo-cluster --example state_speed

use std::hint::black_box;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use exo_cluster::placement::{Placer, Request};
use exo_cluster::reducer;
use exo_types::*;

const GIB: u64 = 1 << 30;

fn node(index: usize) -> NodeId {
    format!("{:x}", (index as u128 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835))
        .into()
}

fn ip(index: usize) -> IpAddr {
    [10, 0, 0, index as u8].into()
}

fn connection(source: usize, sink: usize) -> Connection {
    let edge = Edge::socket(SocketAddr::new(ip(sink), 52415));
    Connection { source: node(source), sink: node(sink), edge }
}

fn card(gibibytes: u64) -> Arc<ModelCard> {
    let id = "bench/model".parse().expect("a valid id");
    let card = ModelCard::new(id, gibibytes * GIB, 92, 8192);
    Arc::new(ModelCard { supports_tensor: true, num_key_value_heads: Some(64), ..card })
}

/// A node's reports. Memory, speed, links and downloads all differ from node to node.
fn reports(index: usize, count: usize) -> Vec<EventKind> {
    let spread = |step: usize, range: usize| (index * step % range) as u64;
    let peers = || (0..count).filter(move |&peer| peer != index);
    let link = |peer| LinkMeasurement {
        sink: node(peer),
        ip: ip(peer),
        round_trip_us: 200 + spread(peer + 1, 900),
        bytes_per_second: Some(GIB / 8),
    };
    let ram_available = ((32 + spread(7, 64)) * GIB).into();
    let bytes_per_second = Some((100 + spread(113, 700)) * GIB);
    let infos = [
        NodeInfo::MemoryUsage(MemoryUsage { ram_available, ..MemoryUsage::default() }),
        NodeInfo::NodeBackends { backends: vec![Backend::MlxMetal] },
        NodeInfo::NodeCompute(NodeCompute { bytes_per_second, ..NodeCompute::default() }),
        NodeInfo::NodeLinks { links: peers().map(link).collect() },
        NodeInfo::RdmaCtlStatus(RdmaCtl { enabled: false }),
    ];
    let when = Timestamp::default();
    let mut events: Vec<_> =
        infos.map(|info| EventKind::NodeGatheredInfo { node_id: node(index), when, info }).into();
    let download = Download {
        node_id: node(index),
        shard_metadata: Shard::whole(card(1)),
        model_directory: String::new(),
        kind: DownloadKind::Pending { downloaded: spread(31, 100).into(), total: 100.into() },
    };
    events.push(EventKind::NodeDownloadProgress { download_progress: download.into() });
    events
}

fn event(kind: EventKind) -> Event {
    Event { event_id: EventId::from_random(0), kind }
}

fn mesh(count: usize) -> State {
    let mut state = State::default();
    for index in 0..count {
        for kind in reports(index, count) {
            reducer::apply(&mut state, &event(kind));
        }
        for peer in (0..count).filter(|&peer| peer != index) {
            state.topology.add_edge(&connection(index, peer));
        }
    }
    state
}

/// The median of five runs, in seconds.
fn time<T>(mut work: impl FnMut() -> T) -> f64 {
    let mut runs = [(); 5].map(|()| {
        let start = Instant::now();
        black_box(work());
        start.elapsed().as_secs_f64()
    });
    runs.sort_by(f64::total_cmp);
    runs[2]
}

fn time_reducer() {
    const NODES: usize = 32;
    let mut state = mesh(NODES);
    let mut events = Vec::new();
    for index in 0..NODES {
        let instance_id = InstanceId::from_random(index as u128);
        let request = Request::new(PlaceInstance::new(card(8)), instance_id.clone(), index as u64);
        let instance = Placer::new(&state).place(&request).expect("the model fits").instance;
        let runner_id = instance.runners().next().expect("one rank").clone();
        let conn = connection(index, (index + 1) % NODES);
        events.extend(reports(index, NODES));
        events.extend([
            EventKind::InstanceCreated { instance: instance.into() },
            EventKind::RunnerStatusUpdated { runner_id, runner_status: RunnerStatus::Running },
            EventKind::TopologyEdgeDeleted { conn: conn.clone() },
            EventKind::TopologyEdgeCreated { conn },
            EventKind::InstanceDeleted { instance_id, was_idle: false },
        ]);
    }
    let events: Vec<Event> = events.into_iter().map(event).cycle().take(20_000).collect();
    let seconds = time(|| events.iter().for_each(|event| reducer::apply(&mut state, event)));
    println!("reducer, {NODES} nodes: {:.0} events/s", events.len() as f64 / seconds);
    println!("clone of that state: {:.2} ms", time(|| state.clone()) * 1e3);
    println!("its JSON: {:.2} ms", time(|| json::to_camel(&state)) * 1e3);
}

fn time_placement() {
    let state = mesh(64);
    let placer = Placer::new(&state);
    for sharding in [Sharding::Pipeline, Sharding::Tensor] {
        for gibibytes in [8, 400, 2000, 3500, 5000] {
            let command = PlaceInstance { sharding, ..PlaceInstance::new(card(gibibytes)) };
            let request = Request::new(command, "bench".into(), 0);
            let outcome = placer.place(&request).map(|placed| placed.instance.ranks().len());
            let outcome = outcome.map_or("refused".into(), |count| format!("on {count}"));
            let milliseconds = time(|| placer.place(&request)) * 1e3;
            println!("{sharding:?}, {gibibytes} GiB, 64 nodes: {milliseconds:.1} ms ({outcome})");
        }
    }
    let seconds = time(|| placer.previews(&card(400), &[].into(), 0));
    println!("all previews, 400 GiB, 64 nodes: {:.1} ms", seconds * 1e3);
}

fn main() {
    time_reducer();
    time_placement();
}
