//! Ranks that compute together through MLX distributed.

use std::ffi::CStr;
use std::io::Write;
use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::AsRawFd;

use mlx_rs::{Array, Dtype, transforms};
use serde_json::{Value, json};

use super::cpu_sum::CpuSum;
use super::ffi::{self, Collective};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Group {
    collective: Collective,
    cpu_sum: Option<&'static CpuSum>,
}

impl Group {
    /// Joins MLX's ring, in which rank *n* listens at `hosts[n]`. Blocks until every rank has.
    pub fn over_tcp(rank: usize, hosts: &[SocketAddrV4]) -> Result<Self> {
        let hosts: Vec<_> = hosts.iter().map(|host| [host.to_string()]).collect();
        Self::join(c"ring", rank, "MLX_HOSTFILE", json!(hosts))
    }

    /// Joins JACCL's mesh, in which `devices[i][j]` is rank i's RDMA interface towards rank j.
    /// Blocks until every rank has.
    pub fn over_rdma(
        rank: usize,
        coordinator: &str,
        devices: &[Vec<Option<String>>],
    ) -> Result<Self> {
        ffi::set_variable("MLX_JACCL_COORDINATOR", coordinator);
        Self::join(c"jaccl", rank, "MLX_IBV_DEVICES", json!(devices))
    }

    /// MLX reads `description` from the file that `variable` names.
    fn join(backend: &CStr, rank: usize, variable: &str, description: Value) -> Result<Self> {
        // A pipe leaves nothing behind if the process is killed while it waits.
        let (reader, mut writer) = std::io::pipe()
            .map_err(|error| Error::Mlx(format!("cannot describe the group: {error}")))?;
        std::thread::spawn(move || writer.write_all(description.to_string().as_bytes()));
        ffi::set_variable(variable, format!("/dev/fd/{}", reader.as_raw_fd()));
        ffi::set_variable("MLX_RANK", rank.to_string());
        Ok(Self { collective: Collective::join(backend)?, cpu_sum: None })
    }

    /// Has our kernels do the sums, if every rank does so. `exchange` takes a tag that is the same
    /// on every rank, bytes for the next rank, and a buffer to fill from the previous one.
    pub fn with_cpu_sums(
        self,
        rank: usize,
        world_size: usize,
        exchange: impl Fn(u64, &[u8], &mut [u8]) -> Result<(), String> + Send + Sync + 'static,
    ) -> Self {
        // A group lasts as long as the process.
        let cpu_sum = Box::leak(Box::new(CpuSum::new(rank, world_size, Box::new(exchange))));
        Self { cpu_sum: Some(cpu_sum), ..self }
    }

    /// How many ranks say that they are counted. It may be called before any weight is loaded.
    pub fn count_ranks(self, is_counted: bool) -> Result<usize> {
        let count = self.collective.sum(&Array::from_slice(&[f32::from(is_counted)], &[1]))?;
        // Evaluated and read where it is, so that no second stream is involved.
        ffi::evaluate([&count])?;
        Ok(count.as_slice::<f32>()[0] as usize)
    }

    pub fn sum(self, array: &Array) -> Result<Array> {
        match self.cpu_sum {
            Some(sum) if array.ndim() == 2 && array.dtype() == Dtype::Float32 => sum.build(array),
            _ => self.collective.sum(array),
        }
    }

    /// Waits for the array to be computed, but not for it to be sent. Evaluating the result does.
    pub fn start_sending(self, array: &Array, rank: usize) -> Result<Array> {
        ffi::evaluate([array])?;
        let sent = self.collective.send(array, rank)?;
        transforms::async_eval([&sent])?;
        Ok(sent)
    }

    /// Evaluate the result alone before anything that is built on it: Metal kills GPU work that
    /// waits for five seconds.
    pub fn receive(self, shape: [usize; 2], dtype: Dtype, rank: usize) -> Result<Array> {
        self.collective.receive(shape, dtype, rank)
    }
}

/// One rank's place in a tensor-parallel split.
#[derive(Clone)]
pub struct Partition {
    pub group: Group,
    pub rank: usize,
    /// Every rank's relative share of each layer.
    pub shares: Vec<u32>,
}

impl Partition {
    /// This rank's part of `units` things that cannot be divided, such as heads.
    pub(crate) fn part(&self, units: usize, what: &str) -> Result<Range<usize>> {
        let Some(mut parts) = divide(&self.shares, units) else {
            let ranks = self.shares.len();
            return Err(Error::Split(format!("{ranks} ranks cannot share {units} {what}")));
        };
        Ok(parts.swap_remove(self.rank))
    }

    /// With two or more ranks for each of `units` things, and as many for each: the one that this
    /// rank replicates, and its place among the ranks that do.
    pub(crate) fn replicas(&self, units: usize) -> Option<(usize, Self)> {
        let replicas = self.shares.len() / units;
        if replicas < 2 || !self.shares.len().is_multiple_of(units) {
            return None;
        }
        let unit = self.rank / replicas;
        let shares = self.shares[unit * replicas..][..replicas].to_vec();
        Some((unit, Self { group: self.group, rank: self.rank % replicas, shares }))
    }
}

/// Consecutive ranges as near to `shares` as whole units allow, none of them empty.
fn divide(shares: &[u32], units: usize) -> Option<Vec<Range<usize>>> {
    let total: usize = shares.iter().map(|&share| share as usize).sum();
    if total == 0 || units < shares.len() {
        return None;
    }
    let (mut start, mut running) = (0, 0);
    let parts = shares.iter().enumerate().map(|(rank, &share)| {
        running += share as usize;
        let ideal = (units * running + total / 2) / total;
        let part = start..ideal.clamp(start + 1, units - (shares.len() - 1 - rank));
        start = part.end;
        part
    });
    Some(parts.collect())
}

#[cfg(test)]
mod tests {
    use super::divide;

    #[test]
    fn parts_follow_the_shares_and_none_is_empty() {
        assert_eq!(divide(&[2, 1], 3).unwrap(), [0..2, 2..3]);
        assert_eq!(divide(&[2, 1], 24).unwrap(), [0..16, 16..24]);
        assert_eq!(divide(&[100, 1, 1], 4).unwrap(), [0..2, 2..3, 3..4]);
        assert_eq!(divide(&[1, 1, 100], 4).unwrap(), [0..1, 1..2, 2..4]);
        assert_eq!(divide(&[1, 1, 1], 2), None);
    }
}
