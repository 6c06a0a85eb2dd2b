//! The output projection: each group of heads is narrowed on its own, and then all are joined.

use std::sync::Arc;

use exo_kernels::Cpu;
use mlx_rs::Array;

use crate::layers::blocks::{by_head, by_row};
use crate::layers::per_head::{PackedPerHead, PerHead, StoredPerHead, swap_outer_axes};
use crate::layers::{Heads, Linear, Stored};
use crate::weights::Weights;
use crate::{Backend, Result, ffi};

pub(super) struct GroupedOutput {
    /// Of this rank.
    groups: usize,
    /// What each is narrowed to.
    rank: usize,
    narrowing: Narrowing,
    joining: Linear,
}

enum Narrowing {
    Kernels(Arc<Cpu>, Arc<PackedPerHead>),
    Mlx(PerHead),
}

impl GroupedOutput {
    pub(super) fn load(
        weights: &Weights,
        groups: &Heads,
        group_width: usize,
        width: usize,
    ) -> Result<Self> {
        let (rank, place) = (weights.config().size("o_lora_rank")?, weights.at("wo_a"));
        // MLX's conversions give the groups an axis of their own.
        let all = if place.info("weight")?.shape.len() == 3 {
            Stored::find_stack(&place, groups.all, [rank, group_width])?
        } else {
            let joined = Stored::find(&place, [groups.all * rank, group_width])?;
            (0..groups.all).map(|group| joined.rows(group * rank, 1, rank)).collect()
        };
        let stored = StoredPerHead { heads: all[groups.part.clone()].to_vec(), transposed: false };
        let narrowing = match weights.backend() {
            Backend::Kernels(cpu) => {
                Narrowing::Kernels(Arc::clone(cpu), Arc::new(stored.pack(cpu)?))
            }
            Backend::Mlx { .. } => Narrowing::Mlx(stored.stack()?),
        };
        let joining = groups.join(&weights.at("wo_b"), width, rank, false)?;
        Ok(Self { groups: groups.count(), rank, narrowing, joining })
    }

    pub(super) fn forward(&self, heads: &Array) -> Result<Array> {
        let ([rows, width], groups) = (ffi::matrix_shape(heads), self.groups);
        self.joining.forward(&match &self.narrowing {
            Narrowing::Mlx(matrices) => by_row(&matrices.forward(&by_head(heads, groups)?)?)?,
            Narrowing::Kernels(cpu, matrices) => {
                let (cpu, matrices) = (Arc::clone(cpu), Arc::clone(matrices));
                ffi::single_kernel(&[heads], [rows, groups * self.rank], move |inputs, output| {
                    let mut by_group = vec![0.0; rows * width];
                    swap_outer_axes(inputs[0], rows, width / groups, &mut by_group);
                    matrices.multiply_into_rows(&cpu, &by_group, output);
                })?
            }
        })
    }
}
