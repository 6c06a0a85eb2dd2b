//! Normalisation of queries and keys.

use exo_checkpoint::QkNorm as QkNormKind;
use mlx_rs::{Array, Dtype, ops};

use super::heads::Heads;
use super::norm::{Norms, RmsNorm};
use super::weights::Weights;
use crate::error::Result;
use crate::load::Slice;
use crate::mlx::{Group, ffi};

pub(super) enum QkNorm {
    Local {
        q_norm: RmsNorm,
        k_norm: RmsNorm,
    },
    /// Joint norms of heads that lie on several ranks.
    Distributed {
        group: Group,
        /// For queries, then keys.
        weights: [Array; 2],
        /// `[2]`: one over the number of values that the ranks hold together.
        inverse_counts: Array,
        eps: f32,
    },
}

impl QkNorm {
    pub(super) fn load(
        weights: &Weights,
        kind: QkNormKind,
        names: [&str; 2],
        Norms { eps, offset, .. }: Norms,
        [q_heads, kv_heads]: &[Heads; 2],
        head_dim: usize,
    ) -> Result<Self> {
        let [q_norm, k_norm] = &names.map(|name| weights.at(name));
        Ok(match (kind, &weights.loader.partition) {
            (QkNormKind::PerHead, _) => Self::Local {
                q_norm: RmsNorm::with_offset(q_norm, head_dim, eps, offset)?,
                k_norm: RmsNorm::with_offset(k_norm, head_dim, eps, offset)?,
            },
            (QkNormKind::Unweighted, _) => Self::Local {
                q_norm: RmsNorm::unweighted(weights, head_dim, eps)?,
                k_norm: RmsNorm::unweighted(weights, head_dim, eps)?,
            },
            (QkNormKind::Joint, None) => Self::Local {
                q_norm: RmsNorm::load(q_norm, q_heads.all * head_dim, eps)?,
                k_norm: RmsNorm::load(k_norm, kv_heads.all * head_dim, eps)?,
            },
            (QkNormKind::Joint, Some(partition)) => {
                let own = |norm: &Weights, heads: &Heads| {
                    let slice = Slice::new(0, heads.columns(head_dim));
                    norm.floats("weight", &[heads.all * head_dim], Some(&slice))
                };
                // A KV head that several ranks replicate is in the sum once for each.
                let counted = [q_heads.all, kv_heads.all.max(partition.shares.len())];
                let inverse_counts = counted.map(|heads| ((heads * head_dim) as f32).recip());
                Self::Distributed {
                    group: partition.group,
                    weights: [own(q_norm, q_heads)?, own(k_norm, kv_heads)?],
                    inverse_counts: Array::from_slice(&inverse_counts, &[2]),
                    eps,
                }
            }
        })
    }

    pub(super) fn forward(&self, queries: &Array, keys: &Array) -> Result<[Array; 2]> {
        match self {
            Self::Local { q_norm, k_norm } => Ok([q_norm.forward(queries)?, k_norm.forward(keys)?]),
            Self::Distributed { group, weights, inverse_counts, eps } => {
                let squares =
                    |input: &Array| input.as_dtype(Dtype::Float32)?.square()?.sum_axis(1, true);
                // `[rows, 2]`.
                let sums =
                    group.sum(&ops::concatenate(&[squares(queries)?, squares(keys)?], 1)?)?;
                let factors = sums.multiply(inverse_counts)?.add(Array::from_f32(*eps))?.rsqrt()?;
                let scale = |input: &Array, at: usize| -> Result<_> {
                    let normed = input.multiply(ffi::narrow(&factors, 1, at..at + 1)?)?;
                    Ok(normed.multiply(&weights[at])?.as_dtype(input.dtype())?)
                };
                Ok([scale(queries, 0)?, scale(keys, 1)?])
            }
        }
    }
}
