//! Top-k routing.

use mlx_rs::error::Exception;
use mlx_rs::ops::indexing::topk_axis;
use mlx_rs::{Array, Dtype, ops};

use super::fusion::{Fusion, fused};
use super::linear::MlxLinear;
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::{Device, ffi};
use crate::ops::spec::{LinearOp, RouterOp, RouterSpec, Routing, ScoringFunc, TopK};

pub(crate) struct MlxRouter {
    gate: MlxLinear,
    routing: Routing,
    correction_bias: Option<Array>,
    expert_scales: Option<Array>,
    float32_logits: bool,
    device: Device,
}

impl MlxRouter {
    pub(crate) fn new(tensors: &Tensors, spec: RouterSpec) -> Result<Self> {
        let RouterSpec { gate, routing, correction_bias, expert_scales, float32_logits } = spec;
        let gate = MlxLinear::new(tensors, gate)?;
        Ok(Self {
            gate,
            routing,
            correction_bias,
            expert_scales,
            float32_logits,
            device: tensors.device(),
        })
    }

    /// Whether a softmax of the `top_k` logits alone gives the weights, as the others cancel out.
    fn ranks_by_logit(&self) -> bool {
        let Routing { score, normalize, groups, .. } = self.routing;
        score == ScoringFunc::Softmax && normalize && groups == 1 && self.correction_bias.is_none()
    }

    fn by_logit(&self, logits: &Array, given: Option<Array>) -> Result<TopK> {
        let experts = given.map_or_else(|| self.top_k(logits), Ok)?;
        let weights = ops::softmax_axis(logits.take_along_axis(&experts, 1)?, 1, true)?;
        Ok(TopK { experts, weights: scaled(weights, self.routing.scale)? })
    }

    fn by_score(&self, logits: &Array, given: Option<Array>) -> Result<TopK> {
        let Routing { score, normalize, scale, .. } = self.routing;
        let scores = scores(self.device, score, logits)?;
        let experts = given.map_or_else(|| self.top_k(&scores), Ok)?;
        let weights = scores.take_along_axis(&experts, 1)?;
        let weights = if normalize {
            normalized(self.device, weights, scale)?
        } else {
            scaled(weights, scale)?
        };
        Ok(TopK { experts, weights })
    }

    /// From `[rows, experts]` to `[rows, top_k]` of `u32`.
    fn top_k(&self, scores: &Array) -> Result<Array> {
        let Routing { experts, top_k, groups, top_k_groups, .. } = self.routing;
        let mut scores = match &self.correction_bias {
            Some(bias) => scores.add(bias)?,
            None => scores.clone(),
        };
        if top_k_groups < groups {
            scores = mask_other_groups(&scores, groups, top_k_groups)?;
        }
        let order = ops::argpartition_axis(&scores, -ffi::dim(top_k), 1)?;
        ffi::narrow(&order, 1, experts - top_k..experts)
    }
}

impl RouterOp for MlxRouter {
    fn forward(&self, input: &Array, given: Option<Array>) -> Result<TopK> {
        let logits = if self.float32_logits {
            self.gate.forward(&input.as_dtype(Dtype::Float32)?, None)?
        } else {
            self.gate.forward(input, None)?
        };
        let TopK { experts, mut weights } = if self.ranks_by_logit() {
            self.by_logit(&logits, given)?
        } else {
            self.by_score(&logits, given)?
        };
        if let Some(scales) = &self.expert_scales {
            weights = weights.multiply(scales.take_axis(&experts, 0)?)?;
        }
        Ok(TopK { experts, weights })
    }
}

/// In float32.
fn scores(device: Device, score: ScoringFunc, logits: &Array) -> Result<Array, Exception> {
    fused(device, Fusion::RouterScores(score), std::slice::from_ref(logits), move |operands| {
        let logits = operands[0].as_dtype(Dtype::Float32)?;
        match score {
            ScoringFunc::Softmax => ops::softmax_axis(logits, 1, true),
            ScoringFunc::Sigmoid => ops::sigmoid(logits),
            ScoringFunc::SqrtSoftplus => ops::logaddexp(logits, Array::from_f32(0.0))?.sqrt(),
        }
    })
}

/// So that each row sums to `scale`.
fn normalized(device: Device, weights: Array, scale: f32) -> Result<Array, Exception> {
    let sums = weights.sum_axis(1, true)?;
    fused(device, Fusion::RouterWeights { scale }, &[weights, sums], move |operands| {
        scaled(operands[0].divide(operands[1].add(Array::from_f32(1e-20))?)?, scale)
    })
}

fn scaled(weights: Array, scale: f32) -> Result<Array, Exception> {
    if scale == 1.0 { Ok(weights) } else { weights.multiply(Array::from_f32(scale)) }
}

/// Rules out the experts of all but the `top_k_groups` whose best two have the highest sum.
/// The sequence of operations is mlx-lm's, from its `group_expert_select`.
fn mask_other_groups(scores: &Array, groups: usize, top_k_groups: usize) -> Result<Array> {
    let grouped = scores.reshape(&[scores.dim(0), ffi::dim(groups), -1])?;
    let group_scores = topk_axis(&grouped, grouped.dim(2).min(2), 2)?.sum_axis(2, true)?;
    let order = ops::argpartition_axis(&group_scores, -ffi::dim(top_k_groups), 1)?;
    let dropped = ffi::narrow(&order, 1, 0..groups - top_k_groups)?;
    Ok(grouped.put_along_axis(dropped, Array::from_f32(f32::MIN), 1)?.reshape(scores.shape())?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::shaders::Noise;
    use crate::mlx::shaders::emulator::start;

    #[test]
    fn compiled_for_one_row_the_weights_are_right_for_many() {
        let _turn = start();
        let mut noise = Noise::default();
        for score in [ScoringFunc::Softmax, ScoringFunc::Sigmoid, ScoringFunc::SqrtSoftplus] {
            for rows in [1, 5] {
                let logits = noise.array([rows, 6]).as_dtype(Dtype::Bfloat16).unwrap();
                let [expected, found] = [Device::Cpu, Device::Metal].map(|device| {
                    let weights = normalized(device, scores(device, score, &logits).unwrap(), 2.5);
                    ffi::to_floats(&weights.unwrap()).unwrap()
                });
                assert_eq!(found.len(), rows * 6);
                assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5));
            }
        }
    }
}
