//! Where `config.json` and checkpoints keep the parts of a recurrent layer.

use std::ops::Range;

use exo_kernels::{Recurrence, RecurrentShape, Rule};

use super::{Core, Recurrent, RecurrentPlan};
use crate::config::Config;
use crate::layers::{Linear, Split};
use crate::weights::{Slice, Weights};
use crate::{Error, Result, ffi};

/// Far above any real count or width. Rows are listed group by group before any tensor is read.
const LARGEST: usize = 1 << 16;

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

/// `keys` name the groups, heads, key width, value width and taps.
fn read_shape(config: Config, rule: Rule, epsilon: f32, keys: [&str; 5]) -> Result<RecurrentShape> {
    let size = |key| match config.size(key)? {
        size if size > LARGEST => Err(Error::Config(format!("{key} must be at most {LARGEST}"))),
        size => Ok(size),
    };
    let [groups, heads, key_width, value_width, taps] = keys.map(size);
    let (groups, heads, taps) = (groups?, heads?, taps?);
    if !heads.is_multiple_of(groups) {
        let [groups_key, heads_key, ..] = keys;
        return Err(Error::Config(format!(
            "{heads_key} ({heads}) must be a multiple of {groups_key} ({groups})"
        )));
    }
    if taps < 2 {
        return Err(Error::Config(format!("{} must be at least 2", keys[4])));
    }
    let (heads_per_group, key_width, value_width) = (heads / groups, key_width?, value_width?);
    Ok(RecurrentShape { rule, groups, heads_per_group, key_width, value_width, taps, epsilon })
}

impl RecurrentPlan {
    pub(crate) fn delta(weights: &Weights, epsilon: f32) -> Result<Self> {
        let keys = [
            "linear_num_key_heads",
            "linear_num_value_heads",
            "linear_key_head_dim",
            "linear_value_head_dim",
            "linear_conv_kernel_dim",
        ];
        Self::new(weights, read_shape(weights.config(), Rule::Delta, epsilon, keys)?)
    }

    pub(crate) fn mamba(weights: &Weights, epsilon: f32) -> Result<Self> {
        let config = weights.config();
        // transformers writes an infinite bound as an object, where older versions wrote Infinity.
        let [shortest, longest]: [serde_json::Value; 2] =
            config.or("time_step_limit", Default::default())?;
        let shortest_step = shortest.as_f64().map_or(0.0, |step| step.max(0.0) as f32);
        let longest_step = longest.as_f64().map_or(f32::MAX, |step| f32::MAX.min(step as f32));
        if shortest_step > longest_step {
            return Err(Error::Config("time_step_limit must be in ascending order".into()));
        }
        let keys =
            ["n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel"];
        let rule = Rule::Mamba { shortest_step, longest_step };
        Self::new(weights, read_shape(config, rule, epsilon, keys)?)
    }

    /// This rank's rows, group by group.
    fn rows(&self, runs: &[Run]) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for group in self.part.clone() {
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

    fn floats(
        &self,
        weights: &Weights,
        name: &str,
        shape: &[usize],
        runs: &[Run],
    ) -> Result<Vec<f32>> {
        let slice = Slice { axis: 0, ranges: self.rows(runs) };
        ffi::to_floats(&weights.floats(name, shape, Some(&slice))?)
    }

    /// `channels` finds the query, key and values among the convolution's channels.
    fn core(&self, weights: &Weights, channels: &[Run], has_bias: bool) -> Result<Core> {
        let (whole, shape) = (&self.whole, self.shape());
        let by_head = |name| {
            self.floats(weights, name, &[whole.heads()], &[Run::packed(0, whole.heads_per_group)])
        };
        // The publisher's layout and MLX's differ only in where they have the axis of size one.
        let stored = match weights.info("conv1d.weight")?.shape.last() {
            Some(1) => [whole.channels(), whole.taps, 1],
            _ => [whole.channels(), 1, whole.taps],
        };
        let filter = self.floats(weights, "conv1d.weight", &stored, channels)?;
        let filter = (0..shape.taps).flat_map(|tap| filter[tap..].iter().step_by(shape.taps));
        let (skips, norm) = if shape.rule == Rule::Delta {
            let norm =
                ffi::to_floats(&weights.floats("norm.weight", &[shape.value_width], None)?)?;
            (vec![0.0; shape.heads()], norm.repeat(shape.heads()))
        } else {
            let values = [Run::packed(0, whole.group_width())];
            (by_head("D")?, self.floats(weights, "norm.weight", &[whole.width()], &values)?)
        };
        let layer = Recurrence {
            shape,
            filter: filter.copied().collect(),
            filter_bias: if has_bias || weights.has("conv1d.bias") {
                self.floats(weights, "conv1d.bias", &[whole.channels()], channels)?
            } else {
                vec![0.0; shape.channels()]
            },
            rates: by_head("A_log")?.iter().map(|logarithm| -logarithm.exp()).collect(),
            step_bias: by_head("dt_bias")?,
            skips,
            norm,
        };
        Ok(Core::new(weights, self, layer))
    }

    fn output(&self, weights: &Weights, width: usize, bias: bool) -> Result<Linear> {
        let columns = self.whole.group_width();
        let split = Split::Inputs(self.part.start * columns..self.part.end * columns);
        Linear::load(&weights.at("out_proj"), [width, self.whole.width()], bias, split)
    }

    pub(crate) fn load(&self, weights: &Weights, width: usize) -> Result<Recurrent> {
        match self.whole.rule {
            Rule::Delta => self.load_delta(weights, width),
            Rule::Mamba { .. } => self.load_mamba(weights, width),
        }
    }

    fn load_delta(&self, weights: &Weights, width: usize) -> Result<Recurrent> {
        let whole @ RecurrentShape { groups, heads_per_group, key_width, .. } = self.whole;
        let project = |name, rows, runs: &[Run]| {
            Linear::load(&weights.at(name), [rows, width], false, Split::Rows(self.rows(runs)))
        };
        let values = whole.group_width();
        let convolved = [
            Run::packed(0, key_width),
            Run::packed(groups * key_width, key_width),
            Run::packed(2 * groups * key_width, values),
        ];
        // Qwen3-Next has two projections, each ordered by group. Qwen3.5 has four.
        let [channels, gates, steps, strengths] = if weights.has("in_proj_qkvz.weight") {
            let section = |name, stride, start, length| {
                project(name, groups * stride, &[Run { start, stride, length }])
            };
            let (channels, heads) = (whole.group_channels(), heads_per_group);
            [
                section("in_proj_qkvz", channels + values, 0, channels)?,
                section("in_proj_qkvz", channels + values, channels, values)?,
                section("in_proj_ba", 2 * heads, heads, heads)?,
                section("in_proj_ba", 2 * heads, 0, heads)?,
            ]
        } else {
            let packed = |name, length| project(name, groups * length, &[Run::packed(0, length)]);
            [
                project("in_proj_qkv", whole.channels(), &convolved)?,
                packed("in_proj_z", values)?,
                packed("in_proj_a", heads_per_group)?,
                packed("in_proj_b", heads_per_group)?,
            ]
        };
        Ok(Recurrent {
            channels,
            gates,
            steps,
            strengths: Some(strengths),
            core: self.core(weights, &convolved, false)?,
            output: self.output(weights, width, false)?,
        })
    }

    /// One projection gives the gates, the values (`x`), the keys (`B`), the queries (`C`) and
    /// the time steps, in that order.
    fn load_mamba(&self, weights: &Weights, width: usize) -> Result<Recurrent> {
        let whole @ RecurrentShape { groups, heads_per_group, key_width, .. } = self.whole;
        let (config, inner) = (weights.config(), whole.width());
        let bias = config.or("mamba_proj_bias", config.or("use_bias", false)?)?;
        let project = |runs: &[Run]| {
            let shape = [inner + whole.channels() + whole.heads(), width];
            Linear::load(&weights.at("in_proj"), shape, bias, Split::Rows(self.rows(runs)))
        };
        let convolved = [
            Run::packed(inner + groups * key_width, key_width),
            Run::packed(inner, key_width),
            Run::packed(0, whole.group_width()),
        ];
        Ok(Recurrent {
            channels: project(&convolved.map(|run| Run { start: inner + run.start, ..run }))?,
            gates: project(&[Run::packed(0, whole.group_width())])?,
            steps: project(&[Run::packed(inner + whole.channels(), heads_per_group)])?,
            strengths: None,
            core: self.core(weights, &convolved, config.or("use_conv_bias", true)?)?,
            output: self.output(weights, width, bias)?,
        })
    }
}
