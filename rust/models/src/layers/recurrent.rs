//! Gated delta and Mamba-2 layers with their projections, split between ranks by group of heads.
//!
//! A group's heads share their keys and their norm, so ranks cannot divide one. If a layer has only
//! one, each rank computes all of it, and they divide only the output projection.
//!
//! Checkpoints differ in where they put a head's rows; loading sorts them into one order.

use std::ops::Range;

use exo_checkpoint::{RecurrentConfig, RecurrentRule};
use mlx_rs::Array;

use super::kimi_delta::KimiDelta;
use super::linear::{Linear, Split};
use super::mixer::Mixer;
use super::norm::Norms;
use super::taps::read_taps;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::Result;
use crate::load::{Slice, StoredMatrix};
use crate::mlx::ffi;
use crate::ops::{
    RecurrentInputs, RecurrentOp, RecurrentParams, RecurrentShape, RecurrentSpec, Rule,
};

pub(crate) struct Recurrent {
    /// Onto the convolution's channels.
    qkv_proj: Linear,
    z_proj: Linear,
    dt_proj: Linear,
    /// Mamba has none.
    beta_proj: Option<Linear>,
    recurrence: Box<dyn RecurrentOp>,
    out_proj: OutProjection,
}

struct OutProjection {
    linear: Linear,
    /// The columns of the recurrence's result that this rank projects, unless that is all.
    columns: Option<Range<usize>>,
}

/// `length` rows for each group: the first group's from `start`, each next one's `stride` later.
#[derive(Clone, Copy)]
struct Run {
    start: usize,
    stride: usize,
    length: usize,
}

impl Run {
    /// With nothing between the groups.
    fn packed(start: usize, length: usize) -> Self {
        Self { start, stride: length, length }
    }
}

impl Recurrent {
    pub(crate) fn load(
        weights: &Weights,
        norms: Norms,
        config: &RecurrentConfig,
    ) -> Result<Box<dyn Mixer>> {
        let shape = |rule| RecurrentShape {
            rule,
            groups: config.num_groups,
            heads_per_group: config.heads_per_group(),
            key_head_dim: config.key_head_dim,
            value_head_dim: config.value_head_dim,
            conv_kernel: config.conv_kernel,
            epsilon: norms.eps,
        };
        let shard = |rule| GroupShard::new(weights, norms.hidden_size, shape(rule));
        Ok(match config.rule {
            RecurrentRule::GatedDelta => Box::new(Self::gated_delta(&shard(Rule::GatedDelta)?)?),
            RecurrentRule::KimiDelta { lower_bound, full_rank_gate } => {
                let shape = shape(Rule::KimiDelta { lower_bound });
                Box::new(KimiDelta::load(weights, norms.hidden_size, shape, full_rank_gate)?)
            }
            RecurrentRule::Mamba2 { dt_min, dt_max, proj_bias, conv_bias } => {
                let shard = shard(Rule::Mamba { dt_min, dt_max })?;
                Box::new(Self::mamba(&shard, proj_bias, conv_bias)?)
            }
        })
    }

    fn gated_delta(shard: &GroupShard) -> Result<Self> {
        let shape = shard.whole;
        let RecurrentShape { groups, heads_per_group: heads, key_head_dim, .. } = shape;
        let values = shape.group_width();
        let conv_channels = [
            Run::packed(0, key_head_dim),
            Run::packed(groups * key_head_dim, key_head_dim),
            Run::packed(2 * groups * key_head_dim, values),
        ];
        // Qwen3-Next has two projections, each ordered by group. Qwen3.5 has four.
        let is_joined = StoredMatrix::exists(&shard.weights.at("in_proj_qkvz"));
        let [qkv_proj, z_proj, dt_proj, beta_proj] = if is_joined {
            let section = |name, stride, start, length| {
                shard.in_proj(name, groups * stride, &[Run { start, stride, length }], false)
            };
            let channels = shape.group_channels();
            [
                section("in_proj_qkvz", channels + values, 0, channels)?,
                section("in_proj_qkvz", channels + values, channels, values)?,
                section("in_proj_ba", 2 * heads, heads, heads)?,
                section("in_proj_ba", 2 * heads, 0, heads)?,
            ]
        } else {
            let packed = |name, length| {
                shard.in_proj(name, groups * length, &[Run::packed(0, length)], false)
            };
            [
                shard.in_proj("in_proj_qkv", shape.channels(), &conv_channels, false)?,
                packed("in_proj_z", values)?,
                packed("in_proj_a", heads)?,
                packed("in_proj_b", heads)?,
            ]
        };
        Ok(Self {
            qkv_proj,
            z_proj,
            dt_proj,
            beta_proj: Some(beta_proj),
            recurrence: shard.recurrence(&conv_channels, false)?,
            out_proj: shard.out_proj(false)?,
        })
    }

    /// `in_proj` gives `z`, the values (`x`), the keys (`B`), the queries (`C`) and `dt`, in that
    /// order.
    fn mamba(shard: &GroupShard, proj_bias: bool, conv_bias: bool) -> Result<Self> {
        let shape = shard.whole;
        let RecurrentShape { groups, heads_per_group, key_head_dim, .. } = shape;
        let intermediate_size = shape.width();
        let dt_start = intermediate_size + shape.channels();
        let project =
            |runs: &[Run]| shard.in_proj("in_proj", dt_start + shape.heads(), runs, proj_bias);
        let conv_channels = [
            Run::packed(intermediate_size + groups * key_head_dim, key_head_dim),
            Run::packed(intermediate_size, key_head_dim),
            Run::packed(0, shape.group_width()),
        ];
        let after_z = conv_channels.map(|run| Run { start: intermediate_size + run.start, ..run });
        Ok(Self {
            qkv_proj: project(&after_z)?,
            z_proj: project(&[Run::packed(0, shape.group_width())])?,
            dt_proj: project(&[Run::packed(dt_start, heads_per_group)])?,
            beta_proj: None,
            recurrence: shard.recurrence(&conv_channels, conv_bias)?,
            out_proj: shard.out_proj(proj_bias)?,
        })
    }
}

impl Mixer for Recurrent {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let Self { qkv_proj, z_proj, dt_proj, .. } = self;
        let [channels, gates, dt, beta] = &match &self.beta_proj {
            Some(beta_proj) => Linear::forward_all([qkv_proj, z_proj, dt_proj, beta_proj], input)?,
            None => {
                let [channels, gates, dt] =
                    Linear::forward_all([qkv_proj, z_proj, dt_proj], input)?;
                [channels, gates, dt.clone(), dt]
            }
        };
        let output =
            self.recurrence.forward(RecurrentInputs { channels, gates, dt, beta }, step)?;
        let output = match &self.out_proj.columns {
            Some(columns) => ffi::narrow(&output, 1, columns.clone())?,
            None => output,
        };
        self.out_proj.linear.forward_onto(&output, residual)
    }
}

/// Reads this rank's groups of one layer's tensors.
struct GroupShard<'a> {
    weights: &'a Weights<'a>,
    hidden_size: usize,
    /// With the groups of all ranks.
    whole: RecurrentShape,
    groups: Range<usize>,
}

impl<'a> GroupShard<'a> {
    fn new(weights: &'a Weights<'a>, hidden_size: usize, whole: RecurrentShape) -> Result<Self> {
        let groups = match whole.groups {
            1 => 0..1,
            all => weights.part(all, "groups of recurrent heads")?,
        };
        Ok(Self { weights, hidden_size, whole, groups })
    }

    /// Group by group.
    fn rows(&self, runs: &[Run]) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for group in self.groups.clone() {
            for run in runs {
                let start = run.start + group * run.stride;
                match ranges.last_mut() {
                    Some(last) if last.end == start => last.end += run.length,
                    _ => ranges.push(start..start + run.length),
                }
            }
        }
        ranges
    }

    fn floats(&self, name: &str, shape: &[usize], runs: &[Run]) -> Result<Vec<f32>> {
        let slice = Slice { axis: 0, ranges: self.rows(runs) };
        ffi::to_floats(&self.weights.floats(name, shape, Some(&slice))?)
    }

    fn in_proj(&self, name: &str, outputs: usize, runs: &[Run], bias: bool) -> Result<Linear> {
        let split = Split::Gathered(self.rows(runs));
        Linear::load(&self.weights.at(name), [outputs, self.hidden_size], bias, split)
    }

    fn out_proj(&self, bias: bool) -> Result<OutProjection> {
        let (weights, shape) =
            (self.weights.at("out_proj"), [self.hidden_size, self.whole.width()]);
        let width = self.whole.group_width();
        let computed = self.groups.start * width..self.groups.end * width;
        let own = match self.whole.groups {
            1 => StoredMatrix::find(&weights, shape)?.column_part("groups of recurrent columns")?,
            _ => computed.clone(),
        };
        Ok(OutProjection {
            linear: Linear::load(&weights, shape, bias, Split::RowParallel(own.clone()))?,
            columns: (own != computed).then_some(own),
        })
    }

    /// `channels` finds the query, key and values among the convolution's channels.
    fn recurrence(
        &self,
        channels: &[Run],
        requires_conv_bias: bool,
    ) -> Result<Box<dyn RecurrentOp>> {
        let Self { weights, whole, .. } = self;
        let shape = RecurrentShape { groups: self.groups.len(), ..*whole };
        let per_head =
            |name| self.floats(name, &[whole.heads()], &[Run::packed(0, whole.heads_per_group)]);
        let slice = Slice { axis: 0, ranges: self.rows(channels) };
        let taps = read_taps(&weights.at("conv1d"), whole.channels(), whole.conv_kernel, &slice)?;
        let conv_bias = if requires_conv_bias || weights.has("conv1d.bias") {
            self.floats("conv1d.bias", &[whole.channels()], channels)?
        } else {
            vec![0.0; shape.channels()]
        };
        let (d, norm) = if shape.rule.is_delta() {
            let norm = weights.floats("norm.weight", &[shape.value_head_dim], None)?;
            (vec![0.0; shape.heads()], ffi::to_floats(&norm)?.repeat(shape.heads()))
        } else {
            let values = [Run::packed(0, whole.group_width())];
            (per_head("D")?, self.floats("norm.weight", &[whole.width()], &values)?)
        };
        let params = RecurrentParams {
            shape,
            conv_weight: ffi::to_floats(&taps)?,
            conv_bias,
            a: per_head("A_log")?.iter().map(|a_log| -a_log.exp()).collect(),
            dt_bias: per_head("dt_bias")?,
            d,
            norm,
        };
        Ok(weights.ops.recurrent(weights, RecurrentSpec { params, groups: self.groups.clone() }))
    }
}
