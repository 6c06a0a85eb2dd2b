//! The link from each rank to the next. It carries messages and bytes, and no tensors.

use std::mem::ManuallyDrop;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use exo_models::Group;
use exo_net::link::{LinkEvent, RingConfig, RingLink};
use exo_types::runner::{Ring as Addresses, RunnerSpec, Split};

use crate::error::{Error, Result};
use crate::protocol::RingMessage;

/// How long a rank waits for its neighbours' processes.
const CONNECT_DEADLINE: Duration = Duration::from_secs(60);

/// A message as it arrived: the length of its JSON, the JSON, and then a payload.
pub(crate) struct Packet {
    bytes: Vec<u8>,
    pub(crate) arrived: Instant,
}

impl Packet {
    /// The message, and the activations or the part of a cache that came with it.
    pub(crate) fn decode(&self) -> Result<(RingMessage, &[u8])> {
        let cut_short = || Error::ring("a message is cut short");
        let (length, rest) = self.bytes.split_first_chunk().ok_or_else(cut_short)?;
        let length = usize::try_from(u64::from_le_bytes(*length)).map_err(Error::ring)?;
        let (json, payload) = rest.split_at_checked(length).ok_or_else(cut_short)?;
        Ok((serde_json::from_slice(json).map_err(Error::ring)?, payload))
    }
}

pub(crate) struct Ring {
    /// Closes with the process, so that a rank has reported its own failure before its neighbours
    /// report losing it.
    link: ManuallyDrop<RingLink>,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    /// Whether every rank computes every layer.
    pub(crate) is_tensor_parallel: bool,
    /// MLX's own group, where it carries the activations.
    pub(crate) group: Option<Group>,
}

impl Ring {
    /// Blocks until the ring is whole. `deliver` gets each packet, or why no more will come.
    pub(crate) fn open(
        spec: &RunnerSpec,
        addresses: &Addresses,
        deliver: impl Fn(Result<Packet>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let config = RingConfig {
            group: spec.group.clone(),
            rank: spec.rank,
            hosts: addresses.hosts.clone(),
            cluster_key: addresses.cluster_key.clone(),
            deadline: CONNECT_DEADLINE,
        };
        let link = RingLink::open(config, move |event| match event {
            LinkEvent::Message(bytes) => deliver(Ok(Packet { bytes, arrived: Instant::now() })),
            LinkEvent::Lost(reason) => deliver(Err(Error::Ring(reason))),
        });
        let is_tensor_parallel = matches!(spec.split, Split::Tensor { .. });
        // The variable lets the path that JACCL pipelines take run over any network.
        let wants_group = is_tensor_parallel
            || addresses.jaccl.is_some()
            || std::env::var_os("EXO_PIPELINE_OVER_MLX").is_some();
        Ok(Self {
            link: ManuallyDrop::new(link.map_err(Error::ring)?),
            rank: spec.rank,
            world_size: spec.world_size,
            is_tensor_parallel,
            group: wants_group.then(|| join_group(spec, addresses)).transpose()?,
        })
    }

    pub(crate) fn is_last(&self) -> bool {
        self.rank + 1 == self.world_size
    }

    pub(crate) fn pipeline_stages(&self) -> usize {
        if self.is_tensor_parallel { 1 } else { self.world_size }
    }

    pub(crate) fn send(&self, message: &RingMessage) -> Result<()> {
        self.send_with_payload(message, &[])
    }

    pub(crate) fn send_with_payload(&self, message: &RingMessage, payload: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(message).map_err(Error::ring)?;
        let length = (json.len() as u64).to_le_bytes();
        self.link.send([&length, &json[..], payload].concat()).map_err(Error::ring)
    }
}

/// Forms MLX's group and tries it, which is quick to fail, unlike loading the weights.
fn join_group(spec: &RunnerSpec, addresses: &Addresses) -> Result<Group> {
    let group = match &addresses.jaccl {
        Some(jaccl) => Group::over_rdma(spec.rank, &jaccl.coordinator, &jaccl.devices)?,
        None => {
            let hosts = addresses.hosts.iter().map(mlx_address).collect::<Result<Vec<_>>>()?;
            Group::over_tcp(spec.rank, &hosts)?
        }
    };
    let count = group.count_ranks()?;
    if count != spec.world_size {
        let expected = spec.world_size;
        return Err(Error::ring(format!("a trial collective reached {count} of {expected} ranks")));
    }
    tracing::info!("the trial collective reached {count} ranks");
    Ok(group)
}

/// MLX's ring takes the port after ours.
fn mlx_address(host: &SocketAddr) -> Result<SocketAddrV4> {
    match host {
        SocketAddr::V4(host) => Ok(SocketAddrV4::new(*host.ip(), host.port().saturating_add(1))),
        SocketAddr::V6(_) => {
            Err(Error::ring(format!("MLX's ring needs IPv4 addresses, not {host}")))
        }
    }
}
