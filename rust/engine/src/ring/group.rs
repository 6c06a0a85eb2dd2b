//! Forms the group in which ranks sum and send tensors.

use std::net::{SocketAddr, SocketAddrV4};

use exo_models::{Backend, Group};
use exo_net::link::{self, DataListener};
use exo_types::runner::{Ring as Addresses, RunnerSpec, Split};

use super::CONNECT_DEADLINE;
use crate::error::{Error, Result};

/// Forms MLX's group and tries it, which is quick to fail, unlike loading the weights.
pub(super) fn join(spec: &RunnerSpec, addresses: &Addresses, backend: &Backend) -> Result<Group> {
    let group = match &addresses.jaccl {
        Some(jaccl) => Group::over_rdma(spec.rank, &jaccl.coordinator, &jaccl.devices)?,
        None => {
            let hosts = addresses.hosts.iter().map(mlx_address).collect::<Result<Vec<_>>>()?;
            Group::over_tcp(spec.rank, &hosts)?
        }
    };
    let count = group.count_ranks(true)?;
    if count != spec.world_size {
        let expected = spec.world_size;
        return Err(Error::ring(format!("a trial collective reached {count} of {expected} ranks")));
    }
    tracing::info!("the trial collective reached {count} ranks");
    if matches!(spec.split, Split::Tensor { .. }) && addresses.jaccl.is_none() {
        return with_cpu_sums(group, spec, addresses, backend);
    }
    Ok(group)
}

/// Takes the sums from MLX's ring, if every rank runs our kernels.
fn with_cpu_sums(
    group: Group,
    spec: &RunnerSpec,
    addresses: &Addresses,
    backend: &Backend,
) -> Result<Group> {
    let address_of = |rank: usize| link::mlx_address(addresses.hosts[rank % spec.world_size]);
    // MLX no longer listens there. The count also shows that every rank now does.
    let listener = DataListener::bind(address_of(spec.rank)).map_err(Error::ring)?;
    if group.count_ranks(!matches!(backend, Backend::Mlx { .. }))? < spec.world_size {
        return Ok(group);
    }
    let ring = listener.connect(address_of(spec.rank + 1), CONNECT_DEADLINE);
    let ring = ring.map_err(Error::ring)?;
    tracing::info!("the ranks sum in exo's kernels");
    Ok(group.with_cpu_sums(spec.rank, spec.world_size, move |tag, outgoing, incoming| {
        ring.exchange(tag, outgoing, incoming).map_err(|error| error.to_string())
    }))
}

fn mlx_address(host: &SocketAddr) -> Result<SocketAddrV4> {
    match link::mlx_address(*host) {
        SocketAddr::V4(address) => Ok(address),
        SocketAddr::V6(_) => {
            Err(Error::ring(format!("MLX's ring needs IPv4 addresses, not {host}")))
        }
    }
}
