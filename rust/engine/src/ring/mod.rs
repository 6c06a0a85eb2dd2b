//! The link from each rank to the next. It carries messages and bytes, and no tensors.

mod group;
mod send_queue;

use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_models::{Backend, Group};
use exo_net::link::{Dependency, LinkEvent, Outage, RingConfig, RingLink};
use exo_types::runner::{Ring as Addresses, RunnerSpec, Split};
use exo_types::{LinkPath, LinkStatus, rdma_device, switch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::send_queue::SendQueue;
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
        self.decode_as()
    }

    /// For a kind of work that has messages of its own.
    pub(crate) fn decode_as<M: DeserializeOwned>(&self) -> Result<(M, &[u8])> {
        let (json, payload) = self.parts()?;
        Ok((serde_json::from_slice(json).map_err(Error::ring)?, payload))
    }

    pub(crate) fn payload(&self) -> Result<&[u8]> {
        Ok(self.parts()?.1)
    }

    fn parts(&self) -> Result<(&[u8], &[u8])> {
        let cut_short = || Error::ring("a message is cut short");
        let (length, rest) = self.bytes.split_first_chunk().ok_or_else(cut_short)?;
        let length = usize::try_from(u64::from_le_bytes(*length)).map_err(Error::ring)?;
        rest.split_at_checked(length).ok_or_else(cut_short)
    }
}

pub(crate) struct Ring {
    outgoing: SendQueue,
    pub(crate) rank: usize,
    pub(crate) world_size: usize,
    /// Whether every rank computes every layer.
    pub(crate) is_tensor_parallel: bool,
    /// Whether the ranks are two pipelines, one for each prompt of CFG.
    pub(crate) has_halves: bool,
    /// MLX's own group, where it carries the activations.
    pub(crate) group: Option<Group>,
}

impl Ring {
    /// Blocks until the ring is whole. `deliver` gets each packet, or why no more will come.
    /// `report` gets each change in the health of this rank's links, also while this blocks.
    pub(crate) fn open(
        spec: &RunnerSpec,
        addresses: &Addresses,
        backend: &Backend,
        deliver: impl Fn(Result<Packet>) + Send + Sync + 'static,
        report: impl Fn(LinkStatus) + Send + Sync + 'static,
    ) -> Result<Self> {
        let is_tensor_parallel = matches!(spec.split, Split::Tensor { .. });
        // The variable lets the path that JACCL pipelines take run over any network.
        let wants_group = is_tensor_parallel
            || addresses.jaccl.is_some()
            || switch::from_env("EXO_PIPELINE_OVER_MLX").map_err(exo_models::Error::from)?
                == Some(true);
        let has_mlx_ring = wants_group && addresses.jaccl.is_none();
        let config = RingConfig {
            group: spec.group.clone(),
            rank: spec.rank,
            hosts: addresses.hosts.clone(),
            cluster_key: addresses.cluster_key.clone(),
            has_mlx_ring,
            deadline: CONNECT_DEADLINE,
        };
        let deliver = Arc::new(deliver);
        let deliver_failure = Arc::clone(&deliver);
        let on_event = move |event| match event {
            LinkEvent::Message(bytes) => deliver(Ok(Packet { bytes, arrived: Instant::now() })),
            LinkEvent::Lost(reason) => deliver(Err(Error::Ring(reason))),
        };
        let peers = Peers::of(spec, addresses);
        let cables = peers.cables.clone();
        let link = RingLink::open(config, on_event, move |outage| report(peers.status(outage)));
        // It closes with the process, so that a rank has reported its own failure before its
        // neighbours report losing it.
        let link: &RingLink = Box::leak(Box::new(link.map_err(Error::ring)?));
        for (_, interface) in &cables {
            link.watch_device(rdma_device(interface));
        }
        let group = wants_group.then(|| group::join(spec, addresses, backend)).transpose()?;
        if has_mlx_ring {
            link.watch_mlx_ring().map_err(Error::ring)?;
        }
        let transmit = move |message| link.send(message).map_err(Error::ring);
        let outgoing = SendQueue::start(transmit, move |error| deliver_failure(Err(error)))?;
        let RunnerSpec { rank, world_size, .. } = *spec;
        let has_halves = matches!(spec.split, Split::Cfg { .. });
        Ok(Self { outgoing, rank, world_size, is_tensor_parallel, has_halves, group })
    }

    pub(crate) fn is_last(&self) -> bool {
        self.rank + 1 == self.world_size
    }

    pub(crate) fn pipeline_stages(&self) -> usize {
        if self.is_tensor_parallel { 1 } else { self.world_size }
    }

    pub(crate) fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with_payload(message, &[])
    }

    pub(crate) fn send_with_payload(&self, message: &impl Serialize, payload: &[u8]) -> Result<()> {
        self.send_appending(message, |bytes| {
            bytes.extend_from_slice(payload);
            Ok(())
        })
    }

    /// `append` adds the payload, which saves a copy of one that has several parts.
    pub(crate) fn send_appending(
        &self,
        message: &impl Serialize,
        append: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let json = serde_json::to_vec(message).map_err(Error::ring)?;
        let mut bytes = [&(json.len() as u64).to_le_bytes(), &json[..]].concat();
        append(&mut bytes)?;
        self.outgoing.send(bytes)
    }
}

/// The ranks that this one depends on reaching.
struct Peers {
    next: usize,
    /// Each rank that RDMA leads to, and this rank's interface towards it.
    cables: Vec<(usize, String)>,
}

impl Peers {
    fn of(spec: &RunnerSpec, addresses: &Addresses) -> Self {
        let interfaces = addresses.jaccl.as_ref().and_then(|jaccl| jaccl.devices.get(spec.rank));
        let by_rank = interfaces.into_iter().flatten().enumerate();
        let cables = by_rank.filter_map(|(rank, interface)| Some((rank, interface.clone()?)));
        Self { next: (spec.rank + 1) % spec.world_size, cables: cables.collect() }
    }

    fn status(&self, outage: Option<Outage>) -> LinkStatus {
        let Some(Outage { of, cause }) = outage else { return LinkStatus::Up };
        match of {
            Dependency::Port(address) => {
                LinkStatus::Down { rank: self.next, path: LinkPath::Tcp(address), cause }
            }
            Dependency::Device(device) => {
                let cable = self.cables.iter().find(|(_, name)| rdma_device(name) == device);
                let (rank, interface) = cable.expect("only this rank's cables are watched").clone();
                LinkStatus::Down { rank, path: LinkPath::Rdma(interface), cause }
            }
        }
    }
}
