//! Kimi's delta attention (KDA) with its projections, split between ranks by head.

use mlx_rs::{Array, ops};

use super::heads::Heads;
use super::linear::{Linear, Split};
use super::mixer::Mixer;
use super::taps::read_taps;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::Result;
use crate::load::{Slice, StoredMatrix};
use crate::mlx::ffi;
use crate::ops::{RecurrentInputs, RecurrentOp, RecurrentParams, RecurrentShape, RecurrentSpec};

/// K3's `A_log` is padded to a multiple of this many heads.
const A_LOG_PADDING: usize = 128;

pub(crate) struct KimiDelta {
    qkv_proj: [Linear; 3],
    /// One after the other, they give the time steps.
    f_a_proj: Linear,
    f_b_proj: Linear,
    b_proj: Linear,
    /// `g_proj`, or `g_a_proj` if there is a `g_b_proj`.
    g_proj: Linear,
    g_b_proj: Option<Linear>,
    recurrence: Box<dyn RecurrentOp>,
    o_proj: Linear,
    head_dim: usize,
}

impl KimiDelta {
    /// `whole` has the heads of all ranks.
    pub(super) fn load(
        weights: &Weights,
        hidden_size: usize,
        whole: RecurrentShape,
        full_rank_gate: bool,
    ) -> Result<Self> {
        let heads = Heads::shard(weights, whole.heads(), "recurrent heads")?;
        let head_dim = whole.key_head_dim;
        let onto_heads =
            |name, inputs, width| heads.column_parallel(&weights.at(name), inputs, width, false);
        let onto_latent = |name| Linear::replicated(&weights.at(name), [head_dim, hidden_size]);
        let (g_proj, g_b_proj) = if full_rank_gate {
            (onto_heads("g_proj", hidden_size, head_dim)?, None)
        } else {
            (onto_latent("g_a_proj")?, Some(onto_heads("g_b_proj", head_dim, head_dim)?))
        };
        let [(q_proj, q_taps), (k_proj, k_taps), (v_proj, v_taps)] = {
            let load = |third| load_third(weights, hidden_size, &whole, &heads, third);
            [load(0)?, load(1)?, load(2)?]
        };
        let shape = RecurrentShape { groups: heads.count(), ..whole };
        let own = Slice::new(0, heads.columns(head_dim));
        let dt_bias = weights.floats("dt_bias", &[whole.decays()], Some(&own))?;
        let a_log = &read_a_log(weights, heads.all)?[heads.part.clone()];
        let norm = weights.floats("o_norm.weight", &[head_dim], None)?;
        let params = RecurrentParams {
            shape,
            conv_weight: ffi::to_floats(&by_head([q_taps, k_taps, v_taps], head_dim)?)?,
            conv_bias: vec![0.0; shape.channels()],
            a: a_log.iter().flat_map(|a_log| vec![-a_log.exp(); head_dim]).collect(),
            dt_bias: ffi::to_floats(&dt_bias)?,
            d: vec![0.0; shape.heads()],
            norm: ffi::to_floats(&norm)?.repeat(shape.heads()),
        };
        let spec = RecurrentSpec { params, groups: heads.part.clone() };
        Ok(Self {
            qkv_proj: [q_proj, k_proj, v_proj],
            f_a_proj: onto_latent("f_a_proj")?,
            f_b_proj: onto_heads("f_b_proj", head_dim, head_dim)?,
            b_proj: onto_heads("b_proj", hidden_size, 1)?,
            g_proj,
            g_b_proj,
            recurrence: weights.ops.recurrent(weights, spec),
            o_proj: heads.row_parallel(&weights.at("o_proj"), hidden_size, head_dim, false)?,
            head_dim,
        })
    }
}

/// The projection and the convolution's taps of the queries, the keys or the values. MLX's
/// conversions of K3 join the three.
fn load_third(
    weights: &Weights,
    hidden_size: usize,
    whole: &RecurrentShape,
    heads: &Heads,
    third: usize,
) -> Result<(Linear, Array)> {
    let (name, first, rows) = if StoredMatrix::exists(&weights.at("qkv_proj")) {
        ("qkv", third * whole.width(), whole.channels())
    } else {
        (["q", "k", "v"][third], 0, whole.width())
    };
    let own = heads.columns(whole.key_head_dim);
    let own = first + own.start..first + own.end;
    let converted = weights.at(format_args!("{name}_conv.conv"));
    let published = weights.at(format_args!("{name}_conv1d"));
    let conv = if converted.has("weight") { converted } else { published };
    let taps = read_taps(&conv, rows, whole.conv_kernel, &Slice::new(0, own.clone()))?;
    let projection = weights.at(format_args!("{name}_proj"));
    Ok((Linear::load(&projection, [rows, hidden_size], false, Split::ColumnParallel(own))?, taps))
}

/// At least a value for each of the `heads`.
fn read_a_log(weights: &Weights, heads: usize) -> Result<Vec<f32>> {
    let shape = match weights.info("A_log")?.shape[..] {
        [_, _, _, _] => vec![1, 1, heads, 1],
        [padded] if padded == heads.next_multiple_of(A_LOG_PADDING) => vec![padded],
        _ => vec![heads],
    };
    ffi::to_floats(&weights.floats("A_log", &shape, None)?)
}

/// Joins rows of queries, keys and values in the recurrence's order, which is head by head.
fn by_head(thirds: [Array; 3], head_dim: usize) -> Result<Array> {
    let rows = thirds[0].dim(0);
    let [q, k, v] = thirds.map(|third| third.reshape(&[rows, -1, ffi::dim(head_dim)]));
    Ok(ops::concatenate(&[q?, k?, v?], 2)?.reshape(&[rows, -1])?)
}

impl Mixer for KimiDelta {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let Self { qkv_proj: [q_proj, k_proj, v_proj], f_a_proj, b_proj, g_proj, .. } = self;
        let [q, k, v, dt, beta, mut gates] =
            Linear::forward_all([q_proj, k_proj, v_proj, f_a_proj, b_proj, g_proj], input)?;
        if let Some(g_b_proj) = &self.g_b_proj {
            gates = g_b_proj.forward(&gates)?;
        }
        let inputs = RecurrentInputs {
            channels: &by_head([q, k, v], self.head_dim)?,
            gates: &gates,
            dt: &self.f_b_proj.forward(&dt)?,
            beta: &beta,
        };
        self.o_proj.forward_onto(&self.recurrence.forward(inputs, step)?, residual)
    }
}
