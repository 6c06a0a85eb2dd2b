//! Ranks that compute together through MLX distributed.

use std::ffi::CStr;
use std::io::Write;
use std::net::SocketAddrV4;
use std::ops::Range;
use std::os::fd::AsRawFd;

use mlx_rs::{Array, Dtype};
use serde_json::{Value, json};

use super::ffi::{self, Collective};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct Group(Collective);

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
        Collective::join(backend).map(Self)
    }

    /// Adds one from each rank, to show that the links work before any weight is loaded.
    pub fn count_ranks(self) -> Result<usize> {
        let count = self.sum(&Array::from_slice(&[1.0f32], &[1]))?;
        // Evaluated and read where it is, so that no second stream is involved.
        ffi::evaluate([&count])?;
        Ok(count.as_slice::<f32>()[0] as usize)
    }

    pub fn sum(self, array: &Array) -> Result<Array> {
        self.0.sum(array)
    }

    /// Returns when the array has been sent.
    pub fn send(self, array: &Array, rank: usize) -> Result<()> {
        ffi::evaluate([array])?;
        ffi::evaluate([&self.0.send(array, rank)?])
    }

    /// Returns when the array has arrived: Metal kills GPU work that waits for five seconds.
    pub fn receive(self, shape: [usize; 2], dtype: Dtype, rank: usize) -> Result<Array> {
        let array = self.0.receive(shape, dtype, rank)?;
        ffi::evaluate([&array])?;
        Ok(array)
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
