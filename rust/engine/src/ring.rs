//! What ranks say to each other. Every message goes to the next rank, and the last rank's to 0.

use std::mem::ManuallyDrop;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use exo_models::{CacheSpan, Group, ffi};
use exo_net::link::{LinkEvent, RingConfig, RingLink};
use exo_types::runner::{Ring as Addresses, RunnerSpec, Split};
use mlx_rs::{Array, Dtype};
use serde::{Deserialize, Serialize};

use crate::memory::Capacity;
use crate::plan::{Outcome, Plan, Slot};
use crate::trace::Stamp;
use crate::{Error, Result};

/// How long a rank waits for its neighbours' processes.
const MEETING_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Goes round once, and each rank adds its own when it has loaded.
    Capacities(Vec<Capacity>),
    /// The warm-up is over.
    Ready,
    Step {
        plan: Plan,
        activations: Option<Activations>,
    },
    Outcome(Outcome),
    /// Goes round once, and each rank adds its part of a cache to the bytes that follow.
    Export {
        slot: Slot,
        span: CacheSpan,
    },
    /// Goes round once, and each rank takes its part of a cache from the bytes that follow.
    Import {
        slot: Slot,
        span: CacheSpan,
        fits: bool,
    },
    /// Goes round once after a traced step, and each rank adds how it spent it.
    Stamps(Vec<Stamp>),
}

/// Describes hidden states, which follow the message's JSON unless MLX carries them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Activations {
    shape: [usize; 2],
    dtype: u32,
}

/// A message as it arrived: the length of its JSON, the JSON, then any activations or cache.
pub(crate) struct Packet {
    bytes: Vec<u8>,
    pub(crate) arrived: Instant,
}

impl Packet {
    fn parts(&self) -> Result<(&[u8], &[u8])> {
        let parts = self.bytes.split_first_chunk().and_then(|(length, rest)| {
            rest.split_at_checked(usize::try_from(u64::from_le_bytes(*length)).ok()?)
        });
        parts.ok_or_else(|| failure("a message is cut short"))
    }

    pub(crate) fn payload(&self) -> Result<&[u8]> {
        Ok(self.parts()?.1)
    }
}

pub(crate) struct Ring {
    /// Closes with the process, so that a rank has reported its own failure before its neighbours
    /// report losing it.
    link: ManuallyDrop<RingLink>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Whether every rank computes every layer.
    pub(crate) tensor_parallel: bool,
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
            deadline: MEETING_DEADLINE,
        };
        let link = RingLink::open(config, move |event| match event {
            LinkEvent::Message(bytes) => deliver(Ok(Packet { bytes, arrived: Instant::now() })),
            LinkEvent::Lost(reason) => deliver(Err(Error::Ring(reason))),
        });
        let tensor_parallel = matches!(spec.split, Split::Tensor { .. });
        // The variable lets the path that JACCL pipelines take run over any network.
        let wants_group = tensor_parallel
            || addresses.jaccl.is_some()
            || std::env::var_os("EXO_PIPELINE_OVER_MLX").is_some();
        Ok(Self {
            link: ManuallyDrop::new(link.map_err(failure)?),
            rank: spec.rank,
            size: spec.world_size,
            tensor_parallel,
            group: wants_group.then(|| join_group(spec, addresses)).transpose()?,
        })
    }

    pub(crate) fn is_last(&self) -> bool {
        self.rank + 1 == self.size
    }

    pub(crate) fn stages(&self) -> usize {
        if self.tensor_parallel { 1 } else { self.size }
    }

    pub(crate) fn send(&self, message: &Message) -> Result<()> {
        self.send_with(message, &[])
    }

    pub(crate) fn send_with(&self, message: &Message, payload: &[u8]) -> Result<()> {
        let json = serde_json::to_vec(message).map_err(failure)?;
        self.link
            .send([&(json.len() as u64).to_le_bytes(), &json[..], payload].concat())
            .map_err(failure)
    }

    /// Evaluates `hidden` and passes it on with its plan, in the type that it was computed in.
    pub(crate) fn send_step(&self, plan: Plan, hidden: Option<&Array>) -> Result<()> {
        let describe = |hidden: &Array| Activations {
            shape: [hidden.dim(0) as usize, hidden.dim(1) as usize],
            dtype: hidden.dtype().into(),
        };
        let message = Message::Step { plan, activations: hidden.map(describe) };
        match (hidden, self.group) {
            (None, _) => self.send(&message),
            (Some(hidden), None) => {
                ffi::with_bytes(hidden, |bytes| self.send_with(&message, bytes))?
            }
            (Some(hidden), Some(group)) => {
                // Announced only once it is ready, because a pending receive spins a core.
                ffi::evaluate([hidden])?;
                self.send(&message)?;
                Ok(group.send(hidden, self.rank + 1)?)
            }
        }
    }

    /// A packet's message, and the hidden states that came with it.
    pub(crate) fn read(&self, packet: &Packet) -> Result<(Message, Option<Array>)> {
        let (json, payload) = packet.parts()?;
        let message = serde_json::from_slice(json).map_err(failure)?;
        let Message::Step { activations: Some(Activations { shape, dtype }), .. } = message else {
            return Ok((message, None));
        };
        let (dtype, size) = match Dtype::try_from(dtype) {
            Ok(Dtype::Float32) => (Dtype::Float32, 4),
            Ok(half @ (Dtype::Float16 | Dtype::Bfloat16)) => (half, 2),
            _ => return Err(failure("the activations are not floats")),
        };
        let hidden = match self.group {
            Some(group) => group.receive(shape, dtype, self.rank - 1)?,
            None if shape[0].checked_mul(shape[1]).and_then(|count| count.checked_mul(size))
                == Some(payload.len()) =>
            {
                ffi::array_from(&shape, dtype, |bytes| {
                    bytes.copy_from_slice(payload);
                    Ok(())
                })?
            }
            None => return Err(failure("the activations do not match their shape")),
        };
        Ok((message, Some(hidden)))
    }
}

pub(crate) fn failure(cause: impl std::fmt::Display) -> Error {
    Error::Ring(format!("the link between ranks failed: {cause}"))
}

/// Forms MLX's group and tries it, which is quick to fail, unlike loading the weights.
fn join_group(spec: &RunnerSpec, addresses: &Addresses) -> Result<Group> {
    let group = match &addresses.jaccl {
        Some(jaccl) => Group::over_rdma(spec.rank, &jaccl.coordinator, &jaccl.devices)?,
        None => {
            let next_port = |host: &SocketAddr| match host {
                SocketAddr::V4(host) => {
                    Ok(SocketAddrV4::new(*host.ip(), host.port().saturating_add(1)))
                }
                SocketAddr::V6(_) => {
                    Err(failure(format!("MLX's ring needs IPv4 addresses, not {host}")))
                }
            };
            let hosts = addresses.hosts.iter().map(next_port).collect::<Result<Vec<_>>>()?;
            Group::over_tcp(spec.rank, &hosts)?
        }
    };
    match group.count_ranks()? {
        count if count == spec.world_size => {
            eprintln!("exo runner: the trial collective reached {count} ranks")
        }
        count => {
            return Err(failure(format!(
                "a trial collective reached {count} of {} ranks",
                spec.world_size
            )));
        }
    }
    Ok(group)
}
