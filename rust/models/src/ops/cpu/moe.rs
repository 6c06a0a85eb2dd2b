//! The router and the routed experts, as one node each.

use std::sync::Arc;

use exo_kernels::{Cpu, ExpertChoice, Mlp, Projection};
use mlx_rs::Array;

use super::linear::product;
use super::pack::{Packer, shared_floats};
use crate::error::Result;
use crate::load::{ExpertsShard, MlpParts, Tensors};
use crate::mlx::ffi;
use crate::ops::spec::{Activation, ExpertsOp, RouterOp, RouterSpec, Routing, TopK};

#[derive(Clone)]
pub(super) struct CpuRouter {
    cpu: Arc<Cpu>,
    gate: Projection,
    routing: Routing,
    correction_bias: Option<Arc<[f32]>>,
    expert_scales: Option<Arc<[f32]>>,
}

impl CpuRouter {
    pub(super) fn new(packer: &Packer, tensors: &Tensors, spec: RouterSpec) -> Result<Self> {
        Ok(Self {
            cpu: packer.cpu(),
            gate: packer.projection(tensors, spec.gate)?,
            routing: spec.routing,
            correction_bias: shared_floats(spec.correction_bias.as_ref())?,
            expert_scales: shared_floats(spec.expert_scales.as_ref())?,
        })
    }
}

impl RouterOp for CpuRouter {
    fn forward(&self, input: &Array, given: Option<Array>) -> Result<TopK> {
        let Self { cpu, gate, routing, correction_bias, expert_scales } = self.clone();
        let rows = input.dim(0) as usize;
        let inputs: Vec<_> = [input].into_iter().chain(&given).collect();
        let outputs = ffi::kernel(&inputs, &[[rows, routing.top_k]; 2], move |inputs, outputs| {
            let mut logits = vec![0.0; rows * routing.experts];
            cpu.multiply(inputs[0], &mut [product(&gate, None, &mut logits)]);
            let choices = match inputs.get(1) {
                Some(given) => routing.weigh(&logits, given.iter().map(|it| it.to_bits() as usize)),
                None => cpu.route(&routing, &logits, correction_bias.as_deref()),
            };
            for (at, ExpertChoice { expert, weight }) in choices.into_iter().enumerate() {
                let scale = expert_scales.as_ref().map_or(1.0, |scales| scales[expert]);
                outputs[0][at] = f32::from_bits(expert as u32);
                outputs[1][at] = weight * scale;
            }
        })?;
        let [experts, weights] = outputs.try_into().expect("two outputs");
        Ok(TopK { experts, weights })
    }
}

#[derive(Clone)]
pub(super) struct CpuExperts {
    cpu: Arc<Cpu>,
    experts: Arc<[Mlp]>,
    activation: Activation,
}

impl CpuExperts {
    pub(super) fn new(
        packer: &Packer,
        shards: &MlpParts<ExpertsShard>,
        activation: Activation,
    ) -> Result<Self> {
        let packed = shards.try_map(|shard| pack_each(packer, shard))?;
        let mut gates = packed.gate_proj.into_iter().flatten();
        let pairs = packed.up_proj.into_iter().zip(packed.down_proj);
        let experts = pairs.map(|(up, down)| Mlp::new(gates.next(), up, down)).collect();
        Ok(Self { cpu: packer.cpu(), experts, activation })
    }
}

/// Expert by expert, so that no more than one is in memory twice.
pub(super) fn pack_each(packer: &Packer, shard: &ExpertsShard) -> Result<Vec<Projection>> {
    shard.stored[0].check_alike(shard.stored)?;
    let biases = shard.read_biases()?.as_ref().map(ffi::to_floats).transpose()?;
    let mut projections = Vec::new();
    for (expert, stored) in shard.stored.iter().enumerate() {
        let matrix = packer.matrix(&stored.tensors, stored.read(Some(&shard.slice))?)?;
        let outputs = matrix.rows();
        let bias = biases.as_ref().map(|all| all[expert * outputs..][..outputs].into());
        projections.push(Projection { matrix, bias });
    }
    Ok(projections)
}

impl ExpertsOp for CpuExperts {
    fn forward(&self, input: &Array, top_k: &TopK, addends: &[&Array]) -> Result<Array> {
        let Self { cpu, experts, activation } = self.clone();
        let inputs = [&[input, &top_k.experts, &top_k.weights], addends].concat();
        ffi::single_kernel(&inputs, ffi::matrix_shape(input), move |inputs, output| {
            output.fill(0.0);
            for addend in &inputs[3..] {
                for (sum, value) in output.iter_mut().zip(*addend) {
                    *sum += value;
                }
            }
            let choices = inputs[1].iter().zip(inputs[2]);
            let choices: Vec<_> = choices
                .map(|(expert, &weight)| ExpertChoice { expert: expert.to_bits() as usize, weight })
                .collect();
            cpu.add_experts(&experts, activation, inputs[0], &choices, output);
        })
    }
}
