//! Normalisation of queries and keys.

use mlx_rs::{Array, Dtype, ops};

use super::{Heads, RmsNorm};
use crate::weights::{Slice, Weights};
use crate::{Group, Result, ffi};

#[derive(Clone, Copy)]
pub(crate) enum QkNorm {
    /// With weights that are stored less `offset`.
    PerHead { epsilon: f32, offset: f32 },
    /// Over all heads at once.
    Joint { epsilon: f32 },
}

/// For queries, then keys.
pub(super) enum QkNorms {
    Local([RmsNorm; 2]),
    /// Joint norms of heads that lie on several ranks.
    Spanning {
        group: Group,
        weights: [Array; 2],
        /// `[2]`: one over the number of values that the ranks hold together.
        shares: Array,
        epsilon: f32,
    },
}

impl QkNorms {
    pub(super) fn load(
        weights: &Weights,
        kind: QkNorm,
        heads: &[Heads; 2],
        head_width: usize,
    ) -> Result<Self> {
        let both = [(weights.at("q_norm"), &heads[0]), (weights.at("k_norm"), &heads[1])];
        let [query, key] = match (kind, &weights.loader.partition) {
            (QkNorm::PerHead { epsilon, offset }, _) => {
                both.map(|(weights, _)| RmsNorm::shifted(&weights, head_width, epsilon, offset))
            }
            (QkNorm::Joint { epsilon }, None) => both
                .map(|(weights, heads)| RmsNorm::load(&weights, heads.all * head_width, epsilon)),
            (QkNorm::Joint { epsilon }, Some(partition)) => {
                let [query, key] = both.map(|(weights, heads)| {
                    let slice = Slice::new(0, heads.columns(head_width));
                    weights.floats("weight", &[heads.all * head_width], Some(&slice))
                });
                // A key head that several ranks copy is in the sum once for each.
                let counted = [heads[0].all, heads[1].all.max(partition.shares.len())];
                let shares = counted.map(|heads| ((heads * head_width) as f32).recip());
                let (group, shares) = (partition.group, Array::from_slice(&shares, &[2]));
                return Ok(Self::Spanning { group, weights: [query?, key?], shares, epsilon });
            }
        };
        Ok(Self::Local([query?, key?]))
    }

    pub(super) fn forward(&self, inputs: [&Array; 2]) -> Result<[Array; 2]> {
        let [queries, keys] = match self {
            Self::Local(norms) => [0, 1].map(|at| norms[at].forward(inputs[at])),
            Self::Spanning { group, weights, shares, epsilon } => {
                let squares =
                    |input: &Array| input.as_dtype(Dtype::Float32)?.square()?.sum_axis(1, true);
                let sums = group
                    .sum(&ops::concatenate(&[squares(inputs[0])?, squares(inputs[1])?], 1)?)?;
                let factors = sums.multiply(shares)?.add(Array::from_f32(*epsilon))?.rsqrt()?;
                [0, 1].map(|at| {
                    let scaled = inputs[at].multiply(ffi::narrow(&factors, 1, at..at + 1)?)?;
                    Ok(scaled.multiply(&weights[at])?.as_dtype(inputs[at].dtype())?)
                })
            }
        };
        Ok([queries?, keys?])
    }
}
