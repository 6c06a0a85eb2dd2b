//! Takes the readings that make up this node's telemetry.

use std::sync::Arc;
use std::time::Instant;

use exo_cluster::{Input, Telemetry, is_ongoing};
use exo_hub::Hub;
use exo_net::Net;
use exo_types::{DraftModelProfile, LinkMeasurement, Memory, NodeCompute, SystemProfile};
use parking_lot::Mutex;
use sysinfo::System;
use tokio::sync::watch;

use super::publishing::{Publisher, Urgency};
use super::speed::CpuSpeed;
use super::{cuda, linux};
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::config::NodeConfig;
use crate::downloads::Downloads;
use crate::runners::{Footprint, Runners};

/// The parts of the node that the probes read.
pub(crate) struct Sources {
    /// This node's.
    pub name: String,
    pub config: Arc<NodeConfig>,
    pub net: Net,
    pub hub: Hub,
    pub catalog: Arc<Catalog>,
    pub downloads: Downloads,
    pub runners: Arc<Runners>,
}

pub(super) struct Sampler {
    pub macmon: watch::Sender<Option<SystemProfile>>,
    pub gpu: watch::Sender<Option<cuda::Gpu>>,
    pub sources: Sources,
    pub cluster: Arc<Cluster>,
    system: Mutex<System>,
    sensors: Mutex<linux::Sensors>,
    compute: Mutex<NodeCompute>,
    publisher: Mutex<Publisher>,
}

impl Sampler {
    pub fn new(cluster: Arc<Cluster>, sources: Sources) -> Self {
        let no_speculation = !sources.config.speculation;
        Self {
            macmon: watch::Sender::new(None),
            gpu: watch::Sender::new(None),
            sources,
            cluster,
            system: Mutex::new(System::new()),
            sensors: Mutex::new(linux::Sensors::find(linux::root())),
            compute: Mutex::new(NodeCompute { no_speculation, ..NodeCompute::default() }),
            publisher: Mutex::default(),
        }
    }

    pub fn set_working_set(&self, working_set: Memory) {
        self.compute.lock().working_set = Some(working_set);
    }

    pub fn set_draft_model(&self, draft_model: DraftModelProfile) {
        self.compute.lock().draft_model = Some(draft_model);
    }

    pub fn set_gpu_speed(&self, bytes_per_second: u64) {
        self.compute.lock().bytes_per_second = Some(bytes_per_second);
    }

    /// Other work only ever slows a measurement, so the best counts.
    pub fn raise_cpu_speed(&self, speed: &CpuSpeed) {
        let mut compute = self.compute.lock();
        compute.threads = Some(speed.threads);
        compute.bytes_per_second = compute.bytes_per_second.max(Some(speed.bytes_per_second));
        compute.multiply_adds_per_second =
            compute.multiply_adds_per_second.max(Some(speed.multiply_adds_per_second));
    }

    pub fn publish(&self, urgency: Urgency) {
        let telemetry = self.sample();
        if let Err(error) = self.publisher.lock().publish(&self.sources.net, &telemetry, urgency) {
            tracing::debug!("cannot publish telemetry: {error}");
        }
        self.cluster.input(Input::Telemetry(self.cluster.id.clone(), Box::new(telemetry)));
    }

    fn sample(&self) -> Telemetry {
        let footprints = self.sources.runners.footprints();
        // Read before the machine's memory, so that a loading runner is never counted twice.
        let mut held = footprints.iter().map(held_bytes).sum();
        let mut memory = exo_host::memory::usage();
        let mut system = self.macmon.borrow().unwrap_or_else(|| self.read_system());
        if let Some(mebibytes) = self.sources.config.memory_override_mb {
            memory.ram_available = mebibytes.saturating_mul(1 << 20).into();
            held = 0;
        }
        let mut compute = *self.compute.lock();
        let mut gpu_held = Memory::default();
        if let Some(gpu) = *self.gpu.borrow() {
            compute.gpu_available = gpu.free;
            let of_runners = footprints.iter().map(|it| it.gpu_bytes.min(it.granted_bytes));
            gpu_held = gpu.used.min(of_runners.sum::<u64>().into());
            system.gpu_usage = gpu.usage;
            system.temp = gpu.celsius;
            system.sys_power += gpu.watts;
        }
        let statuses = self.sources.downloads.statuses();
        let downloads =
            statuses.borrow().values().filter(|it| is_ongoing(it)).cloned().map(Arc::new).collect();
        Telemetry {
            memory,
            held: held.into(),
            gpu_held,
            disk: exo_host::disk::usage(self.sources.hub.folders().roomiest_root()),
            system: Some(system),
            compute,
            links: self.links(),
            downloads,
        }
    }

    fn read_system(&self) -> SystemProfile {
        let mut system = self.system.lock();
        system.refresh_cpu_usage();
        let mut sensors = self.sensors.lock();
        let usage = f64::from(system.global_cpu_usage()) / 100.0;
        SystemProfile {
            // JSON has no NaN.
            pcpu_usage: if usage.is_finite() { usage } else { 0.0 },
            temp: sensors.celsius().unwrap_or(0.0),
            sys_power: sensors.watts(Instant::now()).unwrap_or(0.0),
            ..SystemProfile::default()
        }
    }

    fn links(&self) -> Vec<LinkMeasurement> {
        let mut links = Vec::new();
        for (node, paths) in self.sources.net.paths().borrow().iter() {
            links.extend(paths.iter().map(|path| LinkMeasurement {
                sink: node.as_str().into(),
                ip: path.address.ip(),
                round_trip_us: u64::try_from(path.round_trip.as_micros()).unwrap_or(u64::MAX),
                bytes_per_second: Some(path.bytes_per_second).filter(|&speed| speed > 0),
            }));
        }
        links
    }
}

/// Caches count as held, since a runner gives them back when another needs the room. Use beyond
/// the grant does not, so that it shows as memory that is not available.
fn held_bytes(footprint: &Footprint) -> u64 {
    exo_host::memory::private_bytes(footprint.pid).unwrap_or(0).min(footprint.granted_bytes)
}
