//! What this machine is and how it is doing: facts for the state, and telemetry each second.

mod command;
mod cuda;
mod linux;
mod macos;
mod publishing;
mod sampler;
mod speed;

use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_cluster::Input;
use exo_cluster::placement::draft_model_profile;
use exo_types::{Backend, InterfaceType, NetworkInterface, NodeInfo, ThunderboltInterface};
use sysinfo::System;
use tokio::time::sleep;

use self::linux::root;
pub(crate) use self::publishing::PeerTelemetry;
use self::publishing::Urgency;
use self::sampler::Sampler;
pub(crate) use self::sampler::Sources;
use crate::cluster::Cluster;
use crate::tasks::{Tasks, blocking};

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
const SETTLING_TIME: Duration = Duration::from_secs(4);
const ADDRESS_PERIOD: Duration = Duration::from_secs(5);
/// macOS's tools are slow, so they run this seldom, and whenever an address changes.
const SURVEY_PERIOD: Duration = Duration::from_secs(60);
/// Of the look-up of a draft model. The wait doubles from the first to the longest.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

const IS_MACOS: bool = cfg!(target_os = "macos");

/// The machine has the first facts and telemetry by the time that this returns. Whatever takes
/// longer than reading a file follows.
pub(crate) fn start(tasks: &Tasks, cluster: Arc<Cluster>, sources: Sources) {
    let survey = Survey::at_once();
    cluster.input(Input::Facts(survey.facts(&sources)));
    let sampler = Sampler::new(cluster, sources);
    sampler.publish(Urgency::Now);
    tasks.spawn(async move {
        let sampling = async {
            loop {
                sleep(SAMPLE_PERIOD).await;
                let is_at_rest = sampler.cluster.read(|it| it.replica().state.tasks.is_empty());
                sampler.publish(if is_at_rest { Urgency::AtRest } else { Urgency::WithHeartbeat });
            }
        };
        let surveying = async {
            let survey = survey.completed().await;
            let source = measure_compute(&sampler, survey.chip.as_deref()).await;
            sampler.publish(Urgency::Now);
            let remeasuring = async {
                if source == SpeedSource::Measured {
                    measure_speed_again(&sampler).await;
                }
            };
            tokio::join!(remeasuring, survey.keep_current(&sampler.cluster, &sampler.sources));
        };
        tokio::join!(sampling, follow_gpu(&sampler), surveying, describe_draft_model(&sampler));
    });
}

/// Reads the output of the platform's monitoring tool, for as long as that runs.
async fn follow_gpu(sampler: &Sampler) {
    let config = &sampler.sources.config;
    if IS_MACOS {
        macos::follow_macmon(config.macmon_path.as_deref(), &sampler.macmon).await;
    } else if config.backends.contains(&Backend::MlxCuda) {
        cuda::follow(&sampler.gpu).await;
    }
}

/// Tells placement the size of the draft model, once its headers can be read here, on a peer or
/// on the Hub.
async fn describe_draft_model(sampler: &Sampler) {
    let Sources { config, catalog, .. } = &sampler.sources;
    let Some(name) = config.draft_model.as_ref().filter(|_| config.speculation) else { return };
    let mut pause = FIRST_RETRY;
    loop {
        if let Ok(card) = catalog.look_up(name).await {
            let card = catalog.with_profile(card).await;
            if card.profile.is_some() {
                sampler.set_draft_model(draft_model_profile(&card));
                return sampler.publish(Urgency::Now);
            }
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_RETRY);
    }
}

#[derive(PartialEq, Eq)]
enum SpeedSource {
    Table,
    Measured,
}

/// Finds how much memory Metal may use, and how fast this machine computes.
async fn measure_compute(sampler: &Sampler, chip: Option<&str>) -> SpeedSource {
    let config = &sampler.sources.config;
    let has_metal = config.backends.contains(&Backend::MlxMetal);
    if has_metal {
        // The estimate stands while the runner starts, and if it fails.
        let ram = exo_host::memory::usage().ram_total;
        sampler.set_working_set(macos::estimated_working_set(ram).await);
        if let Some(bytes) = macos::working_set(&config.runner_command).await {
            sampler.set_working_set(bytes);
        }
    }
    let known_speed = if config.backends.contains(&Backend::MlxCuda) {
        Some(speed::CUDA_BYTES_PER_SECOND)
    } else if has_metal {
        chip.and_then(speed::apple_gpu)
    } else {
        None
    };
    if let Some(bytes_per_second) = known_speed {
        sampler.set_gpu_speed(bytes_per_second);
        return SpeedSource::Table;
    }
    measure_speed(sampler).await;
    SpeedSource::Measured
}

async fn measure_speed(sampler: &Sampler) {
    let threads = sampler.sources.config.threads;
    if let Ok(Some(speed)) = blocking(move || speed::measure_cpu(threads)).await {
        sampler.raise_cpu_speed(&speed);
    }
}

/// The first measurement competes with the node's own start. This one would with a runner.
async fn measure_speed_again(sampler: &Sampler) {
    sleep(SETTLING_TIME).await;
    if sampler.sources.runners.footprints().is_empty() {
        measure_speed(sampler).await;
    }
}

/// Unset except on a Mac, whose host name often comes from the network.
pub(crate) async fn computer_name() -> Option<String> {
    if IS_MACOS { macos::computer_name().await } else { None }
}

/// Thunderbolt ports and cables, the bridge, and whether RDMA is on. Unset except on a Mac.
pub(crate) async fn thunderbolt() -> Option<Vec<NodeInfo>> {
    if IS_MACOS { Some(macos::thunderbolt(&macos::ports().await).await) } else { None }
}

/// Of the Thunderbolt ports that `thunderbolt` lists.
pub(crate) fn rdma_addresses(thunderbolt: &[NodeInfo]) -> Vec<exo_net::InterfaceAddress> {
    let ports = thunderbolt.iter().find_map(|fact| match fact {
        NodeInfo::MacThunderboltIdentifiers { idents } => Some(idents),
        _ => None,
    });
    let Some(ports) = ports else { return Vec::new() };
    let device = |port: &ThunderboltInterface| port.rdma_interface.replace("rdma_", "");
    exo_net::addresses_of(&ports.iter().map(device).collect::<Vec<_>>())
}

/// The facts, as far as they are known.
#[derive(Default)]
struct Survey {
    model: Option<String>,
    chip: Option<String>,
    build: Option<String>,
    ports: macos::Ports,
    thunderbolt: Vec<NodeInfo>,
}

impl Survey {
    fn at_once() -> Self {
        Self {
            model: linux::model(root()),
            chip: linux::chip(root()),
            build: System::kernel_version(),
            ..Self::default()
        }
    }

    async fn completed(self) -> Self {
        if !IS_MACOS {
            return self;
        }
        let macos::Hardware { model, chip, build } = macos::hardware().await;
        Self { model, chip, build, ..self }
    }

    async fn keep_current(mut self, cluster: &Cluster, sources: &Sources) {
        let mut last = None;
        loop {
            let addresses = self.interfaces(sources).into_iter().map(|it| it.ip_address).collect();
            let is_fresh = |(at, known): &(Instant, Vec<String>)| {
                at.elapsed() < SURVEY_PERIOD && *known == addresses
            };
            if IS_MACOS && !last.as_ref().is_some_and(is_fresh) {
                self.ports = macos::ports().await;
                self.thunderbolt = macos::thunderbolt(&self.ports).await;
                last = Some((Instant::now(), addresses));
            }
            cluster.input(Input::Facts(self.facts(sources)));
            sleep(ADDRESS_PERIOD).await;
        }
    }

    fn interfaces(&self, sources: &Sources) -> Vec<NetworkInterface> {
        let interface = |address: exo_net::InterfaceAddress| NetworkInterface {
            interface_type: self.interface_type(&address.interface),
            ip_address: address.ip.to_string(),
            name: address.interface,
        };
        let mut addresses = sources.net.addresses();
        // RDMA needs these, even where `--interface` keeps the node's own traffic off the ports.
        for address in rdma_addresses(&self.thunderbolt) {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses.into_iter().map(interface).collect()
    }

    fn interface_type(&self, name: &str) -> InterfaceType {
        if IS_MACOS {
            macos::interface_type(&self.ports, name)
        } else {
            linux::interface_type(root(), name)
        }
    }

    fn facts(&self, sources: &Sources) -> Vec<NodeInfo> {
        let known = |fact: &Option<String>| fact.clone().unwrap_or_else(|| "Unknown".into());
        let os_version = if IS_MACOS { System::os_version() } else { Some("Linux".into()) };
        let mut facts = vec![
            NodeInfo::NodeBackends { backends: sources.config.backends.clone() },
            NodeInfo::MiscData { friendly_name: sources.name.clone() },
            NodeInfo::StaticNodeInformation {
                model: known(&self.model),
                chip: known(&self.chip),
                os_version: known(&os_version),
                os_build_version: known(&self.build),
            },
            NodeInfo::NodeNetworkInterfaces { ifaces: self.interfaces(sources) },
        ];
        facts.extend(self.thunderbolt.iter().cloned());
        facts
    }
}
